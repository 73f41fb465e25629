"""The weights that LyCORIS' kinds of adapter stand for: LoKr, LoHa, DoRA and plain differences.

That library trains more forms than it can read back, and none on a layer that diffusers has split.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from posthoc.errors import PosthocError
from posthoc.families.pipelines.adapters.files import AdapterFile
from posthoc.families.pipelines.adapters.names import Layers, lora_factors, lora_pairs
from posthoc.families.pipelines.adapters.original_names import swaps_halves

_SPELLINGS = {"w_norm": "diff", "b_norm": "diff_b"}
_KINDS = {
    *("alpha", "dora_scale", "diff"),
    *(f"lokr_{name}" for name in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")),
    *(f"hada_{name}" for name in ("w1_a", "w1_b", "t1", "w2_a", "w2_b", "t2")),
}


def _factor(tensors: Mapping[str, Tensor], family: str, number: int) -> Tensor:
    """As a matrix. It is stored whole, as `a` times `b`, or as those around a Tucker core."""
    name, core = f"{family}_w{number}", tensors.get(f"{family}_t{number}")
    if name in tensors:
        return tensors[name].flatten(1)
    a, b = tensors[f"{name}_a"].flatten(1), tensors[f"{name}_b"].flatten(1)
    return a @ b if core is None else torch.einsum("ij...,ip,jr->pr...", core, a, b).flatten(1)


def _change(tensors: Mapping[str, Tensor]) -> Tensor:
    """Without its scale, and with a row for each output."""
    if "diff" in tensors:
        return tensors["diff"]
    if "down" in tensors:
        return tensors["up"] @ tensors["down"].flatten(1)
    if "hada_w1_a" in tensors:
        return _factor(tensors, "hada", 1) * _factor(tensors, "hada", 2)
    return torch.kron(_factor(tensors, "lokr", 1).contiguous(), _factor(tensors, "lokr", 2).contiguous())


def _scale(tensors: Mapping[str, Tensor]) -> float:
    """alpha / rank. Whole factors have no rank, and ai-toolkit's alpha for them is infinite in float16."""
    downs = [tensors[kind] for kind in ("hada_w1_b", "lokr_w1_b", "lokr_w2_b") if kind in tensors]
    return float(tensors["alpha"]) / len(downs[0]) if downs and "alpha" in tensors else 1.0


class _Adapted(nn.Module):
    """Gives one of the `weights` that the trainer's network held as one, with the adapter.

    It is made anew for each call: to keep it, or the base's, would take the memory of a second network.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], weights: Sequence[Tensor], place: int, is_swapped: bool
    ) -> None:
        super().__init__()
        self._weights, self._place, self._scale = weights, place, _scale(tensors)
        self._is_swapped = is_swapped
        for kind, tensor in tensors.items():
            self.register_buffer(kind, tensor.to(weights[0].device))

    def forward(self, own: Tensor) -> Tensor:
        tensors = {kind: tensor.float() for kind, tensor in self.named_buffers()}
        base = torch.cat(list(self._weights)) if len(self._weights) > 1 else own
        change = _change(tensors)
        if (len(change), change.numel()) != (len(base), base.numel()):
            raise ValueError(f"has the shape {list(change.shape)}, and the layer {list(base.shape)}")
        weight = torch.add(self._in_order(base), change.reshape(base.shape), alpha=self._scale)
        magnitude = tensors.get("dora_scale")
        if magnitude is not None:
            # It is the length of each output's weights or, if it lies in a row, of each input's.
            axis = int(magnitude.ndim > 1 and len(magnitude) == 1)
            others = [other for other in range(weight.ndim) if other != axis]
            lengths = torch.linalg.vector_norm(weight, dim=others, keepdim=True)
            weight = weight * (magnitude.reshape(lengths.shape) / (lengths + torch.finfo(weight.dtype).eps))
        rows = [len(one) for one in self._weights]
        return self._in_order(weight).split(rows)[self._place].to(own.dtype)

    def _in_order(self, weight: Tensor) -> Tensor:
        """From diffusers' order of rows to the trainer's, or back."""
        return weight.roll(len(weight) // 2, 0) if self._is_swapped else weight


def _by_weight(file: AdapterFile) -> dict[tuple[str, str], dict[str, Tensor]]:
    """By the trainer's name for the layer, and by whether they change its weight or its bias."""
    found = defaultdict[tuple[str, str], dict[str, Tensor]](dict)
    found |= {(module, "weight"): factors._asdict() for module, factors in lora_factors(file).items()}
    paired = {name for pair in lora_pairs(file) for name in pair}
    for name in (name for name in file.tensors if name not in paired):
        module, _, kind = name.removesuffix(".weight").rpartition(".")
        kind, tensor = _SPELLINGS.get(kind, kind), file.tensors[name]
        if kind == "diff_b":
            found[module, "bias"]["diff"] = tensor
        elif kind in ("magnitude", "lora_magnitude_vector"):  # ai-toolkit's and peft's are of the outputs.
            found[module, "weight"]["dora_scale"] = tensor.flatten()
        elif kind in _KINDS:
            found[module, "weight"][kind] = tensor
        else:
            raise PosthocError(f"the kind of its '{name}' is not known.")
    return found


def apply_lycoris(
    file: AdapterFile, parts: Mapping[str, nn.Module], network: str, cleanup: ExitStack
) -> None:
    """Adapt a pipeline's `parts` until `cleanup` closes. Names belong to `network` unless they say not."""
    known = Layers(parts, network)
    for (module, attribute), own in _by_weight(file).items():
        part, names, is_original = known.find(module)
        layers = [parts[part].get_submodule(name) for name in names]
        weights = [layer.get_parameter(attribute) for layer in layers]
        is_swapped = is_original and swaps_halves(parts[part], names[0])
        for place, layer in enumerate(layers):
            adapted = _Adapted(own, weights, place, is_swapped)
            try:
                adapted(weights[place])
            except KeyError as error:
                raise PosthocError(f"its '{module}' lacks the tensor {error}.") from error
            except ValueError as error:
                raise PosthocError(f"its '{module}' {error}. Is that its base?") from error
            parametrize.register_parametrization(layer, attribute, adapted, unsafe=True)
            cleanup.callback(parametrize.remove_parametrizations, layer, attribute, leave_parametrized=False)
