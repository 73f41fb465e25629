"""Holding a finalist to a known good setting, so that a better score is not bought with something else."""

from dataclasses import replace

from posthoc.metrics.estimate import Estimate
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.panel import SECOND

_DETAIL_KEPT, _DETAIL_ADDED, _MOST_DETAIL = 0.9, 1.1, 1.25
GRAIN = "yardstick_grain"


def held_to(yardstick: Outcome, outcome: Outcome, sign: int) -> Outcome:
    """`outcome` with four more guards. `sign` is -1 where a higher score is better."""
    ours, theirs = outcome.figures, yardstick.figures
    shared = ours.keys() & theirs.keys()
    excesses = dict(outcome.excesses)
    if "agreement" in shared:
        excesses["yardstick_agreement"] = _short_of(theirs["agreement"].value, ours["agreement"])
    if "detail" in shared:
        # More detail than real pictures have is grain, and not worth keeping.
        excesses["yardstick_detail"] = _short_of(
            _DETAIL_KEPT * min(theirs["detail"].value, 1), ours["detail"]
        )
        excesses[GRAIN] = -_short_of(
            max(_DETAIL_ADDED * theirs["detail"].value, _MOST_DETAIL), ours["detail"]
        )
    # What is clearly behind by the first judge too has made no trade.
    if SECOND in shared and not yardstick.score.beats(outcome.score):
        behind = ours[SECOND] - theirs[SECOND]
        excesses["yardstick_second_judge"] = behind if sign == 1 else -behind
    return replace(outcome, excesses=excesses)


def without_grain(outcome: Outcome) -> Outcome:
    """As a teacher, whose grain a fit takes out."""
    return replace(outcome, excesses={name: one for name, one in outcome.excesses.items() if name != GRAIN})


def _short_of(limit: float, figure: Estimate) -> Estimate:
    return -replace(figure, value=figure.value - limit)
