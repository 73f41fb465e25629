"""Temporally filtered noise (Brooks et al. 2022): smooth signals without a beginning or an end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from posthoc.seeding import Noise

_BLOCK = 64


def filtered_noise(noise: Noise, frames: range, windows: Sequence[int], channels: int) -> Tensor:
    """(N, frames, len(windows) * channels) of unit variance.

    Each window, in frames, smooths white noise of its own. That noise is a function of the frame's
    number, so a frame gets the same values in whichever range it is asked for.
    """
    parts = []
    for number, window in enumerate(windows):
        first, skipped = divmod(frames.start, _BLOCK)
        length = len(frames) + window - 1
        blocks = range(first, first + (skipped + length - 1) // _BLOCK + 1)
        white = torch.cat([noise.normal(f"motion {number} {block}", _BLOCK, channels) for block in blocks], 1)
        taps = torch.hann_window(window + 2, periodic=False, device=white.device)[1:-1]
        stretches = white[:, skipped : skipped + length].unfold(1, window, 1)
        # Not a matrix product, which autocast would round to 16 bits.
        parts.append((stretches * (taps / taps.norm())).sum(-1))
    return torch.cat(parts, -1)
