"""Who is reading a folder of checkpoints, so that nobody deletes from it meanwhile.

A reader may not write there, so its mark is a lock in the user's cache. It dies with its process.
"""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from posthoc.errors import PosthocError
from posthoc.storage.cache import cache_folder
from posthoc.storage.hashing import digest

_GATE = "gate"  # held by whoever deletes, and for a moment by a reader who arrives


def _marks_of(folder: Path) -> Path:
    marks = cache_folder("readers") / digest(os.path.normcase(folder.resolve()))
    marks.mkdir(parents=True, exist_ok=True)
    return marks


@contextmanager
def reading_from(folders: Iterable[Path]) -> Iterator[None]:
    """Keep `deleting_from` out of these folders."""
    with ExitStack() as stack:
        for folder in sorted(set(folders)):
            with suppress(OSError):  # A cache that is read-only must not stop the work.
                mark = _marks_of(folder) / f"reader-{secrets.token_hex(8)}"
                with FileLock(mark.with_name(_GATE)):
                    stack.callback(mark.unlink, missing_ok=True)
                    stack.enter_context(FileLock(mark))
        yield


@contextmanager
def deleting_from(folder: Path) -> Iterator[None]:
    """Refuse a folder that is being read, and keep new readers waiting."""
    with ExitStack() as stack:
        try:
            marks = _marks_of(folder)
            stack.enter_context(FileLock(marks / _GATE, timeout=5))
            for mark in marks.glob("reader-*"):
                with FileLock(mark, timeout=0):
                    pass
                mark.unlink(missing_ok=True)  # Its reader was killed.
        except Timeout:
            raise PosthocError(
                f"another process, such as a sweep, is using {folder}. Stop it, or wait for it to end."
            ) from None
        except OSError as error:
            raise PosthocError(
                f"cannot tell whether a sweep is using {folder}: {error}. "
                "Set POSTHOC_CACHE to a writable folder."
            ) from error
        yield
