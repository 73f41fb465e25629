"""From a search and its verdict to the record."""

import math
from collections.abc import Mapping

from posthoc.models.choice import SWEEP_FORMAT, SWEEP_VERSION
from posthoc.report.record import Gain, Record, ScoredRow
from posthoc.scoring.outcome import Outcome
from posthoc.search.sweep import C, Shortlist, Sweep, Verdict


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def rows_of(
    sweep: Sweep[C], outcomes: Mapping[C, Outcome], samples: int | None, sign: int, leader: C | None = None
) -> dict[C, ScoredRow]:
    """The `leader`, then the others from the best down. A `sign` of -1 undoes the negation of a score."""
    order = sorted(outcomes, key=lambda one: (one != leader, outcomes[one].rank))
    rows = {}
    for candidate in order:
        outcome = outcomes[candidate]
        gap = outcome.score - outcomes[order[0]].score
        values = {
            "label": str(candidate),
            "calls": candidate.calls,
            "predicted_error": None,
            **sweep.row(candidate),
            "samples": samples,
            "score": finite(sign * outcome.value),
            "margin": finite(outcome.score.margin),
            "gap": finite(gap.value),
            "gap_margin": finite(gap.margin),
            "tie": candidate != order[0] and abs(gap.value) <= (gap.margin or 0.0),
            "failed": outcome.failed,
        }
        for name, figure in outcome.figures.items():
            values |= {name: finite(figure.value), f"{name}_margin": finite(figure.margin)}
        rows[candidate] = ScoredRow.model_validate(values)
    return rows


def record_of(sweep: Sweep[C], shortlist: Shortlist[C], verdict: Verdict[C]) -> Record:
    sign = 1 if sweep.metric.lower_is_better else -1
    final = rows_of(sweep, verdict.outcomes, sweep.judged, sign, verdict.winner)
    for candidate, row in final.items():
        row.roles = [role for role, one in verdict.roles.items() if one == candidate]
    notes = [*verdict.notes, *shortlist.notes]
    if not sweep.fresh:
        notes.append("The winner was chosen on the data that scores it here, so its figure is optimistic.")
    rounds = [
        list(rows_of(sweep, outcomes, size if sweep.judged else None, sign).values())
        for size, outcomes in sorted(shortlist.rounds.items())
    ]
    record = Record(
        format=SWEEP_FORMAT,
        version=SWEEP_VERSION,
        metric=sweep.metric.model_copy(update={"lower_is_better": sign == 1}),
        figures=dict(sweep.figures),
        winner=final[verdict.winner],
        final=list(final.values()),
        fresh=sweep.fresh,
        notes=notes,
        facts={},
        terms={},
        best=sweep.best,
        budget=shortlist.budget,
        spent=shortlist.spent,
        rounds=rounds,
        screen=[],
    )
    record.details["defaults"] = {}  # The baselines' settings, where a sweep has any.
    if verdict.shipped:
        row = final[verdict.roles[verdict.shipped]]
        record.gain = Gain(over=verdict.shipped.title, label=row.label, value=row.gap, margin=row.gap_margin)
    if verdict.winner.calls:
        record.curve = [final[one] for one in verdict.curve]
    return record
