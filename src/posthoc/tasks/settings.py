"""The values of a sampler setting that a sweep may try."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from posthoc.errors import PosthocError

USUAL_CALLS = 16


@dataclass(frozen=True)
class Range:
    """Every number from `low` to `high`, or every integer if both are integers."""

    low: float
    high: float
    log: bool = False
    """Whether equal ratios, not equal differences, count as equal steps."""
    limits: tuple[float, float] | None = None
    """How far a search may go past the ends, when its best value lies at one. None is no further."""
    with_calls: float = 0.0
    """For a logarithmic range that suits 16 calls: the power of the calls that its best value follows.

    It only tells a search where to begin at other costs.
    """

    def __post_init__(self) -> None:
        lowest, highest = self.bounds
        if not lowest <= self.low < self.high <= highest:
            raise PosthocError(f"{self} must run from a lower number to a higher, within its limits.")
        if self.log and lowest <= 0:
            raise PosthocError(f"{self} is logarithmic, so its ends and limits must be above 0.")

    def shift_at(self, calls: int) -> float:
        """How far the best value moves at this cost, as a share of the range."""
        if not self.log:
            return 0.0
        return self.with_calls * math.log(calls / USUAL_CALLS) / math.log(self.high / self.low)

    @property
    def integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value that a search may reach."""
        return self.limits or (self.low, self.high)

    def scaled(self, factor: float) -> "Range":
        lowest, highest = self.bounds
        return replace(
            self, low=self.low * factor, high=self.high * factor, limits=(lowest * factor, highest * factor)
        )


SearchSpace = Mapping[str, Range | tuple[float | str, ...]]
"""For each setting's name, a range or a list of values. That of `guidance_interval` is for its upper end."""
