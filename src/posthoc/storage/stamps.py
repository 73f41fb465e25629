"""Has this file or folder changed? Two answers: a stamp, which is cheap, and a checksum, which is exact."""

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import xxhash

MISSING = "missing"


def stamp(path: str | os.PathLike[str]) -> str:
    """A short text that is different whenever the content may be. A folder goes by the files inside it.

    It includes the time of the last change of status, which no program can set back. So a copy of a file has
    another stamp, and so has a file that was renamed, linked to or given other permissions.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
    except OSError:
        return MISSING
    if not stat.S_ISDIR(status.st_mode):
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    stamps = [(file.relative_to(path).as_posix(), stamp(file)) for file in _files(Path(path))]
    return xxhash.xxh3_128_hexdigest(ascii(stamps).encode())


def checksum(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of a folder's files."""
    if path.is_dir():
        checksums = [(file.relative_to(path).as_posix(), checksum(file)) for file in _files(path)]
        return xxhash.xxh3_128_hexdigest(ascii(checksums).encode())
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())


def size_of(path: Path) -> int:
    """The bytes in a file, or in a folder's files."""
    return sum(file.stat().st_size for file in _files(path)) if path.is_dir() else path.stat().st_size


def _files(folder: Path) -> Iterator[Path]:
    """Sorted, and through links. Hidden files, such as locks, and Python's caches do not count."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        place = os.path.realpath(parent)
        if place in seen:
            folders.clear()
            continue
        seen.add(place)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        files = [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        yield from filter(os.path.isfile, files)
