"""The user's own classes and functions, named in a config by `target` and `params`.

A stored model or run may name such code too, but a name in a file that came from elsewhere is never
imported. Training notes in the user's cache what their own configs named, and only that is loaded.
"""

import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import Field

from posthoc.config.own_code import import_file, import_named, own_file, source_digests
from posthoc.errors import PosthocError, suggestion, warn
from posthoc.schema import Section
from posthoc.storage.atomic import write_json
from posthoc.storage.cache import cache_folder
from posthoc.storage.text import check_format, read_json
from posthoc.training.folder import RunFolder
from posthoc.training.summary import read_run_record

_FORMAT, _VERSION = "posthoc-trust", 1


class Target(Section):
    target: str
    """`package.module.Name`, or `file.py:Name`."""
    params: dict[str, Any] = Field(default_factory=dict)


class Importer:
    """Finds targets among installed packages, then in `folders`."""

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self.folders = list(dict.fromkeys(folder.resolve() for folder in folders))

    def _module(self, target: str) -> tuple[ModuleType, str]:
        home, _, name = target.rpartition(":" if ":" in target else ".")
        if not home or (home.startswith(".") and not home.endswith(".py")):
            raise PosthocError(f"target '{target}' should read like package.module.Name or file.py:Name.")
        try:
            return (import_file if home.endswith(".py") else import_named)(home, self.folders), name
        except ImportError as error:
            raise PosthocError(f"target '{target}' cannot be imported: {error}.") from error

    def find(self, target: str) -> Callable[..., Any]:
        module, name = self._module(target)
        found = getattr(module, name, None)
        if not callable(found):
            hint = suggestion(name, dir(module))
            raise PosthocError(f"target '{target}': {module.__name__} has no '{name}'.{hint}")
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
        sources = {}
        for path in filter(None, map(own_file, list(sys.modules.values()))):
            if names := [path.relative_to(folder) for folder in self.folders if path.is_relative_to(folder)]:
                sources[min(names, key=lambda name: len(name.parts))] = path
        return sources

    def source_digests(self, targets: Iterable[Target]) -> dict[str, str]:
        """A hash of each of the user's files behind `targets`, by a name such as `pkg/net.py`."""
        digests: dict[str, str] = {}
        for target in targets:
            digests |= source_digests(self._module(target.target)[0], self.folders)
        return dict(sorted(digests.items()))

    def fingerprint(self, targets: Iterable[Target]) -> str:
        """Changes when the user's code behind `targets` does, and not when it moves."""
        return hashlib.sha256(json.dumps(self.source_digests(targets)).encode()).hexdigest()


def warn_of_edits(run: RunFolder, now: Mapping[str, str]) -> None:
    """Name the user's files whose `source_digests` differ from those at the run's last launch."""
    recorded = read_run_record(run).get("sources") or _digests_of_copies(run, now)
    if edited := [name for name, digest in now.items() if recorded.get(name, digest) != digest]:
        warn(f"{', '.join(edited)} changed since {run.path} last trained. It goes on with the new code.")


def _digests_of_copies(run: RunFolder, names: Iterable[str]) -> dict[str, str]:
    """For runs that recorded no digests. Each launch copied its files, and the last one counts."""
    resumed = sorted(run.source.glob("resumed-*"), key=lambda folder: (len(folder.name), folder.name))
    copies = ((name, folder / name) for folder in (run.source, *resumed) for name in names)
    return {name: hashlib.sha256(copy.read_bytes()).hexdigest() for name, copy in copies if copy.is_file()}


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
        path = _note_path(target)
        if not path.exists():
            raise PosthocError(
                f"{source} is built by '{target.target}', which no config of yours has named with these "
                "params. posthoc runs no code on a stored file's word. If you have that code and trust it, "
                "run `posthoc train YOUR.yaml --check` with a config that names it."
            )
        note = read_json(path)
        check_format(note, _FORMAT, _VERSION, path)
        folders += map(Path, note["folders"])
    return Importer(folders)
