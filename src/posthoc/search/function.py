"""`posthoc.sweep`: the search for any model, by the user's own score."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from posthoc import distributed, invocation, progress
from posthoc.config.sweep import DEFAULT_STDS, DEFAULT_TIMES, SweepConfig
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.point import DEFAULT_MEMORY, WeightCache, Weights
from posthoc.errors import PosthocError, quietly
from posthoc.report.record import Record, Role, RoleKind
from posthoc.report.tables import final_table, headline
from posthoc.search.checkpoints.baselines import LAST
from posthoc.search.checkpoints.notes import describe_left_out
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.checkpoints.sweep import CheckpointSweep
from posthoc.search.driver import drive
from posthoc.search.engine import Budget, Search
from posthoc.search.lengths import describe_search, row_with_error
from posthoc.search.scored import ScoredSweep, budget_for
from posthoc.search.scores.base import Score, Trial
from posthoc.search.scores.function import Function, FunctionScore
from posthoc.search.space import (
    TIME,
    Axis,
    Candidate,
    Space,
    baselines_of,
    choose_groups,
    length_axis,
    snap_times,
)
from posthoc.search.sweep import Shortlist, Sweep, Verdict, Workplace
from posthoc.weights.tensors import read_tensors, write_tensors

__all__ = ["SweepResult", "sweep"]

_DEFAULT_CALLS = 64
_BEST = "best.safetensors"


@dataclass(frozen=True)
class SweepResult:
    """The winner. Printing it gives the table of the winner and the baselines."""

    std: float | None
    """None if the plain weights won. For a mean of checkpoints, the length that is most like it."""
    at: int
    options: dict[str, Any]
    score: float
    weights: dict[str, Tensor] = field(repr=False)
    record: dict[str, Any] = field(repr=False)
    """All scores, intervals and ties, and each checkpoint's weight, as in `sweep.json`."""

    def __str__(self) -> str:
        record = Record.model_validate(self.record)
        header, rows = final_table(record)
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
        notes = [note for note in record.notes if note != record.warning]
        return "\n".join([*filter(None, [record.warning]), headline(record), *lines, *notes])


def _space(
    snapshots: SnapshotSet,
    config: SweepConfig,
    options: Mapping[str, tuple[Any, ...]],
    groups: bool | Sequence[str],
) -> Space:
    # The last time is always tried, since the baselines are there.
    times = Axis(TIME, snap_times([*(config.times or ()), 1], snapshots.times))
    defaults = {name: values[0] for name, values in options.items()}
    baselines = baselines_of(snapshots)
    return Space(
        axes=(length_axis(snapshots, config.stds), times, *map(Axis, options, options.values())),
        usual=defaults | {TIME: snapshots.times[-1]},
        baselines={role: Candidate(point, tuple(defaults.items())) for role, point in baselines.items()},
        plain_times=tuple(snapshots.plain_times),
        groups=choose_groups(snapshots, groups),
    )


@invocation.noted
def sweep(
    snapshots: str | os.PathLike[str] | SnapshotSet,
    score: Function,
    *,
    maximize: bool = True,
    stds: Sequence[float] | None = None,
    times: Sequence[float] | None = None,
    options: Mapping[str, Sequence[Any]] | None = None,
    examples: int | None = None,
    confirm: Function | None = None,
    budget: int | None = None,
    groups: bool | Sequence[str] = False,
    prefix: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> SweepResult:
    """Find the EMA length and stopping point whose weights score best.

    Whole checkpoints are also tried as means, soups and a LoRA's strengths, unless `stds`, `times`, `options`
    or `groups` is given.

    Args:
        snapshots: A folder of snapshots or checkpoints; `prefix` picks one run among several.
        score: `score(state_dict)` returns a number, or one for each example, which gives intervals and ties.
        maximize: True for a score such as accuracy, False for a loss.
        times: Stopping points, as shares of the run up to 1 or as samples. The end is always tried.
        options: Other settings to search, passed to `score` by name. The first value of each is its default.
        examples: The size of the validation set. `score(state_dict, indices)` then returns one value an
            index. Few are used at first and more for the leaders; the last third judges the winner.
        confirm: Like `score`, on other data. It judges the winner and the baselines.
        budget: Calls of `score`, or with `examples` the examples over all calls; the final scoring aside.
        groups: Name prefixes of layers that may get their own length, or True for the largest parts.
        out: A folder for `best.safetensors`, `sweep.json` and `report.html`. A stopped sweep resumes.
    """
    scorer = FunctionScore(score, maximize, examples, confirm)
    if groups and examples is None and confirm is None:
        raise PosthocError(
            "lengths for groups are kept only if they win on other data. Give examples or confirm."
        )
    options = {name: tuple(values) for name, values in (options or {}).items()}
    if not all(options.values()):
        raise PosthocError("each of the options needs at least one value.")
    lengths = {
        "stds": DEFAULT_STDS if stds is None else stds,
        "times": DEFAULT_TIMES if times is None else times,
    }
    config = SweepConfig.parse(lengths | {"budget": budget})
    found = (
        snapshots
        if isinstance(snapshots, SnapshotSet)
        else SnapshotSet.open(snapshots, prefix, skip_bad=True)
    )
    is_open = stds is None and times is None and not options and not groups
    search: _AmongAverages | _AmongLengths
    if is_open and found.snapshots[0].kind == "checkpoint":
        search = _AmongAverages(found, scorer, config.budget)
    else:
        search = _AmongLengths(found, partial(_space, found, config, options, groups), scorer, config.budget)
    with progress.shown():
        record = drive(cast(Sweep[Any], search), None if out is None else Path(out))
    return SweepResult(**search.chosen, score=cast(float, record.winner.score), record=record.dump())


def _state_dict_in(path: Path, settings: Mapping[str, Any]) -> Trial:
    weights = partial(distributed.on_rank0, partial(read_tensors, path))
    return Trial(path, weights, settings=settings, is_delivered=True)


class _AmongLengths(ScoredSweep[Candidate]):
    """Power lengths at stopping points, with the user's own options."""

    best = _BEST

    def __init__(
        self, snapshots: SnapshotSet, space: Callable[[], Space], score: Score, budget: int | None
    ) -> None:
        """`space` gives the axes, for the snapshots that are still there."""
        self._snapshots, self._space, self.score = snapshots, space, score
        self._budget = budget_for(score, budget or _DEFAULT_CALLS * (score.searched or 1))
        self._cache, self._pool = WeightCache(snapshots, DEFAULT_MEMORY, shared=True), Pool([snapshots])
        self.name = snapshots.folder.resolve().name
        self.inputs = snapshots.paths

    def prepare(self, work: Workplace) -> None:
        self.use(self.score, work.store([self._snapshots.options.key, self.score.identity], is_known=False))

    def cost(self) -> str:
        unit = "calls of the score" if self.score.examples is None else "examples"
        return f"The search takes up to {self._budget.total:,} {unit}, and then the finalists are scored."

    def search(self) -> Shortlist[Candidate]:
        self._search = Search(self._space(), self.measure, self._budget)
        return self._search.run()

    def _weights(self, one: Candidate) -> Weights:
        """Copies, since the user's function may change them."""
        with quietly():
            return self._pool.loadable({name: x.clone() for name, x in self._cache[one.point].items()})

    def trial(self, candidate: Candidate) -> Trial:
        return Trial(candidate.point, partial(self._weights, candidate), settings=candidate.settings)

    def expect(self, candidates: list[Candidate]) -> None:
        self._cache.expect(one.point for one in candidates)

    def key(self, candidate: Candidate) -> Any:
        return [candidate.record(), *(self._pool.key(Average(part)) for part in candidate.point.parts())]

    def check_sources(self, candidate: Candidate) -> None:
        for part in candidate.point.parts():
            self._pool.check_unchanged(Average(part))

    def recover(self, error: Exception) -> bool:
        self._cache = WeightCache(self._snapshots, DEFAULT_MEMORY, shared=True)
        return self._pool.recover(error)

    def write(self, winner: Candidate, path: Path) -> None:
        distributed.on_rank0(partial(write_tensors, path, self._weights(winner)))

    def delivered(self, winner: Candidate, path: Path) -> Trial:
        return _state_dict_in(path, winner.settings)

    def row(self, candidate: Candidate) -> dict[str, Any]:
        return row_with_error(self._snapshots, candidate)

    def describe(self, verdict: Verdict[Candidate], record: Record) -> None:
        winner, point, snapshots = verdict.winner, verdict.winner.point, self._snapshots
        describe_search(self._search, winner, record)
        record.facts["Snapshots"] = f"{len(snapshots.snapshots):,} in {snapshots.folder}"
        record.facts["Scored on"] = self.score.data
        describe_left_out(self._pool, record)
        weights = self._weights(winner)
        self.check_sources(winner)
        self.chosen = {"std": point.std, "at": point.at, "options": winner.settings, "weights": weights}


class _AmongAverages(CheckpointSweep):
    """As `sweep_checkpoints` searches, but the winner is a state dict, and every value helps to choose it."""

    splits = False

    def __init__(self, snapshots: SnapshotSet, score: Score, budget: int | None) -> None:
        super().__init__([snapshots], lambda _: score, passes=budget and budget / (score.examples or 1))
        self._budget = budget

    def prepare(self, work: Workplace) -> None:
        super().prepare(work)
        self.best = _BEST

    def open_pool(self) -> Pool:
        return Pool(self.runs)

    def budget(self) -> Budget:
        return budget_for(self.score, self._budget) if self._budget else super().budget()

    def trial(self, candidate: Average) -> Trial:
        return Trial(candidate, partial(self.pool.weights, candidate))

    def write(self, winner: Average, path: Path) -> None:
        distributed.on_rank0(partial(write_tensors, path, self.pool.weights(winner)))

    def delivered(self, winner: Average, path: Path) -> Trial:
        return _state_dict_in(path, {})

    def describe(self, verdict: Verdict[Average], record: Record) -> None:
        super().describe(verdict, record)
        for row in record.final:
            # The last checkpoint has that role in a sweep among lengths.
            row.roles += [Role(RoleKind.BASELINE, "plain") for role in row.roles if role.title == LAST]
        winner = verdict.winner
        weights = self.pool.weights(winner)
        self.check_sources(winner)
        self.chosen = {
            "std": winner.point.std,
            "at": winner.point.at,
            "options": {},
            "weights": weights,
        }
