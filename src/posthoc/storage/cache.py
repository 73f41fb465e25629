"""Where things that can be fetched or computed again are kept, and the check that one is still whole."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from posthoc.errors import PosthocError, warn
from posthoc.storage.atomic import atomic_path, flush_all, remove
from posthoc.storage.hashing import digest
from posthoc.storage.stamps import checksum, size_of, stamp

_ALWAYS_READ = 2**30
"""A larger entry is read again only when its stamp has changed."""


def cache_folder(kind: str) -> Path:
    """`kind` under $POSTHOC_CACHE, or under `posthoc` in the user's cache. Writers create it."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("POSTHOC_CACHE") or user_cache / "posthoc") / kind


@dataclass(frozen=True)
class CacheEntry:
    """A file or folder that can be made again. A seal beside it holds its name and checksum.

    What has no seal, as after a kill, or does not match it, as after a power cut, is never used.
    """

    path: Path

    @classmethod
    def of(cls, kind: str, *key: object, suffix: str = "") -> Self:
        """The entry in the user's cache for `key`, which must hold all that the content depends on."""
        return cls(cache_folder(kind) / f"{digest(*key)}{suffix}")

    @property
    def seal(self) -> Path:
        return self.path.with_name(f"{self.path.name}.xxh3")

    def is_whole(self) -> bool:
        """Whether it is there and may be used. Damage gets a warning."""
        try:
            sealed, _, sealed_stamp = self.seal.read_text("ascii", "replace").partition(" ")
            untouched = sealed_stamp == stamp(self.path)
            if untouched and size_of(self.path) > _ALWAYS_READ:
                return True
            content = self._content()
        except OSError:
            return False
        if content != sealed:
            warn(f"the cached {self.path} is damaged, and is made again.")
            return False
        if not untouched:
            with suppress(PosthocError):  # The cache may be read-only.
                self._write_seal(content)
        return True

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a path at which to make the file or folder. It becomes the entry if the block succeeds."""
        with atomic_path(self.path, durable=False) as draft:
            yield draft
            content = self._content(draft)
            # A large entry is trusted unread later on, so it must have reached the disk before its seal.
            if size_of(draft) > _ALWAYS_READ:
                flush_all(draft)
            remove(self.seal)
        self._write_seal(content)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Let one process do the work for all. Where the cache is read-only, each goes on by itself."""
        from filelock import FileLock  # It imports asyncio, which a reconstruction has no time for.

        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(FileLock(self.path.with_name(f"{self.path.name}.lock")))
            yield

    def made(self, write: Callable[[Path], object]) -> Path:
        """The entry's path, once it is whole. If need be, `write` makes it at the path that it is given."""
        with self.locked():
            if not self.is_whole():
                with self.writing() as draft:
                    write(draft)
        return self.path

    def delete(self) -> None:
        remove(self.seal)
        remove(self.path)

    def _content(self, draft: Path | None = None) -> str:
        return digest(self.path.name, checksum(draft or self.path))

    def _write_seal(self, content: str) -> None:
        with atomic_path(self.seal, durable=False) as draft:
            draft.write_text(f"{content} {stamp(self.path)}", encoding="ascii")


def cached_copy(source: Path, kind: str, write: Callable[[Path], object]) -> Path:
    """Another form of this very file, made by `write`. Copies of its earlier contents are deleted."""
    place = digest(str(source.resolve()))
    entry = CacheEntry(cache_folder(kind) / f"{place}-{digest(stamp(source))}")
    for earlier in entry.path.parent.glob(f"{place}-*"):
        if not earlier.name.startswith(entry.path.name):
            remove(earlier)
    return entry.made(write)
