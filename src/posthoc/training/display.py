"""Training's progress, shown wherever `progress.shown` shows it."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from posthoc import progress
from posthoc.training.journal import Listener
from posthoc.units import format_count

_SMOOTHING = 0.7


class TrainingDisplay(Listener):
    """A bar with the smoothed losses and the speed."""

    def __init__(self) -> None:
        self._open = ExitStack()
        self._losses: dict[str, float] = {}
        self._end = 0

    def begin(self, time: int, end: int) -> None:
        self._bar, self._end = self._open.enter_context(progress.bar("training", end, time)), end

    def move_end(self, end: int) -> None:
        self._bar.total = self._end = end

    def advance(self, time: int) -> None:
        self._bar.advance(time - self._bar.done)

    def metrics(self, values: Mapping[str, float], time: int) -> None:
        for name, value in values.items():
            if name.partition("/")[0] == "loss" and math.isfinite(value):
                self._losses[name] = _SMOOTHING * self._losses.get(name, value) + (1 - _SMOOTHING) * value
        if speed := values.get("samples_per_second"):
            losses = "".join(f"{name} {value:.4f}  " for name, value in self._losses.items())
            self._bar.note = f"{losses}{format_count(speed)} samples/s"
        if time >= self._end:
            self.message(str(self._bar))

    def picture(self, name: str, path: Path, time: int) -> None:
        self.message(f"{name}: {path}")

    def message(self, text: str) -> None:
        progress.message(text)

    def close(self) -> None:
        self._open.close()
