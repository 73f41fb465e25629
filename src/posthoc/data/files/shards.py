"""Tar archives, and several archives read as one."""

import gzip
import tarfile
import zlib
from pathlib import Path

from posthoc import progress
from posthoc.data.files.stores import (
    HIDDEN,
    Store,
    Unreachable,
    Unusable,
    check_member_count,
    check_size,
    inside_name,
    is_junk,
)
from posthoc.errors import PosthocError
from posthoc.limits import MAX_IMAGE_BYTES, MAX_INFLATION
from posthoc.storage.cache import cached_copy
from posthoc.storage.stamps import stamp

TAR_ENDINGS = (".tar", ".tar.gz", ".tgz")


def _inflate(path: Path, copy: Path) -> None:
    limit = max(2**30, MAX_INFLATION * path.stat().st_size)
    with gzip.open(path) as source, copy.open("wb") as target, progress.bar(f"Unpacking {path.name}") as bar:
        try:
            while piece := source.read(2**24):
                if target.tell() > limit:
                    raise PosthocError(f"{path} unpacks to more than the limit of {limit:,} bytes.")
                bar.advance(target.write(piece))
        except gzip.BadGzipFile as error:
            raise EOFError(error) from None


def _seekable(path: Path) -> Path:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return cached_copy(path, "tar-1", lambda copy: _inflate(path, copy)) if is_gzip else path


class Tar(Store):
    """Indexed once, so that a member is one seek away and shards need no shuffle buffer."""

    def __init__(self, path: Path) -> None:
        self.path, self.findings, self.skipped = path, [], {}
        self._stamp = stamp(path)
        self._places: dict[str, tuple[int, int]] = {}
        try:
            self._file = _seekable(path)
            self._index()
        except (tarfile.TarError, EOFError, zlib.error, ValueError, OverflowError, MemoryError) as error:
            if isinstance(error, PosthocError):
                raise
            self._unusable(str(path), f"is truncated or damaged ({error})")
        self.names = sorted(self._places)

    def _index(self) -> None:
        with self._file.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for count, member in enumerate(archive, 1):
                check_member_count(count, self.path)
                if member.size < 0:
                    raise EOFError("a member has a negative size")
                name = inside_name(member.name)
                if name is None:
                    self._unusable(self.where(member.name), "points outside the data set")
                elif member.isdir():
                    continue
                elif any(map(is_junk, name.split("/"))):
                    self.skipped[name] = HIDDEN
                elif member.islnk() and (original := self._places.get(inside_name(member.linkname) or "")):
                    self._places[name] = original
                elif member.isfile() and not member.issparse():
                    if name in self._places:
                        self._repeated(name)
                    self._places[name] = (member.offset_data, member.size)
                else:
                    self._unusable(self.where(name), "is a link or a device, not a file")
            # tarfile takes a cut or a broken header for the end of the archive.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it has no end marker")

    def read(self, name: str, limit: int = MAX_IMAGE_BYTES) -> bytes:
        offset, size = self._places[name]
        check_size(size, limit)
        try:
            with self._file.open("rb") as file:
                file.seek(offset)
                data = file.read(size)
        except OSError as error:
            raise Unreachable(f"cannot be read: {error.strerror}") from None
        if len(data) < size:
            raise Unusable("is truncated")
        return data

    def size(self, name: str) -> int:
        return self._places[name][1]

    def stamp(self, name: str) -> str:
        return self._stamp


class Shards(Store):
    """Archives as one store, whose names are `number/member`."""

    def __init__(self, path: Path, parts: list[Store]) -> None:
        self.path, self._parts = path, parts
        self.names = [f"{number}/{name}" for number, part in enumerate(parts) for name in part.names]
        self.findings = [finding for part in parts for finding in part.findings]
        self.skipped = {
            f"{number}/{name}": cause
            for number, part in enumerate(parts)
            for name, cause in part.skipped.items()
        }

    def _locate(self, name: str) -> tuple[Store, str]:
        number, _, member = name.partition("/")
        return self._parts[int(number)], member

    def read(self, name: str, limit: int = MAX_IMAGE_BYTES) -> bytes:
        part, member = self._locate(name)
        return part.read(member, limit)

    def size(self, name: str) -> int:
        part, member = self._locate(name)
        return part.size(member)

    def stamp(self, name: str) -> str:
        part, member = self._locate(name)
        return f"{part.path.name}:{part.stamp(member)}"

    def where(self, name: str) -> str:
        number = name.partition("/")[0]
        if not number.isdecimal() or int(number) >= len(self._parts):
            return super().where(name)
        part, member = self._locate(name)
        return part.where(member)
