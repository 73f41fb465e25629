"""Colour similarity of generated and real clips, over as many frames as both sides can give."""

from statistics import median_low
from typing import Any

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.data.sets.clips import Footage
from posthoc.data.sets.views import Undecodable
from posthoc.data.types import Dataset
from posthoc.errors import PosthocError
from posthoc.metrics.colour import colour_similarity, compare_curves
from posthoc.metrics.reference import shuffled
from posthoc.scoring.scorer import Scorer
from posthoc.seeding import Noise
from posthoc.tasks.model import Model

PUBLISHED_LAGS, PUBLISHED_CLIPS = 128, 1000
_STARTS_APART = 8
"""A video gives a clip for every so many frames that it has to spare."""


def colours_of_model(model: Model, scorer: Scorer, count: int, real_count: int) -> dict[str, Any] | None:
    """On the seeds from 0. None where there is no time to compare. Every rank calls this."""
    if not model.task.spec.frames or (trained := model.usual_frames(scorer.condition([0]))) < 2:
        return None
    videos = _videos(scorer.real)
    frames = _length(trained, videos)
    # A source is a training clip, and says nothing of later frames.
    if frames > trained and (model.task.source_shape or not _streams(model, scorer, frames)):
        frames = trained
    generated = scorer.colours(model, range(min(count, PUBLISHED_CLIPS)), frames)
    real = _of_videos(videos, frames, real_count, "real clips")
    return compare_curves(generated, real) | {"clip_frames": trained}


def colours_of_files(
    clips: Dataset, real: Dataset | None, count: int, real_count: int
) -> dict[str, Any] | None:
    """The same for stored clips."""
    scored = clips.spec.frames or 0
    if scored < 2:
        return None
    ours, theirs = _videos(clips), _videos(real)
    frames = _length(scored, ours, theirs)
    generated = _of_videos(ours, frames, count, "samples")
    if generated is None:
        return None
    real_rows = _of_videos(theirs, frames, real_count, "real clips")
    return compare_curves(generated, real_rows) | {"clip_frames": scored}


def _videos(dataset: Dataset | None) -> list[Footage]:
    if dataset is None or not dataset.spec.frames:
        return []
    return list(dict.fromkeys(Footage(*dataset.origin(item)) for item in shuffled(len(dataset))))


def _length(least: int, *sides: list[Footage]) -> int:
    """The published length, or what at least half of each side's videos hold."""
    typical = [median_low(video.frames for video in videos) for videos in sides if videos]
    return max(least, min([PUBLISHED_LAGS + 1, *typical]))


def _streams(model: Model, scorer: Scorer, frames: int) -> bool:
    try:
        pieces = model.segments([0], frames, scorer.condition([0]))
        return sum(piece.shape[2] for piece in pieces) == frames
    except PosthocError:
        return False


def _of_videos(videos: list[Footage], frames: int, count: int, label: str) -> Tensor | None:
    """The videos that are long enough take turns, at random starts."""
    count = min(count, PUBLISHED_CLIPS)
    turns: list[Footage] = []
    spare = {video: video.frames - frames for video in videos}
    while len(turns) < count and (spare := {video: left for video, left in spare.items() if left >= 0}):
        turns += spare
        spare = {video: left - _STARTS_APART for video, left in spare.items()}

    def read(number: int) -> Tensor:
        try:
            return colour_similarity(turns[number].clip(frames, Noise.of([number], "colours")))
        except Undecodable:  # Damage beyond the frames that the other scores read.
            return torch.full((1, frames), torch.nan)

    numbers = range(len(turns))[:count]
    if not numbers:
        return None
    rows = distributed.spread(numbers, lambda one: read(one[0]), 1, f"colours of {label}")
    whole = rows[:, 0].isfinite()
    return rows[whole] if whole.any() else None
