"""`posthoc.sweep`: the search for any model, by the user's own score."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from posthoc import distributed, progress
from posthoc.config.sweep import DEFAULT_STDS, DEFAULT_TIMES, SweepConfig
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.point import DEFAULT_MEMORY, WeightCache
from posthoc.ema.profiles import MixedProfile
from posthoc.errors import PosthocError, quietly
from posthoc.report.tables import final_table
from posthoc.search import store
from posthoc.search.checkpoints.objective import Objective
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.checkpoints.search import LAST
from posthoc.search.checkpoints.steps import DEFAULT_PASSES, CheckpointSweep, budget_for
from posthoc.search.engine import Search
from posthoc.search.record import Recorder, check_scores_differ
from posthoc.search.results import write_results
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
from posthoc.search.verdict import decide
from posthoc.weights.tensors import write_tensors

__all__ = ["SweepResult", "sweep"]

_DEFAULT_CALLS = 64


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
        header, rows = final_table(self.record)
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
        return "\n".join([*lines, *self.record["notes"]])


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


def sweep(
    snapshots: str | os.PathLike[str] | SnapshotSet,
    score: Function,
    *,
    maximize: bool = True,
    stds: Sequence[float] = DEFAULT_STDS,
    times: Sequence[float] = DEFAULT_TIMES,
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
    config = SweepConfig.parse({"stds": stds, "times": times, "budget": budget})
    found = snapshots if isinstance(snapshots, SnapshotSet) else SnapshotSet.open(snapshots, prefix)
    files = [item.checksum or [str(item.path), item.path.stat().st_mtime_ns] for item in found.snapshots]
    rows = store.RowStore(None if out is None else Path(out) / store.FOLDER, [files, scorer.identity])
    is_open = stds is DEFAULT_STDS and times is DEFAULT_TIMES and not options and not groups
    with progress.shown():
        if is_open and found.snapshots[0].kind == "checkpoint":
            result = _among_averages(found, scorer, rows, config.budget)
        else:
            space = _space(found, config, options, groups)
            result = _among_lengths(found, space, scorer, rows, config.budget)
    if out is not None:
        best, write = Path(out, "best.safetensors"), partial(write_tensors, tensors=result.weights)
        distributed.on_rank0(lambda: write_results(best, write, result.record, Path(out)))
        # What the user's function reads may change unseen, so only an interrupted sweep keeps its scores.
        rows.clear()
    return result


def _among_lengths(
    found: SnapshotSet, space: Space, score: Score, rows: store.RowStore, budget: int | None
) -> SweepResult:
    cache, pool = WeightCache(found, DEFAULT_MEMORY, shared=True), Pool([found])

    def weights_of(one: Candidate) -> dict[str, Tensor]:
        """Copies, since the user's function may change them."""
        with quietly():
            return pool.loadable({name: tensor.clone() for name, tensor in cache[one.point].items()})

    objective = Objective(
        score,
        lambda one: Trial(partial(weights_of, one), settings=one.settings),
        rows,
        lambda some: cache.expect(one.point for one in some),
    )
    total = budget or _DEFAULT_CALLS * (score.searched or 1)
    search = Search(space, objective.measure, budget_for(score, total))
    verdict = decide(space, search.run(), objective.judge)
    metric = {"name": score.name, "title": score.title}
    record = Recorder(found, objective.sign).record(
        search, verdict, metric, objective.judged, objective.is_fresh
    )
    check_scores_differ(record)
    winner, point = verdict.winner, verdict.winner.point
    return SweepResult(
        point.std, point.at, winner.settings, record["winner"]["score"], weights_of(winner), record
    )


def _among_averages(
    found: SnapshotSet, score: Score, rows: store.RowStore, budget: int | None
) -> SweepResult:
    sweep = CheckpointSweep(Pool([found]), score, rows)
    verdict, record = sweep.run(budget_for(score, budget) if budget else sweep.budget(DEFAULT_PASSES))
    winner = verdict.winner
    assert isinstance(winner, Average)
    for row in record["final"]:
        if LAST in row["roles"]:
            row["roles"].append("plain")  # Its role in every other sweep.
    std = winner.point.std
    if isinstance(mixture := winner.point.length, MixedProfile):
        places = [found.plain_times.index(time) for time, _ in mixture.coefficients]
        line = sweep.search.timelines[0]
        std = line.power(line.std_of(places[0], places[-1]), places[-1]).point.std
    return SweepResult(
        std, winner.point.at, {}, record["winner"]["score"], sweep.pool.weights(winner), record
    )
