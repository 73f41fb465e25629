"""Which tensors of an adapter multiply each other, and which adapters have no mean of their own kind."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from posthoc.storage.text import config_in
from posthoc.weights.layout import FLOATS, Entry

ADAPTER_CONFIG = "adapter_config.json"

# peft's types whose effect is a product that is factored again, or is linear in the saved tensors.
_PRODUCTS = {"LORA", "ADALORA", "HIRA", "LOKR"}
_LINEAR = {"IA3", "BEFT", "FOURIERFT", "WAVEFT", "C3A", "SHIRA", "PACA", "MISS", "TRAINABLE_TOKENS"}
# These train ordinary weights or embeddings, which are averaged like those of any network.
_ORDINARY = {"LN_TUNING", "PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE"}

_UP = {"A": "B", "a": "b", "down": "up"}
_DOWN = re.compile(
    r"(?P<module>|.*[._:])(?P<stem>(?:lora|hira)_(?:embedding_)?|lora\d*\.|lora_linear_layer\.|lora_layer\.)"
    r"(?P<factor>A|a|down)(?P<tail>|\..+)"
)
_KRON = re.compile(r"(|.*[.:])lokr_w1(?:_a)?(|\..+)")
_MAGNITUDE = re.compile(r"dora_scale|lora_magnitude_vector|\.magnitude$")
_DIFFERENCES = (".diff", ".diff_b", ".w_norm", ".b_norm", ".lora_B.bias", ".lora_up.bias")
_CHANGES_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga")
_MIDDLES = ("lora_E", "lora_diag", "lora_mid")  # AdaLoRA's and KaSA's diagonals, LoCon's Tucker core
# What may lie beside the factors without depending on their basis.
_HARMLESS = re.compile(
    r"(base_layer|linear|weight|bias|alpha|lora_alpha|ranknum|dora_scale|lora_magnitude_vector|magnitude"
    r"|diff|diff_b|w_norm|b_norm|on_input)(\..*)?|(.*\.)?bias"
)
_KOHYA_MODULE = re.compile(r"(lora_(unet|te\d?|transformer|prior)|lycoris)_[^.]*\.")
_ADAPTER_PART = re.compile(
    r"(?<![a-z])((lora|hira)_(embedding_)?([ABE]|[ab]|down|up|mid)(?![a-z])|(hada|lokr|b?oft|psoft|p?vera|hra|deft"
    r"|frod|adamss|lily|peanut|osf|(de|g|gra|rand|tiny|uni|vb)lora)_\w+|road_theta|poly_router|shadow_update_\w+)"
)
_LORA_WORD = re.compile(r"(?i)(?<![a-z])lora(?![a-z])")


class LoraPair(NamedTuple):
    down: str  # A, (rank, inputs, ...)
    up: str  # B, (outputs, rank, ...)
    alpha: str | None  # kohya scales BA by alpha / rank
    middle: str | None = None  # between the two: a diagonal, or a convolution of (rank, rank, ...)


class KronPair(NamedTuple):
    """LoKr's two factors. Each is whole, or the product of its `a` and `b`, perhaps through a Tucker core."""

    w1: str | None
    w1_a: str | None
    w1_b: str | None
    w2: str | None
    w2_a: str | None
    w2_b: str | None
    t2: str | None
    alpha: str | None  # It scales the product only if a factor has a rank.

    @property
    def first(self) -> list[str]:
        return list(filter(None, self[:3]))

    @property
    def second(self) -> list[str]:
        return list(filter(None, self[3:7]))

    @property
    def up(self) -> str:
        """A tensor that the effect is linear in, as it is in LoRA's B."""
        return self.first[0]


Pair = LoraPair | KronPair


@dataclass
class Adapter:
    pairs: list[Pair] = field(default_factory=list)
    resizable: bool = False  # whether its loader takes it at another rank
    unknown: str | None = None  # what keeps it from being averaged by its effect
    scaled: list[str] = field(default_factory=list)  # the tensors that a strength multiplies, if one can


def _rank(entries: Mapping[str, Entry], down: str, up: str) -> int | None:
    """The rank, if `up @ down` makes sense."""
    first, second = entries[down], entries[up]
    are_floats = {first.dtype, second.dtype} <= {*FLOATS, "float64"}
    are_matrices = min(len(first.shape), len(second.shape)) >= 2
    fit = are_floats and are_matrices and math.prod(second.shape[1:]) == first.shape[0]
    return first.shape[0] if fit else None


def _is_middle(entry: Entry, rank: int, down: Entry) -> bool:
    diagonal = entry.numel == rank and len(entry.shape) <= 2
    return diagonal or (entry.shape[:2] == (rank, rank) and math.prod(down.shape[2:]) == 1)


def _pair(entries: Mapping[str, Entry], match: re.Match[str]) -> LoraPair | None:
    module, stem, factor, tail = match.groups()
    down, up = match[0], f"{module}{stem}{_UP[factor]}{tail}"
    if up not in entries:
        return None
    middles = [f"{module}{part}{end}" for part in _MIDDLES for end in (tail, tail.removesuffix(".weight"))]
    middle = next((name for name in middles if name in entries), None)
    rank, swapped = _rank(entries, down, up), _rank(entries, up, down)
    # MLX and many loops multiply x @ A @ B. In a square layer either order fits, and the rank is the smaller.
    if swapped and not (tail or middle) and stem == "lora_" and (rank is None or swapped < rank):
        down, up, rank = up, down, swapped
    if rank is None or (middle and not _is_middle(entries[middle], rank, entries[down])):
        return None
    alpha = next((name for name in (f"{module}alpha", f"{module}{stem}alpha") if name in entries), None)
    is_scalar = alpha is not None and alpha.endswith((".alpha", ":alpha")) and entries[alpha].numel == 1
    return LoraPair(down, up, alpha if is_scalar else None, middle)


def _is_factor(shapes: list[tuple[int, ...]]) -> bool:
    """Whether these are the shapes of a whole LoKr factor, or of tensors that multiply to one."""
    match shapes:
        case [(_, _, *_)]:
            return True
        case [(_, rank), (same, _, *_)]:
            return rank == same > 0
        case [(rank, _), (same, _), (rows, columns, *_)]:
            return rank == same == rows == columns > 0
    return False


def _kron_pair(entries: Mapping[str, Entry], match: re.Match[str]) -> KronPair | None:
    module, tail = match.groups()
    names = [f"{module}lokr_{part}{tail}" for part in KronPair._fields[:-1]]
    w1, w1_a, w1_b, w2, w2_a, w2_b, t2 = (name if name in entries else None for name in names)
    alpha = f"{module}alpha"
    has_scale = bool(w1_a or w2_a) and alpha in entries and entries[alpha].numel == 1
    pair = KronPair(w1, w1_a, w1_b, w2, w2_a, w2_b, t2, alpha if has_scale else None)
    for whole, factor in ((w1, pair.first), (w2, pair.second)):
        are_floats = {entries[name].dtype for name in factor} <= {*FLOATS, "float64"}
        if not are_floats or bool(whole) != (len(factor) == 1):
            return None
        if not _is_factor([entries[name].shape for name in factor]):
            return None
    return pair


def _scaled(entries: Mapping[str, Entry], pairs: list[Pair], configs: list[dict[str, Any]]) -> list[str]:
    """None where a magnitude undoes the scale, as in DoRA, or where the base was changed to fit the start."""
    changes_base = any(_CHANGES_BASE.match(str(config.get("init_lora_weights"))) for config in configs)
    if changes_base or any(_MAGNITUDE.search(name) for name in entries):
        return []
    factors = [pair.up for pair in pairs] + [name for name in entries if "hada_w1_a" in name]
    return factors + [name for name in entries if factors and name.endswith(_DIFFERENCES)]


def _unknown_tensors(
    entries: Mapping[str, Entry], ranks: dict[str, int], known: set[str | None]
) -> Iterator[str]:
    """Tensors that belong to an adapter in a way that is not known. `ranks` has each adapted module's."""
    named_lora, total = [], sum(entry.numel for entry in entries.values())
    for name in (name for name in entries if name not in known):
        own = name.rpartition(":")[2]
        kohya = _KOHYA_MODULE.match(own)
        prefixes = (name[: dot.end()] for dot in re.finditer(r"\.", name))
        module = next((prefix for prefix in prefixes if prefix in ranks), None)
        rest = own[kohya.end() :] if kohya else None
        if module:
            rest = name[len(module) :]
        if name.endswith(".bias") or (rest is not None and _HARMLESS.fullmatch(rest)):
            continue
        shares_rank = module is not None and ranks[module] in entries[name].shape
        if kohya or shares_rank or _ADAPTER_PART.search(own) or (rest and _LORA_WORD.search(rest)):
            yield name
        elif _LORA_WORD.search(own):
            named_lora.append(name)
    # Some whole networks, such as RWKV, call a small part of themselves lora.
    if sum(entries[name].numel for name in named_lora) > total / 2:
        yield named_lora[0]


def _unknown_setting(config: dict[str, Any], ranks: Iterable[int]) -> str | None:
    kind = str(config.get("peft_type") or "LORA")
    if kind not in _PRODUCTS | _LINEAR | _ORDINARY:
        return f"a peft adapter of the type {kind}"
    if setting := next((name for name in ("use_bdlora", "arrow_config") if config.get(name)), None):
        return f"a LoRA with {setting}"
    if config.get("target_parameters") and any(rank != config.get("r") for rank in ranks):
        return "a LoRA whose target_parameters stack several experts' factors"
    return None


def find_adapter(entries: Mapping[str, Entry], folders: Iterable[Path] = ()) -> Adapter:
    """The adapter among these tensors, if any. `folders` may hold its `adapter_config.json`."""
    loras, ranks = [], {}
    for match in filter(None, map(_DOWN.fullmatch, entries)):
        if pair := _pair(entries, match):
            loras.append(pair)
            module = match["module"] + (match["stem"] if match["module"].endswith("_") else "")
            ranks[module] = entries[pair.down].shape[0]
    krons = [_kron_pair(entries, match) for match in filter(None, map(_KRON.fullmatch, entries))]
    pairs: list[Pair] = [*loras, *filter(None, krons)]
    configs = [config_in(folder, ADAPTER_CONFIG) for folder in sorted(set(folders))]
    scaled = _scaled(entries, pairs, configs)
    unknown = next(filter(None, (_unknown_setting(config, ranks.values()) for config in configs)), None)
    unknown_tensor = next(_unknown_tensors(entries, ranks, {name for pair in pairs for name in pair}), None)
    if unknown or unknown_tensor:
        return Adapter(unknown=unknown or f"an adapter with the tensor '{unknown_tensor}'", scaled=scaled)
    resizable = not krons and not any(pair.middle or "hira_" in pair.down for pair in loras)
    return Adapter([pair for pair in pairs if entries[pair.up].numel], resizable, scaled=scaled)
