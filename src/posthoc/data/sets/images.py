"""Data sets of still images and of ready-made latents and tokens."""

from collections.abc import Sequence

import numpy as np
import torch

from posthoc.data.files.decoding import Preparation, from_channels_first
from posthoc.data.files.stores import Unreachable, Unusable
from posthoc.data.readers.listing import Listing
from posthoc.data.readers.muse import read_text_features
from posthoc.data.sets.survey import read_latent
from posthoc.data.sets.views import Undecodable
from posthoc.data.types import Batch, Dataset, DataSpec, Loading
from posthoc.errors import PosthocError
from posthoc.seeding import Noise
from posthoc.storage.hashing import digest

_FEATURES_HASHED = 64


class Listed(Dataset):
    """The `usable` items of a listing, whose contents have these `hashes`."""

    def __init__(self, listing: Listing, usable: np.ndarray, hashes: np.ndarray, *settings: object) -> None:
        self.listing, self.usable = listing, usable
        self._fingerprint = digest(listing.kind, hashes, *settings)

    def __len__(self) -> int:
        return len(self.usable)

    def fingerprint(self) -> str:
        return self._fingerprint

    def name(self, index: int) -> str:
        return self.listing.names[self.usable[index]]

    def failure(self, index: int, error: Unusable) -> PosthocError:
        fault = f"{self.listing.where(self.name(index))} {error}"
        if isinstance(error, Unreachable):
            return PosthocError(f"{fault}. It was there at the start; put it back, and resume.")
        return Undecodable(fault)


class Images(Listed):
    """Prepares images on demand, and keeps as many as fit in `memory` bytes."""

    def __init__(
        self, listing: Listing, usable: np.ndarray, hashes: np.ndarray, preparation: Preparation, memory: int
    ) -> None:
        super().__init__(listing, usable, hashes, preparation.settings())
        self.preparation = preparation
        self.spec = DataSpec(
            channels=preparation.channels, height=preparation.height, width=preparation.width
        )
        array = listing.array
        as_is = array is not None and array.shape[1:] == preparation.shape and not preparation.transforms
        if array is not None and as_is and len(usable) == len(array):
            self._kept, self._is_kept = array, np.ones(len(array), bool)
            self.loading = "inline" if array.nbytes <= memory else "threads"
        else:
            # Every epoch visits every item, so keeping a fixed part does as well as any eviction rule.
            room = min(len(usable), memory // int(np.prod(preparation.shape)))
            self._kept = np.empty((room, *preparation.shape), np.uint8)
            self._is_kept = np.zeros(len(usable), bool)

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        wanted = np.asarray(indices, dtype=np.int64)
        kept = self._is_kept[wanted]
        images = np.empty((len(wanted), *self.preparation.shape), np.uint8)
        images[kept] = self._kept[wanted[kept]]
        for place in np.flatnonzero(~kept):
            images[place] = self._prepare(wanted[place])
        return {"image": torch.from_numpy(images)}

    def _prepare(self, index: int) -> np.ndarray:
        if self._is_kept[index]:
            return self._kept[index]
        if self.listing.array is not None:
            image = self.preparation.apply(from_channels_first(self.listing.array[self.usable[index]]))
        else:
            assert self.listing.store
            try:
                image = self.preparation.read(self.listing.store.read(self.name(index)))
            except Unusable as error:
                raise self.failure(index, error) from None
        if index < len(self._kept):
            self._kept[index] = image
            self._is_kept[index] = True
        return image


class Latents(Listed):
    """EDM2's latent sets: one .npy of means and deviations an item."""

    def __init__(self, listing: Listing, usable: np.ndarray, hashes: np.ndarray, spec: DataSpec) -> None:
        super().__init__(listing, usable, hashes)
        self.spec = spec

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        assert self.listing.store
        latents = []
        for index in indices:
            try:
                latents.append(read_latent(self.listing.store, self.name(index)))
            except Unusable as error:
                raise self.failure(index, error) from None
        return {"latent": torch.from_numpy(np.stack(latents))}


class TokenArray(Listed):
    """Ready-made tokens: the rows of an (N, 1, H, W) array."""

    loading: Loading = "inline"

    def __init__(self, listing: Listing, usable: np.ndarray, hashes: np.ndarray, spec: DataSpec) -> None:
        sampled = []
        if listing.text_features and listing.store:
            # Those of a published set take 600 GB, too much to hash at each start.
            for place in usable[:: max(1, len(usable) // _FEATURES_HASHED)]:
                sampled.append(
                    digest(np.frombuffer(listing.store.read(listing.text_features[place]), np.uint8))
                )
            self.loading = "threads"
        super().__init__(listing, usable, hashes, *sampled)
        self.spec = spec

    def _features(self, index: int) -> np.ndarray:
        assert self.listing.store and self.listing.text_features
        try:
            return read_text_features(self.listing.store, self.listing.text_features[self.usable[index]])
        except Unusable as error:
            raise self.failure(index, error) from None

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        assert self.listing.array is not None
        rows = self.listing.array[self.usable[np.asarray(indices)], 0]
        batch = {"tokens": torch.from_numpy(rows.astype(np.int64))}
        if self.listing.text_features:
            batch["text"] = torch.from_numpy(np.stack([self._features(index) for index in indices]))
        return batch
