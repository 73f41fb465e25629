"""Holding a finalist to a known good setting, so that a better score is not bought with something else."""

from dataclasses import replace

from posthoc.metrics.estimate import Estimate
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.panel import SECOND

_DETAIL_KEPT, _DETAIL_ADDED, _MOST_DETAIL = 0.9, 1.1, 1.25
GRAIN, _SECOND_JUDGE = "yardstick_grain", "yardstick_second_judge"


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
        excesses[_SECOND_JUDGE] = behind if sign == 1 else -behind
    return replace(outcome, excesses=excesses)


def by_both_judges(outcome: Outcome, sign: int) -> Outcome:
    """With their mean as its score, since a search finds whatever one network alone overlooks."""
    figures = dict(outcome.figures)
    second = figures.pop(SECOND, None)
    if second is None:
        return outcome
    total = outcome.score - (-second if sign == 1 else second)
    influence = None if total.influence is None else total.influence / 2
    return Outcome(Estimate(total.value / 2, influence), outcome.excesses, figures)


def held_to_both_judges(baseline: Outcome, outcome: Outcome, sign: int) -> Outcome:
    """It may not lose more on `baseline` by the second judge than it gains by the first."""
    is_clearly_behind = baseline.score.beats(outcome.score)
    if SECOND not in outcome.figures or is_clearly_behind or _SECOND_JUDGE in outcome.failed:
        return outcome
    behind = by_both_judges(outcome, sign).score - by_both_judges(baseline, sign).score
    return replace(outcome, excesses={**outcome.excesses, _SECOND_JUDGE: behind})


def without_grain(outcome: Outcome) -> Outcome:
    """As a teacher, whose grain a fit takes out."""
    return replace(outcome, excesses={name: one for name, one in outcome.excesses.items() if name != GRAIN})


def _short_of(limit: float, figure: Estimate) -> Estimate:
    return -replace(figure, value=figure.value - limit)
