"""The unbiased squared MMD under a Gaussian kernel (Gretton et al. 2012), by condition where there is one."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.metrics.condition import Groups
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.metric import PairwiseMetric, Samples
from posthoc.metrics.pairwise import by_rows, squared_distances
from posthoc.metrics.statistics import Reference

SCALE = 1000
"""Brings the usual scores to between 1 and 100."""
BANDWIDTH = 2.0
"""The kernel is exp(-|a - b|^2 / (BANDWIDTH * trace Cov(real)))."""
CONDITION_BANDWIDTH = 0.5
"""Likewise for conditions. Two unrelated ones then weigh exp(-4) as much as two that are nearly alike."""
_FEW_SAMPLES = 50
_ENOUGH_TO_CENTRE = 5


class Mmd(PairwiseMetric):
    name = "mmd"
    meaning = (
        "How far the samples are from real images, of the same class or caption if they have one; "
        "real images score about 0, however few."
    )

    def measure(self, samples: Samples, reference: Reference) -> Estimate:
        real = reference.once(_RealSide)
        features = real.scaled(samples.features)
        if samples.condition is None or not samples.shares_condition_with(reference):
            return real.unconditional(features)
        return (
            real.by_equal_condition(features, samples.condition)
            or real.by_similar_condition(features, samples.condition)
            or real.unconditional(features)
        )

    def title(self, reference: Reference, extractor: Extractor | None) -> str:
        kind = "MMD" if reference.condition is None else "conditional MMD"
        return f"{kind} ({extractor.name})" if extractor else kind

    def small_sample_note(self, samples: Samples, reference: Reference) -> str | None:
        if len(samples) >= _FEW_SAMPLES:
            return None
        return f"a small sample: the MMD of {len(samples)} images has no bias, but much noise."

    def of_real(self, reference: Reference) -> float:
        return 0.0


class _Scaler:
    """Centres and scales rows, so that their kernel is exp(-|a - b|^2)."""

    def __init__(self, real: Tensor, bandwidth: float) -> None:
        self._mean = real.mean(0)
        self._width = (bandwidth * real.var(0).sum()).sqrt().clamp(min=1e-12)

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows.to(self._mean) - self._mean) / self._width


def _kernel(rows: Tensor, columns: Tensor) -> Tensor:
    return squared_distances(rows, columns).neg_().exp_()


def _mean_kernel(rows: Tensor, columns: Tensor) -> Tensor:
    return by_rows(lambda block: _kernel(block, columns).mean(1), columns, rows)


def _mean_kernel_with_others(rows: Tensor) -> Tensor:
    # A row's kernel with itself is 1.
    return (len(rows) * _mean_kernel(rows, rows) - 1) / (len(rows) - 1)


def _estimate(value: Tensor | float, influence: Tensor) -> Estimate:
    return Estimate(SCALE * float(value), SCALE * influence.numpy() if len(influence) > 2 else None)


class _RealSide:
    def __init__(self, reference: Reference) -> None:
        self.scaled = _Scaler(reference.paired, BANDWIDTH)
        self.features = self.scaled(reference.paired)
        self._condition = reference.condition
        self._terms_by_group: dict[int, float] = {}

    @cached_property
    def _term(self) -> float:
        return float(_mean_kernel_with_others(self.features).mean())

    def unconditional(self, features: Tensor) -> Estimate:
        within, between = _mean_kernel_with_others(features), _mean_kernel(features, self.features)
        return _estimate((within - 2 * between).mean() + self._term, 2 * (within - between))

    @cached_property
    def _groups(self) -> Groups:
        assert self._condition is not None
        return Groups(self._condition)

    def by_equal_condition(self, features: Tensor, condition: Tensor) -> Estimate | None:
        """The mean of each class's or caption's own MMD. None if most samples are alone in theirs.

        One sum over all pairs of equal class would be biased, since the classes take turns.
        """
        groups, found = self._groups, self._groups.find(condition)
        numbers, counts = found[found >= 0].unique(return_counts=True)
        has_pairs = (counts > 1) & (groups.sizes[numbers] > 1)
        used = int(counts[has_pairs].sum())
        if used < len(features) / 2:
            return None
        total, influence = 0.0, torch.zeros(len(features), dtype=torch.float64)
        for number in numbers[has_pairs].tolist():
            members = found == number
            ours, real = features[members], self.features[groups.of_real == number]
            if number not in self._terms_by_group:
                self._terms_by_group[number] = float(_mean_kernel_with_others(real).mean())
            within, between = _mean_kernel_with_others(ours), _mean_kernel(ours, real)
            total += float((within - 2 * between + self._terms_by_group[number]).sum())
            pull = 2 * (within - between)
            if len(ours) >= _ENOUGH_TO_CENTRE:
                # Each class has its fixed share of the samples, so how classes differ is not noise.
                pull = (pull - pull.mean()) * math.sqrt(len(ours) / (len(ours) - 1))
            influence[members] = pull
        return _estimate(total / used, influence * len(features) / used)

    def _embedded(self, condition: Tensor) -> Tensor:
        """A class stands for the mean of its real features, so that similar classes pair up."""
        if condition.is_floating_point():
            return condition.to(self.features.device)
        return self._class_means[self._groups.find(condition)]

    @cached_property
    def _class_means(self) -> Tensor:
        # The last row, of zeros, is for a class that no real image has.
        members = F.one_hot(self._groups.of_real, len(self._groups) + 1).T.float()
        return F.normalize(members, p=1, dim=1).to(self.features.device) @ self.features

    @cached_property
    def _similar_side(self) -> tuple[_Scaler, Tensor, float]:
        assert self._condition is not None
        embedded = self._embedded(self._condition)
        scaled = _Scaler(embedded, CONDITION_BANDWIDTH)
        real = scaled(embedded)
        return scaled, real, _weighted_kernel(self.features, real, self.features, real)[0]

    def by_similar_condition(self, features: Tensor, condition: Tensor) -> Estimate | None:
        """The kernel times a kernel on the conditions. None if those of either side are all alike."""
        if len(self._groups) < 2 or (condition == condition[0]).all():
            return None
        scaled, real, real_term = self._similar_side
        ours = scaled(self._embedded(condition))
        within, pull_within = _weighted_kernel(features, ours, features, ours)
        between, pull_between = _weighted_kernel(features, ours, self.features, real)
        value = within - 2 * between + real_term
        return _estimate(value, 2 * (pull_within - pull_between)) if math.isfinite(value) else None


def _weighted_kernel(
    rows: Tensor, row_conditions: Tensor, columns: Tensor, column_conditions: Tensor
) -> tuple[float, Tensor]:
    """The mean kernel of all pairs, weighted by how alike their conditions are; and each row's influence.

    Equal conditions are left out. A sample meets its own caption among the real images but not among the
    other samples, and that would reward low diversity.
    """

    def work(block: Tensor, conditions: Tensor) -> Tensor:
        weights = _kernel(conditions, column_conditions)
        weights = weights.masked_fill_(weights > 0.999, 0)
        return torch.stack([(weights * _kernel(block, columns)).sum(1), weights.sum(1)], 1)

    sums, weights = by_rows(work, columns, rows, row_conditions).unbind(1)
    mean = float(sums.sum() / weights.sum())
    return mean, (sums - mean * weights) / weights.mean()
