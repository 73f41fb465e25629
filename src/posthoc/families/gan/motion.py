"""Temporally filtered noise (Brooks et al. 2022): smooth signals without a beginning or an end."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.methods.resampling import lowpass
from posthoc.seeding import Noise


def white_noise(noise: Noise, name: str, frames: range, channels: int, block: int) -> Tensor:
    """(N, frames, channels). A frame gets the same values in whichever range it is asked for.

    They are drawn `block` frames at a time, and change with that number.
    """
    first, skipped = divmod(frames.start, block)
    numbers = range(first, (frames.stop - 1) // block + 1)
    white = torch.cat([noise.normal(f"{name} {number}", block, channels) for number in numbers], 1)
    return white[:, skipped : skipped + len(frames)]


def filtered_noise(noise: Noise, frames: range, windows: Sequence[int], channels: int) -> Tensor:
    """(N, frames, len(windows) * channels) of unit variance. Each window smooths white noise of its own."""
    parts = []
    for number, window in enumerate(windows):
        reached = range(frames.start, frames.stop + window - 1)
        white = white_noise(noise, f"motion {number}", reached, channels, block=64)
        taps = torch.hann_window(window + 2, periodic=False, device=white.device)[1:-1]
        # Not a matrix product, which autocast would round to 16 bits.
        parts.append((white.unfold(1, window, 1) * (taps / taps.norm())).sum(-1))
    return torch.cat(parts, -1)


def filter_bank(count: int, shortest: int, longest: int) -> Tensor:
    """(count, longest): low-pass filters that keep white noise's variance, with zeros in front."""
    rows = []
    for length in np.geomspace(shortest, longest, count).round(6):
        taps = lowpass(math.ceil(length), cutoff=1 / length, transition=6 / length)
        rows.append(F.pad(taps / taps.norm(), (longest - len(taps), 0)))
    return torch.stack(rows)
