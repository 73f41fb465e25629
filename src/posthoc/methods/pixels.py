"""Between 8-bit pixels and the range [-1, 1] that networks use."""

import torch
from torch import Tensor

from posthoc.errors import PosthocError


class NotFinite(PosthocError):
    """A model's weights, or what it computed from them, hold NaN or infinity."""


def check_finite(output: Tensor) -> None:
    # An exported program cannot branch on its values.
    if not torch.compiler.is_exporting() and not output.isfinite().all():
        raise NotFinite(
            "the model's output holds NaN or infinity. If it ran in 16 bits, try the precision fp32; "
            "otherwise its weights have diverged."
        )


def from_pixels(pixels: Tensor) -> Tensor:
    return pixels.float() / 127.5 - 1


def to_pixels(x: Tensor) -> Tensor:
    check_finite(x)
    return (x.float() * 127.5 + 128).clamp(0, 255).to(torch.uint8).contiguous()
