"""The table of feature extractors, and running one over numbered samples on all ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from posthoc.data.types import DataSpec
from posthoc.devices import Precision
from posthoc.errors import PosthocError, suggestion
from posthoc.limits import MAX_FEATURE_SIZE, check_count
from posthoc.metrics.features.extractor import Extractor, Pixels, Settings
from posthoc.metrics.features.own import OwnCode, OwnFeatures
from posthoc.metrics.features.pretrained import (
    Dinov2,
    Dinov2Clip,
    Dinov2Small,
    Dinov2Video,
    Inception,
    ResNet18,
)
from posthoc.metrics.features.untrained import RandomClip, RandomConv, RandomVideo

EXTRACTORS: dict[str, type[Extractor]] = {
    kind.name: kind
    for kind in (
        *(Pixels, RandomConv, RandomClip, RandomVideo),
        *(Dinov2, Dinov2Small, Dinov2Clip, Dinov2Video, ResNet18, Inception),
    )
}


def default_features(spec: DataSpec) -> str:
    """The built-in features, for where the default judge's network cannot serve."""
    if spec.frames:
        return "random-clip" if spec.frames > 1 else "pixels"
    small = spec.channels * spec.height * spec.width <= 1024
    return "pixels" if small else "random-conv"


def names_code(name: str) -> bool:
    """Whether a name of features or of a metric is FILE.py:NAME or package.module:NAME."""
    return ":" in name


def check_features(name: str) -> str:
    if name != "auto" and name not in EXTRACTORS and not names_code(name):
        hint = suggestion(name, ["auto", *EXTRACTORS])
        raise PosthocError(f"there are no features called '{name}'.{hint} Name your own as FILE.py:NAME.")
    return name


@dataclass(frozen=True)
class FeatureChoice:
    name: str | OwnCode | Callable[..., Any] = "auto"
    size: int | None = None
    weights: str | None = None
    device: torch.device | str = "cpu"
    precision: Precision = "fp32"
    positions: str | None = None

    def extractor(self, spec: DataSpec) -> Extractor:
        """`spec` is the shape of the reference set."""
        if spec.kind != "pixels":
            raise PosthocError(f"samples are scored against real pictures, and this data holds {spec.kind}.")
        check_count("the feature size", self.size, MAX_FEATURE_SIZE)
        settings = Settings(self.size, self.weights, self.device, self.precision, self.positions)
        if not isinstance(self.name, str):
            return OwnFeatures(
                spec, settings, self.name if isinstance(self.name, OwnCode) else OwnCode(self.name)
            )
        if names_code(check_features(self.name)):
            raise PosthocError(f"the features '{self.name}' are not imported here. Give the function itself.")
        kind = EXTRACTORS[default_features(spec) if self.name == "auto" else self.name]
        given = "clips" if spec.frames else "images"
        if given not in kind.takes:
            able = ", ".join(other.name for other in EXTRACTORS.values() if given in other.takes)
            raise PosthocError(f"'{kind.name}' features cannot read {given}. These can: {able}.")
        return kind(spec, settings)


def spec_of(shape: Sequence[int]) -> DataSpec:
    """From one sample's (C, H, W) or (C, T, H, W)."""
    channels, *frames, height, width = shape
    return DataSpec(channels=channels, height=height, width=width, frames=frames[0] if frames else None)
