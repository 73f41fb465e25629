"""Whether samples show what they were asked to, by a linear probe fitted on the real features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.metrics.condition import Groups
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.metric import PairwiseMetric, Samples
from posthoc.metrics.pairwise import squared_distances
from posthoc.metrics.statistics import Reference

RIDGE = 0.03
"""The probe's penalty, in units of a feature's mean variance."""
IMAGES_A_CLASS = 5
"""Captions with at least this many images each, on average, count as classes."""
RIVALS = 9
"""Other captions that a sample's own must beat, where captions are not classes."""
_RIVAL_POOL = 1000


class Agreement(PairwiseMetric):
    name = "agreement"
    meaning = (
        "The share of samples that a classifier fitted on real images assigns to the class or prompt "
        "that they were made for."
    )
    lower_is_better = False

    def measure(self, samples: Samples, reference: Reference) -> Estimate:
        assert samples.condition is not None
        probe = reference.once(_Probe)
        return Estimate.mean_of(probe.right(probe.predict(samples.features), samples.condition))

    def title(self, reference: Reference, extractor: Extractor | None) -> str:
        return "agreement with the condition"

    def why_not(self, samples: Samples, reference: Reference) -> str | None:
        if reference.condition is None or not samples.shares_condition_with(reference):
            return "'agreement' needs classes or captions, for both the samples and the real images."
        if (reference.condition == reference.condition[0]).all():
            return "'agreement' needs real images of more than one class or caption."
        return super().why_not(samples, reference)

    def of_real(self, reference: Reference) -> float | None:
        return None if reference.condition is None else reference.once(_Probe).real_share


class _Probe:
    """Ridge regression from features to one-hot classes, or to the conditions' embeddings."""

    def __init__(self, reference: Reference) -> None:
        condition = reference.condition
        assert condition is not None
        features, self._groups = reference.paired.cpu().double(), Groups(condition)
        count, width = features.shape
        self._by_class = not condition.is_floating_point() or count >= IMAGES_A_CLASS * len(self._groups)
        targets = (F.one_hot(self._groups.of_real) if self._by_class else condition).double()

        self._mean, self._bias = features.mean(0), targets.mean(0)
        centred = features - self._mean
        scatter = centred.T @ centred
        # Few images for their features need a stronger penalty.
        penalty = (RIDGE + width / count) * scatter.trace().clamp(min=1e-12) / width
        solved = torch.linalg.solve(scatter + penalty * torch.eye(width), centred.T)
        self._weights = solved @ (targets - self._bias)

        # Each real image's prediction by a probe fitted without it (Hastie et al. 2009, eq. 7.64).
        leverage = (centred * solved.T).sum(1, keepdim=True) + 1 / count
        held_out = targets - (targets - self.predict(features)) / (1 - leverage)
        self.real_share = float(self.right(held_out, condition).mean())

    def predict(self, features: Tensor) -> Tensor:
        return (features.double() - self._mean) @ self._weights + self._bias

    def right(self, predicted: Tensor, condition: Tensor) -> Tensor:
        """For each row, 1 if the probe picks its class; or the chance that its caption beats the rivals."""
        known = self._groups.conditions
        if not condition.is_floating_point():
            return (known[predicted.argmax(1)] == condition).double()
        if self._by_class:
            # A prompt that no real image has counts as the caption that is most like it.
            return (predicted.argmax(1) == squared_distances(condition, known).argmin(1)).double()
        rivals = known[:: -(-len(known) // _RIVAL_POOL)].double()
        own = (predicted - condition).square().sum(1, keepdim=True)
        beaten = squared_distances(predicted, rivals) > own - 1e-9
        return beaten.double().mean(1) ** RIVALS
