"""Writes that leave the old content or the new, never a part.

A writer works in a hidden stage beside its target, and holds the stage's lock for as long as it lives:

    .partial-TOKEN/new/     what is being written; renamed to ready/ once the targets are out of the way
    .partial-TOKEN/old/     the targets that stepped aside

So the next writer in that folder can tell what a killed one left, and undo or finish its last renames.
"""

import itertools
import json
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from posthoc.errors import PosthocError, warn

SET_ASIDE = "set-aside"
_PARTIAL = re.compile(r"\.partial-[0-9a-f]{8}(-.+)?", re.DOTALL)
_PARTS = ("new", "old", "ready")
_ABANDONED_AFTER = 24 * 3600  # seconds, for what has no lock to ask
_CROWDED = 250  # Folders of more entries are searched only once, or writing n pictures would take n squared.
_crowded_folders: set[Path] = set()


def partial_name(path: Path) -> Path:
    """A hidden sibling, for work that several processes share. `commit` gives it its name."""
    return path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")


def is_draft(path: Path) -> bool:
    """Whether `path` lies in work that has not been given its name yet."""
    return any(map(_PARTIAL.fullmatch, path.parts))


def remove(path: Path) -> None:
    """Delete a file, a folder or a link, never what a link points to. It is an error if anything stays."""
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    except OSError as error:
        if os.path.lexists(path):
            raise PosthocError(f"could not delete {path}: {error.strerror or error}.") from error


def discard(path: Path) -> None:
    """`remove`, such that a kill midway leaves no part of a folder under its name."""
    if path.is_symlink() or not path.is_dir():
        remove(path)
        return
    folders = [path.parent, path, *(item for item in path.rglob("*") if item.is_dir())]
    if fixed := [item for item in folders if not item.is_symlink() and not os.access(item, os.W_OK)]:
        raise PosthocError(f"could not delete {path}: {fixed[0]} is read-only.")
    with staged(path.parent, [path.name], durable=False):
        pass


def set_aside(paths: Iterable[Path], root: Path) -> Path:
    """Move what is in the way, and may not be deleted, to the next free `root/set-aside/000`. Returns that.

    Each keeps its place under `root`. With nothing to move, the folder is not made.
    """
    aside = next(path for n in itertools.count() if not (path := root / SET_ASIDE / f"{n:03d}").exists())
    for path in paths:
        target = aside / path.relative_to(root)
        with write_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
    return aside


def flush_all(path: Path) -> None:
    """Wait until a file, or all in a folder, has reached the disk."""
    for item in path.rglob("*") if path.is_dir() else [path]:
        _flush(item)


def _flush(path: Path) -> None:
    if path.is_symlink() or (path.is_dir() and os.name == "nt"):
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _take(file: BinaryIO, *, wait: bool) -> bool:
    """Whether a stage's lock could be taken. It goes with the file, or the process, however that ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


def _new_stage(folder: Path) -> tuple[Path, BinaryIO]:
    """A stage and its lock. Until it is locked it looks abandoned, so another writer may remove it."""
    while True:
        stage = folder / f".partial-{secrets.token_hex(4)}"
        stage.mkdir()
        with ExitStack() as stack, suppress(FileNotFoundError):
            lock = stack.enter_context((stage / "lock").open("ab"))
            _take(lock, wait=True)  # A file system without locks refuses them to the next writer too.
            if os.path.samestat(os.fstat(lock.fileno()), (stage / "lock").stat()):
                stack.pop_all()
                return stage, lock


def _close_stage(stage: Path, lock: BinaryIO) -> None:
    """Settle and remove a stage whose lock is held."""
    with lock:
        _settle(stage)
        shutil.rmtree(stage, ignore_errors=True)
    # Windows and NFS keep the lock's file until it is closed.
    with suppress(OSError):
        if sys.platform == "win32":
            (stage / "lock").unlink()
        stage.rmdir()


def _settle(stage: Path) -> None:
    """Finish the renames if the new content had begun to appear, or else undo them. Then empty the stage."""
    for item in list((stage / ("ready" if (stage / "ready").exists() else "old")).glob("*")):
        place = stage.parent / item.name
        if os.path.lexists(place):
            place = set_aside([], stage.parent) / item.name
            place.parent.mkdir(parents=True)
            warn(f"an interrupted write of {stage.parent / item.name} left another version in {place}.")
        item.rename(place)
    for part in _PARTS:
        remove(stage / part)


def _remove_abandoned(folder: Path, grace: float) -> int:
    """Returns the number of entries in the folder."""
    entries = list(folder.iterdir()) if folder.is_dir() else []
    for path in (entry for entry in entries if _PARTIAL.fullmatch(entry.name)):
        with suppress(OSError, PosthocError):  # It may be another user's, or have just finished.
            is_stage = path.name.count("-") == 1 and path.is_dir() and not path.is_symlink()
            if is_stage:
                with (path / "lock").open("ab") as lock:
                    if _take(lock, wait=False):
                        _close_stage(path, lock)
            elif time.time() - path.lstat().st_mtime >= grace:
                remove(path)
    return len(entries)


def recover(folder: Path) -> None:
    """Clear up after killed writers in `folder`. Live ones are left alone. Every write begins with this."""
    if folder not in _crowded_folders and _remove_abandoned(folder, _ABANDONED_AFTER) > _CROWDED:
        _crowded_folders.add(folder)


def remove_partials(folder: Path) -> None:
    """`recover`, and delete each `partial_name` too. Only the folder's one writer may call this."""
    _remove_abandoned(folder, grace=float("-inf"))


@contextmanager
def write_errors(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PosthocError(f"could not write {path}: {error.strerror or error}.") from error


@contextmanager
def staged(folder: Path, names: Sequence[str], *, durable: bool = True) -> Iterator[list[Path]]:
    """Yield a draft's path for each name. If the block succeeds, the drafts replace those in `folder`.

    Old and new are never there together. A name whose draft was not made is removed. An error in the block
    passes unchanged.
    """
    target = folder / names[0] if len(names) == 1 else folder
    with write_errors(target):
        folder.mkdir(parents=True, exist_ok=True)
        recover(folder)
        stage, lock = _new_stage(folder)
    try:
        with write_errors(target):
            (stage / "new").mkdir()
        yield [stage / "new" / name for name in names]
        with write_errors(target):
            _publish(stage, names, durable)
    finally:
        with write_errors(target):
            _close_stage(stage, lock)
    if durable:
        _flush(folder)


def _publish(stage: Path, names: Sequence[str], durable: bool) -> None:
    folder, new = stage.parent, stage / "new"
    if durable:
        flush_all(new)
    draft, place = new / names[0], folder / names[0]
    if len(names) == 1 and draft.exists() and not (draft.is_dir() and place.is_dir()):
        draft.replace(place)
        return
    # A rename cannot replace a folder that has files, nor several things at once, so the old ones step aside.
    (stage / "old").mkdir()
    for name in names:
        if os.path.lexists(folder / name):
            (folder / name).rename(stage / "old" / name)
    new.rename(stage / "ready")


@contextmanager
def atomic_path(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path; the file or folder made there becomes `path` if the block succeeds.

    It replaces whatever is there: for a path that a user chose, see `storage.replacing`. `durable` waits for
    the disk, so that the result also survives a power cut. Leave it on for whatever cannot be made again.
    """
    path = Path(path)
    place = path.resolve() if path.name in ("", "..") else path
    with write_errors(path), staged(place.parent, [place.name], durable=durable) as (draft,):
        yield draft
        draft.lstat()  # A block that made nothing must not delete what is there.


def commit(partial: Path, path: Path) -> None:
    """Give a finished file or folder its final name, replacing what is there."""
    with atomic_path(path) as draft:
        partial.rename(draft)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: str | os.PathLike[str], value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")
