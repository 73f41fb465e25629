"""Every score of one set of samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from posthoc.errors import warn
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.frechet import Moments, frechet_distance
from posthoc.metrics.looks import COPY_DISTANCE
from posthoc.metrics.metric import Samples
from posthoc.metrics.pairwise import NEIGHBOURS, precision_recall
from posthoc.metrics.registry import METRICS
from posthoc.metrics.standard import Copies, Frechet
from posthoc.metrics.statistics import PAIRED_FEATURES, Reference


def evaluate(
    samples: Samples | Tensor, reference: Reference, extractor: Extractor, classes: Sequence[str] = ()
) -> dict[str, Any]:
    """Plain values; a score that the reference or the counts do not allow is None. All ranks call this.

    `classes` names the samples' class numbers, which need not be the reference's.
    """
    samples = renumbered(samples if isinstance(samples, Samples) else Samples(samples), classes, reference)
    features = samples.features
    scores: dict[str, Any] = dict.fromkeys(("precision", "recall", "copies"))
    margins: dict[str, float | None] = {}
    of_real: dict[str, float | None] = {}
    for name, metric in METRICS.items():
        # Copies get a fuller account below.
        if metric.rows != "features" or isinstance(metric, Copies):
            continue
        scores[name] = margins[name] = of_real[name] = None
        if not metric.why_not(samples, reference):
            estimate = metric.estimate(samples, reference)
            scores[name], margins[name] = estimate.value, estimate.margin
            of_real[name] = metric.of_real(reference)
    if note := Frechet().small_sample_note(samples, reference):
        warn(note)
    scores["copies"] = _copies(samples, reference)
    if reference.features is not None and min(len(samples), len(reference.features)) > NEIGHBOURS:
        scores["precision"], scores["recall"] = precision_recall(features[:PAIRED_FEATURES], reference.paired)
    return {
        **scores,
        "parts": {name: _part_distance(features, reference, part) for name, part in extractor.parts.items()},
        "margins": margins,
        "of_real": of_real,
        "conditional": samples.shares_condition_with(reference),
        "frechet_name": extractor.title,
        "features": extractor.name,
        "extractor": {**extractor.record, "dimensions": features.shape[1]},
        "samples": len(samples),
        "reference_samples": reference.count,
    }


def renumbered(samples: Samples, classes: Sequence[str], reference: Reference) -> Samples:
    """In the reference's class numbers. With a class that the reference lacks, the samples have none."""
    if samples.condition is None or samples.condition.ndim > 1 or not classes or not reference.classes:
        return samples
    numbers = {name: number for number, name in enumerate(reference.classes)}
    condition = torch.tensor([numbers.get(name, -1) for name in classes])[samples.condition]
    return replace(samples, condition=condition if (condition >= 0).all() else None)


def _copies(samples: Samples, reference: Reference) -> dict[str, Any] | None:
    if samples.looks is None or reference.pictures is None:
        return None
    share, check = Copies().estimate(samples, reference), reference.pictures.copy_check
    return {
        "share": share.value,
        "margin": share.margin,
        "median_distance": float(samples.looks[:, COPY_DISTANCE].median()),
        "real_share": check.real_share,
        "real_median_distance": check.real_median_distance,
        "searched": check.searched,
    }


def _part_distance(features: Tensor, reference: Reference, part: slice) -> float:
    real = reference.moments
    return frechet_distance(
        Moments.of(features[:, part]), Moments(real.mean[part], real.covariance[part, part])
    )
