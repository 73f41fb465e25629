"""Keeping this machine's paths out of an export, and finding what they named when it is opened again."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from posthoc.errors import PosthocError
from posthoc.storage.atomic import write_json
from posthoc.storage.cache import cache_folder
from posthoc.storage.hashing import digest
from posthoc.storage.text import read_json

_TEXTS = ("classes", "prompts", "phrase", "negative_prompt")
"""Keys that hold a user's words, which may begin with a slash."""
_HERE = "./"

Change = Callable[[str, str], str]
"""From the dotted key of a text and the text, to what replaces it."""


def _changed(value: Any, change: Change, key: str = "") -> Any:
    if isinstance(value, dict):
        return {
            name: item if name in _TEXTS else _changed(item, change, f"{key}.{name}")
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_changed(item, change, f"{key}.{place}") for place, item in enumerate(value)]
    return change(key, value) if isinstance(value, str) else value


def _name_only(key: str, text: str) -> str:
    for path in (PurePosixPath(text), PureWindowsPath(text)):
        if path.is_absolute():
            return _HERE + path.name
    return text


def without_paths(values: Any) -> Any:
    """Plain values, with `./NAME` in place of each absolute path."""
    return _changed(values, _name_only)


def _note(portable: Any) -> Path:
    return cache_folder("exported-paths") / f"{digest(portable)}.json"


def remove_paths(config: Path) -> None:
    """Rewrite a model's config.json without them. A note in the user's cache keeps them for this machine."""
    paths: dict[str, str] = {}

    def remove(key: str, text: str) -> str:
        name = _name_only(key, text)
        if name != text:
            paths[key] = text
        return name

    portable = _changed(read_json(config), remove)
    if paths:
        write_json(config, portable)
        write_json(_note(read_json(config)), paths)


def with_paths(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config of the model in `folder`, with each `./NAME` where it was, or else beside the folder."""
    noted: dict[str, str] = {}
    with suppress(OSError, PosthocError):
        noted = read_json(_note(stored))

    def restore(key: str, text: str) -> str:
        if not text.startswith(_HERE):
            return text
        is_code = key.endswith(".target")
        if key in noted and (is_code or Path(noted[key]).exists()):
            return noted[key]
        beside = folder.resolve().parent / Path(text).name
        return str(beside) if beside.exists() else text

    return _changed(stored, restore)
