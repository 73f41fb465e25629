"""Reading YAML configs and recipes, and applying `key=value` overrides."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from posthoc.errors import PosthocError, suggestion
from posthoc.recipes import recipe_files
from posthoc.storage.text import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""After YAML's aliases are expanded."""
_KEY = re.compile(r"[\w-]+(\.[\w-]+)*")


def _check_size(text: str, source: object) -> None:
    """Walk the parser's events, which neither recurses nor expands aliases."""
    sizes: dict[str | None, int] = {}
    unfinished: list[tuple[str | None, int]] = []
    values = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += MAX_VALUES if event.anchor in dict(unfinished) else sizes.get(event.anchor, 0)
        if "python/" in (tag := getattr(event, "tag", None) or ""):
            raise PosthocError(f"{source} has the tag {tag}; a config holds plain values only.")
        values += 1
        if len(unfinished) > MAX_DEPTH:
            raise PosthocError(f"{source} is nested more than {MAX_DEPTH} levels deep.")
        if values > MAX_VALUES:
            raise PosthocError(f"{source} expands to more than {MAX_VALUES:,} values.")


def _yaml_problem(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        tab = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        return f"line {error.problem_mark.line + 1}: {error.problem}{tab}"
    return str(error).splitlines()[0]


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's values, with `${...}` references not yet resolved."""
    # Text pasted from a web page is often indented with no-break spaces, which YAML takes for letters.
    text = re.sub(r"(?m)(^[ \xa0]+|:\xa0)", lambda m: m[0].replace("\xa0", " "), read_text(path, MAX_BYTES))
    try:
        _check_size(text, path)
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise PosthocError(f"{path} should hold keys and values, such as `recipe: digits`.")
        values: Any = OmegaConf.to_container(OmegaConf.create(text))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise PosthocError(f"{path} is not valid YAML: {_yaml_problem(error)}.") from None
    return dict(values)


def merged(base: Any, changes: Any) -> Any:
    """Sections merge key by key; anything else is replaced."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def config_path(name: str, folder: Path = Path()) -> Path:
    recipes = recipe_files()
    if name in recipes:
        return recipes[name]
    if (path := folder / Path(name).expanduser()).is_file():
        return path
    if path.suffix.lower() in (".yaml", ".yml"):
        raise PosthocError(f"there is no config file {path}.")
    raise PosthocError(f"'{name}' is neither a recipe nor a YAML file.{suggestion(name, recipes)}")


def _with_bases(path: Path, descendants: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in descendants or len(descendants) > MAX_DEPTH:
        raise PosthocError(f"{path} is based on itself, through its `recipe` key.")
    values = read_yaml(path)
    if (base := values.pop("recipe", None)) is None:
        return values
    inherited = _with_bases(config_path(str(base), path.parent), (*descendants, path.resolve()))
    # A heading whose keys are all commented out reads as null, and changes nothing.
    return dict(merged(inherited, {key: value for key, value in values.items() if value is not None}))


def parse_override(override: str) -> tuple[str, Any]:
    """`key=value`. The value is a number, flag, null or list if it reads as one, and else its exact text."""
    key, equals, text = override.partition("=")
    if not equals or not _KEY.fullmatch(key):
        raise PosthocError(f"'{override}' is not an override. Write it as key=value, like train.batch=64.")
    if key.count(".") >= MAX_DEPTH:
        raise PosthocError(f"an override is nested more than {MAX_DEPTH} levels deep.")
    try:
        _check_size(text, f"the value of {key}")
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except (yaml.YAMLError, OmegaConfBaseException):
        return key, text
    value = parsed["value"]
    if isinstance(value, list | dict) or text.startswith(("'", '"')):
        return key, value if text.startswith(("[", "{", "'", '"')) else text
    # YAML would turn the folder `007` into 7, `12:30` into 750 and `a #1` into `a`.
    return key, text if isinstance(value, str) or re.search(r"^0\d|[:#_]", text) else value


def _apply(values: Any, path: list[str], value: Any) -> Any:
    if not path:
        return merged(values, value)
    key, *rest = path
    if isinstance(values, list) and key.isdecimal() and int(key) < len(values):
        return [_apply(item, rest, value) if index == int(key) else item for index, item in enumerate(values)]
    section = values if isinstance(values, dict) else {}
    return section | {key: _apply(section.get(key), rest, value)}


def load_values(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """A config with its base recipes merged in, overrides applied and references resolved."""
    return apply_overrides(_with_bases(path), overrides)


def apply_overrides(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for key, value in map(parse_override, overrides):
        values = _apply(values, key.split("."), value)
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    except OmegaConfBaseException as error:
        raise PosthocError(f"{error.full_key}: {str(error).splitlines()[0]}.") from None
    return {key: value for key, value in resolved.items() if value is not None}
