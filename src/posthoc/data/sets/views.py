"""Data sets made of other data sets."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from posthoc.data.types import Batch, Dataset, Loading, mirrored
from posthoc.errors import PosthocError, warn
from posthoc.seeding import Noise
from posthoc.storage.hashing import digest

_ENOUGH_CLIPS = 10_000
_STAND_INS_TRIED = 32


class Undecodable(PosthocError):
    """An item that passed the quick check at the start, and turns out to be damaged."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}. Only decoding shows that. In training, leave the file in place and resume "
            "with data.skip_bad=true; `posthoc data check` lists all such files."
        )


class View(Dataset):
    """Passes everything through to `base`; subclasses change one thing."""

    def __init__(self, base: Dataset) -> None:
        self.base = base
        self.spec, self.loading, self.flips, self.varies = base.spec, base.loading, base.flips, base.varies

    def __len__(self) -> int:
        return len(self.base)

    def window_counts(self) -> np.ndarray:
        return self.base.window_counts()

    def origin(self, index: int) -> tuple[Dataset, int]:
        return self.base.origin(index)

    def all_captions(self) -> list[str]:
        return self.base.all_captions()


class Subset(View):
    def __init__(self, base: Dataset, indices: Sequence[int] | np.ndarray) -> None:
        super().__init__(base)
        self.indices = np.asarray(indices, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.indices)

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        return self.base.load(self.indices[np.asarray(indices)].tolist(), noise)

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), self.indices)

    def window_counts(self) -> np.ndarray:
        return self.base.window_counts()[self.indices]

    def origin(self, index: int) -> tuple[Dataset, int]:
        return self.base.origin(int(self.indices[index]))

    def all_captions(self) -> list[str]:
        captions = self.base.all_captions()
        return [captions[index] for index in self.indices]


class _Windows(Subset):
    """Fixed draws of what training would show of each video."""

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        return super().load(indices, Noise.of(indices, "windows"))

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), "windows")

    def window_counts(self) -> np.ndarray:
        return np.ones(len(self), dtype=np.int64)


def for_scoring(dataset: Dataset) -> Dataset:
    """Images as they are. Long videos give several clips each, until there are enough for a score."""
    if not dataset.spec.frames:
        return dataset
    counts = np.minimum(dataset.window_counts(), -(-_ENOUGH_CLIPS // len(dataset)))
    return _Windows(dataset, np.repeat(np.arange(len(dataset)), counts))


class Forgiving(View):
    """Shows one of `stand_ins` in place of an undecodable item, so that no other sample moves.

    Which one depends on the item alone, and so a resumed run sees what an unbroken one does.
    """

    def __init__(self, base: Dataset, stand_ins: np.ndarray) -> None:
        super().__init__(base)
        self.stand_ins = stand_ins

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        with suppress(Undecodable):
            return self.base.load(indices, noise)
        pieces = [
            self._one(index, None if noise is None else noise[place : place + 1])
            for place, index in enumerate(indices)
        ]
        return {key: _merge([piece[key] for piece in pieces], list(range(len(pieces)))) for key in pieces[0]}

    def _one(self, index: int, noise: Noise | None) -> Batch:
        draws = Noise.of([index], "stand-in").integers("item", len(self.stand_ins), _STAND_INS_TRIED)[0]
        for item in [index, *self.stand_ins[draws.numpy()].tolist()]:
            try:
                return self.base.load([item], noise)
            except Undecodable as error:
                warn(f"{error.args[0]}. It is left out, and another item is shown in its place.")
        raise PosthocError("most of the data is damaged. `posthoc data check` lists the files.")

    def fingerprint(self) -> str:
        return self.base.fingerprint()


class Flipped(View):
    """Mirrors half of the samples; a clip is mirrored as a whole, and a source with its image."""

    def __init__(self, base: Dataset) -> None:
        super().__init__(base)
        self.flips = True

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        batch = self.base.load(indices, noise)
        if noise is not None:
            chosen = mirrored(noise)
            for key in batch.keys() & {"image", "source"}:
                batch[key][chosen] = batch[key][chosen].flip(-1)
        return batch

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), "flipped")


class Annotated(View):
    """Adds each item's label and caption."""

    def __init__(
        self, base: Dataset, labels: np.ndarray | None, classes: Sequence[str], captions: list[str] | None
    ) -> None:
        super().__init__(base)
        self.labels, self.captions = labels, captions
        label_dim = labels.shape[1] if labels is not None and labels.ndim == 2 else 0
        self.spec = base.spec.replace(classes=classes, label_dim=label_dim, captioned=captions is not None)
        self._digest = digest(labels, tuple(classes), captions)

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        batch = self.base.load(indices, noise)
        if self.labels is not None:
            batch["label"] = torch.from_numpy(self.labels[np.asarray(indices)])
        if self.captions is not None:
            batch["caption"] = [self.captions[index] for index in indices]
        return batch

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), self._digest)

    def all_captions(self) -> list[str]:
        return self.captions or []


class Joined(Dataset):
    """Sets of one spec, end to end."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        self.parts = list(parts)
        self.firsts = np.cumsum([0, *map(len, parts)])
        self.spec = parts[0].spec
        needs: tuple[Loading, ...] = ("inline", "threads", "processes")
        self.loading = max((part.loading for part in parts), key=needs.index)
        self.flips = all(part.flips for part in parts)
        self.varies = any(part.varies or part.flips != self.flips for part in parts)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        wanted = np.asarray(indices)
        owners = np.searchsorted(self.firsts, wanted, side="right") - 1
        pieces = []
        for number in np.unique(owners):
            own = owners == number
            own_noise = None if noise is None else noise[torch.from_numpy(own)]
            pieces.append(self.parts[number].load((wanted[own] - self.firsts[number]).tolist(), own_noise))
        order = np.argsort(owners, kind="stable").argsort().tolist()
        return {key: _merge([piece[key] for piece in pieces], order) for key in pieces[0]}

    def fingerprint(self) -> str:
        return digest(*(part.fingerprint() for part in self.parts))

    def window_counts(self) -> np.ndarray:
        return np.concatenate([part.window_counts() for part in self.parts])

    def origin(self, index: int) -> tuple[Dataset, int]:
        owner = np.searchsorted(self.firsts, index, side="right") - 1
        return self.parts[owner].origin(index - int(self.firsts[owner]))

    def all_captions(self) -> list[str]:
        return [caption for part in self.parts for caption in part.all_captions()]


def _merge(columns: list, order: list[int]) -> Tensor | list:
    if isinstance(columns[0], Tensor):
        return torch.cat(columns)[order]
    values = [value for column in columns for value in column]
    return [values[place] for place in order]


def join(parts: Sequence[Dataset]) -> Dataset:
    return parts[0] if len(parts) == 1 else Joined(parts)
