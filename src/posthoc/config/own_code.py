"""Importing the user's modules from their folders, which may also hold files that must never run.

Those folders stay off `sys.path`, where any library's optional import would find a stray file. A module
comes from them only if a config names it, or if such a module imports it.
"""

import ast
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from posthoc.storage.atomic import write_text
from posthoc.storage.cache import cache_folder

_INSTALLED = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))
_STAND_IN = "from posthoc.config.own_code import load\n\nload({name!a}, {folders!a})\n"
_admitted: dict[str, list[str]] = {}
"""For each top-level module of the user's, the folders that it may import from."""
_as_imported: dict[Path, tuple[ModuleSpec, bytes]] = {}


class _SiblingFinder:
    """Comes after the installed packages, and answers only the imports that the user's modules make."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        folders = _admitted.get(_importing_package())
        return _admit(name, folders) if folders and path is None else None


def _importing_package() -> str:
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module != __name__ and not module.startswith(("importlib", "_frozen_importlib")):
            return module.partition(".")[0]
        frame = frame.f_back
    return ""


def _admit(name: str, folders: list[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, folders)
    if spec is None:
        return None
    if spec.submodule_search_locations:
        # A namespace package would otherwise look for its folders on sys.path again.
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    _allow_siblings(name, folders)
    # Spawned workers inherit sys.path and nothing else, so it gets a folder that leads to this module alone.
    text = _STAND_IN.format(name=name, folders=folders)
    home = cache_folder("imports").absolute() / hashlib.sha256(text.encode()).hexdigest()[:16]
    if not (home / f"{name}.py").exists():
        write_text(home / f"{name}.py", text)
    if str(home) not in sys.path:
        sys.path.append(str(home))
    return spec


def _allow_siblings(name: str, folders: list[str]) -> None:
    _admitted[name] = folders
    if _SiblingFinder not in sys.meta_path:
        sys.meta_path.append(_SiblingFinder)


def load(name: str, folders: list[str]) -> None:
    """Run the top-level module `name` from `folders`, and put it in `sys.modules`."""
    spec = _admit(name, folders)
    if spec is None:
        raise ModuleNotFoundError(f"No module named '{name}'", name=name)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        if spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise


def import_named(name: str, folders: Sequence[Path]) -> ModuleType:
    """The module that a config names: an installed one, or else one from `folders`."""
    top, places = name.partition(".")[0], [str(folder) for folder in folders]
    importlib.invalidate_caches()
    if top not in sys.modules:
        found = None if top in _admitted else importlib.util.find_spec(top)
        if found is None:
            load(top, places)
        elif found.origin and _is_own(found.origin):
            _allow_siblings(top, places)
    module = importlib.import_module(name)
    source_digests(module, folders)  # Remembers the files as they are now.
    return module


def import_file(name: str, folders: Sequence[Path]) -> ModuleType:
    path = next((path.resolve() for folder in folders if (path := folder / name).is_file()), None)
    if path is None:
        raise ImportError(f"there is no file {name}")
    # By its plain name, so that loader workers and the file's own imports find it as well.
    module = import_named(path.stem, [path.parent, *folders])
    if Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise ImportError(f"another module is called '{path.stem}'; rename {path}")
    return module


@functools.cache  # Each launch asks about thousands of modules.
def _is_own(file: str) -> bool:
    path = Path(file)
    in_package_store = {"site-packages", "dist-packages"} & set(path.parts)
    return path.suffix == ".py" and not in_package_store and not any(map(path.is_relative_to, _INSTALLED))


def own_file(module: object) -> Path | None:
    """The module's source, unless it belongs to Python, to posthoc or to an installed package."""
    file = str(getattr(module, "__dict__", {}).get("__file__"))
    return Path(file) if _is_own(file) else None


def source_digests(module: ModuleType, folders: Sequence[Path]) -> dict[str, str]:
    """Hashes of the user's module and of all that it imports of theirs, also inside functions."""
    path = own_file(module)
    if path is None:
        return {}
    root = path.parents[module.__name__.count(".") + (path.stem == "__init__")]
    digests, waiting, seen = {}, [module.__name__], set()
    while waiting:
        name = waiting.pop()
        if not name or name in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        stem = name.replace(".", "/")
        places = [(home, file) for home in (root, *folders) for file in (f"{stem}/__init__.py", f"{stem}.py")]
        for home, file in [(home, file) for home, file in places if (home / file).is_file()][:1]:
            source = _source(name, home / file)
            digests[file] = hashlib.sha256(source).hexdigest()
            waiting += _imported_names(source, package=file.split("/")[:-1])
    return digests


def _source(name: str, path: Path) -> bytes:
    """The code that runs: a file that is edited after its import counts only once it is imported again."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        return path.read_bytes()
    if path not in _as_imported or _as_imported[path][0] is not spec:
        _as_imported[path] = spec, path.read_bytes()
    return _as_imported[path][1]


def _imported_names(source: bytes, package: list[str]) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Python reports it, if the file is ever imported.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*parents, node.module, alias.name])) for alias in node.names)
