"""Adaptive discriminator augmentation (Karras et al. 2020): its warps and colours, and their probability."""

import math
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from posthoc.devices import autocast
from posthoc.methods.warping import (
    Distortion,
    composed,
    random_warp,
    rotation,
    scaling,
    sometimes,
    translation,
    warp,
)
from posthoc.schema import PositiveCount, Section
from posthoc.seeding import Noise

# The paper's amounts (appendix B). Contrast and saturation are deviations in doublings.
_WHOLE_SHIFT = 0.125
_DISTORTION = Distortion(zoom=0.2, unequal_zoom=0.2, rotation=1, shift=0.125)
_BRIGHTNESS, _CONTRAST, _SATURATION = 0.2, 0.5, 1.0
_STEPS_BETWEEN_CHANGES = 4


class AdaptiveConfig(Section):
    target: float = Field(0.6, ge=-1, le=1)
    """The probability rises while the mean sign of the real logits is above this, and else falls."""
    start: float = Field(0, ge=0, le=1)
    limit: float = Field(0.5, ge=0, le=1)
    ramp: PositiveCount = 256_000
    """The samples that it would need to move from 0 to 1."""
    geometry: bool = True
    """Flips, quarter turns, shifts, zooms and rotations."""
    color: bool = True
    """Brightness, contrast, inverted luma, hue and saturation."""


def _switched(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    return value


Adaptive = Annotated[AdaptiveConfig | None, BeforeValidator(_switched)]
"""`true` stands for the defaults."""


def augment_adaptively(x: Tensor, noise: Noise, probability: Tensor, config: AdaptiveConfig) -> Tensor:
    """`x` is (N, C, H, W) or (N, C, T, H, W) in [-1, 1]. Each part applies to an item with `probability`."""
    noise, x = noise.fork("adaptive"), x.to(torch.promote_types(x.dtype, torch.float32))
    if config.geometry:
        distortion = random_warp(noise, probability, _DISTORTION, x.shape)
        x = warp(x, composed(_pixel_moves(noise, probability, x.shape), distortion))
    return _recolor(x, noise, probability) if config.color else x


def _pixel_moves(noise: Noise, probability: Tensor, size: torch.Size) -> Tensor:
    """A flip, quarter turns and a shift by whole pixels."""
    flip = sometimes(noise.integers("flip", 2).float(), probability, noise, "flip")
    turns = sometimes(noise.integers("turns", 4).float(), probability, noise, "turns")
    shift = sometimes((noise.uniform("move", 2) * 2 - 1) * _WHOLE_SHIFT, probability, noise, "move")
    return composed(
        scaling(1 - 2 * flip, torch.ones_like(flip)),
        rotation(turns * (math.pi / 2)).round(),
        translation((shift[:, 0] * size[-1]).round(), (shift[:, 1] * size[-2]).round()),
    )


def _recolor(x: Tensor, noise: Noise, probability: Tensor) -> Tensor:
    """The luma is the mean of the channels, and the chroma the rest. Only RGB has a hue to turn."""

    def drawn(name: str, amounts: Tensor) -> Tensor:
        return sometimes(amounts, probability, noise, name)[:, None, None]

    brightness = drawn("brightness", noise.normal("brightness") * _BRIGHTNESS)
    contrast = drawn("contrast", noise.normal("contrast") * _CONTRAST).exp2()
    luma_sign = 1 - 2 * drawn("luma", noise.integers("luma", 2))
    hue = drawn("hue", (noise.uniform("hue") * 2 - 1) * math.pi)
    saturation = drawn("saturation", noise.normal("saturation") * _SATURATION).exp2()
    identity = torch.eye(x.shape[1], device=x.device)
    luma = torch.full_like(identity, 1 / len(identity))
    chroma = identity - luma
    if len(identity) == 3:
        # Rodrigues' rotation about the grey axis; `across` is the cross product with that axis.
        across = (identity.roll(1, 0) - identity.roll(-1, 0)) / math.sqrt(3)
        chroma = chroma * hue.cos() + across * hue.sin()
    matrix = (luma * luma_sign + chroma * saturation) * contrast
    with autocast(x.device, "fp32"):
        return (matrix.to(x.dtype) @ (x.flatten(2) + brightness)).view(x.shape)


def first_state(config: AdaptiveConfig) -> Tensor:
    """The probability; and since it last moved, the steps and the sum of their mean signs."""
    return torch.tensor([min(config.start, config.limit), 0.0, 0.0])


def next_state(state: Tensor, mean_sign: Tensor, batch: int, config: AdaptiveConfig) -> Tensor:
    """After one step on `batch` real samples. Nothing is read from the device."""
    probability, steps, signs = state[0], state[1] + 1, state[2] + mean_sign
    due = steps >= _STEPS_BETWEEN_CHANGES
    direction = (signs / steps > config.target) * 2 - 1
    moved = (probability + direction * (_STEPS_BETWEEN_CHANGES * batch / config.ramp)).clamp(0, config.limit)
    return torch.stack([torch.where(due, moved, probability), steps * ~due, signs * ~due])
