"""LoRAs under the names of kohya's sd-scripts, ai-toolkit, OneTrainer, diffusers and peft."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posthoc.ema.summing.lora import through_middle
from posthoc.errors import PosthocError
from posthoc.families.pipelines.original_names import layers_of, original_layers, swaps_halves
from posthoc.weights.adapters import LoraPair, find_adapter
from posthoc.weights.layout import Entry
from posthoc.weights.tensors import dtype_name

_NETWORK_PREFIXES = (
    *("", "lora_unet_", "lora_transformer_", "lycoris_"),
    *("unet_", "transformer_", "diffusion_model_", "base_model_model_"),
)
_ENCODER_PREFIX = re.compile(r"(?:lora_te|text_encoder)(?:1|_?([23]))?_")


class Change(NamedTuple):
    """A layer's weight changes by `up @ down`."""

    down: Tensor
    up: Tensor


Changes = dict[str, Change]


def _flat(name: str) -> str:
    """As kohya writes it, and without the levels that only some versions of the libraries have."""
    name = re.sub(r"processor_|text_model_", "", name.replace(".", "_"))
    return re.sub(r"to_out$", "to_out_0", name)


def read_lora(tensors: Mapping[str, Tensor], network: str, scale: float = 1.0) -> dict[str, Changes]:
    """For each part of a pipeline, the changes by flattened name. `network` is the denoiser's part."""
    entries = {name: Entry(b"", 0, dtype_name(t.dtype), tuple(t.shape)) for name, t in tensors.items()}
    pairs = [pair for pair in find_adapter(entries).pairs if isinstance(pair, LoraPair)]
    if others := tensors.keys() - {name for pair in pairs for name in pair}:
        raise PosthocError(
            f"this adapter is not a plain LoRA: it has the tensor '{min(others)}'. "
            "DoRA, LoHa, LoKr and their kin cannot be applied to a pipeline."
        )
    parts: dict[str, Changes] = {}
    for pair in pairs:
        down, up = tensors[pair.down].float(), tensors[pair.up].float().flatten(1)
        down = through_middle(down, tensors[pair.middle]).float() if pair.middle else down
        strength = scale * (float(tensors[pair.alpha]) / len(down) if pair.alpha else 1)
        name, part = _flat(re.sub(r"[._]lora[._].*", "", pair.down)), network
        if encoder := _ENCODER_PREFIX.match(name):
            name, part = name[encoder.end() :], "text_encoder" + (f"_{encoder[1]}" if encoder[1] else "")
        parts.setdefault(part, {})[name] = Change(down, up * strength)
    return parts


def _placed(network: nn.Module, changes: Changes, what: str) -> Iterator[tuple[nn.Module, Change]]:
    layers = layers_of(network)
    own = {_flat(name): [name] for name in layers}
    originals = {_flat(name): parts for name, parts in original_layers(network).items()}
    for name, (down, up) in changes.items():
        stems = (name.removeprefix(prefix) for prefix in _NETWORK_PREFIXES)
        if not (stem := next((stem for stem in stems if stem in own or stem in originals), None)):
            raise PosthocError(f"the LoRA changes '{name}', which {what} lacks. Is that its base?")
        parts = own.get(stem) or originals[stem]
        weights = [layers[part].weight for part in parts]
        rows = [len(weight) for weight in weights]
        if (len(up), down[0].numel()) != (sum(rows), weights[0][0].numel()):
            raise PosthocError(
                f"the LoRA's '{name}' maps {down[0].numel()} values to {len(up)}, and that of {what} "
                f"{weights[0][0].numel()} to {sum(rows)}. Is that its base?"
            )
        if stem not in own and swaps_halves(network, parts[0]):
            up = up.roll(len(up) // 2, dims=0)
        down = down.reshape(len(down), *weights[0].shape[1:]).to(weights[0].device)
        for part, own_rows in zip(parts, up.to(down.device).split(rows), strict=True):
            yield layers[part], Change(down, own_rows)


def _add_change(change: Change, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    x = inputs[0].float()
    if isinstance(layer, nn.Conv2d):
        inner = F.conv2d(x, change.down, None, layer.stride, layer.padding, layer.dilation)
        return (output + F.conv2d(inner, change.up[..., None, None])).to(output.dtype)
    return (output + F.linear(F.linear(x, change.down), change.up)).to(output.dtype)


@contextmanager
def applied(network: nn.Module, changes: Changes, what: str) -> Iterator[None]:
    """The weights stay as they are: 16-bit ones would round a small change away, and never be restored."""
    with ExitStack() as stack:
        for layer, change in _placed(network, changes, what):
            stack.enter_context(layer.register_forward_hook(partial(_add_change, change)))
        yield


def kohya_factors(network: nn.Module, factors: Mapping[str, Tensor], original: bool) -> dict[str, Tensor]:
    """From peft's names. kohya keeps diffusers' for Stable Diffusion 1 and 2, and else the `original`."""
    layers, tensors = layers_of(network), {}
    for name, parts in (original_layers(network) if original else {name: [name] for name in layers}).items():
        if not (adapted := [part for part in parts if f"{part}.lora_A.weight" in factors]):
            continue
        like = factors[f"{adapted[0]}.lora_A.weight"]
        downs = [factors.get(f"{part}.lora_A.weight", torch.zeros_like(like)) for part in parts]
        ups = [
            factors.get(f"{part}.lora_B.weight", like.new_zeros(len(layers[part].weight), len(like)))
            for part in parts
        ]
        # A fused layer gets its parts' factors side by side, as kohya's split_qkv stores them.
        down, up = torch.cat(downs), torch.block_diag(*ups) if len(parts) > 1 else ups[0]
        if swaps_halves(network, parts[0]):
            up = up.roll(len(up) // 2, dims=0)
        key = f"lora_unet_{name.replace('.', '_')}"
        tensors[f"{key}.lora_down.weight"], tensors[f"{key}.lora_up.weight"] = down, up
        tensors[f"{key}.alpha"] = torch.tensor(float(len(down)))
    return tensors
