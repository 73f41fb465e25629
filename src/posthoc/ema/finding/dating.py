"""When each checkpoint of a run was saved. What a file stores beats its name; file times never count."""

from collections.abc import Callable
from dataclasses import dataclass, field

from posthoc.ema.checkpoint import LeftOut
from posthoc.ema.finding.found import Found
from posthoc.ema.finding.names import split_suffix
from posthoc.errors import PosthocError

MAX_TIME = 2**53  # The solver counts in float64.
Dates = dict[Found, tuple[int, str]]  # a time, and where it comes from


@dataclass
class DatedRun:
    unit: str = "steps"
    checkpoints: list[Found] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    spares: list[Found] = field(default_factory=list)  # left out, but perhaps what its owner would ship


def _dates(members: list[Found], read: Callable[[Found], int | None], source: str) -> Dates:
    return {found: (time, source) for found in members if (time := read(found)) is not None}


def _repeats(dates: Dates) -> bool:
    """Whether files that their names tell apart have the same time."""
    named = {
        (found.name.step, found.name.epoch, found.name.number): time for found, (time, _) in dates.items()
    }
    named.pop((None, None, None), None)
    return len(set(named.values())) < len(named)


def _steps(members: list[Found], by_pattern: bool) -> Dates:
    counters = _dates(members, lambda found: found.facts.counter, "stored step")
    stored = _dates(members, lambda found: found.facts.step, "stored step")
    steps = _dates(members, lambda found: found.name.step, "step in the name")
    # In `epoch3-500` the second number is the step, unless it ever falls, as a score would.
    both = [found for found in members if None not in (found.name.epoch, found.name.number)]
    numbers = [found.name.number or 0 for found in sorted(both, key=lambda f: (f.name.epoch, f.name.number))]
    if numbers == sorted(set(numbers)):
        steps |= _dates(both, lambda found: found.name.number, "number in the name")
    steps |= {} if _repeats(counters) else counters
    return steps | ({} if by_pattern and _repeats(stored) else stored)


def _epochs(members: list[Found]) -> Dates:
    """A number without a label is an epoch if stored epochs match it, and a step if they rise with it."""
    stored = _dates(members, lambda found: found.facts.epoch, "stored epoch")
    labelled = _dates(members, lambda found: found.name.epoch, "epoch in the name")
    bare = _dates(members, lambda found: found.name.number, "")
    named = bare | labelled
    pairs = sorted((named[found][0], stored[found][0]) for found in named if found in stored)
    offsets = {number - epoch for number, epoch in pairs}
    if offsets in ({0}, {1}):  # Loops count from 0, and many names from 1.
        shift = offsets.pop()
        return labelled | {found: (epoch + shift, source) for found, (epoch, source) in stored.items()}
    rises = [epoch for _, epoch in pairs] == sorted(epoch for _, epoch in pairs)
    return labelled if _repeats(stored) or (bare and rises) else labelled | stored


def _counts_saves(numbers: Dates) -> bool:
    """Whether names number the saves from 0, as accelerate's do. Steps 0 and 1 would be an odd pair."""
    if any(found.facts.trainer == "accelerate" and found.path.name == "checkpoint_0" for found in numbers):
        return True
    return {0, 1} <= {time for time, _ in numbers.values()}


def _best_then_last(members: list[Found]) -> Dates:
    """Where a trainer kept only these two and neither tells its time, their order is still known."""
    best, last = ([found for found in members if found.marks == {mark}] for mark in ("best", "last"))
    if len(best) != 1 or len(last) != 1 or not best[0].is_like(last[0]):
        return {}
    return {last[0]: (2, "its name")} | ({} if best[0].is_copy_of(last[0]) else {best[0]: (1, "its name")})


def _choose_axis(members: list[Found], by_pattern: bool) -> tuple[str, Dates, list[Found]]:
    """The unit, the dates in it, and the files that count something else."""
    steps = _steps(members, by_pattern)
    if by_pattern:
        return "steps", steps, []
    epochs = _epochs(members)
    others = [found for found in members if found.name.numbered and found not in steps]
    unlabelled = [found for found in others if found not in epochs]
    bare = _dates(unlabelled, lambda found: found.name.number, "number in the name")
    series = [found for found in steps if found.name.numbered]
    if not others:
        return ("steps", steps, []) if steps or not epochs else ("epochs", epochs, [])
    numbers_are_steps = all(found.name.number == steps[found][0] for found in series)
    if len(bare) == len(others) and numbers_are_steps:
        return "saves" if not steps and _counts_saves(bare) else "steps", bare | steps, []
    if not bare and all(found in epochs for found in series) and not _repeats(epochs):
        return "epochs", epochs, []
    if len(series) >= max(2, len(others)):
        return "steps", steps, others
    first = series[0] if series else next(iter(bare), others[0])
    other = next((found for found in others if (found in bare) != (first in bare)), others[-1])
    raise PosthocError(
        f"{first.path} and {other.path.name} do not seem to count the same thing, as with steps and epochs. "
        "Choose one kind with --step_pattern, such as 'step(\\d+)' or '[-_](\\d+)$'."
    )


def _preference(found: Found) -> tuple[object, ...]:
    return found.time, bool(found.marks), not found.name.numbered, found.path.suffix != ".safetensors"


def _merge_twin(twin: Found, kept: Found, unit: str) -> LeftOut:
    copy = twin.is_copy_of(kept) or split_suffix(twin.path)[0] == split_suffix(kept.path)[0]
    if not copy and not twin.marks:
        raise PosthocError(
            f"{kept.path} and {twin.path} are both at {twin.time:,} {unit}, so they seem to be of two runs. "
            "Move one run to another folder or, if their names tell the step, give --step_pattern."
        )
    if not copy:
        return LeftOut(twin.path, f"other weights at the time of {kept.path.name}")
    kept.marks, kept.figure = kept.marks | twin.marks, kept.figure or twin.figure
    return LeftOut(twin.path, f"a copy of {kept.path.name}", expected=True)


def _mark(members: list[Found]) -> None:
    shared = frozenset.intersection(*(found.name.marks for found in members))  # part of the run's name
    for found in members:
        found.figure = found.facts.figure or found.name.figure
        found.marks = found.name.marks - shared
        if found.facts.final and not found.name.numbered:
            found.marks |= {"last"}


def arrange(members: list[Found], *, by_pattern: bool = False, is_alone: bool = False) -> DatedRun:
    """Put one run's readable checkpoints in order.

    `by_pattern` says that the user told how names count, and `is_alone` that the folder has no other run.
    """
    unit, dates, other_axis = _choose_axis(members, by_pattern)
    _mark(members)
    if is_alone and not dates:
        unit, dates = "saves", _best_then_last(members)
    run = DatedRun(unit)
    # Epoch 0 is saved when it is over, and save 0 after some training.
    shift = int(unit != "steps" and any(time == 0 for time, _ in dates.values()))
    for found, (time, source) in dates.items():
        found.time, found.dated_by = time + shift, source + (", plus 1" if shift else "")
    for found in sorted(dates, key=_preference):
        if not found.time:
            run.left_out.append(LeftOut(found.path, "saved at step 0, before training"))
        elif found.time > MAX_TIME:
            run.left_out.append(LeftOut(found.path, "its number is too large for a step"))
        elif run.checkpoints and run.checkpoints[-1].time == found.time:
            run.left_out.append(_merge_twin(found, run.checkpoints[-1], unit))
            run.spares += [] if run.left_out[-1].expected else [found]
        else:
            run.checkpoints.append(found)
    for found in (found for found in members if found not in dates):
        run.left_out.append(undated(found, run.checkpoints, found in other_axis))
        run.spares += [] if found in other_axis else [found]
    _add_trainers_verdict(run.checkpoints)
    return run


def _add_trainers_verdict(checkpoints: list[Found]) -> None:
    """Give each checkpoint its figure, and mark the one that the trainer held to be the best."""
    best = next((found.facts.best for found in reversed(checkpoints) if found.facts.best), None)
    for found in checkpoints:
        # The longest history tells best which metric counts, and in which direction.
        found.figure = checkpoints[-1].facts.history.get(found.time or 0, found.figure)
        if found.path.name == best:
            found.marks |= {"best"}


def undated(found: Found, dated: list[Found], other_axis: bool = False) -> LeftOut:
    """Why a file without a time is left out. If it is a copy of one of `dated`, that takes its marks."""
    if original := next((other for other in reversed(dated) if found.is_copy_of(other)), None):
        original.marks |= found.marks
        return LeftOut(found.path, f"a copy of {original.path.name}", expected=True)
    if other_axis:
        return LeftOut(
            found.path, "its number does not seem to be a step; --step_pattern chooses what counts"
        )
    return LeftOut(found.path, "it tells no step; to average it, name it like the others")
