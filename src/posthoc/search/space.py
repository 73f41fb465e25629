"""The candidates of a search, and the axes along which they differ."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.point import Point, in_group
from posthoc.ema.profiles import PLAIN
from posthoc.errors import PosthocError, suggestion
from posthoc.report.record import Role, RoleKind
from posthoc.schema import Section
from posthoc.tasks.settings import Range
from posthoc.units import format_count

LENGTH, TIME, CALLS = "EMA length", "stopping point", "calls a sample"
"""Names of axes. Having a space in them, they cannot be mistaken for a setting's."""
Values = dict[str, Any]
"""A value for each axis, by its name."""

_LENGTHS = Range(0.025, 0.25, log=True, limits=(0.005, 0.28))
_DIGITS = 2
_WITHOUT_EFFECT = (("guidance", 1), ("contrast", 1))
_MOST_GROUPS, _SMALLEST_GROUP, _LARGEST_GROUP = 4, 0.02, 0.8


@dataclass(frozen=True)
class Candidate:
    """One way to use a run."""

    point: Point
    options: tuple[tuple[str, Any], ...] = ()
    """Settings, as pairs of a name and a value. A run's candidates list those that differ from its own."""
    guide: Point | None = None
    """The weaker model, for autoguidance."""
    calls: int | None = None
    """Network calls a sample, where that is known."""
    other: str | None = None
    """The role of a model from outside the run, which is there only for comparison."""

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.options)

    @property
    def points(self) -> list[Point]:
        return [self.point, *filter(None, [self.guide])]

    def record(self) -> dict[str, Any]:
        guide = self.guide and {"std": self.guide.std, "at": self.guide.at}
        settings = {name: _plain(value) for name, value in self.options}
        return {**self.point.record(), "settings": settings, "guide": guide, "calls": self.calls}

    def __str__(self) -> str:
        shown = [(name, value) for name, value in self.options if (name, value) not in _WITHOUT_EFFECT]
        settings = [f"{name} {_text(value)}" for name, value in shown if value is not None]
        if fitted := self.settings.get("fitted"):
            settings = [str(fitted)]
        weights = self.other or str(self.point)
        return ", ".join([weights, *settings, *([f"guide {self.guide}"] if self.guide else [])])


def _plain(value: Any) -> Any:
    if isinstance(value, Section):
        return value.model_dump(mode="json")
    return list(value) if isinstance(value, tuple) else value


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return " to ".join(map(_text, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class Axis:
    """A value's place is 0 at the low end of the range or list, and 1 at the high end."""

    name: str
    values: Range | tuple[Any, ...]
    among: tuple[int, ...] = ()
    """For a range of times, those that exist."""
    needs: tuple[str, tuple[Any, ...]] | None = None
    """Another axis, and the values of it under which this one has any effect."""

    @property
    def is_free(self) -> bool:
        return isinstance(self.values, Range) or len(self.values) > 1

    @property
    def is_ordered(self) -> bool:
        if isinstance(self.values, Range):
            return True
        return all(value == PLAIN or isinstance(value, int | float) for value in self.values)

    @property
    def reach(self) -> tuple[float, float]:
        """The lowest and the highest place."""
        if not isinstance(self.values, Range):
            return 0.0, 1.0
        lowest, highest = self.values.bounds
        return self.place(lowest), self.place(highest)

    def place(self, value: Any) -> float:
        span = self.values
        if not isinstance(span, Range):
            return span.index(value) / max(len(span) - 1, 1)
        scale = math.log if span.log else float
        return (scale(value) - scale(span.low)) / (scale(span.high) - scale(span.low))

    def value(self, place: float) -> Any:
        span = self.values
        if not isinstance(span, Range):
            return span[round(min(max(place, 0), 1) * (len(span) - 1))]
        if span.log:
            exact = span.low * (span.high / span.low) ** place
        else:
            exact = span.low + (span.high - span.low) * place
        if self.among:
            return self.nearest(exact)
        # Two digits are finer than any score can tell apart, and they make settings that people can type.
        return self.nearest(round(exact) if span.integer else float(f"{exact:.{_DIGITS}g}"))

    def nearest(self, value: Any) -> Any:
        """The value of this axis that is most like `value`."""
        if isinstance(self.values, Range):
            lowest, highest = self.values.bounds
            value = min(max(value, lowest), highest)
        listed = self.among if isinstance(self.values, Range) else self.values
        if not listed or value in listed:
            return value
        numbers = [item for item in listed if isinstance(item, int | float)]
        if not numbers or not isinstance(value, int | float):
            return listed[0]
        return min(numbers, key=lambda item: abs(item - value))

    def end_at(self, value: Any) -> str | None:
        """Which end `value` is, if the axis goes no further."""
        if not (self.is_free and self.is_ordered):
            return None
        lowest, highest = map(self.value, self.reach)
        if value == lowest:
            return "lowest"
        return "highest" if value == highest else None


@dataclass(frozen=True)
class Space:
    """Lengths, stopping points, and settings that are passed on as they are."""

    axes: tuple[Axis, ...]
    usual: Values
    """What a user would take without a search, for the axes that have such a value."""
    baselines: dict[Role, Candidate] = field(default_factory=dict)
    plain_times: tuple[int, ...] = ()
    groups: tuple[str, ...] = ()
    most_calls: int | None = None
    known_good: Mapping[str, Values] = field(default_factory=dict)
    """Values to try before any others, by their titles."""

    def axis(self, name: str) -> Axis | None:
        return next((axis for axis in self.axes if axis.name == name), None)

    def is_active(self, axis: Axis, values: Values) -> bool:
        return axis.needs is None or values[axis.needs[0]] in axis.needs[1]

    def point(self, values: Values) -> Point | None:
        exists = values[LENGTH] != PLAIN or values[TIME] in self.plain_times
        return Point(values[LENGTH], values[TIME]) if exists else None

    def candidate(self, values: Values) -> Candidate | None:
        """None if the values do not go together."""
        options = tuple((name, value) for name, value in values.items() if name not in (LENGTH, TIME))
        point = self.point(values)
        return Candidate(point, options) if point else None

    def admits(self, candidate: Candidate) -> bool:
        """Whether a baseline may win."""
        return True

    def at_cost(self, baseline: Candidate, calls: int | None) -> Candidate | None:
        """`baseline` with as many steps as `calls` pay for, if it has steps to change."""
        return None

    def grid(self, most: int) -> list[Values] | None:
        """Every combination, if all axes are lists and there are at most `most`."""
        lists = [axis.values for axis in self.axes if not isinstance(axis.values, Range)]
        if len(lists) < len(self.axes) or math.prod(map(len, lists)) > most:
            return None
        names = [axis.name for axis in self.axes]
        return [dict(zip(names, values, strict=True)) for values in itertools.product(*lists)]

    def ends_reached(self, values: Values) -> list[str]:
        """Notes on the axes that `values` lie at an end of, where something better may lie beyond."""
        notes = []
        for axis in self.axes:
            value = values[axis.name]
            end = axis.end_at(value) if self.is_active(axis, values) else None
            natural = axis.name == CALLS or value == PLAIN or (axis.name, end) == (TIME, "highest")
            if end and not natural:
                shown = format_count(value) if axis.among or axis.name == TIME else _text(value)
                where = "that the search may try" if isinstance(axis.values, Range) else "of its list"
                notes.append(f"The winner's {axis.name}, {shown}, is the {end} {where}.")
        return notes


def length_axis(snapshots: SnapshotSet, stds: Sequence[float] | None) -> Axis:
    """A list also gets the plain weights, as its shortest length."""
    if stds is None:
        return Axis(LENGTH, _LENGTHS)
    return Axis(LENGTH, (*([PLAIN] if snapshots.plain_times else []), *sorted(set(stds))))


def baselines_of(snapshots: SnapshotSet) -> dict[Role, Point]:
    """The weights that a user would have without a search."""
    last = snapshots.times[-1]
    tracked = {Role(RoleKind.SHIPPED, f"tracked {std:g}"): Point(std, last) for std in snapshots.stds}
    if last not in snapshots.plain_times:
        return tracked
    # Where there are averages, they are the safer choice.
    return {Role(RoleKind.CAUTIOUS if tracked else RoleKind.SHIPPED, "plain"): Point(PLAIN, last)} | tracked


def snap_times(wanted: Iterable[float], available: Sequence[int]) -> tuple[int, ...]:
    """The snapshot times nearest to `wanted`: shares of the run up to 1, samples above it."""
    chosen = set()
    for value in wanted:
        if not 0 < value <= available[-1]:
            raise PosthocError(
                f"a time of {value:g} is outside the run, which ends at {available[-1]} samples. "
                "Give a share of the run up to 1, or a number of samples."
            )
        target = value * available[-1] if value <= 1 else value
        chosen.add(min(available, key=lambda time: abs(time - target)))
    return tuple(sorted(chosen))


def choose_groups(snapshots: SnapshotSet, wanted: bool | Sequence[str]) -> tuple[str, ...]:
    """The named groups of layers; for True, the model's few largest parts."""
    entries = snapshots.snapshots[-1].entries
    if wanted is True:
        return largest_parts({name: entry.numel for name, entry in entries.items() if "float" in entry.dtype})
    groups = (wanted,) if isinstance(wanted, str) else tuple(wanted or ())
    for group in groups:
        if not any(in_group(name, group) for name in entries):
            known = {".".join(name.split(".")[: group.count(".") + 1]) for name in entries}
            raise PosthocError(f"no tensor's name starts with the group '{group}'.{suggestion(group, known)}")
    return groups


def largest_parts(sizes: Mapping[str, int]) -> tuple[str, ...]:
    """At the first depth of the names where no one part is nearly the whole."""
    for depth in range(1, max((name.count(".") + 2 for name in sizes), default=1)):
        parts: Counter[str] = Counter()
        for name, size in sizes.items():
            parts[".".join(name.split(".")[:depth])] += size
        total = parts.total()
        large = [part for part, size in parts.most_common(_MOST_GROUPS) if size >= _SMALLEST_GROUP * total]
        if len(large) > 1 and parts[large[0]] < _LARGEST_GROUP * total:
            return tuple(large)
    return ()
