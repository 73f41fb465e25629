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
from posthoc.storage.hashing import digest, weights_hash
from posthoc.weights.safetensors_file import open_safetensors
from posthoc.weights.tensors import read_entries, write_tensors

FOLDER = "sweep-cache"
_FORMAT = {"format": "posthoc-sweep-cache", "version": "2"}
_ENTRY = re.compile(r"[0-9a-f]{8}-[0-9a-f]{32}-\d+\.safetensors")
_CHUNK = 2000

T = TypeVar("T")


def _digest(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True, default=repr))


def _checksum(name: str, rows: Tensor) -> str:
    return digest(name, str(rows.dtype), tuple(rows.shape), weights_hash({"rows": rows}))


class RowStore:
    """Rows 0, 1, 2, ... of any number of named series. Every rank calls it; rank 0 keeps the files."""

    def __init__(self, folder: Path | None, identity: Any = None) -> None:
        """Without a folder the rows stay in memory. Those stored under another `identity` are deleted."""
        self._memory: dict[str, Tensor] = {}
        self._folder, self._identity = folder, _digest([_FORMAT, identity])
        self._delete(keep=self._identity[:8])

    def clear(self) -> None:
        """Delete the entries, and the folder if nothing else is in it."""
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
                        path.unlink()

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
        """The first `count` rows. `compute` is asked only for those that are missing."""
        pieces: list[Tensor] = []
        while (start := sum(map(len, pieces))) < count:
            if (piece := self._read(name := self._name(series, start))) is None:
                piece = compute(range(start, min(count, start + _CHUNK * distributed.world_size())))
                self._write(name, piece)
            pieces.append(piece)
        return torch.cat(pieces)[:count]

    def _read(self, name: str) -> Tensor | None:
        if self._folder is None:
            return self._memory.get(name)
        path = self._folder / name

        def read() -> Tensor | None:
            with suppress(PosthocError, KeyError):
                if path.exists():
                    file = open_safetensors(path)
                    rows = read_entries(file.entries)["rows"]
                    return rows if file.metadata["checksum"] == _checksum(name, rows) else None
            return None

        return distributed.on_rank0(read)

    def _write(self, name: str, rows: Tensor) -> None:
        if self._folder is None:
            self._memory[name] = rows
        else:
            path, about = self._folder / name, _FORMAT | {"checksum": _checksum(name, rows)}
            distributed.on_rank0(lambda: write_tensors(path, {"rows": rows}, about))
