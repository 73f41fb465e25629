"""LongVideoGAN's first stage (Brooks et al. 2022): small clips of any length, in which new things appear."""

import math
from typing import Any, Self

from pydantic import model_validator
from torch import Tensor, nn

from posthoc.data.types import Batch
from posthoc.errors import PosthocError
from posthoc.families.gan.adversary import DISCRIMINATOR
from posthoc.families.gan.motion import white_noise
from posthoc.families.gan.networks import PyramidConfig, StepwiseDiscriminator
from posthoc.families.gan.task import ClipGan
from posthoc.families.long_video.discriminators import LongDiscriminator, LongDiscriminatorConfig
from posthoc.families.long_video.generator import LongGenerator, LongGeneratorConfig
from posthoc.schema import Section
from posthoc.seeding import Noise
from posthoc.tasks.base import Setup

_NOISE_BLOCK = 1024
_SEGMENT_FRAMES = 32
"""Sampling makes this many frames in one pass, or one period of the generator if that is more."""


class LongVideoConfig(Section):
    generator: LongGeneratorConfig = LongGeneratorConfig()
    discriminator: LongDiscriminatorConfig = LongDiscriminatorConfig()
    pyramid: PyramidConfig | None = None
    """If set, a stepwise discriminator takes the published one's place. It learns in far fewer steps."""

    @model_validator(mode="after")
    def _has_one_discriminator(self) -> Self:
        if self.pyramid and self.discriminator != LongDiscriminatorConfig():
            raise ValueError(
                "pyramid takes the place of discriminator. Set model.pyramid=null, or change it."
            )
        return self


class LongVideo(ClipGan):
    ModelConfig = LongVideoConfig
    name = "long-video"
    main: LongGenerator

    def __init__(self, setup: Setup) -> None:
        setup.allow_targets(DISCRIMINATOR)
        if setup.spec.label_width:
            raise PosthocError("long-video takes no labels. Set data.labels=false, or train video-gan.")
        super().__init__(setup)

    def _generator(self) -> nn.Module:
        return LongGenerator(self.model.generator, self.spec)

    def _discriminator(self) -> nn.Module:
        if self.model.pyramid:
            return StepwiseDiscriminator(self.model.pyramid, self.spec)
        return LongDiscriminator(self.model.discriminator, self.spec)

    def white(self, noise: Noise, frames: range) -> Tensor:
        """The generator's input for `frames`, which start and stop at multiples of its period."""
        reached = range(frames.start, frames.start + self.main.noise_length(len(frames)))
        return white_noise(noise, "white", reached, self.model.generator.noise.channels, _NOISE_BLOCK).mT

    def _inputs(self, batch: Batch, noise: Noise) -> list[Any]:
        # A random phase, so that the discriminator cannot tell fakes by where the slow steps begin.
        period = self.main.period
        white = self.white(noise, range(self.clip_frames + period))
        return [white, self.clip_frames, noise.integers("phase", period)]

    @property
    def segment_frames(self) -> int:
        return math.lcm(_SEGMENT_FRAMES, self.main.period)

    def _segment(self, condition: Batch, noise: Noise, frames: range) -> Tensor:
        # Always a whole one, so that not even a frame's rounding depends on the clip's length.
        whole = range(frames.start, frames.start + self.segment_frames)
        return self.main(self.white(noise, whole), len(whole))[:, :, : len(frames)]
