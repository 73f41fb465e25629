"""The customary scores, as metrics."""

import math

from posthoc import distributed
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.frechet import frechet_estimate
from posthoc.metrics.looks import COPY_RATIO, DETAIL
from posthoc.metrics.metric import Metric, PairwiseMetric, Samples
from posthoc.metrics.pairwise import kernel_means, kid_estimate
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
        fewest = min(count, reference.count or count)
        if fewest > width:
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


class _OfPictures(Metric):
    """A measure of the pictures themselves, which no feature network takes part in."""

    def why_not(self, samples: Samples, reference: Reference) -> str | None:
        if reference.pictures is None or samples.looks is None:
            return f"'{self.name}' needs the real pictures, and a model that draws without a given one."
        return None


class Copies(_OfPictures):
    name = "copies"
    meaning = "The share of samples that repeat a training picture, but for grain, blur, a mirror or a shift."

    def measure(self, samples: Samples, reference: Reference) -> Estimate:
        assert samples.looks is not None and reference.pictures
        return Estimate.mean_of(samples.looks[:, COPY_RATIO] < reference.pictures.copy_check.limit)

    def title(self, reference: Reference, extractor: Extractor | None) -> str:
        return "copies"

    def of_real(self, reference: Reference) -> float | None:
        return reference.pictures.copy_check.real_share if reference.pictures else None


class Detail(_OfPictures):
    name = "detail"
    meaning = "The samples' fine detail as a share of real pictures'. Below 100% is blur, and above is grain."
    lower_is_better = False

    def measure(self, samples: Samples, reference: Reference) -> Estimate:
        assert samples.looks is not None and reference.pictures
        return Estimate.mean_of(samples.looks[:, DETAIL] / reference.pictures.detail)

    def title(self, reference: Reference, extractor: Extractor | None) -> str:
        return "fine detail"

    def of_real(self, reference: Reference) -> float:
        return 1.0


class Loss(Metric):
    name = "loss"
    meaning = "The mean loss on data that the model was not trained on."
    rows = "losses"

    def measure(self, samples: Samples, reference: None) -> Estimate:
        losses = samples.features
        return Estimate.mean_of(losses.double().numpy()) if losses.isfinite().all() else Estimate(math.inf)

    def title(self, reference: None, extractor: Extractor | None) -> str:
        return "held-out loss"
