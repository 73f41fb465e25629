"""Plain pickles, read without running them and without loading the tensors inside."""

import functools
import mmap
import os
import pickletools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from posthoc.weights.inert import STORAGE_DTYPES, Inert, InertUnpickler, Storage, as_numpy
from posthoc.weights.layout import ITEM_SIZES, DamagedFile, Entry, check_stated_size, reading

Bytes = bytes | mmap.mmap

# A pickled storage is a small file in torch's first format: a magic number, a header, a count, the data.
TORCH_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."
_STORAGE_HEADER = re.compile(rb"ctorch(?:\.storage)?\n(\w+)Storage\n.*?q\x01a\.(.{8})", re.DOTALL)
_STOP, _FRAME = b".", b"\x95"
_OPCODES_APART = ("STOP", "FRAME", "PUT", "LONG_BINPUT", "GLOBAL", "INST", "EXT1", "EXT2", "EXT4")
"""Each has a pattern of its own below, ends a run of opcodes, or is refused."""
_BYTES = {b"C": 1, b"B": 4, b"\x8e": 8}
_COUNTED = {**_BYTES, b"X": 4, b"T": 4, b"\x8b": 4, b"\x8d": 8, b"\x96": 8, b"U": 1, b"\x8a": 1}


@functools.cache
def _small_opcodes() -> re.Pattern[bytes]:
    """Matches a run of opcodes that need no attention, which is far quicker than stepping through them."""
    by_width: dict[int, bytes] = defaultdict(bytes)
    for opcode in pickletools.opcodes:
        if opcode.name not in _OPCODES_APART:
            by_width[opcode.arg.n if opcode.arg else 0] += re.escape(opcode.code.encode("latin1"))
    fixed = [b"[%s].{%d}" % (by_width[width], width) for width in (1, 2, 4, 8)]
    short_text = b"|".join(re.escape(bytes([length])) + b".{%d}" % length for length in range(256))
    choices = [
        b"[%s]++" % by_width[0],
        *fixed,
        b"\x8c(?:%s)" % short_text,
        rb"r...\x00|p\d{1,7}\n",  # The unpickler allocates a table as long as the largest memo index.
        rb"[%s][^\n]*\n" % by_width[pickletools.UP_TO_NEWLINE],
        rb"[ci][^\n]*\n[^\n]*\n",
    ]
    return re.compile(b"(?:%s)*+" % b"|".join(choices), re.DOTALL)


def skeleton(data: Bytes, position: int = 0) -> tuple[bytes, int]:
    """The pickle at `position` with `(start, end)` in place of each storage's bytes, and where it ends."""
    parts, skip = [], _small_opcodes().match
    while True:
        run = skip(data, position)
        assert run is not None
        opcode, position = data[run.end() : run.end() + 1], run.end() + 1
        parts.append(run[0])
        if opcode == _STOP:
            return b"".join([*parts, _STOP]), position
        if opcode == _FRAME:
            position += 8
            continue
        if opcode not in _COUNTED:
            raise ValueError(f"no pickle opcode at byte {run.end():,}")
        start = position + _COUNTED[opcode]
        position = start + int.from_bytes(data[position:start], "little")
        if position > len(data):
            raise ValueError("the pickle ends early")
        if opcode in _BYTES and data[start : min(position, start + len(TORCH_MAGIC))] == TORCH_MAGIC:
            parts.append(b"I%d\nI%d\n\x86" % (start, position))
        else:
            parts.append(data[run.end() : position])


def _storage(source: Path | bytes, data: Bytes, start: int, end: int) -> Storage:
    header = _STORAGE_HEADER.search(data, start, min(end, start + 1024))
    if header is None:
        raise ValueError("a tensor's storage has no header")
    dtype = STORAGE_DTYPES[header[1].decode()]
    if int.from_bytes(header[2], "little") * ITEM_SIZES[dtype] != end - header.end():
        raise ValueError("a tensor's storage has the wrong length")
    return Storage(source, header.end(), end - header.end(), dtype)


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    with reading(path), path.open("rb") as file:
        if not path.stat().st_size:
            raise DamagedFile(path, "it is empty")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data


def load_lazily(path: Path) -> tuple[Any, int]:
    """The pickle's value, with an `Entry` for each tensor, and its length in bytes."""
    with mapped(path) as data:

        def locate(payload: Any) -> Storage:
            if isinstance(payload, bytes):  # Protocols before 3 spell bytes as text.
                return _storage(payload, payload, 0, len(payload))
            return _storage(path, data, *payload)

        text, end = skeleton(data)
        unpickler = InertUnpickler(text, locate)
        value = unpickler.load()
        check_stated_size(path, unpickler.tensors)
        return value, end


def realised(value: Any, seen: dict[int, Any] | None = None) -> Any:
    """`value` with real arrays and tensors. Dictionaries of any class become plain ones."""
    seen = {} if seen is None else seen
    if id(value) in seen:
        return seen[id(value)]
    if type(value) is Entry:
        from posthoc.weights.entries import read_entries

        return read_entries({"": value})[""]
    converted = as_numpy(value)
    if converted is not value:
        return converted
    if isinstance(value, dict) and (len(value) or not isinstance(value, Inert)):
        mapping = seen[id(value)] = {}
        mapping.update((key, realised(item, seen)) for key, item in value.items())
        return mapping
    if type(value) is list:
        items = seen[id(value)] = []
        items.extend(realised(item, seen) for item in value)
        return items
    if type(value) is tuple:
        return seen.setdefault(id(value), tuple(realised(item, seen) for item in value))
    return value


def load_inert(path: str | os.PathLike[str]) -> Any:
    """Any plain pickle. Containers, numpy arrays and tensors are real; every other object is `Inert`."""
    with reading(Path(path)):
        return realised(load_lazily(Path(path))[0])
