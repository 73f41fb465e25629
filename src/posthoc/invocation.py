"""How the user asked for the work at hand, as a command line or a Python call, for a result to name it."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_current: ContextVar[str | None] = ContextVar("invocation", default=None)


def current() -> str | None:
    return _current.get()


@contextmanager
def invoked_as(text: str) -> Iterator[None]:
    """Name the work in this block. The outermost name counts."""
    token = _current.set(_current.get() or text)
    try:
        yield
    finally:
        _current.reset(token)


def _shown(value: object) -> str:
    """A plain value as it was typed, and anything else by its name."""
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, str | int | float | None):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_shown(key)}: {_shown(item)}" for key, item in value.items()) + "}"
    return str(getattr(value, "__name__", f"<{type(value).__name__}>"))


def noted(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function, so that its results name the call."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        arguments = [*map(_shown, args), *(f"{name}={_shown(value)}" for name, value in kwargs.items())]
        with invoked_as(f"posthoc.{function.__qualname__}({', '.join(arguments)})"):
            return function(*args, **kwargs)

    return call
