"""Whether a sample is a copy of a training picture, as the eye would say.

Feature networks take grain or blur for a new picture, so this compares the pictures themselves: small,
without their finest and coarsest parts, and at the best mirroring and shift. A copy is far nearer to its
original than to the other pictures around it (the ratio of Carlini et al. 2023).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc import progress
from posthoc.data.types import Dataset
from posthoc.metrics.precision import computing_in
from posthoc.storage.cache import CacheEntry

MOST_ORIGINALS = 250_000
_EDGE = 32
_MOST_SHIFT = 3
_GRAIN, _SHADING = 1.2, 4.0
"""The deviations of two blurs, in a thumbnail's pixels. What lies between them is compared."""
_FRAMES = 3
_SHORTLIST = 32
_RIVAL = 6
"""The nearest original is set against the one in this place."""
_LOWEST_LIMIT, _HIGHEST_LIMIT = 0.3, 0.55
_FALSE_ALARMS = 0.02
_DUPLICATE = 0.2
_PROBED = 500
_WORTH_CACHING = 2000
_READ_AT_ONCE = 256
_SAMPLES_AT_ONCE, _ORIGINALS_AT_ONCE = 16, 4096
"""Their products fit a processor's cache. Other devices take 8 times as many of each."""


@dataclass(frozen=True)
class Matches:
    """Each sample's nearest original."""

    index: Tensor
    """Its number in the data set."""
    distance: Tensor
    """The root of 1 minus their correlation: 0 for the same picture, 1 for an unrelated one."""
    ratio: Tensor
    """That distance over the distance to the sixth nearest."""
    copied: Tensor


def thumbnails(pictures: Tensor) -> Tensor:
    """uint8 (N, C, frames, 32, 32): pictures as one frame, and clips as three. Transparency is left out."""
    if pictures.ndim == 4:
        pictures = pictures[:, :, None]
    count = pictures.shape[2]
    frames = pictures[:, :3, torch.linspace(0, count - 1, 1 if count == 1 else _FRAMES).long()]
    if frames.shape[3:] == (_EDGE, _EDGE):
        return frames.cpu()
    small = F.interpolate(frames.flatten(1, 2).float(), (_EDGE, _EDGE), mode="bilinear", antialias=True)
    return small.round().byte().unflatten(1, frames.shape[1:3]).cpu()


def _blur_matrix(deviation: float) -> Tensor:
    places = torch.arange(_EDGE)
    weights = torch.exp(-((places[:, None] - places) ** 2) / (2 * deviation**2))
    return weights / weights.sum(1, keepdim=True)


def _outlines(small: Tensor) -> Tensor:
    fine, coarse = (_blur_matrix(deviation).to(small.device) for deviation in (_GRAIN, _SHADING))
    values = small.flatten(1, 2).float() - 128
    return fine @ values @ fine.T - coarse @ values @ coarse.T


def _windows(outlines: Tensor, shifts: Sequence[int], stride: int) -> Tensor:
    """(N, shifts x shifts, d): the middle of each picture at each shift, as unit vectors."""
    inner = _EDGE - 2 * _MOST_SHIFT
    spans = [slice(_MOST_SHIFT + shift, _MOST_SHIFT + shift + inner, stride) for shift in shifts]
    windows = torch.stack([outlines[..., rows, columns] for rows in spans for columns in spans], 1)
    centred = windows - windows.mean((3, 4), keepdim=True)
    # The floor keeps the rounding errors of a blank picture from counting as its content.
    return F.normalize(centred.flatten(2), dim=2, eps=1.0)


def _rough(outlines: Tensor, shifts: Sequence[int] = (0,)) -> Tensor:
    return _windows(outlines.mean(1, keepdim=True), shifts, 4)


def _exact(outlines: Tensor, shifts: Sequence[int] = (0,)) -> Tensor:
    return _windows(outlines, shifts, 2)


class CopyCheck:
    """For samples of any size, grey or in colour."""

    def __init__(self, originals: Tensor, device: torch.device | str = "cpu") -> None:
        """`originals` are uint8 pictures or clips."""
        small = thumbnails(originals)
        self.searched, self._device = len(small), torch.device(device)
        # A picture that is there many times would be its own rival.
        first_places = {picture.tobytes(): place for place, picture in enumerate(small.numpy())}
        self._places = torch.tensor(sorted(first_places.values()))
        self._small = small[self._places]
        with computing_in("fp32", self._device):
            outlines = (_outlines(part.to(device)) for part in self._small.split(_READ_AT_ONCE))
            rough, exact = zip(*((_rough(part), _exact(part).half()) for part in outlines), strict=True)
        self._breadth = 1 if self._device.type == "cpu" else 8
        blocks = torch.cat(rough)[:, 0].split(_ORIGINALS_AT_ONCE * self._breadth)
        self._rough = [block.T.contiguous() for block in blocks]
        self._exact = torch.cat(exact)[:, 0]

    @classmethod
    def of(cls, images: Dataset, device: torch.device | str = "cpu") -> Self:
        """Against a whole data set, up to `MOST_ORIGINALS`. A large one's thumbnails are cached."""
        count = min(len(images), MOST_ORIGINALS)

        def read() -> Tensor:
            parts = []
            with progress.bar("pictures for the copy check", count) as bar:
                for start in range(0, count, _READ_AT_ONCE):
                    items = range(start, min(start + _READ_AT_ONCE, count))
                    parts.append(thumbnails(images.load(items)["image"]))
                    bar.advance(len(items))
            return torch.cat(parts)

        def write(path: Path) -> None:
            with path.open("wb") as file:
                np.save(file, read().numpy())

        if count < _WORTH_CACHING:
            return cls(read(), device)
        entry = CacheEntry.of("thumbnails", images.fingerprint(), count, _EDGE, _FRAMES, suffix=".npy")
        return cls(torch.from_numpy(np.load(entry.made(write))), device)

    def match(self, samples: Tensor) -> Matches:
        """For uint8 pictures or clips. The results are on the CPU."""
        small = thumbnails(samples)
        if small.shape[1] != self._small.shape[1]:
            small = small.float().mean(1, keepdim=True).expand(-1, self._small.shape[1], -1, -1, -1)
        nearest, distance, ratio = self._search(small)
        return Matches(self._places[nearest], distance, ratio, ratio < self.limit)

    @cached_property
    def limit(self) -> float:
        """The ratio under which a sample is a copy. It is lower where real pictures resemble each other."""
        ratios = self._among_real[1]
        distinct = ratios[ratios > _DUPLICATE]
        if len(distinct) == 0:
            return _HIGHEST_LIMIT
        rare = float(distinct.quantile(_FALSE_ALARMS, interpolation="lower"))
        return min(max(rare, _LOWEST_LIMIT), _HIGHEST_LIMIT)

    @property
    def real_share(self) -> float:
        """The originals that would be taken for copies of the others: the share that new real data has."""
        return float((self._among_real[1] < self.limit).double().mean())

    @property
    def real_median_distance(self) -> float:
        return float(self._among_real[0].median())

    @cached_property
    def _among_real(self) -> tuple[Tensor, Tensor]:
        """The distances and ratios of some originals, each against all the others."""
        probed = torch.linspace(0, len(self._small) - 1, min(len(self._small), _PROBED)).round().long()
        _, distance, ratio = self._search(self._small[probed], is_original=True)
        return distance, ratio

    def _search(self, small: Tensor, is_original: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        size = _SAMPLES_AT_ONCE * self._breadth
        with computing_in("fp32", self._device):
            found = [self._nearest(part.to(self._device)) for part in small.split(size)]
        places, distances = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
        # In a very small set, unrelated pictures stand in for the rivals that are missing.
        distances = F.pad(distances, (0, _RIVAL), value=1.0)
        if is_original:
            distances = distances[:, 1:]
        rival = distances[:, _RIVAL - 1].clamp(min=0.01)
        return places[:, 0], distances[:, 0], distances[:, 0] / rival

    def _nearest(self, small: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest originals and their distances, in order. A rough look at all makes a shortlist."""
        outlines = _outlines(small)
        sides = (outlines, outlines.flip(-1))
        rough = torch.cat([_rough(side, (-2, 0, 2)) for side in sides], 1)
        likeness = torch.cat([(rough @ block).amax(1) for block in self._rough], 1)
        shortlist = likeness.topk(min(_SHORTLIST, len(self._small))).indices

        exact = torch.cat([_exact(side, range(-_MOST_SHIFT, _MOST_SHIFT + 1)) for side in sides], 1)
        correlations = (exact @ self._exact[shortlist].float().mT).amax(1)
        distances, order = (1 - correlations).clamp(min=0).sqrt().sort(1)
        return shortlist.gather(1, order), distances
