"""A model's samples beside real pictures: whether they copy, their fine detail, and what real ones score."""

from collections.abc import Sequence

import torch
from torch import Tensor

from posthoc.data.sets.views import for_scoring
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.looks import COPY_RATIO
from posthoc.metrics.metric import Samples
from posthoc.metrics.reference import features_of, shuffled
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.panel import Panel
from posthoc.tasks.model import Model

_CLOSE_UP = 16
_FEWEST_REAL_PICTURES = 4


def copying_warning(panel: Panel, winner: Outcome, rivals: Sequence[Outcome]) -> str | None:
    """What to say before all else, if more of the winner's samples are copies than the limit allows."""
    share = winner.figures.get("copies")
    if share is None or share.value <= panel.limits["copies"]:
        return None
    fewest = min(one.figures["copies"].value for one in rivals if "copies" in one.figures)
    if fewest > panel.limits["copies"]:
        others = "Nothing better was found: every finalist copies."
    else:
        others = f"The finalist that copies least has {fewest:.0%}, and is worse in other ways."
    return (
        f"The winner copies: {share.value:.0%} of its samples repeat a training picture. {others} "
        "More pictures or a shorter training would help."
    )


def score_of_real(panel: Panel) -> tuple[int, Estimate] | None:
    """The count and the score of real pictures that are not the reference, if the run has any."""
    scorer, data = panel.scorer, panel.scorer.data
    if panel.by_loss or scorer.originals is None or data is None or data.held_out is None:
        return None
    others = for_scoring(data.reference if scorer.real is data.held_out else data.held_out)
    items = shuffled(len(others))[: panel.config.final_images]
    if len(items) < _FEWEST_REAL_PICTURES:
        return None
    judge = panel.judge
    samples = Samples(*features_of(others, items, judge.extractor, scorer.condition_key, "real pictures"))
    if panel.metric.why_not(samples, judge.reference):
        return None
    return len(items), panel.metric.estimate(samples, judge.reference)


def closest_pictures(panel: Panel, model: Model, rows: Tensor, count: int) -> dict[str, dict[str, Tensor]]:
    """Sections for a gallery. `rows` are the judge's, of this model's seeds from 0."""
    real, looks = panel.judge.reference.pictures, panel.judge.looks(rows)
    if real is None or looks is None:
        return {}
    seeds = looks[:, COPY_RATIO].argsort()[:count].tolist()
    samples = panel.scorer.pictures(model, seeds)
    originals = real.originals.load(real.copy_check.match(samples).index.tolist())["image"]
    usual = panel.scorer.pictures(model, range(count))
    return {
        f"Of the winner's {len(rows):,} samples, those closest to a training picture": {
            "samples": samples,
            "their training pictures": originals,
        },
        "Fine detail, close up": {"samples": _middle(usual), "real pictures": _middle(originals)},
    }


def _middle(pictures: Tensor) -> Tensor:
    """The middle quarter of each edge, or 16 px, enlarged to about the whole picture's size."""
    height, width = pictures.shape[-2:]
    edge = min(max(min(height, width) // 4, _CLOSE_UP), height, width)
    top, left = (height - edge) // 2, (width - edge) // 2
    factor = max(min(height, width) // edge, 1)
    middle = pictures[..., top : top + edge, left : left + edge]
    return torch.repeat_interleave(middle, factor, -1).repeat_interleave(factor, -2)
