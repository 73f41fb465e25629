"""LongVideoGAN's second stage (Brooks et al. 2022): a GAN that enlarges clips."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from posthoc.data.types import Batch
from posthoc.devices import is_sharded
from posthoc.errors import PosthocError
from posthoc.families.gan.adversary import AdversarialLoss, Adversary
from posthoc.families.gan.task import Gan
from posthoc.families.long_video.discriminators import StackedDiscriminator, StackedDiscriminatorConfig
from posthoc.families.long_video.enlarger import AliasFreeConfig, AliasFreeGenerator, enlarged
from posthoc.methods.corruption import CorruptionConfig, corrupt
from posthoc.methods.pixels import from_pixels, to_pixels
from posthoc.methods.resampling import crop
from posthoc.methods.sizes import MAX_EDGE, Width
from posthoc.schema import Section
from posthoc.seeding import Noise
from posthoc.tasks.base import Setup
from posthoc.tasks.capabilities import FollowsClips, ReadsSources
from posthoc.tasks.pictures import Picture
from posthoc.tasks.source_clips import check_length, read_clips
from posthoc.training.phase import Phase, Step

_PIXELS_AT_ONCE = 2**17
"""Of the frames that one pass draws when sampling. A layer holds thousands of numbers for each."""
_MOST_FRAMES_AT_ONCE = 16


class VideoSuperResolutionConfig(Section):
    latent_dim: Width = 512
    context: int = Field(4, ge=0, le=64)
    """The small frames on each side that a frame is drawn from. Training draws `data.frames` less both."""
    generator: AliasFreeConfig = AliasFreeConfig()
    discriminator: StackedDiscriminatorConfig = StackedDiscriminatorConfig()


class VideoSuperResolutionLoss(AdversarialLoss):
    corruption: CorruptionConfig = CorruptionConfig()
    source_dropout: float = Field(0.9, ge=0, le=1)
    """The share of clips that the discriminator judges without their small frames."""
    pixel: NonNegativeFloat = 0
    """The weight of the drawn frames' mean absolute error. LongVideoGAN has none."""
    flicker: NonNegativeFloat = 0
    """Likewise for their change from frame to frame. A short run's discriminator overlooks faint ripples."""


@dataclass(frozen=True)
class _PairAdversary(Adversary):
    """Judges a clip followed by its small frames, enlarged. R1 concerns the clip alone."""

    config: VideoSuperResolutionLoss

    def shown(self, pictures: Tensor, batch: Batch, noise: Noise) -> Tensor:
        frames, height, width = pictures.shape[2:]
        beside = enlarged(crop(batch["small"], 2, frames), (height, width))
        beside = beside.repeat(len(pictures) // len(beside), 1, 1, 1, 1)
        # Dropped after the augmentation, whose colours a blank picture would give away.
        pictures, beside = super().shown(torch.cat([pictures, beside], 2), batch, noise).chunk(2, 2)
        kept = noise.uniform("source dropout", 1, 1, 1, 1) >= self.config.source_dropout
        return torch.cat([pictures, beside * kept], 2)


class VideoSuperResolution(Gan, ReadsSources, FollowsClips):
    ModelConfig = VideoSuperResolutionConfig
    LossConfig = VideoSuperResolutionLoss

    def __init__(self, setup: Setup) -> None:
        # Labels say nothing on how a clip is enlarged.
        super().__init__(replace(setup, spec=setup.spec.replace(classes=(), label_dim=0)))
        if setup.loss.augment.stretch and not setup.loss.adaptive:
            raise PosthocError(
                "loss.augment.stretch would blend a clip with its small frames. Set it to 0, or set "
                "loss.adaptive=true."
            )
        if setup.loss.flicker and self._drawn_frames < 2:
            raise PosthocError(
                f"loss.flicker needs two drawn frames. Set data.frames to {2 * self.source_context + 2} "
                "or more, or loss.flicker=0."
            )
        self.source_shape = self.spec.source
        self.loss: VideoSuperResolutionLoss = setup.loss
        self.adversary = _PairAdversary(self.adversary.network, setup.loss, self.spec)

    @property
    def source_context(self) -> int:
        return int(self.model.context)

    @property
    def _drawn_frames(self) -> int:
        return (self.spec.frames or 0) - 2 * self.source_context

    def _check_frames(self) -> None:
        spec, context = self.spec, self.source_context
        if self._drawn_frames < 1:
            raise PosthocError(
                f"video-super-resolution trains on clips that are longer than twice model.context "
                f"({context}). Set data.frames to {2 * context + 1} or more."
            )
        if spec.source is None:
            raise PosthocError("video-super-resolution needs small clips too. Set data.source.shrink=4.")
        channels, height, width = spec.source
        factor = spec.height // max(height, 1)
        fits = (channels, height * factor, width * factor) == (spec.channels, spec.height, spec.width)
        if not fits or factor.bit_count() != 1:
            raise PosthocError(
                "video-super-resolution keeps the channels and enlarges by a power of two, and this data "
                f"goes from {height}x{width} with {channels} to {spec.height}x{spec.width} with "
                f"{spec.channels}. Change data.resolution or data.source."
            )
        if max(spec.height, spec.width) > MAX_EDGE:
            raise PosthocError(
                f"video-super-resolution draws at most {MAX_EDGE:,} pixels each way, not "
                f"{spec.height}x{spec.width}. Lower data.resolution."
            )

    def _generator(self) -> nn.Module:
        return AliasFreeGenerator(self.model.generator, self.spec, self.model.latent_dim, self.source_context)

    def _discriminator(self) -> nn.Module:
        return StackedDiscriminator(self.model.discriminator, self.spec, 2 * self._drawn_frames)

    def _inputs(self, batch: Batch, noise: Noise) -> list[Tensor | None]:
        return [noise.normal("latent", self.model.latent_dim), batch["small"]]

    def _loss(self, batch: Batch, step: Step) -> Tensor:
        fakes = self.main(*self._inputs(batch, step.noise))
        loss = self.adversary.generator_loss(fakes, batch, step.noise)
        error = fakes - from_pixels(batch["image"])
        terms = {"pixel": (self.loss.pixel, error), "flicker": (self.loss.flicker, error.diff(dim=2))}
        for name, (weight, differences) in terms.items():
            if weight:
                mean_absolute = differences.abs().flatten(1).mean(1)
                step.log(f"error/{name}", mean_absolute)
                loss = loss + weight * mean_absolute
        return loss

    def phases(self) -> list[Phase]:
        return [replace(phase, loss=partial(self._on_pairs, phase.loss)) for phase in super().phases()]

    def _on_pairs(self, loss: Callable[[Batch, Step], Tensor], batch: Batch, step: Step) -> Tensor:
        """Both networks see the same corrupted source. The frames of the context have no target."""
        small = corrupt(from_pixels(batch["source"]), step.noise, self.loss.corruption)
        return loss({"image": crop(batch["image"], 2, self._drawn_frames), "small": small}, step)

    def read_sources(self, pictures: Sequence[Picture]) -> Tensor:
        assert self.source_shape
        return read_clips(pictures, self.source_shape)

    def sample(self, seeds: Sequence[int], condition: Batch, settings: Section) -> Tensor:
        return torch.cat([*self.segments(seeds, condition, settings, self._source(condition).shape[2])], 2)

    def _source(self, condition: Batch) -> Tensor:
        if "source" not in condition:
            raise PosthocError("this model enlarges clips. Give it one as `image`, or a model before it.")
        return torch.as_tensor(condition["source"])

    def segments(
        self, seeds: Sequence[int], condition: Batch, settings: Section, frames: int
    ) -> Iterator[Tensor]:
        """The source's first and last frame stand in for the context beyond its ends."""
        source, context = self._source(condition), self.source_context
        check_length(source, frames)
        known = source[:, :, : frames + context]
        before, after = [known[:, :, :1]] * context, [known[:, :, -1:]] * (frames + context - known.shape[2])
        return self.follow(seeds, condition, settings, chain(before, [known], after))

    def follow(
        self, seeds: Sequence[int], condition: Batch, settings: Section, pieces: Iterable[Tensor]
    ) -> Iterator[Tensor]:
        """The enlargement of `pieces`, which are uint8 or in [-1, 1], less the context at both ends."""
        latents = self.noise(seeds).normal("latent", self.model.latent_dim)
        at_once = max(_PIXELS_AT_ONCE // (self.spec.height * self.spec.width), 1)
        frames = min(at_once, _MOST_FRAMES_AT_ONCE)
        for small in _windows(pieces, frames, 2 * self.source_context, self.device):
            # Ranks that share a network must call it equally often, however many seeds each has.
            sharded = any(map(is_sharded, self.main.parameters()))
            clips = (
                len(seeds) if sharded else at_once // min(frames, small.shape[2] - 2 * self.source_context)
            )
            parts = zip(latents.split(clips), small.split(clips), strict=True)
            yield torch.cat([to_pixels(self.main(*part)) for part in parts])


def _windows(pieces: Iterable[Tensor], frames: int, overlap: int, device: torch.device) -> Iterator[Tensor]:
    """The same frames in [-1, 1], `frames` + `overlap` at a time. The last window may be shorter."""
    held: list[Tensor] = []
    for piece in pieces:
        for part in piece.split(frames, 2):
            part = part.to(device)
            held = [torch.cat([*held, part.float() if part.is_floating_point() else from_pixels(part)], 2)]
            if held[0].shape[2] >= frames + overlap:
                yield held[0][:, :, : frames + overlap]
                held = [held[0][:, :, frames:]]
    if held and held[0].shape[2] > overlap:
        yield held[0]
