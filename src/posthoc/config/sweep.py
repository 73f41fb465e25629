"""The `sweep:` and `score:` sections of a run's config."""

from collections.abc import Collection
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from posthoc.devices import Precision
from posthoc.ema.point import DEFAULT_MEMORY
from posthoc.errors import PosthocError
from posthoc.limits import MAX_CALLS, MAX_FEATURE_SIZE, MAX_HELD, MAX_IN_PREVIEW
from posthoc.metrics.features.table import check_features, names_code
from posthoc.metrics.registry import METRICS, metric_named
from posthoc.migrations import spelled_out_defaults
from posthoc.schema import Bytes, Count, Location, PositiveCount, Seconds, Section
from posthoc.training.config import Std
from posthoc.units import parse_count

DEFAULT_STDS = (0.01, 0.025, 0.05, 0.075, 0.10, 0.15, 0.20, 0.25)
DEFAULT_TIMES = (0.25, 0.5, 0.75, 1.0)


def _share_or_count(value: Any) -> Any:
    return parse_count(value) if isinstance(value, str) and value[-1:].isalpha() else value


BY_PICTURES = "likeness"
_NEEDING_MANY_SAMPLES = ("stds", "times", "groups", "calls", "guidance", "options", "guide", "final_images")


def _check_metric(name: str) -> str:
    if name not in ("auto", BY_PICTURES) and not names_code(name):
        metric_named(name)
    return name


def _check_features(name: str) -> str:
    return name if names_code(name) else check_features(name)


_Time = Annotated[PositiveFloat, BeforeValidator(_share_or_count)]
Stds = Annotated[tuple[Std, ...], Field(min_length=1)]
Times = Annotated[tuple[_Time, ...], Field(min_length=1)]
"""Shares of the run up to 1, and counts of samples above it."""


class JudgeConfig(Section):
    """What samples are scored by, in a sweep, a comparison or during training."""

    metric: Annotated[str, AfterValidator(_check_metric)] = "auto"
    """`loss` is held-out loss at fixed noise alone: it needs no samples, and cannot see guidance.
    `likeness` judges a fine-tuned pipeline by a few pictures, as other trainers' LoRAs are judged."""
    features: Annotated[str, AfterValidator(_check_features)] = "auto"
    feature_size: int | None = Field(None, ge=1, le=MAX_FEATURE_SIZE)
    """The edge in pixels that images are resized to for the features; by default the extractor's own."""
    feature_weights: Location | None = None
    reference: Location | None = None
    """Statistics to score against in place of the run's own pictures."""
    reference_images: Annotated[PositiveCount, Field(ge=2)] | None = None
    final_images: Annotated[PositiveCount, Field(ge=4, le=MAX_HELD)] = 1000
    """Fresh images for the winner and for each baseline."""


class SweepConfig(JudgeConfig):
    """The search at the end of a run."""

    enabled: bool = True
    calls: int | None = Field(None, gt=0, le=MAX_CALLS)
    """The most network calls that a sample may cost. By default 16, or the run's own sampler's if more."""

    budget: PositiveCount | None = None
    """Samples for the search, the final scoring aside. Without a time limit: 8,000 images or 3,000 clips."""
    time_limit: Seconds | None = None
    within: Seconds | None = None
    """The time for the whole sweep. It sets the budget and the final samples, unless the user has."""
    screen_images: Count = Field(512, le=MAX_HELD)
    """Held-out samples for each candidate of the cheap first round; 0 leaves it out."""

    stds: Stds | None = None
    times: Times | None = None
    guidance: Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)] | None = None
    options: dict[str, tuple[int | float | str, ...]] = Field(default_factory=dict)
    """Values to try for any sampler setting, in place of those that the task suggests."""
    fit: bool = True
    """Whether a denoising model's cheaper samplers are fitted to its best one."""
    guide: Location | None = None
    """A separate model to guide by."""
    autoguidance: bool = True
    guide_times: Times | None = None
    guide_stds: Stds | None = None
    groups: bool | tuple[str, ...] = False
    """Groups of layers that may get a length of their own: name prefixes, or true for the largest parts."""

    pictures: Count = Field(10, le=MAX_IN_PREVIEW)
    """Seeds that the report shows for the winner, the plain weights and `picture_lengths` lengths."""
    picture_lengths: Count = Field(8, le=256)
    batch: PositiveCount | None = None
    """Samples generated at once on each device; by default it follows their size."""

    precision: Precision | None = None
    """What the networks compute in; by default the precision of training."""
    memory: Bytes = DEFAULT_MEMORY
    """Reconstructed weights that each rank keeps for use again."""

    @property
    def by_loss(self) -> bool:
        """Whether the metric reads held-out losses. A FILE.py:NAME tells that only once it is imported."""
        return self.metric in METRICS and METRICS[self.metric].rows == "losses"

    def is_by_pictures(self, chosen: Collection[str]) -> bool:
        """Whether the sweep is that of LoRAs. A recipe's `likeness` gives way to another's keys."""
        asked = [key for key in _NEEDING_MANY_SAMPLES if f"sweep.{key}" in chosen]
        if self.metric == BY_PICTURES and asked and "sweep.metric" in chosen:
            raise PosthocError(f"sweep.{asked[0]} needs sweep.metric=loss or mmd, and it is {BY_PICTURES}.")
        return self.metric == BY_PICTURES and not asked

    def for_a_panel(self) -> Self:
        """With held-out loss in place of `likeness`, which only its own sweep measures."""
        return self.replace(metric="loss") if self.metric == BY_PICTURES else self

    def without_old_defaults(self, chosen: Collection[str]) -> Self:
        """`chosen` has the keys that the user set."""
        outdated = spelled_out_defaults(dict(self), chosen)
        if not outdated:
            return self
        return self.replace(**{key: type(self).model_fields[key].default for key in outdated})

    @model_validator(mode="after")
    def _loss_sees_no_sampler(self) -> Self:
        if self.by_loss and (self.guidance or self.guide or self.options):
            raise ValueError("held-out loss cannot see guidance or other sampler settings. Use metric=mmd.")
        return self


class ScoreConfig(Section):
    """Scores during training. The sweep's metric and features apply, where they are named."""

    every: Count = 0
    """Samples between scores; 0 is never."""
    images: Count = Field(500, le=MAX_HELD)
    """0 measures held-out loss only."""
    held_out_images: Count = Field(512, le=MAX_HELD)
    final_images: Annotated[PositiveCount, Field(ge=4, le=MAX_HELD)] | None = None
    """For scoring the best point again at the end; by default four times as many as during training."""
