"""Judging pictures by how near they are to the teacher's from the same noise, and to real ones if given."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from posthoc.data.types import Dataset
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.default import second_judge
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.metric import Samples
from posthoc.metrics.reference import reference_of
from posthoc.metrics.registry import metric_named
from posthoc.metrics.statistics import Reference
from posthoc.report.record import Column
from posthoc.scoring.outcome import Outcome

_APART = Column(
    name="apart",
    title="apart in pixels",
    meaning="The root mean square distance from the teacher's picture, in pixels from -1 to 1.",
)


def _root_mean(squares: Tensor) -> Estimate:
    mean = Estimate.mean_of(squares.double().numpy())
    root = mean.value**0.5
    return Estimate(root, None if mean.influence is None else mean.influence / (2 * root or 1))


@dataclass(frozen=True)
class Likeness:
    extractor: Extractor
    real: Reference | None = None
    real_pictures: Dataset | None = None
    """Those behind `real`, unless that came from a file of statistics."""

    @cached_property
    def polisher(self) -> Extractor:
        """Another network where there is one, so that the judge has no part in a fit's last touches."""
        has_only_statistics = self.real is not None and self.real_pictures is None
        return self.extractor if has_only_statistics else second_judge(self.extractor) or self.extractor

    @cached_property
    def real_look(self) -> list[float] | None:
        """The polisher's mean features of the real pictures."""
        real = self.real
        if real is not None and self.real_pictures is not None:
            real = reference_of(self.real_pictures, self.polisher, real.count)
        return None if real is None else real.moments.mean.tolist()

    def features(self, pictures: Tensor) -> Tensor:
        return self.extractor(pictures).float().cpu()

    def rows(self, pictures: Tensor, teachers: Tensor) -> Tensor:
        """For each picture, its mean square distance from the teacher's, and then its features."""
        apart = [
            (ours.float() - theirs).square().mean() for ours, theirs in zip(pictures, teachers, strict=True)
        ]
        return torch.cat([torch.stack(apart)[:, None] / 127.5**2, self.features(pictures)], 1)

    def distances(self, rows: Tensor, teachers: Tensor) -> dict[str, Estimate]:
        """`teachers` are the features of at least as many of the teacher's pictures."""
        between_seeds = 2 * teachers.var(0).sum().clamp(min=1e-12)
        unlike = (rows[:, 1:] - teachers[: len(rows)]).square().sum(1) / between_seeds
        return {"unlikeness": _root_mean(unlike), "apart": _root_mean(rows[:, 0])}

    def by_teacher(self, rows: Tensor, teachers: Tensor) -> Outcome:
        distances = self.distances(rows, teachers)
        return Outcome(distances.pop("unlikeness"), figures=distances)

    def for_fitting(self, rows: Tensor, teachers: Tensor) -> float:
        """What levels are chosen by. Features see blur and grain, and pixels see what has moved."""
        return math.prod(distance.value for distance in self.distances(rows, teachers).values())

    def outcome(self, rows: Tensor, teachers: Tensor) -> Outcome:
        if not rows.isfinite().all():
            return Outcome(Estimate(torch.inf))
        if self.real is None:
            return self.by_teacher(rows, teachers)
        return Outcome(self.against_real(rows[:, 1:]), figures=self.distances(rows, teachers))

    def against_real(self, features: Tensor) -> Estimate:
        return metric_named("mmd").estimate(Samples(features), self.real)

    def columns(self) -> tuple[Column, dict[str, Column]]:
        """The score of `outcome`, and its figures."""
        unlikeness = Column(
            name="unlikeness",
            title=f"unlikeness to the teacher ({self.extractor.name})",
            meaning="How far a picture's features are from those of the teacher's picture for the same seed. "
            "0 is the same picture, and 1 is as far as that of another seed.",
        )
        if self.real is None:
            return unlikeness, {"apart": _APART}
        mmd = metric_named("mmd")
        real = Column(name="mmd", title=mmd.title(self.real, self.extractor), meaning=mmd.meaning, of_real=0)
        return real, {"unlikeness": unlikeness, "apart": _APART}
