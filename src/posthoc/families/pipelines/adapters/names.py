"""From the names that trainers give to layers, to the layers of a pipeline."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from posthoc.ema.summing.lora import through_middle
from posthoc.errors import PosthocError
from posthoc.families.pipelines.adapters.files import AdapterFile
from posthoc.families.pipelines.adapters.original_names import original_layers, swaps_halves, weighted
from posthoc.weights.adapters import LoraPair, find_adapter

_NETWORK_PREFIXES = (
    *("", "lora_unet_", "lora_transformer_", "lycoris_"),
    *("unet_", "transformer_", "diffusion_model_", "base_model_model_"),
)
_ENCODER_PREFIX = re.compile(
    r"text_encoders_(?P<comfy>clip_[lhg]|t5xxl)_transformer_|(?:lora_te|text_encoder)_?(?P<number>\d?)_"
)

_EXPERT_PREFIX = re.compile(r"diffusion_model_transformer_([12])_")
"""ai-toolkit's, where one file holds both of Wan 2.2's experts."""


class Factors(NamedTuple):
    """A layer's weight changes by `up @ down`."""

    down: Tensor
    up: Tensor

    @property
    def squared_norm(self) -> float:
        down, up = self.down.flatten(1).float(), self.up.flatten(1).float()
        return float(((up.T @ up) * (down @ down.T)).sum())


class Place(NamedTuple):
    part: str
    layers: list[str]
    """Several, where the trainer's network fuses them: the rows of one follow those of the other."""
    is_original: bool


def lora_pairs(file: AdapterFile) -> list[LoraPair]:
    pairs = find_adapter({name: file.stored.entries[name] for name in file.tensors}).pairs
    return [pair for pair in pairs if isinstance(pair, LoraPair)]


def _module(pair: LoraPair) -> str:
    return re.sub(r"[._]lora[._].*", "", pair.down)


def _scale(file: AdapterFile, pair: LoraPair) -> float:
    """alpha / rank, from a tensor beside the factors or from peft's settings."""
    rank = len(file.tensors[pair.down])
    if pair.alpha:
        return float(file.tensors[pair.alpha]) / rank
    part = pair.down.partition(".")[0]
    settings = {key.removeprefix(f"{part}."): value for key, value in file.settings.items()}
    alpha = settings.get("lora_alpha") or rank
    for pattern, own_alpha in (settings.get("alpha_pattern") or {}).items():
        if f".{_module(pair)}".endswith(f".{pattern.lstrip('^')}"):
            alpha = own_alpha
    return float(alpha / (rank**0.5 if settings.get("use_rslora") else rank))


def lora_factors(file: AdapterFile) -> dict[str, Factors]:
    """In float32 and with their scale built in, by the trainer's name for the layer."""
    factors = {}
    for pair in lora_pairs(file):
        down, up = file.tensors[pair.down].float(), file.tensors[pair.up].float().flatten(1)
        if pair.middle:
            down = through_middle(down, file.tensors[pair.middle]).float()
        factors[_module(pair)] = Factors(down, up * _scale(file, pair))
    return factors


def _flat(name: str) -> str:
    """As kohya writes it, and without the levels that only some versions of the libraries have."""
    name = re.sub(r"processor_|text_model_", "", name.replace(".", "_"))
    return re.sub(r"to_out$", "to_out_0", name)


def encoder_part(parts: Mapping[str, Any], name: str) -> str:
    """The pipeline's name for the text encoder that a trainer calls by a number or by its kind."""
    t5 = [part for part, encoder in parts.items() if "T5" in type(encoder).__name__]
    if t5 and name in ("3", "t5", "t5xxl"):  # kohya calls T5 the third in Flux too.
        return t5[0]
    number = {"clip_l": "1", "clip_h": "1", "clip_g": "2"}.get(name, name)
    return "text_encoder" if number in ("", "1") else f"text_encoder_{number}"


class Layers:
    """Those of a pipeline's `parts`. Names that do not say otherwise belong to the part `network`."""

    def __init__(self, parts: Mapping[str, nn.Module], network: str) -> None:
        self._parts, self._network = parts, network
        self._places: dict[str, dict[str, Place]] = {}
        for part, module in parts.items():
            originals = original_layers(module).items()
            self._places[part] = {_flat(name): Place(part, layers, True) for name, layers in originals}
            self._places[part] |= {_flat(name): Place(part, [name], False) for name in weighted(module)}

    def find(self, name: str) -> Place:
        flat, part = _flat(name), self._network
        if encoder := _ENCODER_PREFIX.match(flat):
            flat, part = (
                flat[encoder.end() :],
                encoder_part(self._parts, encoder["comfy"] or encoder["number"]),
            )
        elif expert := _EXPERT_PREFIX.match(flat):
            flat, part = flat[expert.end() :], f"transformer_{expert[1]}".removesuffix("_1")
        if part not in self._parts:
            raise PosthocError(f"it changes a {part}, which the pipeline lacks. Is that its base?")
        for prefix in _NETWORK_PREFIXES:
            if place := self._places[part].get(flat.removeprefix(prefix)):
                return place
        raise PosthocError(f"it changes '{name}', which the {part} lacks. Is that its base?")

    def split(self, name: str, factors: Factors) -> Iterator[tuple[str, str, Factors]]:
        """The part, the layer and its factors, for each layer that the trainer's `name` stands for."""
        (part, layers, is_original), (down, up) = self.find(name), factors
        network = self._parts[part]
        weights = [network.get_parameter(f"{layer}.weight") for layer in layers]
        inputs, rows = weights[0].shape[1:], [len(weight) for weight in weights]
        if (len(up), down[0].numel()) != (sum(rows), inputs.numel()):
            raise PosthocError(
                f"its '{name}' maps {down[0].numel()} values to {len(up)}, and that of the {part} "
                f"{inputs.numel()} to {sum(rows)}. Is that its base?"
            )
        if is_original and swaps_halves(network, layers[0]):
            up = up.roll(len(up) // 2, dims=0)
        down, up = down.reshape(len(down), *inputs), up.reshape(*up.shape, *[1] * (len(inputs) - 1))
        for layer, own_rows in zip(layers, up.split(rows), strict=True):
            yield part, layer, Factors(down, own_rows)
