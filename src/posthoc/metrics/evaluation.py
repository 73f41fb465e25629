"""Every score of one set of samples."""

from dataclasses import asdict
from typing import Any

from torch import Tensor

from posthoc.errors import warn
from posthoc.metrics.extractor import Extractor
from posthoc.metrics.frechet import Moments, frechet_distance
from posthoc.metrics.pairwise import NEIGHBOURS, find_copies, precision_recall
from posthoc.metrics.reference import PAIRED_FEATURES, Reference


def evaluate(features: Tensor, reference: Reference, extractor: Extractor) -> dict[str, Any]:
    """Plain values; a score that the reference or the counts do not allow is None. All ranks call this."""
    count, width = features.shape
    frechet = reference.estimate("frechet", features)
    if (fewest := min(count, reference.count or count)) <= width:
        warn(
            f"a small sample: {fewest} images for {width} features. The Frechet distance is biased upward, "
            "so compare it only at equal counts; KID has no such bias."
        )
    scores: dict[str, Any] = dict.fromkeys(("frechet", "kid", "precision", "recall", "copies"))
    scores["frechet"] = frechet.value
    margins = {"frechet": frechet.margin, "kid": None}
    if reference.features is not None:
        kid = reference.estimate("kid", features)
        scores["kid"], margins["kid"] = kid.value, kid.margin
        scores["copies"] = {
            **asdict(find_copies(features, reference.features)),
            "searched": len(reference.features),
        }
        if min(count, len(reference.features)) > NEIGHBOURS:
            scores["precision"], scores["recall"] = precision_recall(
                features[:PAIRED_FEATURES], reference.paired
            )
    return {
        **scores,
        "parts": {name: _part_distance(features, reference, part) for name, part in extractor.parts.items()},
        "margins": margins,
        "frechet_name": extractor.title,
        "features": extractor.name,
        "extractor": {**extractor.record, "dimensions": width},
        "samples": count,
        "reference_samples": reference.count,
    }


def _part_distance(features: Tensor, reference: Reference, part: slice) -> float:
    real = reference.moments
    return frechet_distance(
        Moments.of(features[:, part]), Moments(real.mean[part], real.covariance[part, part])
    )
