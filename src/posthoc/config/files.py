"""Reading configs, recipes and runs' stored configs, and applying overrides."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from posthoc.config.references import escaped, map_text, resolved
from posthoc.config.yaml_text import MAX_DEPTH, InvalidYamlError, parse_yaml
from posthoc.errors import PosthocError, suggestion
from posthoc.recipes import recipe_files
from posthoc.schema.written import Written, WrittenList, guessed
from posthoc.storage.remote import allow, hold, is_url, remote_names
from posthoc.storage.text import read_text
from posthoc.training.folder import RunFolder

MAX_BYTES = 2**20
_KEY = re.compile(r"[\w-]+(\.[\w-]+)*")

Overrides = Sequence[str] | Mapping[str, Any]
"""`key=value` texts, or Python values by their dotted keys."""


def _parse_config(text: str, path: Path) -> dict[str, Any]:
    values = parse_yaml(text, path)
    if not isinstance(values, dict):
        raise PosthocError(f"{path} should hold keys and values, such as `recipe: digits`.")
    return values


def _read_own(path: Path) -> dict[str, Any]:
    # Text pasted from a web page is often indented with no-break spaces, which YAML takes for letters.
    text = re.sub(r"(?m)(^[ \xa0]+|:\xa0)", lambda m: m[0].replace("\xa0", " "), read_text(path, MAX_BYTES))
    values = _parse_config(text, path)
    # Further down, a name with a dot may be the user's own: a data set's, or one in `params`.
    sections = {key: _nested(value, path) for key, value in values.items()}
    return dict(_nested(sections, path))


def _nested(section: Any, path: Path) -> Any:
    """`train.batch: 8` stands for `train: {batch: 8}`."""
    if not isinstance(section, dict):
        return section
    dotted = [key for key in section if isinstance(key, str) and "." in key and _KEY.fullmatch(key)]
    values = {key: value for key, value in section.items() if key not in dotted}
    for key in dotted:
        earlier: Any = values
        for part in _parts(key):
            earlier = earlier.get(part) if isinstance(earlier, dict) else None
        if earlier is not None and not isinstance(earlier, dict):
            raise PosthocError(f"{path} sets {key} twice. Keep one of the two.")
        values = _apply(values, _parts(key), section[key])
    return values


def _read_stored(path: Path) -> dict[str, Any]:
    """Plain values: nothing in them is a reference, a recipe or something to fetch."""
    values = guessed(_parse_config(read_text(path, MAX_BYTES), path))
    values = map_text(lambda _, text: text.replace("\\${", "${"), values)
    # A model cannot be opened without the Hub models that it is built on.
    needed = {name for name in remote_names(values.get("model")) if not is_url(name)}
    hold(remote_names(values) - needed, path)
    return dict(values)


def _is_stored(path: Path) -> bool:
    run = RunFolder(path.parent)
    return path == run.config and run.blueprint.exists()


def merged(base: Any, changes: Any) -> Any:
    """Sections merge key by key; anything else is replaced."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def config_path(name: str | os.PathLike[str], folder: Path = Path()) -> Path:
    recipes = recipe_files()
    if isinstance(name, str) and name in recipes:
        return recipes[name]
    # Unlike pathlib's, these do not raise for an unknown user or an overlong name.
    if os.path.isfile(path := folder / os.path.expanduser(name)):  # noqa: PTH111, PTH113
        return path
    if path.suffix.lower() in (".yaml", ".yml"):
        raise PosthocError(f"there is no config file {path}.")
    raise PosthocError(f"'{name}' is neither a recipe nor a YAML file.{suggestion(str(name), recipes)}")


def _layers(path: Path, descendants: tuple[Path, ...] = ()) -> tuple[dict[str, Any], dict[Path, Any]]:
    """The stored config at the bottom of a chain of `recipe` keys, if any, and the files on top of it."""
    if _is_stored(path):
        return _read_stored(path), {}
    if path.resolve() in descendants or len(descendants) > MAX_DEPTH:
        raise PosthocError(f"{path} is based on itself, through its `recipe` key.")
    values = _read_own(path)
    base = values.pop("recipe", None)
    if base is None:
        return {}, {path: values}
    stored, own = _layers(config_path(str(base), path.parent), (*descendants, path.resolve()))
    # A heading whose keys are all commented out reads as null, and changes nothing.
    return stored, own | {path: {key: value for key, value in values.items() if value is not None}}


def _parts(key: str) -> list[str]:
    if key.count(".") >= MAX_DEPTH:
        raise PosthocError(f"a key is nested more than {MAX_DEPTH} levels deep.")
    return key.split(".")


def parse_override(override: str) -> tuple[str, Any]:
    """`key=value`. The value keeps its exact text, until `Section.parse` reads it by the key's type."""
    key, equals, text = override.partition("=")
    if not equals or not _KEY.fullmatch(key):
        raise PosthocError(f"'{override}' is not an override. Write it as key=value, like train.batch=64.")
    if not text:
        return key, Written("", None)
    if text.startswith(("!", "&", "*", "---")):  # Tags, anchors and documents have no use here.
        return key, text
    try:
        value = parse_yaml(text, f"the value of {key}")
    except InvalidYamlError:
        return key, text
    if text.startswith("[") and isinstance(value, list):
        value = WrittenList(value)
        value.text = text
    if text.startswith(("[", "{", "'", '"')):
        return key, value
    # YAML would turn `007` into 7, `12:30` into 750 and `1 #2` into 1.
    if re.search(r"^0\d|[:#_]", text) or not isinstance(value, Written | None):
        return key, text
    return key, value if value in (None, text) else text


def _plain(value: Any) -> Any:
    """A Python value as YAML could have held it."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def as_texts(overrides: Sequence[str]) -> list[str]:
    """One `key=value` may come without a list around it."""
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _changes(overrides: Overrides) -> list[tuple[str, Any]]:
    if not isinstance(overrides, Mapping):
        return [parse_override(text) for text in as_texts(overrides)]
    for key in overrides:
        if not (isinstance(key, str) and _KEY.fullmatch(key)):
            raise PosthocError(f"{key!r} is not a config key. Write it like 'train.batch'.")
    return [(key, escaped(_plain(value))) for key, value in overrides.items()]


def _apply(values: Any, path: list[str], value: Any) -> Any:
    if not path:
        return merged(values, value)
    key, *rest = path
    if isinstance(values, list) and key in map(str, range(len(values))):
        return [_apply(item, rest, value) if index == int(key) else item for index, item in enumerate(values)]
    section = values if isinstance(values, dict) else {}
    return section | {key: _apply(section.get(key), rest, value)}


def _combined(stored: dict[str, Any], own: dict[Path, Any], overrides: Overrides) -> dict[str, Any]:
    values, changes = escaped(stored), _changes(overrides)
    for layer in own.values():
        values = merged(values, layer)
    for key, value in changes:
        values = _apply(values, _parts(key), value)
    values = resolved(values)
    only_stored = remote_names(stored) - remote_names([own, changes])
    allow(remote_names(values) - only_stored)
    return {key: value for key, value in values.items() if guessed(value) is not None}


def load_values(path: Path, overrides: Overrides = ()) -> dict[str, Any]:
    """A config with its base recipes merged in, overrides applied and references resolved.

    The result is for `Section.parse`. A run's own config.yaml is read as `load_stored` reads it.
    """
    return _combined(*_layers(path), overrides)


def chosen_keys(path: Path | None, overrides: Overrides = ()) -> frozenset[str]:
    """The dotted keys that the user set: by overrides or in their own files, not by a recipe or a run."""
    layers = _layers(path)[1] if path else {}
    own = [layer for file, layer in layers.items() if file not in recipe_files().values()]
    values: dict[str, Any] = reduce(merged, own, {})
    for key, value in _changes(overrides):
        values = _apply(values, _parts(key), value)
    return frozenset(key for key, _ in flattened(values))


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def load_stored(path: Path, overrides: Overrides = ()) -> dict[str, Any]:
    """A run's config.yaml as plain values, with the user's overrides on top."""
    return _combined(_read_stored(path), {}, overrides)


def apply_overrides(values: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    return _combined(values, {}, overrides)
