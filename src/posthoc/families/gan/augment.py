"""Differentiable augmentation (Zhao et al. 2020) of images, and of clips as a whole."""

import torch
from pydantic import Field
from torch import Tensor

from posthoc.methods.resampling import resample, translate
from posthoc.schema import Section
from posthoc.seeding import Noise


class DiffAugmentConfig(Section):
    """The most that each step may do. 0 leaves it out."""

    color: float = Field(1.0, ge=0, le=1)
    """At 1: brightness by up to 0.5 either way, saturation times 0 to 2, contrast times 0.5 to 1.5."""
    shift: float = Field(0.25, ge=0, lt=1)
    """As a share of each edge; `cutout` likewise."""
    cutout: float = Field(0.5, ge=0, lt=1)
    stretch: float = Field(1.0, ge=0, le=4)
    """A clip's speed changes by up to this many doublings either way."""


def augment(x: Tensor, noise: Noise, config: DiffAugmentConfig) -> Tensor:
    """`x` is (N, C, H, W) or (N, C, T, H, W) in [-1, 1]. All frames of a clip get the same draws."""
    color, shift, cutout, stretch = (noise.uniform("augment", 9) * 2 - 1).split([3, 2, 2, 2], 1)
    if config.color:
        x = _recolor(x, color * config.color)
    if config.shift:
        reach = [shift[:, dim] * (round(x.shape[dim] * config.shift) + 0.5) for dim in (-2, -1)]
        x = translate(x, torch.stack(reach, 1).round())
    if config.cutout:
        x = _cut_out(x, cutout, config.cutout)
    if config.stretch and x.ndim == 5:
        x = _stretch(x, (stretch[:, 0] * config.stretch).exp2(), (stretch[:, 1] + 1) / 2)
    return x


def _recolor(x: Tensor, amounts: Tensor) -> Tensor:
    brightness, saturation, contrast = amounts.T.reshape(3, -1, *[1] * (x.ndim - 1))
    if x.shape[1] > 1:
        x = x + (x - x.mean(1, keepdim=True)) * saturation
    mean = x.mean(tuple(range(1, x.ndim)), keepdim=True)
    return x + (x - mean) * (contrast / 2) + brightness / 2


def _cut_out(x: Tensor, centres: Tensor, share: float) -> Tensor:
    def covered(dim: int) -> Tensor:
        places = (torch.arange(x.shape[dim], device=x.device) + 0.5) * (2 / x.shape[dim]) - 1
        return (places - centres[:, dim, None]).abs() < share

    hole = covered(-2)[:, :, None] & covered(-1)[:, None, :]
    return x * ~hole.view(len(x), *[1] * (x.ndim - 3), *x.shape[-2:])


def _stretch(x: Tensor, speed: Tensor, place: Tensor) -> Tensor:
    """A slower clip is cropped to its old length, and a faster one padded with zeros, at `place`."""
    frames = x.shape[2]
    first = place * (frames - 1) * (1 - speed)
    return resample(x, first[:, None] + speed[:, None] * torch.arange(frames, device=x.device), 2)
