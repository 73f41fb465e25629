"""Copying from an input into what people may publish: only what lies inside the input goes along."""

import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from posthoc.errors import warn

Ignore = Callable[[str, list[str]], Collection[str]]
"""As for `shutil.copytree`: given a folder and the names in it, those to leave out."""


def lies_inside(path: Path, root: Path) -> bool:
    """Whether `path` is a file or folder whose content, links followed, belongs to `root`."""
    if not (path.is_file() or path.is_dir()):
        return False
    place, root = path.resolve(), root.resolve()
    # In the Hub's cache, each file of `REPOSITORY/snapshots/COMMIT` is a link into `REPOSITORY/blobs`.
    repositories = [folder.parent for folder in root.parents if folder.name == "snapshots"]
    if any(place.parent == repository / "blobs" for repository in repositories):
        return True
    # A large one leads on to `blobs/XX/` beside the repositories, which share it.
    shared = [folder.with_name("blobs") for folder in repositories if "--" in folder.name]
    return place.is_relative_to(root) or place.parent.parent in shared


def copy_inside(source: Path, target: Path, root: Path | None = None, ignore: Ignore | None = None) -> None:
    """Copy a file or folder. Devices, and links that lead out of `root`, are named and left out.

    `root` is the input that the user gave, and by default the folder `source`. The copy holds no links.
    """
    _copy(source, target, root or source, ignore, above=())


def _copy(source: Path, target: Path, root: Path, ignore: Ignore | None, above: tuple[Path, ...]) -> None:
    if not lies_inside(source, root):
        found = f"a link to {source.readlink()}" if source.is_symlink() else "not a plain file"
        warn(f"{source} is {found}, and was left out: only files inside {root} are copied.")
    elif source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    elif any(folder.is_relative_to(source.resolve()) for folder in above):
        warn(f"{source} is a link to a folder that holds it, and was left out.")
    else:
        target.mkdir(parents=True, exist_ok=True)
        names = sorted(path.name for path in source.iterdir())
        ignored = ignore(str(source), names) if ignore else ()
        for name in names:
            if name not in ignored:
                _copy(source / name, target / name, root, ignore, (*above, source.resolve()))
