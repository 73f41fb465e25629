"""What `torch.save` writes, zipped or in its first format, read without running it."""

import io
import json
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

from posthoc.weights.contents import Contents, state_dicts
from posthoc.weights.inert import InertUnpickler, Storage, storage_dtype
from posthoc.weights.layout import ITEM_SIZES, DamagedFile, reading
from posthoc.weights.pickles import TORCH_MAGIC, Bytes, mapped, skeleton

_RECORD = "posthoc.json"
Span = tuple[int, int]  # the start and the end of an archive that shares its file with others


class _Window(io.RawIOBase):
    """A span of a mapped file, as a file of its own."""

    def __init__(self, data: Bytes, span: Span) -> None:
        self._data, (self._start, self._end), self._position = data, span, span[0]

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(self._start, (self._start, self._position, self._end)[whence] + offset)
        return self._position - self._start

    def read(self, size: int = -1) -> bytes:
        end = self._end if size < 0 else min(self._end, self._position + size)
        part = self._data[self._position : end]
        self._position += len(part)
        return part


def _archive(data: Bytes, span: Span) -> zipfile.ZipFile:
    window: Any = _Window(data, span)
    return zipfile.ZipFile(window)


def _data_start(data: Bytes, header: int) -> int:
    return header + 30 + sum(struct.unpack_from("<HH", data, header + 26))


def _load_zipped(path: Path, data: Bytes, span: Span) -> tuple[Any, Any]:
    with _archive(data, span) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise DamagedFile(path, "it is compressed, which torch.save never does")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise DamagedFile(path, "it was written on a big-endian machine")

        def locate(reference: Any) -> Storage:
            member = members[f"data/{reference[2]}"]
            start = _data_start(data, span[0] + member.header_offset)
            return Storage(path, start, min(member.file_size, span[1] - start), storage_dtype(reference[1]))

        record = json.loads(archive.read(members[_RECORD])) if _RECORD in members else None
        return InertUnpickler(skeleton(archive.read(members["data.pkl"]))[0], locate).load(), record


def _load_unzipped(path: Path, data: Bytes) -> Any:
    """Five pickles, of which the fourth is the value and the fifth orders the storages that follow."""
    pickles, position = [], 0
    for _ in range(5):
        text, position = skeleton(data, position)
        pickles.append(text)
    storages: dict[str, Storage] = {}

    def measure(reference: Any) -> Any:
        if reference[0] == "module":  # A module's class, with its source text.
            return reference[1]
        dtype = storage_dtype(reference[1])
        return storages.setdefault(reference[2], Storage(path, 0, reference[4] * ITEM_SIZES[dtype], dtype))

    InertUnpickler(pickles[3], measure).load()
    for key in InertUnpickler(pickles[4], measure).load():
        storages[key] = storages[key]._replace(offset=position + 8)
        position += 8 + storages[key].nbytes
    if position > len(data):
        raise DamagedFile(path, "it is cut short")
    return InertUnpickler(pickles[3], measure).load()


def load_torch(path: Path, span: Span | None = None) -> tuple[Any, Any]:
    """The saved value, with an `Entry` for each tensor, and posthoc's record if there is one."""
    with mapped(path) as data:
        if span is None and data[: len(TORCH_MAGIC)] == TORCH_MAGIC:
            return _load_unzipped(path, data), None
        return _load_zipped(path, data, span or (0, len(data)))


def torch_contents(path: Path) -> Contents:
    top, record = load_torch(path)
    with reading(path):
        return Contents(
            path, "torch", top if isinstance(top, dict) else {}, state_dicts(top), {"posthoc": record}
        )


def _checksum(file: IO[bytes], size: int) -> bytes:
    checksum = 0
    for done in range(0, size, 2**22):
        checksum = zlib.crc32(file.read(min(2**22, size - done)), checksum)
    return struct.pack("<I", checksum)


def renew_checksums(path: Path, span: Span | None = None) -> None:
    """Mend an archive whose tensors were overwritten."""
    with mapped(path) as data:
        span = span or (0, len(data))
        archive = _archive(data, span)
    listed = span[0] + archive.start_dir
    with path.open("r+b") as file:
        for member in archive.infolist():
            header = span[0] + member.header_offset
            file.seek(header + 26)
            file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
            checksum, end = _checksum(file, member.file_size), file.tell()
            # It stands in the directory, and again in a descriptor after the data or else in the header.
            descriptor = end + 4 if file.read(4) == b"PK\x07\x08" else end
            for position in (descriptor if member.flag_bits & 8 else header + 14, listed + 16):
                file.seek(position)
                file.write(checksum)
            file.seek(listed + 28)
            listed += 46 + sum(struct.unpack("<HHH", file.read(6)))


def seal_torch(path: Path, record: dict[str, Any]) -> None:
    """Renew the checksums of a copy whose tensors were overwritten, and add a record that torch ignores."""
    with reading(path), path.open("rb") as start:
        if start.read(len(TORCH_MAGIC)) == TORCH_MAGIC:
            return
    renew_checksums(path)
    with zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        archive.writestr(zipfile.ZipInfo(f"{root}/{_RECORD}"), json.dumps(record))
