"""A source picture as input channels of another size."""

import torch.nn.functional as F
from torch import Tensor


def fold(source: tuple[int, ...], size: tuple[int, ...]) -> int:
    """The side of the square of a source's pixels that one position holds: 1 unless the source is larger."""
    return max(-(-own // side) for own, side in zip(source, size, strict=True))


def as_channels(source: Tensor, size: tuple[int, ...]) -> Tensor:
    """(N, C, h, w) as (N, C * fold^2, *size): enlarged, or if larger, folded to keep every pixel."""
    side = fold(tuple(source.shape[2:]), size)
    if source.shape[2:] != (whole := (side * size[0], side * size[1])):
        source = F.interpolate(source, whole, mode="bicubic")
    return F.pixel_unshuffle(source, side)
