"""The user's own classes and functions, named in a config by `target` and `params`.

A stored model or run may name such code too, but a name in a file that came from elsewhere is never
imported. Training notes in the user's cache what their own configs named, and only that is loaded.
"""

import hashlib
import importlib
import importlib.util
import inspect
import json
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import Field

from posthoc.errors import PosthocError, suggestion
from posthoc.schema import Section
from posthoc.storage.atomic import write_json
from posthoc.storage.cache import cache_folder
from posthoc.storage.text import check_format, read_json

_FORMAT, _VERSION = "posthoc-trust", 1


class Target(Section):
    target: str
    """`package.module.Name`, or `file.py:Name`."""
    params: dict[str, Any] = Field(default_factory=dict)


def _import(name: str, folders: Iterable[Path]) -> ModuleType:
    for folder in map(str, folders):
        if folder not in sys.path:
            sys.path.append(folder)
    importlib.invalidate_caches()
    return importlib.import_module(name)


def _import_file(name: str, folders: Iterable[Path]) -> ModuleType:
    path = next((path.resolve() for folder in folders if (path := folder / name).is_file()), None)
    if path is None:
        raise ImportError(f"there is no file {name}")
    # By its plain name, so that loader workers and the file's own imports find it as well.
    module = _import(path.stem, [path.parent])
    if Path(module.__file__ or "").resolve() != path:
        raise ImportError(f"another module is called '{path.stem}'; rename {path}")
    return module


class Importer:
    """Finds targets among installed packages, then in `folders`."""

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self.folders = list(dict.fromkeys(folder.resolve() for folder in folders))

    def find(self, target: str) -> Callable[..., Any]:
        home, _, name = target.rpartition(":" if ":" in target else ".")
        if not home or (home.startswith(".") and not home.endswith(".py")):
            raise PosthocError(f"target '{target}' should read like package.module.Name or file.py:Name.")
        try:
            module = (_import_file if home.endswith(".py") else _import)(home, self.folders)
        except ImportError as error:
            raise PosthocError(f"target '{target}' cannot be imported: {error}.") from error
        if not callable(found := getattr(module, name, None)):
            raise PosthocError(f"target '{target}': {home} has no '{name}'.{suggestion(name, dir(module))}")
        return found

    def build(self, target: str, params: dict[str, Any], *arguments: Any, **offered: Any) -> Any:
        """Call the target. Of `offered`, it gets those that its signature names."""
        factory = self.find(target)
        signature = inspect.signature(factory)
        params = {name: value for name, value in offered.items() if name in signature.parameters} | params
        try:
            signature.bind_partial(*arguments, **params)
            signature.bind(*arguments, **params)
        except TypeError as error:
            unknown = sorted(params.keys() - signature.parameters.keys())
            hint = suggestion(unknown[0], signature.parameters) if unknown else ""
            raise PosthocError(f"target '{target}' does not take these params: {error}.{hint}") from None
        return factory(*arguments, **params)

    def own_sources(self) -> dict[Path, Path]:
        """The imported files that are the user's and no installed package's, by their importable names."""
        installed = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))
        sources = {}
        for module in list(sys.modules.values()):
            path = Path(str(getattr(module, "__dict__", {}).get("__file__")))
            if (
                path.suffix != ".py"
                or "site-packages" in path.parts
                or any(map(path.is_relative_to, installed))
            ):
                continue
            if names := [path.relative_to(folder) for folder in self.folders if path.is_relative_to(folder)]:
                sources[min(names, key=lambda name: len(name.parts))] = path
        return sources


def _note_path(target: Target) -> Path:
    # The params count too: what a harmless target does depends on them.
    text = json.dumps(target.model_dump(mode="json"), sort_keys=True)
    return cache_folder("trusted") / f"{hashlib.sha256(text.encode()).hexdigest()}.json"


def trust(targets: Iterable[Target], importer: Importer) -> None:
    for target in targets:
        folders = [str(folder) for folder in importer.folders]
        write_json(_note_path(target), {"format": _FORMAT, "version": _VERSION, "folders": folders})


def trusted_importer(targets: Iterable[Target], source: object) -> Importer:
    """An importer for targets that a stored file names, if the user's own configs have named them all."""
    folders: list[Path] = []
    for target in targets:
        if not (path := _note_path(target)).exists():
            raise PosthocError(
                f"{source} is built by '{target.target}', which no config of yours has named with these "
                "params. posthoc runs no code on a stored file's word. If you have that code and trust it, "
                "run `posthoc train YOUR.yaml --check` with a config that names it."
            )
        note = read_json(path)
        check_format(note, _FORMAT, _VERSION, path)
        folders += map(Path, note["folders"])
    return Importer(folders)
