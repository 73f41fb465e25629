"""Places that hold named files: folders, zip archives and tar shards."""

import io
import os
import re
import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from posthoc.data.findings import Concern, Finding
from posthoc.errors import PosthocError
from posthoc.limits import MAX_ARCHIVE_MEMBERS, MAX_IMAGE_BYTES
from posthoc.storage.atomic import SET_ASIDE
from posthoc.storage.stamps import stamp

_JUNK = frozenset({"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin"})
_SET_ASIDE = re.compile(rf"(^|/){SET_ASIDE}/\d{{3}}$")
HIDDEN = "hidden, or of the operating system"


class Unusable(PosthocError):
    """One item cannot be used. The message is the reason alone; whoever knows the name adds it."""


class Unreachable(Unusable):
    """The file system failed, which says nothing about the item's content."""


def is_junk(part: str) -> bool:
    return part.startswith(".") or part.lower() in _JUNK


def inside_name(written: str, folder: str = "") -> str | None:
    """A path from an archive, or from a table in `folder`, as a member's name; None if it points outside."""
    text = written.replace("\\", "/")
    if text.startswith("/") or re.match("[A-Za-z]:/", text):
        return None
    parts: list[str] = []
    for part in f"{folder}/{text}".split("/"):
        if part == "..":
            if not parts:
                return None
            parts.pop()
        elif part not in ("", "."):
            parts.append(part)
    return "/".join(parts)


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return dot + suffix.lower() if dot and "/" not in suffix else ""


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Unusable(f"has {size:,} bytes; the limit is {limit:,}")


def check_member_count(count: int, path: object) -> None:
    if count > MAX_ARCHIVE_MEMBERS:
        raise PosthocError(f"{path} has more than {MAX_ARCHIVE_MEMBERS:,} members, the limit. Split it.")


class Store(ABC):
    """Files by name. Only listed names are ever read, so no path in metadata can leave the data set."""

    path: Path
    names: list[str]
    findings: list[Finding]
    """What went wrong in listing them."""
    skipped: dict[str, str]
    """Why each file or folder that is not among `names` is not."""

    @abstractmethod
    def read(self, name: str, limit: int = MAX_IMAGE_BYTES) -> bytes:
        """The content; safe in threads and in forked processes. Raises `Unusable`."""

    @abstractmethod
    def stamp(self, name: str) -> str:
        """Cheap, and different whenever the content may be."""

    def open(self, name: str) -> IO[bytes]:
        return io.BytesIO(self.read(name))

    def size(self, name: str) -> int:
        return len(self.read(name))

    def where(self, name: str) -> str:
        return f"{self.path}/{name}" if name else str(self.path)

    def _unusable(self, path: str, reason: str) -> None:
        self.findings.append(Finding(Concern.UNUSABLE, reason, path))

    def _repeated(self, name: str) -> None:
        """Of an archive's members with one name, the last counts, as it would after unpacking."""
        reason = "replaced by a later member of the same name; give each sample a name of its own"
        self.findings.append(Finding(Concern.MISSED, reason, self.where(name)))


class Folder(Store):
    """The given `names`, or all files; with `only`, just those in the folders on the way to these paths."""

    def __init__(self, path: Path, names: Sequence[str] | None = None, only: set[str] | None = None) -> None:
        self.path, self.names, self.findings, self.skipped = path, list(names or ()), [], {}
        self._only = only and {
            str(folder).casefold() for name in only for folder in PurePosixPath(name).parents
        }
        if names is None:
            self._walk("", frozenset())
            self.names.sort()

    def _walk(self, prefix: str, above: frozenset[str]) -> None:
        folder = self.where(prefix.rstrip("/"))
        real = os.path.realpath(folder)
        if real in above:
            self.skipped[prefix.rstrip("/")] = "a link to a folder that holds it"
            return
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if is_junk(entry.name):
                        self.skipped[prefix + entry.name] = HIDDEN
                    elif entry.is_dir() and _SET_ASIDE.search(prefix + entry.name):
                        self.skipped[prefix + entry.name] = "earlier outputs that posthoc set aside"
                    elif entry.is_dir():
                        if self._only is None or (prefix + entry.name).casefold() in self._only:
                            self._walk(f"{prefix}{entry.name}/", above | {real})
                    elif entry.is_file() or not os.path.exists(entry):  # noqa: PTH110
                        self.names.append(prefix + entry.name)
                    else:
                        self.skipped[prefix + entry.name] = "a device or a pipe"
        except OSError as error:
            self._unusable(folder, f"cannot be listed: {error.strerror}")

    def open(self, name: str) -> IO[bytes]:
        try:
            return open(self.where(name), "rb")  # noqa: PTH123
        except OSError as error:
            raise Unreachable(f"cannot be read: {error.strerror}") from None

    def read(self, name: str, limit: int = MAX_IMAGE_BYTES) -> bytes:
        with self.open(name) as file:
            check_size(os.fstat(file.fileno()).st_size, limit)
            return file.read()

    def stamp(self, name: str) -> str:
        return stamp(self.where(name))


class Zip(Store):
    def __init__(self, path: Path) -> None:
        self.path, self.findings = path, []
        self._stamp = stamp(path)
        self._members: dict[str, zipfile.ZipInfo] = {}
        check_member_count(_declared_members(path), path)
        try:
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise PosthocError(
                f"{path} is not a whole zip archive ({error}). Copy or pack it again."
            ) from None
        check_member_count(len(members), path)
        for member in members:
            name = inside_name(member.filename)
            if name is None:
                self._unusable(self.where(member.filename), "points outside the data set")
            elif name and not member.filename.endswith(("/", "\\")):
                if name in self._members:
                    self._repeated(name)
                self._members[name] = member
        self.skipped = {name: HIDDEN for name in self._members if any(map(is_junk, name.split("/")))}
        self.names = sorted(self._members.keys() - self.skipped.keys())

    def read(self, name: str, limit: int = MAX_IMAGE_BYTES) -> bytes:
        # ZipFile shares one file position, which threads would queue for and forked workers would corrupt.
        member = self._members[name]
        check_size(member.file_size, limit)
        if member.flag_bits & 1:
            raise Unusable("is encrypted")
        try:
            with self.path.open("rb") as file:
                file.seek(member.header_offset + 26)
                file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
                with zipfile.ZipExtFile(file, "r", member) as content:
                    return content.read(member.file_size + 1)
        except OSError as error:
            if not error.errno:  # bzip2 reports damage so.
                raise Unusable(f"is damaged inside the archive ({error})") from None
            raise Unreachable(f"cannot be read: {error.strerror}") from None
        except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError) as error:
            raise Unusable(f"is damaged inside the archive ({error})") from None

    def stamp(self, name: str) -> str:
        return self._stamp


def _declared_members(path: Path) -> int:
    """The count in a zip64 end record, read before the directory is; smaller archives have none."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**16 - 98))
        tail = file.read()
    end = tail.rfind(b"PK\x05\x06")
    record = tail[end - 76 : end] if end >= 76 else b""
    return struct.unpack_from("<Q", record, 32)[0] if record.startswith(b"PK\x06\x06") else 0
