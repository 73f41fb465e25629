"""What is measured on pictures themselves: how near they are to a training picture, and their fine detail."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from posthoc.data.types import Dataset
from posthoc.metrics.copies import CopyCheck

COPY_RATIO, COPY_DISTANCE, DETAIL, LOOKS = range(4)
"""The columns that `RealPictures.looks` gives, and their number."""
_REAL_PICTURES_MEASURED = 256


def fine_detail(pictures: Tensor) -> Tensor:
    """For each uint8 picture or clip, how far its pixels are from the mean of their four neighbours.

    Blur lowers it and grain raises it, and a feature network may miss both.
    """
    if min(pictures.shape[-2:]) < 3:
        return torch.zeros(len(pictures))
    x = pictures.float()
    neighbours = (x[..., :-2, 1:-1] + x[..., 2:, 1:-1] + x[..., 1:-1, :-2] + x[..., 1:-1, 2:]) / 4
    return (x[..., 1:-1, 1:-1] - neighbours).abs().flatten(1).mean(1).cpu()


@dataclass(frozen=True, eq=False)
class RealPictures:
    """The pictures that a model could have copied. They are read when first needed."""

    originals: Dataset
    device: torch.device

    @cached_property
    def copy_check(self) -> CopyCheck:
        return CopyCheck.of(self.originals, self.device)

    def some(self, most: int) -> Iterator[Tensor]:
        """From all over the set, a few at a time."""
        count = min(len(self.originals), most)
        items = torch.linspace(0, len(self.originals) - 1, count).round().long()
        return (self.originals.load(part.tolist())["image"] for part in items.split(16))

    @cached_property
    def detail(self) -> float:
        """Their mean fine detail. It is never 0, so that it can divide."""
        details = [fine_detail(pictures) for pictures in self.some(_REAL_PICTURES_MEASURED)]
        return max(float(torch.cat(details).mean()), 1e-3)

    def looks(self, samples: Tensor) -> Tensor:
        matches = self.copy_check.match(samples)
        return torch.stack([matches.ratio, matches.distance, fine_detail(samples)], 1)
