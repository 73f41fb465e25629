"""The customary scores, as metrics."""

import math

from posthoc import distributed
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.frechet import frechet_estimate
from posthoc.metrics.metric import Metric, PairwiseMetric, Samples
from posthoc.metrics.pairwise import CopyFinder, kernel_means, kid_estimate
from posthoc.metrics.statistics import Reference


class Frechet(Metric):
    name = "frechet"
    meaning = "How far the mean and spread of the samples' features are from those of real images."

    def measure(self, samples: Samples, reference: Reference) -> Estimate:
        return distributed.on_rank0(lambda: frechet_estimate(samples.features, reference.moments))

    def title(self, reference: Reference, extractor: Extractor | None) -> str:
        return extractor.title if extractor else "Frechet distance"

    def small_sample_note(self, samples: Samples, reference: Reference) -> str | None:
        count, width = samples.features.shape
        if (fewest := min(count, reference.count or count)) > width:
            return None
        return (
            f"a small sample: {fewest} images for {width} features. The Frechet distance is biased upward, "
            "so compare it only at equal counts; KID has no such bias."
        )


class Kid(PairwiseMetric):
    name = "kid"
    meaning = "How far the samples' features are from those of real images, without bias from their number."

    def measure(self, samples: Samples, reference: Reference) -> Estimate:
        return kid_estimate(samples.features, reference.paired, reference.once(_real_kid_term))

    def title(self, reference: Reference, extractor: Extractor | None) -> str:
        return f"KID ({extractor.name})" if extractor else "KID"


def _real_kid_term(reference: Reference) -> float:
    return float(kernel_means(reference.paired).mean())


class Copies(PairwiseMetric):
    name = "copies"
    meaning = "The share of samples that lie far nearer to one real image than real images lie to each other."

    def measure(self, samples: Samples, reference: Reference) -> Estimate:
        finder = reference.once(copy_finder)
        return Estimate.mean_of(finder.distances(samples.features) < finder.limit)

    def title(self, reference: Reference, extractor: Extractor | None) -> str:
        return "near-copies"

    def of_real(self, reference: Reference) -> float:
        return reference.once(copy_finder).real_share


def copy_finder(reference: Reference) -> CopyFinder:
    assert reference.features is not None
    return CopyFinder(reference.features.to(reference.device))


class Loss(Metric):
    name = "loss"
    meaning = "The mean loss on data that the model was not trained on."
    rows = "losses"

    def measure(self, samples: Samples, reference: None) -> Estimate:
        losses = samples.features
        return Estimate.mean_of(losses.double().numpy()) if losses.isfinite().all() else Estimate(math.inf)

    def title(self, reference: None, extractor: Extractor | None) -> str:
        return "held-out loss"
