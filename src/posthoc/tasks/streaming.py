"""Clips of any length, a piece at a time, through all stages of a model."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from posthoc.data.types import Batch
from posthoc.methods.resampling import extend
from posthoc.tasks.capabilities import FollowsClips, LeadsClips
from posthoc.tasks.chain import handed_on
from posthoc.tasks.source_clips import check_length

if TYPE_CHECKING:
    from posthoc.tasks.model import Model


def stream(model: "Model", seeds: Sequence[int], condition: Batch, frames: int) -> Iterator[Tensor]:
    """The uint8 pieces of one batch's clips."""
    task, context = model.task, _context(model.then)
    if "source" in condition:
        condition = condition | {"source": _with_context(condition["source"], frames, context)}
    draw = task.raw_segments if model.then and isinstance(task, LeadsClips) else task.segments
    pieces = _while_sampling(model, draw(seeds, condition, model.settings, frames + 2 * context))
    while stage := model.then:
        assert isinstance(stage.task, FollowsClips)
        seeds, condition = handed_on(model.task, stage.task, seeds, condition)
        pieces = _while_sampling(stage, stage.task.follow(seeds, condition, stage.settings, pieces))
        model = stage
    return pieces


def _context(stage: "Model | None") -> int:
    """The frames that this stage and those after it use up at each end."""
    if stage is None:
        return 0
    assert isinstance(stage.task, FollowsClips)
    return stage.task.source_context + _context(stage.then)


def _with_context(given: Tensor, frames: int, context: int) -> Tensor:
    """A given clip's first and last frame stand in for those that later stages need beyond its ends."""
    check_length(given, frames)
    return extend(given, 2, given.shape[2] + 2 * context) if context else given


def _while_sampling(model: "Model", pieces: Iterator[Tensor]) -> Iterator[Tensor]:
    while True:
        # Not around the yield, which would switch off the caller's gradients too.
        with model.sampling():
            piece = next(pieces, None)
        if piece is None:
            return
        yield piece
