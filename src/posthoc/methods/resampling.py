"""Interpolation and filtering as matrix products, which have a second derivative on every device."""

import math

import numpy as np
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


def lowpass(taps: int, cutoff: float, transition: float) -> Tensor:
    """A sinc under a Kaiser window, which sums to 1. The frequencies are in cycles a sample."""
    # Kaiser's (1974) formulas for the attenuation in dB that these taps reach, and the window that gives it.
    attenuation = 2.285 * (taps - 1) * 2 * math.pi * transition + 7.95
    excess = max(attenuation - 21, 0)
    beta = 0.1102 * (attenuation - 8.7) if attenuation > 50 else 0.5842 * excess**0.4 + 0.07886 * excess
    weights = np.sinc(2 * cutoff * (np.arange(taps) - (taps - 1) / 2)) * np.kaiser(taps, beta)
    return torch.tensor(weights / weights.sum(), dtype=torch.float32)


def fir(
    x: Tensor, taps: Tensor, dim: int, up: int = 1, down: int = 1, padding: tuple[int, int] = (0, 0)
) -> Tensor:
    """Along `dim`: `up` - 1 zeros after each sample, `padding`, the filter, and every `down`-th output.

    A negative padding removes samples. The result has the memory layout of `x`.
    """
    length, (before, after) = x.shape[dim], padding
    starts = torch.arange(0, length * up + before + after - len(taps) + 1, down, device=x.device)
    tap = torch.arange(length, device=x.device) * up + before - starts[:, None]
    nearest = tap.clamp(0, len(taps) - 1)
    matrix = (taps[nearest] * (tap == nearest) * up).to(x.dtype)
    # In the order in which they lie in memory, the dimensions merge without a copy.
    order = sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)
    stored, place = x.permute(order), order.index(dim % x.ndim)
    outer, inner = stored.shape[:place], stored.shape[place + 1 :]
    if math.prod(inner) == 1:
        filtered = stored.reshape(-1, length) @ matrix.T
    else:
        filtered = matrix @ stored.reshape(-1, length, math.prod(inner))
    return filtered.reshape(*outer, -1, *inner).movedim(list(range(x.ndim)), order)


def crop(x: Tensor, dim: int, length: int) -> Tensor:
    """The middle `length` samples along `dim`."""
    spare = x.shape[dim] - length
    return x.narrow(dim, spare // 2, length) if spare else x  # Even a whole slice copies its gradient.


def extend(x: Tensor, dim: int, length: int) -> Tensor:
    """`x` in the middle of `length` samples along `dim`, with its first and last repeated outward."""
    places = torch.arange(length, device=x.device) - (length - x.shape[dim]) // 2
    return x.index_select(dim, places.clamp(0, x.shape[dim] - 1))
