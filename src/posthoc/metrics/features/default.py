"""The features that every command judges by, when the user names none."""

from dataclasses import replace

import torch

from posthoc import distributed
from posthoc.data.types import DataSpec
from posthoc.devices import Precision, quickest_precision
from posthoc.errors import PosthocError, warn
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.features.pretrained import PATCH, Dinov2Clip, Dinov2Small, Dinov2Video, ResNet18
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.features.untrained import RandomVideo

TINY_EDGE = 16
"""Pictures up to this size hold too little for a pretrained network to see."""
TINY_CLIP_EDGE = 8
"""Likewise for clips. Above it DINOv2 sees grain that the untrained networks miss."""
_PIXELS_A_PATCH = 8
_TINY_PATCHES = 2
_FEWEST_PATCHES, _MOST_PATCHES, _MOST_PATCHES_ON_CPU = 4, 16, 8
_RESNET_STRIDE = 16


def judge_for(spec: DataSpec, choice: FeatureChoice) -> Extractor:
    """The features that `choice` names or, for `auto`, a small DINOv2. Every rank calls this.

    Where its weights cannot be had, built-in features stand in, and their `weakness` says so.
    """
    if choice.name != "auto" or spec.kind != "pixels":
        return choice.extractor(spec)
    moves = (spec.frames or 0) > 1
    built_in = replace(choice, name=RandomVideo.name) if moves else choice
    if max(spec.height, spec.width) <= (TINY_CLIP_EDGE if moves else TINY_EDGE) and not choice.weights:
        return built_in.extractor(spec)
    name = Dinov2Video.name if moves else Dinov2Clip.name if spec.frames else Dinov2Small.name
    try:
        return distributed.together(lambda: _fitted(spec, choice, name, PATCH))
    except PosthocError as error:
        if choice.weights:
            raise
        weak = built_in.extractor(spec)
        weak.weakness = (
            f"The judge is weak: '{name}' could not be loaded, so '{weak.name}' features stood in. They miss "
            "grain and ragged edges that the eye sees, so look at the samples, and run it again when online."
        )
        warn(f"{weak.weakness} The cause: {error}")
        return weak


def second_judge(first: Extractor, precision: Precision = "fp32") -> Extractor | None:
    """An independent network for the finalists. None for tiny pictures, or where it cannot be had."""
    if _is_tiny(first.spec) or isinstance(first, ResNet18):
        return None
    choice = FeatureChoice(device=first.device, precision=precision)
    try:
        return distributed.together(lambda: _fitted(first.spec, choice, ResNet18.name, _RESNET_STRIDE))
    except PosthocError:
        return None


def _is_tiny(spec: DataSpec) -> bool:
    return max(spec.height, spec.width) <= TINY_EDGE


def _fitted(spec: DataSpec, choice: FeatureChoice, name: str, stride: int) -> Extractor:
    """The network `name` at a size that suits the pictures, and a precision that suits the device."""
    on_cpu = torch.device(choice.device).type == "cpu"
    patches = max(_FEWEST_PATCHES, round(max(spec.height, spec.width) / _PIXELS_A_PATCH))
    patches = min(patches, _MOST_PATCHES_ON_CPU if on_cpu else _MOST_PATCHES)
    if name == Dinov2Video.name and _is_tiny(spec):
        patches = _TINY_PATCHES
    # A size that was meant for pixels may not be whole patches.
    size = stride * (max(1, round(choice.size / stride)) if choice.size else patches)
    precision = choice.precision
    if on_cpu:
        # Ranks must agree, since the precision is part of what the features are.
        quickest = set(distributed.gather_objects(quickest_precision(torch.device("cpu"))))
        precision = "bf16" if quickest == {"bf16"} else "fp32"
    return replace(choice, name=name, size=size, precision=precision).extractor(spec)
