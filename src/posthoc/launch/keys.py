"""A checked config's values by their dotted keys."""

from collections.abc import Collection, Mapping
from typing import Any

from posthoc.config.files import flattened, merged
from posthoc.config.run import RunConfig
from posthoc.schema import Section


def values_of(config: RunConfig) -> dict[str, Any]:
    return dict(flattened(config.model_dump(mode="json")))


def is_chosen(key: str, chosen: Collection[str]) -> bool:
    """Whether the user set this key, a part of it, or the whole of a section that holds it."""
    return any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in chosen)


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in values.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merged(tree, value)
    return tree


def with_values(config: RunConfig, values: Mapping[str, Any], chosen: Collection[str] = ()) -> RunConfig:
    """`config` with those of `values` that the user has not set."""
    changes = nested({key: value for key, value in values.items() if not is_chosen(key, chosen)})
    sections = {}
    for name, change in changes.items():
        sections[name] = _changed(getattr(config, name, None), change, name)
    return config.model_copy(update=sections)


def _changed(old: Any, change: Any, where: str) -> Any:
    if isinstance(old, Section):
        return old.parse(merged(old.model_dump(exclude_unset=True), change), where)
    if isinstance(old, dict) and isinstance(change, dict):
        return old | {key: _changed(old.get(key), value, f"{where}.{key}") for key, value in change.items()}
    return change
