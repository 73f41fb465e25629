"""A score together with its noise."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

Z95 = 1.96


def _margin(influence: np.ndarray) -> float:
    # The second term of Student's t (Cornish-Fisher) widens the interval for a handful of samples.
    quantile = Z95 + (Z95**3 + Z95) / (4 * (len(influence) - 1))
    return quantile * float(influence.std(ddof=1)) / math.sqrt(len(influence))


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score that, to first order, is a constant plus the mean of `influence` over the samples.

    Two estimates on the same seeds share much of their noise. Subtracting their influences sample by
    sample cancels it, so a difference is known far better than either score.
    """

    value: float
    influence: np.ndarray | None = None
    """One number a sample; None where the noise is unknown."""

    @classmethod
    def mean_of(cls, values: ArrayLike) -> Self:
        numbers = np.asarray(values, dtype=np.float64).ravel()
        return cls(float(numbers.mean()), numbers if len(numbers) > 1 else None)

    @classmethod
    def ratio_of(cls, totals: np.ndarray, counts: np.ndarray) -> Self:
        """The mean of all that the samples hold, where each gives a total of its own number of things."""
        value = float(totals.sum() / counts.sum())
        return cls(value, (totals - value * counts) / counts.mean() if len(totals) > 1 else None)

    @property
    def margin(self) -> float | None:
        """Half the width of the 95% interval."""
        return None if self.influence is None else _margin(self.influence)

    def __neg__(self) -> "Estimate":
        return Estimate(-self.value, None if self.influence is None else -self.influence)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The paired difference; both must come from the same seeds."""
        if self.influence is None or other.influence is None:
            return Estimate(self.value - other.value)
        if len(self.influence) != len(other.influence):
            raise ValueError(
                f"scores of {len(self.influence)} and {len(other.influence)} samples differ in bias"
            )
        return Estimate(self.value - other.value, self.influence - other.influence)

    def beats(self, other: "Estimate") -> bool:
        """Whether this is lower by more than the noise."""
        gap = other - self
        return gap.value > (gap.margin or 0.0)
