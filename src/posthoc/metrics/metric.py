"""What a metric is, and what it is computed from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from posthoc import distributed
from posthoc.errors import PosthocError
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.statistics import Reference


@dataclass(frozen=True, eq=False)
class Answers:
    """Samples beside the real pictures of their sources, row by row, in one kind of features."""

    ours: Tensor
    real: Tensor
    spread: float
    """The total variance of real pictures in these features."""


@dataclass(frozen=True, eq=False)
class Samples:
    """One row for each sample, on the CPU."""

    features: Tensor
    """(N, d) features, or (N,) losses."""
    condition: Tensor | None = None
    """What `condition_of` gives for the samples' batch."""
    answers: tuple[Answers, ...] = ()
    """For a model that draws from sources. A slice of the samples has none."""
    looks: Tensor | None = None
    """What `RealPictures.looks` gives for the samples."""

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: slice | Tensor) -> "Samples":
        condition = None if self.condition is None else self.condition[rows]
        looks = None if self.looks is None else self.looks[rows]
        return Samples(self.features[rows], condition, looks=looks)

    def shares_condition_with(self, reference: Reference) -> bool:
        """Whether both sides have a condition, and of one kind."""
        ours, theirs = self.condition, reference.condition
        return ours is not None and theirs is not None and ours.shape[1:] == theirs.shape[1:]


class Metric(ABC):
    """A score of samples. A subclass sets `name` and `meaning`, and writes `measure`.

    A metric of losses is given None for the reference and the extractor.
    """

    name: str
    meaning: str = ""
    """One plain sentence for the report."""
    lower_is_better: bool = True
    rows: Literal["features", "losses"] = "features"

    @abstractmethod
    def measure(self, samples: Samples, reference: Any) -> Estimate:
        """The score, with each sample's influence on it. `reference.once` keeps work on the real side."""

    def estimate(self, samples: Samples, reference: Reference | None) -> Estimate:
        """Every rank calls this, and all get the very same number."""
        if reason := self.why_not(samples, reference):
            raise PosthocError(reason)
        if self.rows == "features" and not samples.features.isfinite().all():
            raise PosthocError("the features are not finite, so the feature network's weights are damaged.")
        return distributed.gather_objects(self.measure(samples, reference))[0]

    def title(self, reference: Any, extractor: Extractor | None) -> str:
        return f"{self.name} ({extractor.name})" if extractor else self.name

    def why_not(self, samples: Samples, reference: Any) -> str | None:
        """Why these samples cannot be scored against this reference, if they cannot."""
        return None

    def small_sample_note(self, samples: Samples, reference: Any) -> str | None:
        """What to keep in mind about a score of so few samples, if anything."""
        return None

    def of_real(self, reference: Any) -> float | None:
        """What new real data would score, where that is known."""
        return None


class PairwiseMetric(Metric):
    """A metric that needs the real images' own features, and not only their moments."""

    def why_not(self, samples: Samples, reference: Reference) -> str | None:
        if reference.features is None:
            return (
                f"'{self.name}' needs the real images' features, and these statistics hold only moments. "
                "Score by 'frechet', or give the real images."
            )
        fewest = min(len(samples), len(reference.features))
        if fewest < 2:
            return f"'{self.name}' needs at least 2 images on each side, and one has {fewest}."
        return None
