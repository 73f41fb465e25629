"""Linear interpolation as a matrix product, which has a second derivative on every device."""

import torch
from torch import Tensor


def resample(x: Tensor, positions: Tensor, dim: int) -> Tensor:
    """`x` read along `dim` at fractional `positions`, with zeros beyond its ends.

    `positions` is (..., length); its leading dimensions are the first ones of `x`.
    """
    places = torch.arange(x.shape[dim], device=x.device)
    weights = (1 - (positions[..., None, :] - places[:, None]).abs()).clamp(min=0)
    lines = x.movedim(dim, -1)
    read = lines.flatten(positions.ndim - 1, -2) @ weights.to(x.dtype)
    return read.reshape(*lines.shape[:-1], -1).movedim(-1, dim)


def translate(x: Tensor, offsets: Tensor) -> Tensor:
    """Move (..., H, W) down and right by `offsets` (..., 2), in pixels."""
    for dim in (-2, -1):
        x = resample(x, torch.arange(x.shape[dim], device=x.device) - offsets[..., dim, None], dim)
    return x
