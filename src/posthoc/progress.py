"""The one way to show that long work is going on: in a terminal, in a notebook, or as lines in a log.

Work opens a `bar` wherever it runs. Nothing appears unless a caller has asked for it with `shown`.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from posthoc.errors import printable
from posthoc.units import format_count, format_seconds

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.live import Live

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_FRAMES = 0.5


class Bar:
    """One piece of work. `note` is shown beside the count."""

    def __init__(self, label: str, total: float | None, done: float) -> None:
        self.label, self.total, self.done, self.note = label, total, done, ""
        self._done_at_first, self._began = done, monotonic()
        self._display = _display.get()

    def advance(self, amount: float = 1) -> None:
        self.done += amount
        if self._display:
            self._display.refresh()

    def __str__(self) -> str:
        count = format_count(self.done) + (f"/{format_count(self.total)}" if self.total else "")
        parts = [f"{self.label}: {count}", self.note]
        if self.total and self.done > self._done_at_first:
            seconds_each = (monotonic() - self._began) / (self.done - self._done_at_first)
            parts.append(f"{format_seconds(max(self.total - self.done, 0) * seconds_each)} left")
        return printable("  ".join(filter(None, parts)))


class _Display:
    """It imports rich when it first draws, which short commands never do."""

    def __init__(self) -> None:
        self.bars: list[Bar] = []
        self._live: Live | None = None
        self._drawn = monotonic()

    @cached_property
    def console(self) -> "Console":
        from rich.console import Console

        return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def refresh(self) -> None:
        waited = monotonic() - self._drawn
        if waited < _SECONDS_BETWEEN_FRAMES:
            return
        if self.console.is_terminal or self.console.is_jupyter:
            self._drawn = monotonic()
            self._animate()
        elif waited >= _SECONDS_BETWEEN_LINES:
            self._drawn = monotonic()
            self.console.print("; ".join(map(str, self.bars)))

    def _animate(self) -> None:
        from rich.console import Group
        from rich.live import Live

        if self._live is None:
            self._live = Live(console=self.console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._live.start()
        self._live.update(Group(*map(_row, self.bars)), refresh=True)

    def remove(self, finished: Bar) -> None:
        self.bars.remove(finished)
        if self._live and not self.bars:
            self._live.stop()


def _row(work: Bar) -> "RenderableType":
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    row = Table.grid(padding=(0, 1))
    row.add_row(ProgressBar(work.total, work.done, width=20), Text(str(work)))
    return row


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def shown(wanted: bool = True) -> Iterator[None]:
    """Show the bars and messages of the work in this block on standard error, on rank 0."""
    wanted = wanted and os.environ.get("RANK", "0") == "0"
    token = _display.set((_display.get() or _Display()) if wanted else None)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def bar(label: str, total: float | None = None, done: float = 0) -> Iterator[Bar]:
    work, display = Bar(label, total, done), _display.get()
    if display:
        display.bars.append(work)
    try:
        yield work
    finally:
        if display:
            display.remove(work)


def each(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    with bar(label, total) as work:
        for item in items:
            yield item
            work.advance()


def message(text: str) -> None:
    """A line that stays."""
    if display := _display.get():
        display.console.print(printable(text))
