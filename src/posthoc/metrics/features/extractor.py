"""What turns samples into feature vectors, and the plainest kind: the pixels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.allocator import keep_freed_memory
from posthoc.data.types import DataSpec
from posthoc.devices import Precision, to_device
from posthoc.errors import PosthocError
from posthoc.metrics.precision import computing_in

MOST_FEATURES = 16_384
"""Their covariance is 2 GB."""


@dataclass(frozen=True)
class Settings:
    size: int | None = None
    weights: str | None = None
    device: torch.device | str = "cpu"
    precision: Precision = "fp32"
    """For the networks that bear it. Others stay in float32."""
    positions: str | None = None
    """How DINOv2 resizes its position embeddings; by default as published."""


class Extractor(ABC):
    """Features for samples that are compared with a reference set of shape `spec`."""

    name: str
    takes: ClassVar[tuple[str, ...]] = ("images",)
    """Which of "images" and "clips" it can read."""
    distance_name = "Frechet distance"
    batch = 256
    parts: Mapping[str, slice] = MappingProxyType({})
    """Runs of features that mean something on their own, by name."""
    bears_16_bits: ClassVar[bool] = False
    weakness: str | None = None
    """Why this is a poor judge of its pictures, if it stands in for a better one."""

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        self.spec, self.size, self.weights = spec, settings.size, settings.weights
        self.device = torch.device(settings.device)
        self.precision: Precision = settings.precision if self.bears_16_bits else "fp32"

    @abstractmethod
    def extract(self, samples: Tensor) -> Tensor:
        """(N, features) from uint8 samples on `device`, in the reference's channels."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain values for all else that the features depend on, such as `resize` and `weights_hash`."""

    @property
    def record(self) -> dict[str, Any]:
        """Statistics can be compared only if their records are equal."""
        spec = self.spec
        shape = [spec.channels, *([spec.frames] if spec.frames else []), spec.height, spec.width]
        reduced = {} if self.precision == "fp32" else {"precision": self.precision}
        return {"name": self.name, "image_shape": shape, **self.describe(), **reduced}

    @property
    def title(self) -> str:
        """What the Frechet distance in these features may be called."""
        return f"{self.distance_name} ({self.name})"

    def __call__(self, samples: Tensor) -> Tensor:
        """float32 (N, features) on the CPU."""
        if self.device.type == "cpu":
            keep_freed_memory()
        with torch.no_grad(), computing_in(self.precision, self.device):
            parts = [
                self.extract(with_channels(to_device(part, self.device), self.spec.channels)).float()
                for part in samples.split(self.batch)
            ]
        return torch.cat(parts).cpu()

    def _refuse_weights(self) -> None:
        if self.weights is not None:
            raise PosthocError(f"'{self.name}' features have no weights, but '{self.weights}' was given.")


def with_channels(samples: Tensor, channels: int) -> Tensor:
    """uint8 grey as colour, or colour as grey (ITU-R 601). Alpha is dropped, or added as opaque."""
    if samples.shape[1] == channels:
        return samples
    colour = samples[:, :3] if samples.shape[1] >= 3 else samples[:, :1].repeat_interleave(3, 1)
    if channels == 1:
        red, green, blue = colour.float().split(1, 1)
        return (0.299 * red + 0.587 * green + 0.114 * blue).round().byte()
    return colour if channels == 3 else torch.cat([colour, torch.full_like(colour[:, :1], 255)], 1)


def area_resize(images: Tensor, shape: tuple[int, int]) -> Tensor:
    # MPS pools only sizes that divide evenly.
    if images.is_mps and (images.shape[-2] % shape[0] or images.shape[-1] % shape[1]):
        return F.adaptive_avg_pool2d(images.cpu(), shape).to(images.device)
    return F.adaptive_avg_pool2d(images, shape)


def at_moments(clips: Tensor, most: int) -> Tensor:
    """Up to `most` evenly spread frames of each clip, one clip after another."""
    count = min(most, clips.shape[2])
    moments = [moment * (clips.shape[2] - 1) // max(count - 1, 1) for moment in range(count)]
    return torch.stack([clips[:, :, moment] for moment in moments], 1).flatten(0, 1)


def mean_by_clip(rows: Tensor, clips: int) -> Tensor:
    return rows.unflatten(0, (clips, -1)).mean(1)


def fit_within(spec: DataSpec, edge: int) -> tuple[int, int]:
    scale = edge / max(spec.height, spec.width)
    return max(1, round(spec.height * scale)), max(1, round(spec.width * scale))


class Pixels(Extractor):
    """The values themselves, in [0, 1]. Large samples shrink until their covariance is affordable."""

    name = "pixels"
    takes = ("images", "clips")
    AFFORDABLE = 4096

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self._refuse_weights()
        depth, edge = spec.channels * (spec.frames or 1), self.size or max(spec.height, spec.width)
        while self.size is None and edge > 1 and depth * math.prod(fit_within(spec, edge)) > self.AFFORDABLE:
            edge //= 2
        self.shape = fit_within(spec, edge)
        count = depth * math.prod(self.shape)
        if count > MOST_FEATURES:
            raise PosthocError(f"pixels at {edge} px are {count:,} features, too many for a covariance.")

    def describe(self) -> dict[str, Any]:
        unchanged = self.shape == (self.spec.height, self.spec.width)
        return {"size": max(self.shape), "resize": "none" if unchanged else "area"}

    def extract(self, samples: Tensor) -> Tensor:
        return area_resize(samples.flatten(1, -3) / 255, self.shape).flatten(1)
