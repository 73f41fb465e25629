"""The rule for a path that a user chose: posthoc deletes only the very bytes that it wrote there.

| What is at the path | What happens |
|---|---|
| What the record in `storage.written` says, or what the new output holds too | It is replaced |
| An output that was changed or added to, or has no record, as those of earlier releases | It is set aside |
| Anything else | It is refused, or set aside if the user cannot choose another name |
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from posthoc import progress
from posthoc.errors import PosthocError, first_few, warn
from posthoc.storage.atomic import recover, set_aside, staged, write_errors
from posthoc.storage.written import OwnOutputs, note_written

Recogniser = Callable[[Path], object]
"""True for what looks like an output of this kind. That spares it a refusal, and is no licence to delete it.

One that raises on a foreign file means no. Without one, an output is whatever the record knows.
"""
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


def _is_foreign(path: Path, ours: Recogniser | None) -> bool:
    if not path.exists():
        return False
    if path.is_dir():
        recover(path)
        if not any(path.iterdir()):
            return False
    with suppress(Exception):  # Readers of arbitrary bytes fail in arbitrary ways.
        return not (ours or OwnOutputs(path.parent).knows)(path)
    return True


def _place(path: Path) -> Path:
    """A link to a folder is kept, and the folder is replaced where it lies."""
    return path.resolve() if path.name in ("", "..") or (path.is_symlink() and path.is_dir()) else path


def check_output(
    path: Path, ours: Recogniser | None = None, *, inputs: Inputs = (), flag: str = "--out"
) -> None:
    """Refuse, before any work, a `path` that may not be written. `flag` is how the user chose it."""
    check_apart(path, inputs, flag)
    if _is_foreign(_place(path), ours):
        found = "holds other files" if path.is_dir() else "is there already, and posthoc did not write it"
        raise PosthocError(f"{path} {found}. Move it away, or choose another {flag}.")


def make_way(
    paths: Sequence[Path], ours: Recogniser | None = None, successors: Sequence[Path] | None = None
) -> None:
    """Set aside those of one folder's `paths` that may not be replaced, by the `successors` if given."""
    folder, reasons = paths[0].parent, {}
    written = OwnOutputs(folder)
    # All are judged before any moves, since one may vouch for another.
    for index, path in enumerate(paths):
        loss = written.first_loss(path, successors[index] if successors else None)
        if ours and _is_foreign(path, ours):
            reasons[path] = "was not written by this command"
        elif loss and not written.knows(path):
            reasons[path] = "is not on posthoc's record of what it wrote"
        elif loss == path:
            reasons[path] = "has changed since posthoc wrote it"
        elif loss:
            reasons[path] = f"holds files that may be yours, such as {loss.relative_to(path)}"
    if reasons:
        aside = set_aside(reasons, folder)
        first, *others = reasons
        company = f", with {first_few([path.name for path in others], 2)}" if others else ""
        warn(f"{first} {reasons[first]}, so it was moved to {aside / first.name}{company}.")


@contextmanager
def replacing_together(
    paths: Sequence[Path],
    ours: Recogniser | None = None,
    *,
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
        make_way(paths, ours, drafts)
        replaced = [path for path in paths if path.is_file() or any(path.glob("*"))]
    for path in paths:
        note_written(path)
    if replaced:
        progress.message(f"Replaced the earlier {first_few(replaced)}.")


@contextmanager
def replacing(
    path: str | os.PathLike[str],
    ours: Recogniser | None = None,
    *,
    inputs: Inputs = (),
    flag: str | None = "--out",
    durable: bool = True,
) -> Iterator[Path]:
    """`atomic_path` under the rule. A refusal advises to change `flag`; with None, nothing is refused."""
    with replacing_together([_place(Path(path))], ours, inputs=inputs, flag=flag, durable=durable) as drafts:
        yield drafts[0]
