"""Training's progress in the terminal: a bar on a screen, plain lines anywhere else."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from posthoc.cli.terminal import printable, say
from posthoc.training.journal import Listener
from posthoc.units import format_count, format_seconds

_SECONDS_BETWEEN_LINES = 10
_SMOOTHING = 0.7


class TrainingDisplay(Listener):
    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._losses: dict[str, float] = {}
        self._first = self._end = 0
        self._began = self._last_line = 0.0

    def begin(self, time: int, end: int) -> None:
        self._first, self._end = time, end
        self._began = self._last_line = monotonic()
        if sys.stderr.isatty():
            columns = (BarColumn(bar_width=20), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, transient=True)
            self._bar.add_task("starting", total=end, completed=time)
            self._bar.start()

    def _status(self, time: int) -> str:
        rate = (time - self._first) / max(monotonic() - self._began, 1e-9)
        losses = "".join(f"{name} {value:.4f}  " for name, value in self._losses.items())
        left = format_seconds(max(self._end - time, 0) / rate)
        done = f"{format_count(time)}/{format_count(self._end)}"
        return f"{done}  {losses}{format_count(rate)} samples/s  {left} left"

    def advance(self, time: int) -> None:
        if self._bar:
            self._bar.update(TaskID(0), completed=time, description=self._status(time))
        elif monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = monotonic()
            say(self._status(time), err=True)

    def metrics(self, values: Mapping[str, float], time: int) -> None:
        for name, value in values.items():
            if name.partition("/")[0] == "loss" and math.isfinite(value):
                self._losses[name] = _SMOOTHING * self._losses.get(name, value) + (1 - _SMOOTHING) * value
        if time >= self._end and not self._bar:
            say(self._status(time), err=True)

    def picture(self, name: str, path: Path, time: int) -> None:
        self.message(f"{name}: {path}")

    def message(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(
                printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True
            )
        else:
            say(text, err=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
