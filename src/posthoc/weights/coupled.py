"""Tensors outside adapters that mean something only together: spectral norms, and codes with their scales."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from posthoc.weights.layout import FLOATS, Entry, Files, sample

# The endings of the weight, u and v: torch's hook, SAGAN's class, torch's parametrization.
_SPECTRAL_NAMES = (("_orig", "_u", "_v"), ("_bar", "_u", "_v"), (".original", ".0._u", ".0._v"))
_SCALE = re.compile(r"(?i)scale|absmax|\bSCB\b")
_CODES = ("int8", "uint8", "int32")


class SpectralNorm(NamedTuple):
    """The layer uses weight / (u . weight v), where u and v estimate its first singular vectors."""

    weight: str
    u: str
    v: str


def find_spectral_norms(entries: Mapping[str, Entry]) -> list[SpectralNorm]:
    found = []
    for name, entry in entries.items():
        for ending, *vectors in _SPECTRAL_NAMES:
            if not name.endswith(ending) or entry.dtype not in (*FLOATS, "float64"):
                continue
            u, v = (name.removesuffix(ending) + vector for vector in vectors)
            if u in entries and v in entries:
                fits = entries[u].numel in entry.shape and entries[u].numel * entries[v].numel == entry.numel
                found += [SpectralNorm(name, u, v)] if fits and entry.numel else []
    return found


def _codes(entries: Mapping[str, Entry]) -> list[str]:
    """Quantised weights, and the positions of a sparse adapter's values."""
    scaled = {name.rpartition(".")[0].removesuffix(".weight") for name in entries if _SCALE.search(name)}
    codes = []
    for name, entry in entries.items():
        module, _, own = name.rpartition(".")
        has_scale = entry.dtype in _CODES and entry.numel > 1 and module.removesuffix(".weight") in scaled
        if entry.dtype.startswith("float8") or has_scale or own in ("shira_indices", "paca_indices"):
            codes.append(name)
    return codes


def changing_codes(checkpoints: Sequence[Mapping[str, Entry]]) -> str | None:
    """The name of a tensor of codes that differs between checkpoints. A frozen quantised base has none."""
    with Files() as files:
        for name in _codes(checkpoints[-1]):
            latest = sample(checkpoints[-1][name], files)
            if any(sample(entries[name], files) != latest for entries in checkpoints[:-1]):
                return name
    return None
