"""Random affine warps of images, and of clips as a whole (Karras et al. 2020, appendix B).

A warp is a matrix (N, 3, 3) from a place (x, y, 1) in the result to the place that it is read from. Places
are in pixels from the picture's centre.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from posthoc.seeding import Noise


class Distortion(NamedTuple):
    """How far each part of a random warp goes. 0 leaves it out."""

    zoom: float
    """The deviation in doublings; `unequal_zoom` likewise."""
    unequal_zoom: float
    rotation: float
    """The largest angle, in half turns."""
    shift: float
    """The deviation, as a share of each edge."""


def sometimes(amounts: Tensor, probability: float | Tensor, noise: Noise, name: str) -> Tensor:
    """`amounts` (N, ...) for each item with `probability`, and zeros for the others."""
    return amounts * (noise.uniform(f"{name} applies", *[1] * (amounts.ndim - 1)) < probability)


def _affine(*rows: Tensor) -> Tensor:
    """From the six entries of the first two rows, each (N,)."""
    zero = torch.zeros_like(rows[0])
    return torch.stack([*rows, zero, zero, zero + 1], 1).unflatten(1, (3, 3))


def scaling(x: Tensor, y: Tensor) -> Tensor:
    zero = torch.zeros_like(x)
    return _affine(x, zero, zero, zero, y, zero)


def rotation(angle: Tensor) -> Tensor:
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    return _affine(cos, -sin, zero, sin, cos, zero)


def translation(x: Tensor, y: Tensor) -> Tensor:
    zero = torch.zeros_like(x)
    return _affine(zero + 1, zero, x, zero, zero + 1, y)


def composed(*matrices: Tensor) -> Tensor:
    """Their product. Autocast would round a matrix product to 16 bits, and TF32 to 19."""
    return reduce(lambda left, right: (left[..., None] * right[:, None]).sum(2), matrices)


def random_warp(noise: Noise, probability: float | Tensor, amounts: Distortion, size: torch.Size) -> Tensor:
    """Zoom, rotation, unequal zoom, rotation and shift of a picture of `size`, each with `probability`."""
    # At least one of the two rotations then applies with `probability`.
    each_rotation = 1 - (1 - probability) ** 0.5

    def factor(name: str, deviation: float) -> Tensor:
        return sometimes(noise.normal(name) * deviation, probability, noise, name).exp2()

    def turn(name: str) -> Tensor:
        angle = (noise.uniform(name) * 2 - 1) * (math.pi * amounts.rotation)
        return rotation(sometimes(angle, each_rotation, noise, name))

    zoom, unequal = factor("zoom", amounts.zoom), factor("unequal zoom", amounts.unequal_zoom)
    shift = sometimes(noise.normal("shift", 2) * amounts.shift, probability, noise, "shift")
    return composed(
        scaling(zoom, zoom),
        turn("first rotation"),
        scaling(unequal, 1 / unequal),
        turn("second rotation"),
        translation(shift[:, 0] * size[-1], shift[:, 1] * size[-2]),
    )


def _neighbours(places: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels before and after each place, mirrored at the ends, and how far it lies toward the second."""
    last = max(length - 1, 1)
    mirrored = last - ((places + (length - 1) / 2).remainder(2 * last) - last).abs()
    before = mirrored.floor()
    return before.long().clamp(max=length - 1), (before.long() + 1).clamp(max=length - 1), mirrored - before


def warp(x: Tensor, matrix: Tensor) -> Tensor:
    """`x` (N, ..., H, W) read bilinearly through `matrix`, and mirrored beyond its edges.

    Unlike `grid_sample`, it has the second derivative that R1 needs, and a deterministic first one.
    """
    count, height, width = len(x), *x.shape[-2:]
    across = torch.arange(width, device=x.device) - (width - 1) / 2
    down = torch.arange(height, device=x.device)[:, None] - (height - 1) / 2
    entries = matrix[:, :2, :, None, None]
    places = entries[:, :, 0] * across + entries[:, :, 1] * down + entries[:, :, 2]
    left, right, rightward = _neighbours(places[:, 0], width)
    top, bottom, downward = _neighbours(places[:, 1], height)
    # With a row for each pixel, one index serves all its channels and frames.
    pixels = x.flatten(1, -3).permute(0, 2, 3, 1).flatten(0, 2).contiguous()
    first_rows = torch.arange(count, device=x.device)[:, None, None] * height

    def between(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
        return torch.lerp(start, end, share.reshape(-1, 1).to(x.dtype))

    def line(row: Tensor) -> Tensor:
        ends = [pixels.index_select(0, ((first_rows + row) * width + at).flatten()) for at in (left, right)]
        return between(ends[0], ends[1], rightward)

    read = between(line(top), line(bottom), downward)
    return read.view(count, height, width, -1).permute(0, 3, 1, 2).unflatten(1, x.shape[1:-2])
