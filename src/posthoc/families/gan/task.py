"""Adversarial training of an image generator, and of a video generator."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from posthoc import distributed
from posthoc.data.types import Batch
from posthoc.errors import PosthocError
from posthoc.families.gan.adversary import DISCRIMINATOR, AdversarialLoss, Adversary, with_gan_defaults
from posthoc.families.gan.equalised import Measured
from posthoc.families.gan.motion import filtered_noise
from posthoc.families.gan.networks import Discriminator, Generator, PyramidConfig
from posthoc.methods.pixels import to_pixels
from posthoc.methods.sizes import Width
from posthoc.schema import Section
from posthoc.seeding import Noise
from posthoc.tasks.base import Setup, Task
from posthoc.tasks.capabilities import DrawsFromNoise, LeadsClips
from posthoc.tasks.labels import label_vectors
from posthoc.training.optimizers import OptimizerConfig
from posthoc.training.phase import Phase, Step

_GENERATOR_RATE = 0.003
_PREVIEW_LENGTHS = 4
"""A preview lasts this many training clips."""


class GanConfig(Section):
    latent_dim: Width = 64
    generator: PyramidConfig = PyramidConfig()
    discriminator: PyramidConfig = PyramidConfig()


class VideoGanConfig(GanConfig):
    motion_windows: tuple[Annotated[int, Field(gt=0, le=2**16)], ...] = Field((8, 16, 32, 64), min_length=1)
    """The lengths in frames of the filters that smooth the motion signals."""
    motion_channels: Width = 4
    """Signals for each window."""
    sprites: int = Field(1, ge=0, le=256)
    """Parts of the picture that slide over the rest, each on its own path."""


class Gan(Task, DrawsFromNoise):
    ModelConfig: ClassVar[type[Section]] = GanConfig
    LossConfig = AdversarialLoss
    sampled = ("generator",)
    eager = (DISCRIMINATOR,)
    average_buffers = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model: Any = setup.model
        if self.spec.kind != "pixels":
            raise PosthocError(f"a GAN trains on pixels, and this data holds {self.spec.kind}.")
        self._check_frames()
        setup.allow_targets("generator", DISCRIMINATOR)
        if "generator" not in self.networks:
            self.networks["generator"] = self._generator()
        if DISCRIMINATOR not in self.networks:
            self.networks[DISCRIMINATOR] = self._discriminator()
        self.adversary = Adversary(self.networks[DISCRIMINATOR], setup.loss, self.spec)
        self._powers: list[Tensor] = []

    def _check_frames(self) -> None:
        if self.spec.frames:
            raise PosthocError("gan trains on images, and this data holds clips. Train video-gan.")

    def _generator(self) -> nn.Module:
        return Generator(self.model.generator, self.spec, self.model.latent_dim)

    def _discriminator(self) -> nn.Module:
        return Discriminator(self.model.discriminator, self.spec)

    def _inputs(self, batch: Batch, noise: Noise) -> list[Any]:
        latent = noise.normal("latent", self.model.latent_dim)
        return [latent, label_vectors(self.spec, batch, len(noise), latent.device)]

    def phases(self) -> list[Phase]:
        return [Phase("generator", ("generator",), self._loss), *self.adversary.phases(self._fakes)]

    def _loss(self, batch: Batch, step: Step) -> Tensor:
        return self.adversary.generator_loss(self.main(*self._inputs(batch, step.noise)), batch, step.noise)

    def _fakes(self, batch: Batch, step: Step) -> Tensor:
        inputs = self._inputs(batch, step.noise)
        if not isinstance(self.main, Measured):
            return self.main(*inputs)
        fakes, powers = self.main(*inputs, with_powers=True)
        self._powers.append(powers)
        return fakes

    def after_step(self, phase: Phase, time: int) -> None:
        """The magnitudes follow the whole batch, once a step, however it was split."""
        self.adversary.after_step()
        if self._powers and isinstance(self.main, Measured):
            self.main.track(distributed.mean(torch.cat(self._powers).mean(0)))
            self._powers.clear()

    def adjust_optimizer(self, network: str, config: OptimizerConfig) -> OptimizerConfig:
        if network == DISCRIMINATOR:
            return self.adversary.optimizer(config)
        return with_gan_defaults(config, _GENERATOR_RATE)

    def sample(self, seeds: Sequence[int], condition: Batch, settings: Section) -> Tensor:
        return to_pixels(self.main(*self._inputs(condition, self.noise(seeds))))

    def first_noise(self) -> tuple[str, tuple[int, ...]]:
        return "latent", (self.model.latent_dim,)

    def from_noise(self, start: Tensor, condition: Batch, settings: Section) -> Tensor:
        return to_pixels(self.main(start, label_vectors(self.spec, condition, start.shape[0], start.device)))


class ClipGan(Gan, LeadsClips):
    """A GAN whose clips go on for as long as they are asked to, one segment after another."""

    name: ClassVar[str]

    def _check_frames(self) -> None:
        if (self.spec.frames or 0) < 2:
            raise PosthocError(f"{self.name} trains on clips. Set data.frames to 2 or more, or train gan.")

    @property
    def clip_frames(self) -> int:
        """In training."""
        assert self.spec.frames
        return self.spec.frames

    @property
    def segment_frames(self) -> int:
        return self.clip_frames

    @abstractmethod
    def _segment(self, condition: Batch, noise: Noise, frames: range) -> Tensor:
        """These frames, which start at a multiple of `segment_frames`, of an endless clip."""

    def raw_segments(
        self, seeds: Sequence[int], condition: Batch, settings: Section, frames: int
    ) -> Iterator[Tensor]:
        """Like `segments`, but as the generator made them: floats, about in [-1, 1]."""
        for start in range(0, frames, self.segment_frames):
            part = range(start, min(start + self.segment_frames, frames))
            yield self._segment(condition, self.noise(seeds), part)

    def segments(
        self, seeds: Sequence[int], condition: Batch, settings: Section, frames: int
    ) -> Iterator[Tensor]:
        return map(to_pixels, self.raw_segments(seeds, condition, settings, frames))

    def sample(self, seeds: Sequence[int], condition: Batch, settings: Section) -> Tensor:
        return torch.cat([*self.segments(seeds, condition, settings, self.clip_frames)], 2)

    def preview(self, seeds: Sequence[int], settings: Section) -> Tensor:
        frames = _PREVIEW_LENGTHS * self.clip_frames
        return torch.cat([*self.segments(seeds, self.condition(seeds), settings, frames)], 2)


class VideoGan(ClipGan):
    ModelConfig = VideoGanConfig
    name = "video-gan"

    def _generator(self) -> nn.Module:
        model = self.model
        motion_dim = len(model.motion_windows) * model.motion_channels
        return Generator(model.generator, self.spec, model.latent_dim, motion_dim, model.sprites)

    def _inputs(self, batch: Batch, noise: Noise, frames: range | None = None) -> list[Any]:
        # The signals are alike at all times, so a clip from frame 0 is as good as a random crop.
        frames, model = frames or range(self.clip_frames), self.model
        motion = filtered_noise(noise, frames, model.motion_windows, model.motion_channels)
        return [*super()._inputs(batch, noise), motion]

    def _segment(self, condition: Batch, noise: Noise, frames: range) -> Tensor:
        return self.main(*self._inputs(condition, noise, frames))
