"""The candidates that one run offers, by the places of its checkpoints."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.point import Point
from posthoc.ema.profiles import PLAIN, MixedProfile, Profile
from posthoc.ema.ranking import worst_first
from posthoc.errors import PosthocError, quietly
from posthoc.search.checkpoints.pool import Average, Pool

SHORTEST_STD, LONGEST_STD = 0.01, 0.28
_MOST_LISTED = 6


@dataclass
class Timeline:
    snapshots: SnapshotSet
    number: int
    """In the pool."""
    title: str = ""
    """Tells its candidates from those of other runs."""
    windows: dict[Average, tuple[int, int]] = field(default_factory=dict)
    """The first and last place of each window that was made."""

    @property
    def is_tracked(self) -> bool:
        """Snapshots of running averages have seen every step, so power lengths serve in place of means."""
        return not self.snapshots.pairs and any(item.profile != PLAIN for item in self.snapshots.snapshots)

    @cached_property
    def times(self) -> list[int]:
        return self.snapshots.times if self.is_tracked else self.snapshots.plain_times

    @property
    def last(self) -> int:
        return len(self.times) - 1

    @property
    def mixes(self) -> bool:
        """Whether it has any average to offer."""
        return self.last > 0 and not self.snapshots.structure.refusal

    def _when(self, *times: int, joint: str = ", ") -> str:
        unit, numbers = self.snapshots.unit, joint.join(map(str, times))
        if unit == "samples":
            return f"{numbers} samples"
        return f"{unit if times[1:] else unit.removesuffix('s')} {numbers}"

    def _span(self, times: Sequence[int]) -> str:
        return self._when(times[0], times[-1], joint=" to ")

    def _made(self, length: float | Profile, at: int, name: str) -> Average:
        name = f"{self.title}: {name}" if self.title else name
        return Average(Point(length, at), run=self.number, name=name)

    def single(self, place: int) -> Average:
        time = self.times[place]
        if time not in self.snapshots.plain_times:
            return self.power(min(self.snapshots.stds, default=SHORTEST_STD), place)
        return self._made(PLAIN, time, self._when(time) if self.last else "the only checkpoint")

    def power(self, std: float, place: int) -> Average:
        if std not in self.snapshots.stds:
            std = float(f"{min(max(std, SHORTEST_STD), LONGEST_STD):.2g}")
        time = self.times[place]
        return self._made(std, time, f"EMA of std {std:g} up to {self._when(time)}")

    def std_of(self, first: int, last: int) -> float:
        """Of an even weighting of the time that these checkpoints cover."""
        start = self.times[first - 1] if first else 0
        return (1 - start / self.times[last]) / math.sqrt(12)

    def clipped(self, first: int, last: int) -> tuple[int, int]:
        return max(first, 0), min(last, self.last)

    def window(self, first: int, last: int) -> Average:
        if first == last:
            return self.single(last)
        if self.is_tracked:
            made = self.power(self.std_of(first, last), last)
        else:
            times = self.times[first : last + 1]
            made = self._made(MixedProfile.even(times, "mean"), times[-1], f"mean of {self._span(times)}")
        self.windows.setdefault(made, (first, last))
        return made

    def trend(self, first: int, last: int, lead: float) -> Average:
        """The least-squares line through a window, `lead` of the way from its middle to its end.

        A mean lags behind a run that is still improving. The line takes back some of that lag.
        """
        times = self.times[first : last + 1]
        offsets = np.array(times) - np.mean(times)
        shares = 1 / len(times) + lead * offsets[-1] * offsets / (offsets @ offsets)
        profile = MixedProfile(tuple(zip(times, shares, strict=True)), "tilted mean")
        return self._made(profile, times[-1], f"mean of {self._span(times)}, tilted by {lead:g}")

    def early(self, first: int, last: int) -> Average:
        """A window's checkpoints as a rate that decays like 1 - sqrt(x) would weigh them (WSM, 2025).

        The first weighs most, which suits a run that has begun to overfit.
        """
        times = self.times[first : last + 1]
        shares = np.diff(np.sqrt(np.linspace(0, 1, len(times) + 1)))
        profile = MixedProfile(tuple(zip(times, shares, strict=True)), "early mean")
        return self._made(profile, times[-1], f"mean of {self._span(times)}, leaning early")

    def blend(self, members: Mapping[Average, float]) -> Average:
        """Several candidates of this run in one, each in proportion to its number."""
        total = sum(members.values())
        shares: dict[int, float] = defaultdict(float)
        for one, share in members.items():
            with quietly():
                (target,) = self.snapshots.targets([one.point.length], one.point.at)
            for snapshot, coefficient in target.coefficients.items():
                shares[snapshot.time] += share / total * coefficient
        times = sorted(shares)
        profile = MixedProfile(tuple((time, shares[time]) for time in times), "blend")
        return self._made(profile, times[-1], f"blend of {self._span(times)}")

    def soup(self, places: Collection[int]) -> Average:
        if max(places) - min(places) == len(places) - 1:
            return self.window(min(places), max(places))
        times = sorted(self.times[place] for place in places)
        listed = self._when(*times) if len(times) <= _MOST_LISTED else None
        span = f"{len(times)} checkpoints from {self._span(times)}"
        return self._made(MixedProfile.even(times, "soup"), times[-1], f"soup of {listed or span}")

    @cached_property
    def by_stored_figure(self) -> list[int]:
        """The places of the checkpoints that their trainer scored, best first."""
        try:
            with quietly():
                ranked = worst_first(self.snapshots.snapshots)
        except PosthocError:  # None are stored, or they cannot be compared.
            return []
        return [self.times.index(snapshot.time) for snapshot in reversed(ranked)]


def timelines_of(pool: Pool, soup: bool) -> list[Timeline]:
    """In a soup, each candidate's label names its run."""
    titles = pool.titles if soup else [""] * len(pool.runs)
    return [Timeline(run, number, titles[number]) for number, run in enumerate(pool.runs)]
