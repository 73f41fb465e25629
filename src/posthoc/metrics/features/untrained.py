"""Features from fixed, untrained convolutional networks, which need no download."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.data.types import DataSpec
from posthoc.errors import PosthocError
from posthoc.metrics.features.extractor import (
    Extractor,
    Settings,
    area_resize,
    at_moments,
    fit_within,
    mean_by_clip,
)
from posthoc.metrics.features.long_range import LongRange
from posthoc.seeding import Noise


class _Network:
    """Gives each layer's channel means, then the quadrants of `placed` channels, which keep the layout."""

    def __init__(
        self, name: str, channels: int, widths: Sequence[int], placed: int, device: torch.device
    ) -> None:
        # `Noise` gives the same filters under every release of torch, so stored statistics stay valid.
        noise = Noise.of([0], name, device=device)
        self.placed = placed
        self.filters = [
            noise.normal(layer, outputs, inputs, 3, 3)[0] * math.sqrt(2 / (9 * inputs))
            for layer, (inputs, outputs) in enumerate(zip((channels, *widths), widths, strict=False))
        ]

    def __call__(self, images: Tensor) -> Tensor:
        x, pooled = images.contiguous(memory_format=torch.channels_last), []
        for layer, weight in enumerate(self.filters):
            x = F.conv2d(x, weight, stride=2 if layer else 1, padding=1).relu_()
            pooled.append(x.mean((2, 3)))
        return torch.cat([*pooled, area_resize(x[:, : self.placed], (2, 2)).flatten(1)], 1)


class _Seeded(Extractor):
    LARGEST_EDGE: ClassVar[int]

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self._refuse_weights()
        self.shape = fit_within(spec, self.size or min(max(spec.height, spec.width), self.LARGEST_EDGE))

    def describe(self) -> dict[str, Any]:
        return {"size": max(self.shape), "resize": "area", "weights_hash": "seeded-1"}

    def _scaled(self, images: Tensor) -> Tensor:
        return area_resize(images / 127.5 - 1, self.shape)


class RandomConv(_Seeded):
    """Edges, textures and layout."""

    name = "random-conv"
    LARGEST_EDGE = 128

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self._network = _Network(self.name, spec.channels, (32, 64, 128, 128), 40, self.device)

    def extract(self, samples: Tensor) -> Tensor:
        return self._network(self._scaled(samples))


class RandomClip(_Seeded):
    """One network sees frames, and another the changes from a frame to the next two.

    Both are averaged over moments spread through the clip.
    """

    name = "random-clip"
    takes = ("clips",)
    batch = 32
    LARGEST_EDGE = 64
    MOMENTS = 6

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        if (spec.frames or 0) < 2:
            raise PosthocError(f"'{self.name}' features need clips of 2 frames or more.")
        self.parts = {"appearance": slice(0, 256), "motion": slice(256, 512)}
        self._changes = 1 if spec.frames == 2 else 2
        self._appearance, self._motion = (
            _Network(part, spec.channels * depth, (16, 32, 64, 64), 20, self.device)
            for part, depth in zip(self.parts, (1, self._changes), strict=True)
        )

    def motion(self, clips: Tensor) -> Tensor:
        runs = at_moments(clips.unfold(2, self._changes + 1, 1), self.MOMENTS).movedim(-1, 2)
        changes = self._scaled(runs.flatten(1, 2)).unflatten(1, runs.shape[1:3]).diff(dim=2).flatten(1, 2)
        # Most footage changes little from frame to frame. This lifts small changes and tames large ones.
        return mean_by_clip(self._motion((8 * changes).asinh()), len(clips))

    def extract(self, samples: Tensor) -> Tensor:
        appearance = self._appearance(self._scaled(at_moments(samples, self.MOMENTS)))
        return torch.cat([mean_by_clip(appearance, len(samples)), self.motion(samples)], 1)


class RandomVideo(RandomClip):
    """`random-clip`, and how the clip develops from its first frame to its last."""

    name = "random-video"
    LONG_RANGE_GAIN = 0.5
    """Gives that part a spread like that of motion."""

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self._long_range = LongRange(spec, self.device)
        self.parts = {**self.parts, "long range": slice(512, None)}

    def extract(self, samples: Tensor) -> Tensor:
        return torch.cat([super().extract(samples), self.LONG_RANGE_GAIN * self._long_range(samples)], 1)
