"""The endless, resumable order of training samples."""

import itertools
from collections.abc import Generator, Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from posthoc.data.parallel import in_order, in_processes
from posthoc.data.sources import Data
from posthoc.data.types import Batch, Dataset
from posthoc.errors import PosthocError
from posthoc.seeding import Noise, derive_seed

__all__ = ["Stream"]

_MIX_PERIOD = 2**16
_SHUFFLE_BLOCK = 2**13


class _Shuffle:
    """Maps draw number j to an item, so that every `size` draws hold each item once."""

    def __init__(self, size: int, seed: int, name: str) -> None:
        # Small sets shuffle many epochs at once: one batch may span hundreds of them.
        self.size, self.span = size, size * max(1, _SHUFFLE_BLOCK // size)
        self.salt = ("order", seed, name)

    def __call__(self, draws: np.ndarray) -> np.ndarray:
        blocks, offsets = np.divmod(draws, self.span)
        items = np.empty_like(draws)
        for block in np.unique(blocks):
            chosen = blocks == block
            items[chosen] = _shuffled(self.size, self.span, int(block), self.salt)[offsets[chosen]]
        return items


@lru_cache(maxsize=32)
def _shuffled(size: int, span: int, block: int, salt: tuple[int | str, ...]) -> np.ndarray:
    keys = Noise.of(torch.arange(span), *salt, block).keys.numpy()
    return keys.reshape(-1, size).argsort(axis=1).ravel().astype(np.min_scalar_type(size))


class _Mixture:
    """Deals positions to the sets in a repeating, evenly spread pattern with the weights' shares."""

    def __init__(self, sizes: dict[str, int], weights: Sequence[float], seed: int) -> None:
        shares = np.array(weights, dtype=np.float64) / sum(weights)
        self.quotas = np.maximum(1, np.rint(shares * _MIX_PERIOD)).astype(np.int64)
        owners = np.repeat(np.arange(len(sizes)), self.quotas)
        turns = np.concatenate([np.arange(quota) for quota in self.quotas])
        order = np.argsort((turns + 0.5) / self.quotas[owners], kind="stable")
        self.owners, self.turns = owners[order], turns[order]
        self.shuffles = [_Shuffle(size, seed, name) for name, size in sizes.items()]
        self.firsts = np.cumsum([0, *sizes.values()])

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        periods, places = np.divmod(positions, len(self.owners))
        items = np.empty_like(positions)
        for number, shuffle in enumerate(self.shuffles):
            own = self.owners[places] == number
            draws = periods[own] * self.quotas[number] + self.turns[places[own]]
            items[own] = self.firsts[number] + shuffle(draws)
        return items


class Stream:
    """Sample k and its augmentation are a function of (seed, k), so resuming needs one integer.

    `workers` and `prefetch` default to those of the config that opened `data`; they never change
    what is served.
    """

    def __init__(
        self, data: Data, seed: int = 0, workers: int | None = None, prefetch: int | None = None
    ) -> None:
        self._data, self.seed = data, seed
        self.workers = data.workers if workers is None else workers
        self.prefetch = prefetch or data.prefetch
        self._dataset: Dataset = data.reference
        sizes = {name: len(dataset) for name, dataset in data.train.items()}
        if not sizes or not all(sizes.values()):
            raise PosthocError("a data set has no items to train on.")
        weights = [data.weights[name] for name in sizes]
        per_item = np.divide(weights, list(sizes.values()))
        even = np.allclose(per_item, per_item[0], rtol=1e-9, atol=0)
        self._order = _Shuffle(len(self._dataset), seed, "") if even else _Mixture(sizes, weights, seed)

    def fork(self, name: str) -> "Stream":
        """The same data in an independent order."""
        return Stream(self._data, derive_seed(self.seed, name), self.workers, self.prefetch)

    def indices(self, start: int, count: int) -> list[int]:
        """The items of `data.reference` that stand at these positions."""
        return self._order(np.arange(start, start + count, dtype=np.int64)).tolist()

    def at(self, start: int, count: int) -> Batch:
        """The samples at positions `start` to `start + count - 1`."""
        positions = torch.arange(start, start + count)
        noise = Noise.of(positions, "augment", self.seed)
        return {**self._dataset.load(self.indices(start, count), noise), "position": positions}

    def batches(
        self, start: int, batch: int, rank: int = 0, world: int = 1, every: int = 1
    ) -> Generator[Batch, None, None]:
        """For ever, this rank's contiguous share of every `every`-th global batch from `start` on."""
        if batch < 1 or batch % world:
            raise PosthocError(f"a batch of {batch} cannot be shared evenly by {world} processes.")
        share = batch // world
        starts = itertools.count(start + rank * share, batch * every)
        if self._dataset.loading == "processes" and self.workers:
            return in_processes(partial(self.at, count=share), starts, self.workers, self.prefetch)
        workers = self.workers if self._dataset.loading == "threads" else 0
        return in_order(partial(self.at, count=share), starts, workers, self.prefetch)
