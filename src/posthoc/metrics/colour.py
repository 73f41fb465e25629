"""Colour similarity over time (Brooks et al. 2022): how much of a clip's first palette is left."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.metrics.features.extractor import with_channels

LEVELS = 20
"""For each of three channels, which gives 8,000 bins."""


def _bins(clips: Tensor) -> Tensor:
    """Each pixel's bin, as (N, T, pixels)."""
    # round(19 x / 255) in whole numbers. No byte lies halfway between two levels.
    levels = (with_channels(clips, 3).flatten(3).short() * (2 * (LEVELS - 1)) + 255) // 510
    red, green, blue = levels.unbind(1)
    return (red * LEVELS + green) * LEVELS + blue


def _counts(places: Tensor, size: int) -> Tensor:
    return places.new_zeros(len(places), size).scatter_add_(1, places, torch.ones_like(places))


def colour_similarity(clips: Tensor | Iterable[Tensor]) -> Tensor:
    """(N, T): the intersection of each frame's colour histogram with the first frame's, from 0 to 1.

    `clips` is uint8 (N, C, T, H, W), or such segments that follow each other in time, held one at a time.
    """
    columns: list[Tensor] = []
    for segment in [clips] if isinstance(clips, Tensor) else clips:
        if segment.dtype != torch.uint8 or segment.ndim != 5:
            raise PosthocError(f"clips are uint8 (N, C, T, H, W), not {segment.dtype} {(*segment.shape,)}.")
        for frame in _bins(segment).unbind(1):
            bins, pixels = frame.long(), frame.shape[1]
            if not columns:
                # Only the first frame's bins count. They are numbered from 1, and all others share 0.
                filled = _counts(bins, LEVELS**3) > 0
                numbers, size = filled.cumsum(1) * filled, 1 + min(pixels, LEVELS**3)
                first = _counts(numbers.gather(1, bins), size)
            columns.append(_counts(numbers.gather(1, bins), size).minimum(first).sum(1) / pixels)
    return torch.stack(columns, 1)


def compare_curves(generated: Tensor, real: Tensor | None) -> dict[str, Any]:
    """Plain values from both sides' `colour_similarity`. The gaps are means over the lags from 1."""
    curves = {"generated": _curve(generated), "real": None if real is None else _curve(real)}
    gap = excess = None
    if real is not None:
        difference = (generated.double().mean(0) - real.double().mean(0))[1:]
        gap, excess = float(difference.abs().mean()), float(difference.mean())
    return {"lags": generated.shape[1] - 1, "gap": gap, "excess": excess, **curves}


def _curve(rows: Tensor) -> dict[str, Any]:
    deviation, mean = torch.std_mean(rows.double(), 0, correction=0)
    return {"clips": len(rows), "mean": mean.tolist(), "deviation": deviation.tolist()}
