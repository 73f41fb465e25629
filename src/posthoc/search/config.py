"""The `sweep:` and `score:` sections of a run's config."""

from typing import Literal

from pydantic import Field

from posthoc.schema import Count, PositiveCount, Seconds, Section


class SweepConfig(Section):
    """The search at the end of a run."""

    enabled: bool = True
    metric: Literal["frechet", "kid", "loss"] = "frechet"
    """`loss` is held-out loss at fixed noise alone: it needs no samples, and cannot see guidance."""
    features: str = "auto"
    feature_size: int | None = Field(None, ge=1)
    """The edge in pixels that images are resized to for the features; by default the extractor's own."""
    feature_weights: str | None = None
    budget: PositiveCount = 8000
    """Images that the search may generate, the final scoring aside."""
    time_limit: Seconds | None = None
    final_images: PositiveCount = 1000
    """Fresh images for the winner and for each baseline."""
    pictures: Count = 8
    """Seeds shown in the report for each candidate."""
    batch: PositiveCount = 250


class ScoreConfig(Section):
    """Scores during training."""

    every: Count = 0
    """Samples between scores; 0 is never."""
    images: Count = 1000
    """0 measures held-out loss only."""
