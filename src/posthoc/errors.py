"""What users are told when something is wrong."""

import difflib
import importlib
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class PosthocError(ValueError):
    """A mistake the user can mend. The message says what was found, where, and what to do."""


class PosthocWarning(UserWarning):
    """The work goes on, but its result may not be what the user expects."""


def warn(message: str) -> None:
    warnings.warn(message, PosthocWarning, stacklevel=3)


@contextmanager
def quietly() -> Iterator[None]:
    """Without our warnings, for work that is only a trial, such as a search's poorly represented lengths."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PosthocWarning)
        yield


def first_line(error: Exception) -> str:
    """Of a library's error, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def first_few(items: Sequence[object], shown: int = 1) -> str:
    """`a, b and 3 more`."""
    more = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(map(str, items[:shown])) + more


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file name cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest of `known` or lists a few."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1, cutoff=0.5):
        return f" Did you mean '{nearest[0]}'?"
    if not choices:
        return ""
    return f" Choose from: {', '.join(choices[:12])}{', ...' if len(choices) > 12 else ''}."


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PosthocError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f"Install posthoc[{extra}]; in a checkout: pip install '.[{extra}]'"
        ) from error
