"""Per-sample results that are computed once, so that a larger round or a restarted sweep reuses them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from posthoc import distributed
from posthoc.errors import PosthocError
from posthoc.storage.atomic import remove
from posthoc.storage.tensors import read_tensors, write_tensors

_FORMAT = "posthoc-sweep-cache", 1
_CHUNK = 2000


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=repr).encode())


class RowStore:
    """Rows 0, 1, 2, ... of any number of named series. Every rank calls it; rank 0 keeps the files."""

    def __init__(self, folder: Path | None, identity: Any = None) -> None:
        """Without a folder the rows stay in memory. Those stored under another `identity` are deleted."""
        self._memory: dict[str, Tensor] = {}
        self._folder = folder and folder / _digest([_FORMAT, identity])
        if folder and distributed.rank() == 0:
            for other in set(folder.glob("?" * 32)) - {self._folder}:
                remove(other)

    def rows(self, series: Any, count: int, compute: Callable[[range], Tensor]) -> Tensor:
        """The first `count` rows. `compute` is asked only for those that are missing."""
        name, start, parts = _digest(series), 0, []
        while start < count:
            part = self._read(f"{name}-{start}")
            if part is None:
                part = compute(range(start, min(count, start + _CHUNK * distributed.world_size())))
                self._write(f"{name}-{start}", part)
            parts.append(part)
            start += len(part)
        return torch.cat(parts)[:count]

    def _read(self, name: str) -> Tensor | None:
        if self._folder is None:
            return self._memory.get(name)
        path = self._folder / f"{name}.safetensors"

        def read() -> Tensor | None:
            try:
                return read_tensors(path).get("rows") if path.exists() else None
            except PosthocError:
                return None

        return distributed.on_rank0(read)

    def _write(self, name: str, rows: Tensor) -> None:
        if self._folder is None:
            self._memory[name] = rows
        else:
            path = self._folder / f"{name}.safetensors"
            distributed.on_rank0(lambda: write_tensors(path, {"rows": rows.contiguous()}))
