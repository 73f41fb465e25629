"""What the sweep of a finished model was asked for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posthoc.config.scoring import find_features
from posthoc.config.targets import Importer
from posthoc.errors import PosthocError
from posthoc.metrics.features.default import judge_for
from posthoc.metrics.features.table import FeatureChoice, spec_of
from posthoc.metrics.reference import is_statistics, reference_of, stored_reference
from posthoc.scoring.evaluation import open_images
from posthoc.search.finished.likeness import Likeness
from posthoc.tasks.model import Model

Name = str | os.PathLike[str]
_REAL_IMAGES = 2000


@dataclass(frozen=True)
class PipelineRequest:
    """The arguments of `sweep_pipeline`."""

    pipeline: str
    calls: int | None
    prompts: Name | Sequence[str] | None
    ref: str | None
    minutes: float | None
    budget: int | None
    features: Any
    feature_size: int | None
    device: str
    settings: dict[str, Any]


def likeness_for(request: PipelineRequest, model: Model, picture: Any) -> Likeness:
    """The judge that was asked for, for pictures like this one."""
    spec = spec_of(picture.shape[1:])
    features = find_features(request.features, Importer([Path.cwd()]))
    choice = FeatureChoice(features, request.feature_size, None, model.task.device)
    if request.ref and is_statistics(request.ref):
        likeness = Likeness(*stored_reference(request.ref, choice, picture))
        if likeness.real and likeness.real.features is None:
            raise PosthocError(f"{request.ref} holds only moments. Give the pictures themselves as --ref.")
        return likeness
    extractor = judge_for(spec, choice)
    if not request.ref:
        return Likeness(extractor)
    real = open_images(request.ref, (spec.height, spec.width), spec.frames)
    return Likeness(extractor, reference_of(real, extractor, _REAL_IMAGES), real)
