"""MP4 files of scikit-learn's handwritten digits, each gliding and bouncing inside a 32x32 frame.

    python -m benchmarks.data_sets.moving_digits FOLDER

Each digit has a subfolder, and so is a class.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

from posthoc import media

EDGE, DIGIT, FRAMES, FPS = 32, 16, 48, 12
SPEEDS = (1.0, 2.0)
"""In pixels a frame."""


def digits():
    """1,797 images (1, 16, 16) in [0, 1], and their labels."""
    bunch = load_digits()
    small = torch.tensor(bunch.images, dtype=torch.float32)[:, None] / 16
    large = F.interpolate(small, DIGIT, mode="bicubic")
    return ((large - 0.15) / 0.7).clamp(0, 1), torch.tensor(bunch.target)


def clip_of(digit, generator):
    """(1, T, H, W) in [0, 1]."""
    room = EDGE - DIGIT
    *start, turn, pace = torch.rand(4, generator=generator)
    angle, speed = 2 * torch.pi * turn, SPEEDS[0] + pace * (SPEEDS[1] - SPEEDS[0])
    straight = torch.stack(start) * room + torch.arange(FRAMES)[:, None] * speed * torch.stack(
        [angle.cos(), angle.sin()]
    )
    corners = room - (straight % (2 * room) - room).abs()
    across, down = ((torch.arange(EDGE) + 0.5 - corners[..., None]) * (2 / DIGIT) - 1).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), -1)
    return F.grid_sample(digit.expand(FRAMES, -1, -1, -1), grid, align_corners=False).transpose(0, 1)


def write_clips(folder, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for number, (digit, label) in enumerate(zip(*digits(), strict=True)):
        clip = clip_of(digit, generator)
        media.save_video_grid(clip[None], folder / f"{label}/{number:04d}.mp4", FPS, value_range=(0, 1))


if __name__ == "__main__":
    write_clips(Path(sys.argv[1]))
