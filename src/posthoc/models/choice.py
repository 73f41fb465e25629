"""What a sweep chose: the winner, or a cheaper setting from its curve of quality against calls."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from posthoc.ema.point import Point
from posthoc.ema.profiles import PLAIN
from posthoc.errors import PosthocError, warn
from posthoc.models.run import StoredRun, is_run
from posthoc.schema import Section
from posthoc.storage.remote import hold, remote_names
from posthoc.storage.text import check_format, config_in, read_json
from posthoc.tasks.model import Model
from posthoc.training.folder import RunFolder
from posthoc.units import format_calls

SWEEP_FORMAT, SWEEP_VERSION = "posthoc-sweep", 1
YARDSTICK_NOTES = {
    "yardstick_agreement": "follows its class or prompt less often than a known good setting does",
    "yardstick_detail": "is more blurred than a known good setting",
    "yardstick_grain": "has more grain than real pictures and a known good setting",
    "yardstick_second_judge": "is behind a known good setting by the second judge",
}
"""Guards for the winner alone. A cheaper sampler is not expected to pass them."""
GUARD_NOTES = {
    **YARDSTICK_NOTES,
    "agreement": "follows its class or prompt less often than the plain or tracked weights do",
    "following": "has lost much of its base's response to prompts",
    "variety": "draws nearly the same picture from every seed",
    "copies": "makes near-copies of its training images",
}


class _StoredPoint(Section):
    model_config = ConfigDict(extra="ignore")
    std: float | None
    at: int
    groups: dict[str, float] = Field(default_factory=dict)

    def point(self) -> Point:
        return Point(PLAIN if self.std is None else self.std, self.at, tuple(self.groups.items()))


class _Row(_StoredPoint):
    settings: dict[str, Any]
    guide: _StoredPoint | None
    calls: int
    score: float | None = None
    samples: int | None = None
    failed: tuple[str, ...] = ()
    """The guards that it failed. A cheap setting may, and still be the best at its cost."""


class Curve(Section):
    """The part of a sweep.json that gives its models again."""

    model_config = ConfigDict(extra="ignore")
    run: str
    """From the sweep's folder."""
    sample: dict[str, Any]
    metric: dict[str, Any] = Field(default_factory=dict)
    guide_model: str | None = None
    fitted: dict[str, Any] = Field(default_factory=dict)
    """The curve's fitted samplers, by their calls. Its rows only name them."""
    curve: list[_Row] = Field(min_length=1)
    """Rising in calls and in quality. The last is the winner."""

    @classmethod
    def read(cls, path: Path) -> "Curve":
        record = read_json(path) if path.is_file() else None
        if record is not None:
            check_format(record, SWEEP_FORMAT, SWEEP_VERSION, path)
        if record is None or "curve" not in record:
            raise PosthocError(
                f"{path.parent} has no sweep that compared costs, so no setting can be chosen by its calls. "
                "Run `posthoc sweep` on the run first."
            )
        hold(remote_names(record.get("guide_model")), path)
        return cls.parse(record, str(path))

    def within(self, calls: int) -> _Row:
        rows = [row for row in self.curve if row.calls <= calls]
        if not rows:
            raise PosthocError(
                f"the cheapest setting that the sweep kept costs {self.curve[0].calls} calls. Give --calls "
                f"{self.curve[0].calls}, or sweep the run again with --calls {calls} to search at that cost."
            )
        for guard in (GUARD_NOTES.keys() - YARDSTICK_NOTES.keys()) & set(rows[-1].failed):
            warn(f"in the sweep, the best setting within {format_calls(calls)} {GUARD_NOTES[guard]}.")
        return rows[-1]

    def model(self, row: _Row, run: StoredRun, open_guide: Callable[[str], Model]) -> Model:
        guide: Point | Model | None = row.guide.point() if row.guide else None
        if self.guide_model and row.settings.get("guidance", 1) != 1:
            guide = open_guide(self.guide_model)
        settings = self.sample | row.settings
        if "fitted" in row.settings:
            settings["fitted"] = self.fitted.get(str(row.calls), row.settings["fitted"])
        model = run.model(row.point(), guide, **settings)
        scores = {"metric": self.metric.get("title"), "score": row.score, "scored_on": row.samples}
        return replace(model, origin=model.origin | scores | {"groups": row.groups})


def run_behind(folder: Path) -> Path | None:
    """`folder` if it is a run, or else the run whose sweep was written into it."""
    if is_run(folder):
        return folder
    named = config_in(folder, RunFolder(folder).sweep.name).get("run")
    if isinstance(named, str) and is_run(folder / named):
        return folder / named
    return None
