"""What a run tells as it goes, and who listens."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from posthoc.errors import printable
from posthoc.training.folder import RunFolder


class Listener:
    """Lives on rank 0. Times are samples seen."""

    def begin(self, time: int, end: int) -> None: ...

    def move_end(self, end: int) -> None: ...

    def advance(self, time: int) -> None: ...

    def message(self, text: str) -> None: ...

    def metrics(self, values: Mapping[str, float], time: int) -> None: ...

    def picture(self, name: str, path: Path, time: int) -> None: ...

    def close(self) -> None: ...


class Journal(Listener):
    """Passes everything on to several listeners."""

    def __init__(self, listeners: Sequence[Listener] = ()) -> None:
        self._listeners = listeners

    def begin(self, time: int, end: int) -> None:
        for listener in self._listeners:
            listener.begin(time, end)

    def move_end(self, end: int) -> None:
        for listener in self._listeners:
            listener.move_end(end)

    def advance(self, time: int) -> None:
        for listener in self._listeners:
            listener.advance(time)

    def message(self, text: str) -> None:
        for listener in self._listeners:
            listener.message(text)

    def metrics(self, values: Mapping[str, float], time: int) -> None:
        for listener in self._listeners:
            listener.metrics(values, time)

    def picture(self, name: str, path: Path, time: int) -> None:
        for listener in self._listeners:
            listener.picture(name, path, time)

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()


def _append(path: Path, line: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


class RunFiles(Listener):
    """log.txt and metrics.jsonl."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def message(self, text: str) -> None:
        # Further lines are indented, so that a name with a line break cannot pass for an entry.
        entry = printable(text).replace("\n", "\n    ")
        _append(self._run.log, f"{datetime.now():%Y-%m-%d %H:%M:%S}  {entry}")

    def metrics(self, values: Mapping[str, float], time: int) -> None:
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        _append(self._run.metrics, json.dumps({"samples": time, **finite}))
