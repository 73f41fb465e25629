"""The rule for a path that a user chose: posthoc replaces only what it wrote itself, and says so."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from posthoc import progress
from posthoc.errors import PosthocError, first_few, warn
from posthoc.storage.atomic import aside_folder, recover, staged, write_errors

Recogniser = Callable[[Path], object]
"""True for a file or folder that this kind of writer made. One that raises on a foreign file means no."""
Inputs = Iterable[str | os.PathLike[str] | None]


def _holds(outer: Path, inner: Path) -> bool:
    """By identity, which sees through links and a file system that ignores case."""
    inner = inner.resolve()
    return outer.exists() and any(p.exists() and p.samefile(outer) for p in (inner, *inner.parents))


def check_apart(path: Path, inputs: Inputs, flag: str = "--out") -> None:
    """Refuse an output that is an input, lies inside one, or holds one."""
    for source in (Path(item) for item in inputs if item is not None and os.path.lexists(item)):
        inside, around = _holds(source, path), _holds(path, source)
        if inside or around:
            relation = "is" if inside and around else "lies inside" if inside else "holds"
            raise PosthocError(f"the output {path} {relation} the input {source}. Choose another {flag}.")


def _is_foreign(path: Path, ours: Recogniser) -> bool:
    if not path.exists():
        return False
    if path.is_dir():
        recover(path)
        if not any(path.iterdir()):
            return False
    with suppress(Exception):  # Readers of arbitrary bytes fail in arbitrary ways.
        return not ours(path)
    return True


def check_output(path: Path, ours: Recogniser, *, inputs: Inputs = (), flag: str = "--out") -> None:
    """Refuse, before any work, a `path` that may not be written. `flag` is how the user chose it."""
    check_apart(path, inputs, flag)
    if _is_foreign(path, ours):
        found = "holds other files" if path.is_dir() else "is there already, and posthoc did not write it"
        raise PosthocError(f"{path} {found}. Move it away, or choose another {flag}.")


def _added_files(old: Path, new: Path, members: Sequence[str]) -> list[Path]:
    """What the old folder holds beyond the new one's names and the `members`."""
    found = [path.relative_to(old) for path in old.rglob("*") if path.is_symlink() or not path.is_dir()]
    return [name for name in found if not (new / name).exists() and not any(map(name.match, members))]


@contextmanager
def replacing_together(
    paths: Sequence[Path],
    ours: Recogniser,
    *,
    members: Sequence[str] = (),
    inputs: Inputs = (),
    flag: str | None = "--out",
    durable: bool = True,
) -> Iterator[list[Path]]:
    """`replacing` for several paths in one folder. Old and new ones are never there together."""
    folder, inputs = paths[0].parent, list(inputs)
    recover(folder)
    for path in paths:
        check_output(path, ours if flag else lambda _: True, inputs=inputs, flag=flag or "place")
    names = [path.name for path in paths]
    with write_errors(paths[0]), staged(folder, names, durable=durable) as drafts:
        yield drafts
        # All are judged before any moves, since one may vouch for another.
        doubts = [_doubt(path, draft, ours, members) for path, draft in zip(paths, drafts, strict=True)]
        aside = aside_folder(folder)
        for path, doubt in zip(paths, doubts, strict=True):
            if doubt:
                aside.mkdir(parents=True, exist_ok=True)
                path.rename(aside / path.name)
                warn(f"{path} {doubt}, so it was moved to {aside / path.name}.")
        replaced = [path for path in paths if path.is_file() or any(path.glob("*"))]
    if replaced:
        progress.message(f"Replaced the earlier {first_few(replaced)}.")


def _doubt(path: Path, draft: Path, ours: Recogniser, members: Sequence[str]) -> str | None:
    if _is_foreign(path, ours):
        return "was not written by posthoc"
    if path.is_dir() and (added := _added_files(path, draft, members)):
        return f"holds files that may be yours, such as {added[0]}"
    return None


@contextmanager
def replacing(
    path: str | os.PathLike[str],
    ours: Recogniser,
    *,
    members: Sequence[str] = (),
    inputs: Inputs = (),
    flag: str | None = "--out",
    durable: bool = True,
) -> Iterator[Path]:
    """`atomic_path` under the rule.

    What is at `path` and is not `ours` is refused, with advice to change `flag`. With `flag=None`, for a name
    that the user cannot choose, it is set aside instead. So is a folder of ours that holds a file which the
    new folder lacks and no pattern in `members` matches.
    """
    path = Path(path)
    # A link to a folder is kept, and the folder is replaced where it lies.
    place = path.resolve() if path.name in ("", "..") or (path.is_symlink() and path.is_dir()) else path
    with replacing_together([place], ours, members=members, inputs=inputs, flag=flag, durable=durable) as new:
        yield new[0]
