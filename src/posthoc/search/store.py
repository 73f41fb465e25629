"""Per-sample results that are computed once, so that a larger round or a restarted sweep reuses them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.errors import PosthocError
from posthoc.storage.cache import CacheEntry
from posthoc.storage.hashing import digest
from posthoc.weights.safetensors_file import open_safetensors
from posthoc.weights.tensors import read_tensors, write_tensors

FOLDER = "sweep-cache"
_FORMAT = {"format": "posthoc-sweep-cache", "version": "3"}
_ENTRY = re.compile(r"[0-9a-f]{8}-[0-9a-f]{32}-\d+\.safetensors")
_CHUNK = 2000

T = TypeVar("T")


def _digest(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True, default=repr))


class StaleScores(Exception):
    """A stored score is not what scoring gives now."""


class RowStore:
    """Rows 0, 1, 2, ... of any number of named series. Every rank calls it; rank 0 keeps the files."""

    def __init__(self, folder: Path | None, identity: Any = None, is_known: bool = True) -> None:
        """Without a folder the rows stay in memory. Those stored under another `identity` are deleted.

        `is_known` says that the identity covers all that the rows depend on. If not, as with the user's own
        code, an earlier sweep's rows are checked by computing some again.
        """
        self.is_known = is_known
        self.has_reused = False
        """Whether it has given out rows of an earlier sweep."""
        self._made: set[str] = set()
        self._checked: set[Any] = set()
        self._memory: dict[str, Tensor] = {}
        self._folder, self._identity = folder, _digest([_FORMAT, identity])
        self._delete(keep=self._identity[:8])

    def clear(self) -> None:
        """Delete the entries, and the folder if nothing else is in it."""
        self.has_reused = False
        self._memory.clear()
        self._delete(keep=None)
        if self._folder and distributed.rank() == 0:
            with suppress(OSError):
                self._folder.rmdir()

    def _delete(self, keep: str | None) -> None:
        if self._folder is None or distributed.rank() != 0:
            return
        for path in self._folder.glob("*.safetensors"):
            if _ENTRY.fullmatch(path.name) and path.name[:8] != keep:
                with suppress(PosthocError, OSError):
                    if open_safetensors(path).metadata.get("format") == _FORMAT["format"]:
                        CacheEntry(path).delete()

    def _name(self, series: Any, start: int) -> str:
        return f"{self._identity[:8]}-{_digest([self._identity, series])}-{start}.safetensors"

    def rows_of_each(
        self,
        items: Sequence[T],
        series_of: Callable[[T], Any],
        count: int,
        compute: Callable[[T, range], Tensor],
        expect: Callable[[list[T]], object],
    ) -> Iterator[Tensor]:
        """`rows` for one item after another. `expect` is first told all those that need computing."""
        expect([item for item in items if not self._has(series_of(item), count)])
        for item in items:
            yield self.rows(series_of(item), count, partial(compute, item))

    def _has(self, series: Any, count: int) -> bool:
        start = 0
        while start < count and (piece := self._read(self._name(series, start))) is not None:
            start += len(piece)
        return start >= count

    def rows(self, series: Any, count: int, compute: Callable[[range], Tensor]) -> Tensor:
        """The first `count` rows. `compute` is asked only for those that are missing.

        A series that is a list starts with what names its data, and is alike for all candidates.
        """
        pieces: list[Tensor] = []
        while (start := sum(map(len, pieces))) < count:
            name = self._name(series, start)
            piece = self._read(name)
            if piece is None:
                piece = compute(range(start, min(count, start + _CHUNK * distributed.world_size())))
                self._write(name, piece)
                self._made.add(name)
            elif name not in self._made:
                self.has_reused = True
                if not self.is_known:
                    self._check(piece, _digest([series[0], start]), range(start, start + len(piece)), compute)
                    self._made.add(name)
            pieces.append(piece)
        return torch.cat(pieces)[:count]

    def _check(self, piece: Tensor, data: str, numbers: range, compute: Callable[[range], Tensor]) -> None:
        """Compute again the first piece of each stretch of the data, and any that failed to give numbers."""
        if data in self._checked and piece.isfinite().all():
            return
        again = compute(numbers)
        if again.shape != piece.shape or not torch.allclose(again, piece, equal_nan=True):
            raise StaleScores
        if piece.isfinite().all():
            self._checked.add(data)

    def _read(self, name: str) -> Tensor | None:
        if self._folder is None:
            return self._memory.get(name)
        entry = CacheEntry(self._folder / name)
        return distributed.on_rank0(lambda: read_tensors(entry.path)["rows"] if entry.is_whole() else None)

    def _write(self, name: str, rows: Tensor) -> None:
        if self._folder is None:
            self._memory[name] = rows
            return
        entry = CacheEntry(self._folder / name)

        def write() -> None:
            with entry.writing() as draft:
                write_tensors(draft, {"rows": rows}, _FORMAT)

        distributed.on_rank0(write)
