"""A point of a run, and a bounded store of the weights at such points."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.profiles import PLAIN, MixedProfile, Profile
from posthoc.units import format_count

if TYPE_CHECKING:
    from torch import Tensor

Weights = dict[str, "Tensor"]
DEFAULT_MEMORY = 4 * 2**30
_BYTES_A_NUMBER = 4


def in_group(name: str, group: str) -> bool:
    return name == group or name.startswith(f"{group}.")


@dataclass(frozen=True)
class Point:
    """One set of weights that a run can give."""

    length: float | Profile
    """A power profile's std, `PLAIN`, or any other profile, such as given coefficients."""
    at: int
    """The stopping point, on the run's clock."""
    groups: tuple[tuple[str, float], ...] = ()
    """Groups of layers that have a std of their own."""

    @property
    def std(self) -> float | None:
        return self.length if isinstance(self.length, int | float) else None

    def parts(self) -> list["Point"]:
        """The whole averages that this point takes its tensors from."""
        return [Point(length, self.at) for length in (self.length, *dict(self.groups).values())]

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"std": self.std, "at": self.at, "groups": dict(self.groups)}
        if isinstance(self.length, MixedProfile):
            record["coefficients"] = [list(pair) for pair in self.length.coefficients]
        return record

    def __str__(self) -> str:
        if self == BASE:
            return "the base"
        length = self.length if self.std is None else f"std {self.std:g}"
        groups = [f"{name} std {std:g}" for name, std in self.groups]
        return ", ".join([f"{length} at {format_count(self.at)}", *groups])


BASE = Point(PLAIN, 0)
"""The weights that a fine-tune started from. No snapshot holds them."""


class WeightCache:
    """The weights at points of one `SnapshotSet`, within `memory` bytes, but always room for one point.

    Points that were announced with `expect` are made in the same pass over the snapshots as the first of
    them, as far as they fit. With `shared`, the ranks share each pass, and all must make the same calls.
    """

    def __init__(
        self, snapshots: SnapshotSet, memory: int = 0, device: str = "cpu", shared: bool = False
    ) -> None:
        self.snapshots, self._device, self._shared = snapshots, device, shared
        numbers = sum(entry.numel for entry in snapshots.snapshots[-1].entries.values())
        self._capacity = max(1, memory // max(1, numbers * _BYTES_A_NUMBER))
        self._held: dict[Point, Weights] = {}  # the least recently used first
        self._expected: list[Point] = []

    def expect(self, points: Iterable[Point]) -> None:
        """These will be asked for next, in this order."""
        self._expected = [part for point in points for part in point.parts()]

    def __getitem__(self, point: Point) -> Weights:
        """The tensors stay in the cache, so they must not be changed."""
        whole, *others = point.parts()
        weights = dict(self._whole(whole))
        for (group, _), part in zip(point.groups, others, strict=True):
            weights |= {name: tensor for name, tensor in self._whole(part).items() if in_group(name, group)}
        return weights

    def _whole(self, point: Point) -> Weights:
        if point in self._expected:
            del self._expected[: self._expected.index(point) + 1]
        if point not in self._held:
            self._make(list(dict.fromkeys([point, *self._expected]))[: self._capacity])
        self._held[point] = self._held.pop(point)
        return self._held[point]

    def _make(self, needed: list[Point]) -> None:
        missing = [point for point in needed if point not in self._held]
        unneeded = [point for point in self._held if point not in needed]
        excess = len(self._held) + len(missing) - self._capacity
        for point in unneeded[: max(excess, 0)]:
            del self._held[point]
        wanted = [(point.length, point.at) for point in missing]
        made = self.snapshots.many(wanted, self._device, shared=self._shared)
        self._held.update(zip(missing, made, strict=True))
