"""What scoring one model gave."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from posthoc.metrics.estimate import Estimate


@dataclass(frozen=True)
class Outcome:
    score: Estimate
    """Lower is better."""
    excesses: Mapping[str, Estimate] = field(default_factory=dict)
    """For each guard, how far the candidate is on the wrong side of its limit."""
    figures: Mapping[str, Estimate] = field(default_factory=dict)
    """What else was measured, for the record."""

    @property
    def value(self) -> float:
        """A score that is not a number loses to every other."""
        return self.score.value if math.isfinite(self.score.value) else math.inf

    @property
    def failed(self) -> list[str]:
        """The guards that it fails by more than the noise."""
        return [name for name, excess in self.excesses.items() if excess.value > (excess.margin or 0.0)]

    @property
    def rank(self) -> tuple[bool, bool, float]:
        return self.value == math.inf, bool(self.failed), self.value
