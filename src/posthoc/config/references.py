"""`${key}` references between the values of a config."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from posthoc.errors import PosthocError, first_line

MAX_REFERENCES = 1000
MAX_CHARACTERS = 2**22
"""Both count what references bring in, with the references in that."""
# The key in ${a.b}, ${.sibling} or ${oc.select:a.b}. A `$` after it starts a part that is computed.
_REFERENCE = re.compile(
    r"""(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.(?!env)[\w.]+:[\s'"]*)?(?=(\.*)([^\s${}:,'"]*)(\$?))"""
)

Key = tuple[Any, ...]


def map_text(change: Callable[[Key, str], Any], value: Any, key: Key = ()) -> Any:
    """`value` with each text that holds `${` changed."""
    if isinstance(value, dict):
        return {name: map_text(change, item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        items = [map_text(change, item, (*key, place)) for place, item in enumerate(value)]
        return value if items == value else items
    return change(key, value) if isinstance(value, str) and "${" in value else value


def escaped(values: Any) -> Any:
    """Values that `resolved` gives back as they are."""
    return map_text(lambda _, text: re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text), values)


def _leaves(value: Any, key: Key = ()) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list) and value:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*key, name))
    else:
        yield "".join(f"{name}." for name in key), str(value)


def _check_growth(values: dict[str, Any]) -> None:
    """Measure what the references would expand to, without expanding them."""
    leaves = dict(_leaves(values))
    too_much = PosthocError(
        f"the config's ${{...}} references expand to more than {MAX_REFERENCES:,} references "
        f"or {MAX_CHARACTERS:,} characters."
    )
    followed = characters = 0

    @cache
    def under(start: str) -> list[str]:
        return [key for key in leaves if key.startswith(start) or start.startswith(key)]

    waiting: list[tuple[str, ...]] = [(key,) for key, text in leaves.items() if "${" in text]
    while waiting:
        trail = waiting.pop()
        for dots, name, computed in _REFERENCE.findall(leaves[trail[-1]]):
            parents = trail[-1].split(".")[: -1 - len(dots)] if dots else []
            start = ".".join([*parents, name.replace("[", ".").replace("]", "").lstrip(".")])
            # OmegaConf reports a value that refers to itself.
            keys = [key for key in under(start if computed else f"{start}.") if key not in trail]
            followed += 1
            characters += sum(len(leaves[key]) + len(key) for key in keys)
            if followed > MAX_REFERENCES or characters > MAX_CHARACTERS:
                raise too_much
            waiting += [(*trail, key) for key in keys if "${" in leaves[key]]


def _plain_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain_keys(item) for key, item in value.items()}
    return [_plain_keys(item) for item in value] if isinstance(value, list) else value


def resolved(values: dict[str, Any]) -> dict[str, Any]:
    if not any("${" in text for _, text in _leaves(values)):
        return values
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    _check_growth(values)
    try:
        tree = OmegaConf.create(_plain_keys(values), flags={"allow_objects": True})
        whole = OmegaConf.to_container(tree, resolve=True)
    except OmegaConfBaseException as error:
        raise PosthocError(f"{error.full_key}: {first_line(error)}.") from None
    except RecursionError:
        raise PosthocError("the config's ${...} references go round in a circle, or too deep.") from None

    def look_up(key: Key, _: str) -> Any:
        value: Any = whole
        for name in key:
            value = value[str(name) if isinstance(value, dict) else name]
        return value

    return dict(map_text(look_up, values))
