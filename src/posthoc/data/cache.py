"""Entries of the cache of encodings, and how any number of processes fill one together.

An entry is a folder with `index.json` and one raw array a key, and appears only when it is whole. Until
then it grows in a workshop, piece by piece. A process takes a piece by its lock, so ranks share the work
without waiting for each other in a collective, and a later process finds the pieces that are done.
"""

import math
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from filelock import FileLock, Timeout
from torch import Tensor

from posthoc import progress
from posthoc.data.parallel import chunks
from posthoc.errors import PosthocError
from posthoc.storage.atomic import remove, write_errors, write_json
from posthoc.storage.cache import CacheEntry, cache_folder
from posthoc.storage.text import check_format, read_json

_FORMAT, _VERSION = "posthoc-encoded", 1
_PIECES = 64
_MOST_BATCHES_IN_PIECE = 32

Encodings = dict[str, Tensor]
Encode = Callable[[list[range]], Iterable[Encodings]]
"""The encodings of these batches of items."""


class Encoded:
    """One folder of the cache: arrays with a row an item, and the items' captions."""

    def __init__(self, folder: Path, reused: bool = True) -> None:
        self.folder, self.reused = folder, reused
        index = read_json(folder / "index.json")
        check_format(index, _FORMAT, _VERSION, folder)
        self.captions: list[str] = index["captions"]
        self.arrays: dict[str, np.ndarray] = {}
        for number, (key, (dtype, *shape)) in enumerate(index["arrays"].items()):
            file = folder / f"{number}.bin"
            self.arrays[key] = np.asarray(np.memmap(file, dtype, "r", shape=tuple(shape)))
        self.size = sum(array.nbytes for array in self.arrays.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoded, (self.folder,)


def _joined(batches: Iterable[Encodings]) -> dict[str, np.ndarray]:
    parts: dict[str, list[np.ndarray]] = {}
    for batch in batches:
        for key, tensor in batch.items():
            rows = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
            if not np.isfinite(rows).all():
                raise PosthocError(f"the encoder's '{key}' holds NaN or infinity. Run it in float32.")
            first = parts.setdefault(key, [])[:1] or [rows]
            if (rows.dtype, rows.shape[1:]) != (first[0].dtype, first[0].shape[1:]):
                raise PosthocError(f"the encoder's '{key}' changes shape or type between batches.")
            parts[key].append(rows)
    return {key: np.concatenate(rows) for key, rows in parts.items()}


class _Workshop:
    """An entry in the making. A piece is done once its record, with its rows' checksum, is there."""

    def __init__(self, folder: Path, lock: FileLock, count: int, batch: int) -> None:
        self.folder, self.lock, self.count, self.batch = folder, lock, count, batch
        size = batch * min(_MOST_BATCHES_IN_PIECE, math.ceil(count / batch / _PIECES))
        self.pieces = chunks(count, size)
        self.path = cache_folder("encoding") / f"{folder.name}-{size}"
        self.draft = self.path / "entry"

    def _record(self, piece: range) -> Path:
        return self.path / f"{piece.start}.json"

    def work(self, encode: Encode, label: str) -> None:
        """Do the pieces that no one else has taken. Then wait for the rest, and do those whose owner died."""
        waiting = [piece for piece in self.pieces if not self._record(piece).exists()]
        with progress.bar(label, self.count, self.count - sum(map(len, waiting))) as bar:
            for patience in (0, -1):
                taken = []
                for piece in waiting:
                    try:
                        self._do(piece, encode, patience)
                        bar.advance(len(piece))
                    except Timeout:
                        taken.append(piece)
                waiting = taken

    def _do(self, piece: range, encode: Encode, patience: float) -> None:
        claim = FileLock(self._record(piece).with_suffix(".lock"), timeout=patience)
        try:
            with claim:
                if not self._record(piece).exists() and not self.folder.exists():
                    batches = [piece[part.start : part.stop] for part in chunks(len(piece), self.batch)]
                    self._store(piece, _joined(encode(batches)))
        except OSError:
            # Whoever finishes the entry clears the workshop, perhaps from under us.
            if not self.folder.exists():
                raise

    def _store(self, piece: range, arrays: dict[str, np.ndarray]) -> None:
        content = xxhash.xxh3_128()
        # One writer at a time: network file systems mix up simultaneous writes to one page.
        with self.lock:
            self.draft.mkdir(exist_ok=True)
            for number, rows in enumerate(arrays.values()):
                if len(rows) != len(piece):
                    raise PosthocError(f"the encoder gave {len(rows)} rows for {len(piece)} items.")
                path = self.draft / f"{number}.bin"
                path.touch()
                with path.open("r+b") as file:
                    file.seek(piece.start * rows[0].nbytes)
                    data = rows.tobytes()
                    file.write(data)
                content.update(data)
            shapes = {key: [rows.dtype.str, self.count, *rows.shape[1:]] for key, rows in arrays.items()}
            write_json(self._record(piece), {"arrays": shapes, "checksum": content.hexdigest()})

    def _shapes_if_whole(self, piece: range) -> dict[str, list[Any]] | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            record, content = read_json(self._record(piece)), xxhash.xxh3_128()
            for number, (dtype, _, *shape) in enumerate(record["arrays"].values()):
                row = math.prod(shape) * np.dtype(dtype).itemsize
                with (self.draft / f"{number}.bin").open("rb") as file:
                    file.seek(piece.start * row)
                    content.update(file.read(len(piece) * row))
            if content.hexdigest() == record["checksum"]:
                return dict(record["arrays"])
        self._record(piece).unlink(missing_ok=True)
        return None

    def finish(self, captions: list[str]) -> None:
        """Make the entry, unless a piece has not survived, as after a power cut. That one is then undone."""
        shapes = [self._shapes_if_whole(piece) for piece in self.pieces]
        if None in shapes:
            return
        if any(own != shapes[0] for own in shapes):
            remove(self.path)
            raise PosthocError("the encoder's output changes shape or type between batches.")
        index = {"format": _FORMAT, "version": _VERSION, "arrays": shapes[0], "captions": captions}
        write_json(self.draft / "index.json", index)
        with CacheEntry(self.folder).writing() as draft:
            self.draft.rename(draft)


def open_entry(
    key: str, count: int, batch: int, encode: Encode, captions: Callable[[], list[str]], label: str
) -> Encoded:
    """The entry of `count` items under `key`. What it still lacks is first encoded, `batch` at a time."""
    folder = cache_folder("encoded") / key
    lock = FileLock(folder.with_suffix(".lock"))
    with write_errors(folder):
        with lock:
            if CacheEntry(folder).is_whole():
                return Encoded(folder)
            CacheEntry(folder).delete()
        workshop = _Workshop(folder, lock, count, batch)
        while not folder.exists():
            # Whether the cache was warm must not show in the run's random numbers.
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                workshop.work(encode, label)
            with lock:
                if not folder.exists():
                    workshop.finish(captions())
        for path in workshop.path.parent.glob(f"{key}-*"):
            shutil.rmtree(path, ignore_errors=True)
        return Encoded(folder, reused=False)
