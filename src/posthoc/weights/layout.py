"""Where a tensor's bytes lie in a file, so that any part of it can be read or written without the rest."""

import io
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from posthoc.errors import PosthocError
from posthoc.weights.chunks import Chunks

# Data types go by torch's names. Nothing here imports torch, so listing files does not wait for it.
ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
}
FLOATS = ("float32", "float16", "bfloat16")
_MAX_DIMENSIONS, _MAX_ELEMENTS = 32, 2**56
_ALWAYS_PLAUSIBLE, _MOST_REPEATS = 2**28, 64  # Bytes of a mask; uses of a layer whose weights are tied.
_SAMPLED = 1024  # values


class DamagedFile(PosthocError):
    """A file that is cut short, altered or not what its name says."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"cannot read {path}: {reason}.")
        self.path, self.reason = path, reason

    def __reduce__(self) -> tuple[type, tuple[object, str]]:
        return type(self), (self.path, self.reason)


class NotFiniteTensor(DamagedFile):
    """A file that is whole, but whose training had diverged."""

    @classmethod
    def named(cls, path: Path, name: str) -> "NotFiniteTensor":
        return cls(path, f"its tensor '{name}' holds inf or NaN")


def is_shape(lengths: Sequence[object]) -> bool:
    """Whether numpy and torch can make a tensor of this shape, even if one of its lengths is 0."""
    whole = [length for length in lengths if type(length) is int and length >= 0]
    return len(whole) == len(lengths) <= _MAX_DIMENSIONS and math.prod(filter(None, whole)) < _MAX_ELEMENTS


def check_stated_size(path: Path, entries: Iterable["Entry"]) -> None:
    """Refuse tensors that make gigabytes of a few stored numbers, by their strides or by sharing them."""
    stated = sum(entry.nbytes for entry in entries)
    if stated > _ALWAYS_PLAUSIBLE and stated > _MOST_REPEATS * (size := path.stat().st_size):
        raise DamagedFile(path, f"its tensors state {stated:,} bytes, and it has {size:,}")


class Entry(NamedTuple):
    source: Path | bytes
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None is row-major
    chunks: Chunks | None = None  # where its bytes lie, if ranks saved it in pieces

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEM_SIZES[self.dtype]

    def moved(self, place: Callable[[Path], Path]) -> "Entry":
        """The same tensor in copies of its files. `place` gives each file's copy."""
        if not isinstance(self.source, Path):
            raise PosthocError(
                "a pickle of a protocol before 3 cannot be rewritten. Use --format safetensors."
            )
        chunks = self.chunks and self.chunks.moved(lambda entry: entry.moved(place))
        return self._replace(source=place(self.source), chunks=chunks)


@dataclass
class TensorFile:
    """The table of contents of a weight file. `kind` is safetensors, torch, pickle, edm2 or sharded."""

    path: Path
    kind: str
    entries: dict[str, Entry]
    metadata: dict[str, Any] = field(default_factory=dict)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever goes wrong while parsing `path` as damage to that file."""
    try:
        yield
    except PosthocError:
        raise
    except OSError as error:
        raise DamagedFile(path, error.strerror or str(error)) from error
    except Exception as error:  # Parsers of arbitrary bytes fail in arbitrary ways.
        raise DamagedFile(path, f"it is cut short, damaged or of another format ({error})") from error


def _open_file_budget() -> int:
    if sys.platform == "win32":
        return 0  # Without positioned reads, threads cannot share a file.
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 256 if limit < 0 else min(256, limit // 4)


class Files:
    """Reads and writes parts of tensors from any thread, with a bounded number of open files."""

    def __init__(self, *, writable: bool = False) -> None:
        self._mode = "r+" if writable else "r"
        self._budget = _open_file_budget()
        self._kept: dict[Path, io.FileIO] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> "Files":
        return self

    def __exit__(self, *_: object) -> None:
        while self._kept:
            self._kept.popitem()[1].close()

    def _keep(self, path: Path) -> io.FileIO | None:
        with self._lock:
            if path not in self._kept and len(self._kept) < self._budget:
                self._kept[path] = io.FileIO(path, self._mode)
            return self._kept.get(path)

    def read(self, entry: Entry, start: int, into: memoryview) -> None:
        """Fill `into` with the tensor's bytes in row-major order, from element `start`."""
        source, size = entry.source, ITEM_SIZES[entry.dtype]
        position = entry.offset + start * size
        if entry.chunks:
            values = np.frombuffer(into, f"u{size}")
            for chunk, first, count, where in entry.chunks.parts(start, len(values)):
                run = np.empty(count, values.dtype)
                self.read(chunk, first, run.data.cast("B"))
                values[where] = run
        elif entry.strides is not None:
            into[:] = _strided_part(entry, start, len(into) // size)
        elif isinstance(source, bytes):
            into[:] = source[position : position + len(into)]
        else:
            while into:
                count = self._read_at(source, position, into)
                if not count:
                    raise DamagedFile(source, "it is cut short")
                into, position = into[count:], position + count

    def _read_at(self, path: Path, position: int, into: memoryview) -> int:
        try:
            if kept := self._kept.get(path) or self._keep(path):
                return os.preadv(kept.fileno(), (into,), position)
            with io.FileIO(path) as file:
                file.seek(position)
                return file.readinto(into)
        except OSError as error:
            raise DamagedFile(path, error.strerror or str(error)) from error

    def write(self, entry: Entry, start: int, data: memoryview) -> None:
        """The reverse of `read`."""
        path, size = entry.source, ITEM_SIZES[entry.dtype]
        assert isinstance(path, Path)
        if entry.chunks:
            values = np.frombuffer(data, f"u{size}")
            for chunk, first, _, where in entry.chunks.parts(start, len(values)):
                self.write(chunk, first, values[where].data.cast("B"))
        elif entry.strides is not None:
            _strided(entry, "r+").flat[start : start + len(data) // size] = np.frombuffer(data, f"u{size}")
        elif kept := self._kept.get(path) or self._keep(path):
            position = entry.offset + start * size
            while data:
                count = os.pwrite(kept.fileno(), data, position)
                data, position = data[count:], position + count
        else:
            with path.open("r+b") as file:
                file.seek(entry.offset + start * size)
                file.write(data)


def sample(entry: Entry, files: Files) -> bytearray:
    """Bytes from the middle of a tensor, by which to tell whether two are the same."""
    count = min(entry.numel, _SAMPLED)
    data = bytearray(count * ITEM_SIZES[entry.dtype])
    files.read(entry, (entry.numel - count) // 2, memoryview(data))
    return data


def _strided(entry: Entry, mode: Any) -> np.ndarray:
    size = ITEM_SIZES[entry.dtype]
    buffer = entry.source if isinstance(entry.source, bytes) else np.memmap(entry.source, mode=mode)
    strides = [stride * size for stride in entry.strides or ()]
    return np.ndarray(entry.shape, f"u{size}", buffer, entry.offset, strides)


def _strided_part(entry: Entry, start: int, count: int) -> memoryview:
    row = entry.numel // entry.shape[0]
    first, skipped = divmod(start, row)
    rows = np.ascontiguousarray(_strided(entry, "r")[first : (start + count - 1) // row + 1])
    return rows.reshape(-1)[skipped : skipped + count].view(np.uint8).data


def reserve(path: Path, size: int) -> None:
    """Make a file of `size` bytes. Where the system can, a full disk is found now rather than at the end."""
    with path.open("wb") as file:
        if sys.platform == "linux" and size:
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)


def copy_around(source: Path, path: Path, entries: Iterable[Entry], size: int) -> None:
    """Copy the first `size` bytes of a file, but for the large tensors that are about to be replaced."""
    holes = sorted((e.offset, e.offset + e.nbytes) for e in entries if e.strides is None and e.nbytes > 2**14)
    reserve(path, size)
    with source.open("rb") as old, path.open("r+b") as new:
        position = 0
        for start, end in [*holes, (size, size)]:
            old.seek(position)
            new.seek(position)
            for at in range(position, start, 2**22):
                new.write(old.read(min(2**22, start - at)))
            position = max(position, end)
