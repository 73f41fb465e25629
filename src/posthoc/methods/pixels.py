"""Between 8-bit pixels and the range [-1, 1] that networks use."""

import torch
from torch import Tensor


def from_pixels(pixels: Tensor) -> Tensor:
    return pixels.float() / 127.5 - 1


def to_pixels(x: Tensor) -> Tensor:
    return (x.float() * 127.5 + 128).clamp(0, 255).to(torch.uint8).contiguous()
