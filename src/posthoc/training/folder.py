"""The run folder: its layout, its one writer, and rewinding it to a checkpoint."""

import json
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock

from posthoc.ema.tracking.history import snapshot_times
from posthoc.storage.atomic import remove_partials, set_aside, write_text
from posthoc.storage.lock import LOCK, sole_writer


def _line_time(line: str) -> float:
    """When a line of metrics.jsonl was written; never, if a kill cut it short."""
    try:
        return float(json.loads(line)["samples"])
    except (ValueError, KeyError, TypeError):
        return float("inf")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.blueprint = path / "run.json"
        self.environment = path / "environment.json"
        self.source = path / "source"
        self.log = path / "log.txt"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.snapshots = path / "snapshots"
        self.frozen = path / "frozen"
        self.previews = path / "previews"
        self.best = path / "best"
        self.sweep = path / "sweep.json"
        self.report = path / "report.html"

    @classmethod
    def numbered(cls, parent: Path, name: str) -> "RunFolder":
        """Claim the next free `00003-name` under `parent`."""
        parent.mkdir(parents=True, exist_ok=True)
        with FileLock(parent / LOCK):
            taken = [int(match[1]) for path in parent.iterdir() if (match := re.match(r"(\d+)-", path.name))]
            path = parent / f"{max(taken, default=-1) + 1:05d}-{name}"
            path.mkdir()
        return cls(path)

    def writing(self) -> AbstractContextManager[None]:
        """Be the run's one writer."""
        return sole_writer(self.path, "Stop it, or choose another --out.")

    def checkpoint_folders(self) -> list[Path]:
        """Oldest first."""
        return sorted(
            (p for p in self.checkpoints.glob("*") if p.name.isdecimal()), key=lambda p: int(p.name)
        )

    def snapshot_files(self) -> list[Path]:
        return sorted(self.snapshots.glob("[!.]*.safetensors"))

    def _metric_lines(self) -> list[str]:
        return self.metrics.read_text("utf-8", "replace").splitlines() if self.metrics.exists() else []

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metric_lines() if _line_time(line) < float("inf")]

    def rewind(self, time: int, continuing: bool) -> Path | None:
        """Set aside what was written after `time`, and return where. A continued run outdates its sweep."""
        for folder in (self.path, self.checkpoints, self.snapshots, self.previews):
            remove_partials(folder)
        late = [path for path in self.previews.glob("*") if path.stem.isdecimal() and int(path.stem) > time]
        late += [path for path, taken in snapshot_times(self.snapshots).items() if taken > time]
        if continuing:
            late += [path for path in (self.best, self.sweep, self.report) if path.exists()]
        aside = set_aside(late, self.path)
        lines = self._metric_lines()
        if late_lines := [f"{line}\n" for line in lines if _line_time(line) > time]:
            write_text(aside / self.metrics.name, "".join(late_lines))
            write_text(self.metrics, "".join(f"{line}\n" for line in lines if _line_time(line) <= time))
        return aside if aside.exists() else None
