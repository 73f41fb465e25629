"""Random damage to a condition, so that a model bears an earlier stage's errors (Brooks et al. 2022)."""

import torch
from pydantic import Field
from torch import Tensor

from posthoc.devices import autocast
from posthoc.methods.warping import Distortion, random_warp, sometimes, warp
from posthoc.schema import Section
from posthoc.seeding import Noise

_NO_BLUR = 0.01
"""A deviation at which the neighbours get no weight."""


class CorruptionConfig(Section):
    """LongVideoGAN's amounts. 0 leaves a part out."""

    probability: float = Field(0.5, ge=0, le=1)
    """Of each part, for each image or clip."""
    zoom: float = Field(0.08, ge=0, le=1)
    """The deviation in doublings; `unequal_zoom` likewise."""
    unequal_zoom: float = Field(0.08, ge=0, le=1)
    rotation: float = Field(0.016, ge=0, le=1)
    """The largest angle, in half turns."""
    shift: float = Field(0.016, ge=0, le=1)
    """The deviation, as a share of each edge."""
    noise: float = Field(0.08, ge=0, le=2)
    """The pixel noise's deviation is the magnitude of a normal draw with this deviation."""
    blur: float = Field(0, ge=0, le=16)
    """Likewise for a Gaussian blur, in pixels. LongVideoGAN has none."""


def corrupt(x: Tensor, noise: Noise, config: CorruptionConfig) -> Tensor:
    """`x` is (N, C, H, W) or (N, C, T, H, W) in [-1, 1].

    All frames of a clip get the same warp, blur and level of noise. The result is not clamped.
    """
    if not config.probability:
        return x
    noise = noise.fork("corruption")
    amounts = Distortion(config.zoom, config.unequal_zoom, config.rotation, config.shift)
    if any(amounts):
        x = warp(x, random_warp(noise, config.probability, amounts, x.shape))
    if config.blur:
        width = noise.normal("width").abs() * config.blur
        x = _blurred(x, sometimes(width, config.probability, noise, "blur"))
    if config.noise:
        level = noise.normal("level", *[1] * (x.ndim - 1)).abs() * config.noise
        x = x + noise.normal("pixels", *x.shape[1:]) * sometimes(level, config.probability, noise, "noise")
    return x


def _blurred(x: Tensor, deviation: Tensor) -> Tensor:
    def along(length: int) -> Tensor:
        places = torch.arange(length, device=x.device)
        distance = (places[:, None] - places) / deviation.clamp(min=_NO_BLUR).view(-1, *[1] * (x.ndim - 1))
        return (distance.square() / -2).softmax(-1).to(x.dtype)

    with autocast(x.device, "fp32"):
        return along(x.shape[-2]) @ x @ along(x.shape[-1]).mT
