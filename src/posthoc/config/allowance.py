"""A limit on the weights that building a model may ask for, so that a few bytes cannot claim gigabytes.

The sizes of a network are too many, and too different among families, to be multiplied out beforehand. So
they are counted as its constructors ask for them. Past a modest number, the rest are only pretended, until
the total is known to be within the limit.
"""

import inspect
import math
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from posthoc.errors import PosthocError

T = TypeVar("T")

_MODEST = 2**26
_UNSTORED = 2**27
"""Weights that a stored model may have beyond its file's, such as a discriminator's."""
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full}
_OUR_NETWORKS = ("posthoc.families", "posthoc.methods")
_current: ContextVar["_Counter | None"] = ContextVar("counter", default=None)


class _TooLarge(BaseException):
    """No `Exception`, so that no constructor takes it for a fault of its own."""


def _is_for_our_networks() -> bool:
    """Other libraries' models, such as a base or a VAE, are checked against their own files."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_OUR_NETWORKS)


def _count_of(arguments: tuple[Any, ...], options: dict[str, Any]) -> int:
    shape = options.get("size", arguments)
    if shape and isinstance(shape[0], list | tuple):
        shape = shape[0]
    return math.prod(shape)


class _Counter(TorchFunctionMode):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit, self.count, self.pretends = limit, 0, True

    @property
    def has_pretended(self) -> bool:
        return self.pretends and self.count > _MODEST

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function in _FACTORIES and _current.get() is self and _is_for_our_networks():
            self.count += _count_of(arguments, options)
            if self.count > self.limit:
                raise _TooLarge
            if self.has_pretended:
                options = options | {"device": "meta"}
        return function(*arguments, **options)


def _memory() -> int:
    """In bytes. Windows does not say, but refuses an allocation that it cannot serve."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**40


def built_within(build: Callable[[], T], name: object, stored_bytes: int | None = None) -> T:
    """`build()`, unless its weights would not fit in memory, or far outgrow the bytes that store them."""
    limit, room = _memory() // 4, "this machine's memory holds"
    if stored_bytes is not None and _UNSTORED + 4 * stored_bytes < limit:
        limit, room = _UNSTORED + 4 * stored_bytes, f"its {stored_bytes:,} bytes can hold"
    counter, random_state = _Counter(limit), torch.get_rng_state()
    token = _current.set(counter)
    try:
        with counter:
            try:
                built = build()
                if not counter.has_pretended:
                    return built
            except Exception:
                if not counter.has_pretended:  # Pretended tensors have no values to compute with.
                    raise
            torch.set_rng_state(random_state)
            counter.count, counter.pretends = 0, False
            return build()
    except _TooLarge:
        raise PosthocError(
            f"{name} states sizes that call for over {limit:,} weights, more than {room}. "
            "Check its widths and its numbers of layers and classes."
        ) from None
    finally:
        _current.reset(token)
