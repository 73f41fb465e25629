"""Windows of frames, from video files or folders of frames."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from posthoc.data.files.decoding import Preparation, Trait
from posthoc.data.files.stores import Unusable
from posthoc.data.files.video import read_frames
from posthoc.data.readers.listing import Listing
from posthoc.data.sets.images import Listed
from posthoc.data.types import Batch, Dataset, DataSpec
from posthoc.seeding import Noise

_QUICK_TO_DECODE = 2**28
"""Source pixels: about a second of decoding."""


def frames_of(listing: Listing, name: str, numbers: range, square: bool) -> Iterator[bytes | Image.Image]:
    """A folder's files, which are best decoded for one size, or a video's pictures."""
    store = listing.store
    assert store
    if files := listing.frames.get(name):
        return (store.read(files[number]) for number in numbers)
    return read_frames(store, name, numbers, square)


def prepared(frame: bytes | Image.Image, preparation: Preparation) -> np.ndarray:
    return preparation.read(frame) if isinstance(frame, bytes) else preparation.apply(frame)


class Clips(Listed):
    """With noise, a window has a random spacing and start; without, the least spacing from frame 0.

    Clips that fit in `memory` bytes, and are quick to decode, are decoded once and kept whole.
    """

    varies = True

    def __init__(
        self,
        listing: Listing,
        usable: np.ndarray,
        facts: np.ndarray,
        preparation: Preparation,
        memory: int,
        frames: int,
        spacing: tuple[int, int],
    ) -> None:
        super().__init__(listing, usable, facts["hash"], preparation.settings(), frames, spacing)
        self.preparation, self.frames, self.spacing = preparation, frames, spacing
        channels, height, width = preparation.shape
        self.spec = DataSpec(channels=channels, height=height, width=width, frames=frames)
        self._anamorphic = facts["traits"] & Trait.ANAMORPHIC
        self.lengths = facts["depth"].astype(np.int64)
        quick = (self.lengths * facts["height"] * facts["width"] <= _QUICK_TO_DECODE) | (
            self.lengths <= 4 * frames
        )
        self._keeps = quick & (np.cumsum(self.lengths * quick * (channels * height * width)) <= memory)
        self._kept: dict[int, np.ndarray] = {}

    def window_counts(self) -> np.ndarray:
        return np.maximum(1, self.lengths // (self.frames * self.spacing[0]))

    def _windows(self, lengths: np.ndarray, frames: int, noise: Noise | None) -> tuple[np.ndarray, ...]:
        least, most = self.spacing
        if noise is None:
            return np.zeros_like(lengths), np.full_like(lengths, least)
        draws = noise.uniform("window", 2).numpy().astype(np.float64)
        widest = np.clip((lengths - 1) // max(1, frames - 1), least, most)
        steps = least + (draws[:, 0] * (widest - least + 1)).astype(np.int64)
        return (draws[:, 1] * (lengths - (frames - 1) * steps)).astype(np.int64), steps

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        return {"image": self.cut(indices, self.frames, noise)}

    def cut(self, indices: Sequence[int], frames: int, noise: Noise | None) -> Tensor:
        """Windows of any length that these videos hold."""
        starts, steps = self._windows(self.lengths[np.asarray(indices)], frames, noise)
        channels, height, width = self.preparation.shape
        clips = np.empty((len(indices), channels, frames, height, width), np.uint8)
        for place, (index, start, step) in enumerate(zip(indices, starts, steps, strict=True)):
            stop = start + (frames - 1) * step + 1
            if not self._keeps[index]:
                clips[place] = self._decode(index, range(start, stop, step))
                continue
            if index not in self._kept:
                self._kept[index] = self._decode(index, range(self.lengths[index]))
            clips[place] = self._kept[index][:, start:stop:step]
        return torch.from_numpy(clips)

    def _decode(self, index: int, numbers: range) -> np.ndarray:
        frames = frames_of(self.listing, self.name(index), numbers, bool(self._anamorphic[index]))
        try:
            return np.stack([prepared(frame, self.preparation) for frame in frames], axis=1)
        except Unusable as error:
            raise self.failure(index, error) from None


class Footage(NamedTuple):
    """All that an item's clips are cut from: a whole video, or where there is none the item itself."""

    dataset: Dataset
    item: int

    @property
    def frames(self) -> int:
        """The longest clip that it holds."""
        clips = self.dataset
        if isinstance(clips, Clips):
            return (int(clips.lengths[self.item]) - 1) // clips.spacing[0] + 1
        return self.dataset.spec.frames or 0

    def clip(self, frames: int, noise: Noise) -> Tensor:
        """uint8 (1, C, frames, H, W), spaced as in training."""
        if isinstance(self.dataset, Clips):
            return self.dataset.cut([self.item], frames, noise)
        return self.dataset.load([self.item], noise)["image"][:, :, :frames]
