"""Writes that leave the old content or the new, never a part."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from posthoc.errors import PosthocError

_PARTIAL = ".partial-"


def partial_name(path: Path) -> Path:
    """A hidden sibling that keeps the suffix, from which writers tell the format."""
    return path.with_name(f"{_PARTIAL}{secrets.token_hex(4)}-{path.name}")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def remove_partials(folder: Path) -> None:
    """Delete what a killed writer left. Only the folder's one writer may call this."""
    for path in folder.glob(f"{_PARTIAL}*"):
        remove(path)


def _flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(partial: Path, path: Path, *, durable: bool = True) -> None:
    """Give a finished file or folder its final name, replacing what is there."""
    if durable:
        for item in [*partial.rglob("*"), partial]:
            _flush(item)
    if partial.is_dir() and path.is_dir():
        # A rename cannot replace a folder that has files, so the old one steps aside first.
        old = path.rename(partial_name(path))
        partial.rename(path)
        remove(old)
    else:
        partial.replace(path)
    if durable:
        _flush(path.parent)


@contextmanager
def atomic_path(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path; the file or folder made there becomes `path` if the block succeeds.

    `durable` waits for the disk, so that the result also survives a power cut. Leave it on for
    whatever cannot be made again.
    """
    path = Path(path)
    partial = partial_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        commit(partial, path, durable=durable)
    except OSError as error:
        raise PosthocError(f"could not write {path}: {error.strerror or error}.") from error
    finally:
        remove(partial)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: str | os.PathLike[str], value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")
