"""Choosing parameters by name."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from posthoc.errors import PosthocError, suggestion


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern's dotted parts match whole, neighbouring parts of the name.

    So `block1` matches `net.block1.weight` but not `net.block10.weight`. `*` stays within one part.
    """
    wanted, parts = pattern.split("."), name.split(".")
    return any(all(map(fnmatchcase, parts[start:], wanted)) for start in range(len(parts) - len(wanted) + 1))


def select(pattern: str, names: Collection[str], key: str) -> list[str]:
    """The names that match. Matching none is a mistake in the config's `key`."""
    if found := [name for name in names if matches(pattern, name)]:
        return found
    length = pattern.count(".") + 1
    splits = [name.split(".") for name in names]
    near = {".".join(parts[i : i + length]) for parts in splits for i in range(len(parts) - length + 1)}
    raise PosthocError(f"{key}: the pattern '{pattern}' matches no parameter.{suggestion(pattern, near)}")
