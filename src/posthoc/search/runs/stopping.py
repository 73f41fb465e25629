"""Which lengths and stopping points a run's sweep tries. Held-out loss rules out the undertrained ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from posthoc.config.sweep import SweepConfig
from posthoc.ema.point import BASE, Point
from posthoc.models.run import StoredRun
from posthoc.report.record import Role, RoleKind
from posthoc.scoring.outcome import Outcome
from posthoc.search.space import (
    LENGTH,
    TIME,
    Axis,
    Candidate,
    Space,
    baselines_of,
    choose_groups,
    length_axis,
    snap_times,
)
from posthoc.tasks.settings import Range

_SCREENED_SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
_SCREENED_PLACES = (0.2, 0.7)
"""On the axis of lengths."""
_SLIGHT_RISE = 0.02
"""Pictures go on improving after the held-out loss has turned, so the search begins as late as it may."""

HeldOutLosses = dict[Candidate, Outcome]
S = TypeVar("S", bound=Space)


def weights_space(run: StoredRun, config: SweepConfig) -> Space:
    snapshots = run.snapshots
    lengths = length_axis(snapshots, config.stds)
    if config.stds and len(set(config.stds)) == 1:
        lengths = Axis(LENGTH, config.stds[:1])
    points = baselines_of(snapshots) | ({Role(RoleKind.BASE, "base"): BASE} if run.is_fine_tune else {})
    usual = {TIME: snapshots.times[-1], LENGTH: max(snapshots.stds, default=None)}
    # The best point that scoring during training found.
    found = [row["score/best_at"] for row in run.folder.read_metrics() if row.get("score/best_at")]
    found = [at for at in found[-1:] if at in snapshots.times]
    return Space(
        axes=(lengths, _time_axis(run, config, found)),
        usual=usual | ({TIME: found[0]} if found else {}),
        baselines={role: Candidate(point) for role, point in points.items()},
        plain_times=tuple(snapshots.plain_times),
        groups=choose_groups(snapshots, config.groups),
    )


def _time_axis(run: StoredRun, config: SweepConfig, found: Sequence[int]) -> Axis:
    available, earliest = run.snapshots.times, run.template.task.earliest_stop
    times = snap_times([*config.times, *found], available) if config.times else tuple(available)
    times = tuple(time for time in times if time > earliest) or times
    return Axis(TIME, times) if config.times else _between(times)


def _between(times: tuple[int, ...]) -> Axis:
    """All of `times`, but a search begins among the later ones."""
    if len(times) < 3:
        return Axis(TIME, times)
    low = max(times[0], times[-1] / 4)
    span = Range(float(low), float(times[-1]), log=True, limits=(times[0], times[-1]))
    return Axis(TIME, span, among=times)


def screened(space: S, screen: Callable[[Sequence[Candidate]], HeldOutLosses]) -> tuple[S, HeldOutLosses]:
    """Without the stopping points whose held-out loss is clearly worse than the last one's."""
    lengths, axis = space.axis(LENGTH), space.axis(TIME)
    assert lengths and axis
    if not axis.is_free:
        return space, {}
    times = axis.among if isinstance(axis.values, Range) else axis.values
    probed = snap_times(_SCREENED_SHARES, times) if axis.among else times
    stds = [std for std in dict.fromkeys(map(lengths.value, _SCREENED_PLACES)) if isinstance(std, float)]
    outcomes = screen([Candidate(Point(std, at)) for at in probed for std in stds])

    def best_at(at: int) -> Outcome:
        there = [outcome for one, outcome in outcomes.items() if one.point.at == at]
        return min(there, key=lambda outcome: outcome.value)

    sound = [at for at in probed if not best_at(probed[-1]).score.beats(best_at(at).score)]
    if axis.among and len(sound) > 1:
        last_poor = max((at for at in probed if at < sound[0]), default=0)
        narrowed = _between(tuple(time for time in times if time > last_poor))
    else:
        narrowed = Axis(TIME, tuple(sound))
    lowest = min(best_at(at).value for at in sound)
    near_lowest = [at for at in sound if best_at(at).value <= lowest + _SLIGHT_RISE * abs(lowest)]
    usual = space.usual | {TIME: near_lowest[-1]}
    axes = tuple(narrowed if other is axis else other for other in space.axes)
    return replace(space, axes=axes, usual=usual), outcomes
