"""What a sweep or an evaluation is doing: one live line on a screen, a line now and then anywhere else."""

import os
import sys
from time import monotonic
from typing import Self

from rich.console import Console
from rich.text import Text

from posthoc.cli.terminal import printable, say
from posthoc.search.scoring import Progress

_SECONDS_BETWEEN_LINES = 10


class Activity(Progress):
    def __init__(self) -> None:
        self._stage, self._done, self._last_line = "", 0, monotonic()
        on_screen = sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"
        self._status = Console(stderr=True).status("") if on_screen else None

    def __enter__(self) -> Self:
        if self._status:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._status:
            self._status.stop()

    def stage(self, text: str) -> None:
        self._stage, self._done = text, 0
        self.advance(0)

    def advance(self, samples: int) -> None:
        self._done += samples
        line = f"{self._stage} ({self._done:,} done)" if self._done else self._stage
        if self._status:
            self._status.update(Text(printable(line)))
        elif monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = monotonic()
            say(line, err=True)
