"""A search and its verdict as the plain values of `sweep.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from posthoc.ema.collection import SnapshotSet
from posthoc.errors import PosthocError, quietly
from posthoc.models.choice import SWEEP_FORMAT, SWEEP_VERSION
from posthoc.search.engine import Outcome, Search
from posthoc.search.space import Candidate
from posthoc.search.verdict import Verdict

Record = dict[str, Any]
_POOR_RECONSTRUCTION = 0.3


def check_scores_differ(record: Record) -> None:
    rounds = [{row["score"] for row in rows} for rows in (*record["rounds"], record["final"])]
    if len(record["rounds"][0]) > 1 and all(len(scores) == 1 for scores in rounds):
        raise PosthocError(
            f"every candidate scored {record['winner']['score']:g}, so the score does not depend on its "
            "weights. Check that it loads them: load_state_dict with strict=False skips names "
            "that do not match."
        )


def _number(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


@dataclass(frozen=True)
class Recorder:
    snapshots: SnapshotSet | None
    sign: int = 1
    """-1 where higher is better, and the search was given the negated score."""

    def _predicted_error(self, candidate: Candidate) -> float | None:
        if self.snapshots is None or candidate.point.std is None:
            return None
        with quietly():
            return _number(self.snapshots.predicted_error(candidate.point.std, candidate.point.at))

    def rows(
        self, outcomes: Mapping[Candidate, Outcome], samples: int | None, leader: Candidate | None = None
    ) -> dict[Candidate, Record]:
        """Best first. `gap` is how much worse each is than the leader, on the same samples."""
        order = sorted(outcomes, key=lambda one: (one != leader, outcomes[one].rank))
        rows = {}
        for candidate in order:
            outcome = outcomes[candidate]
            gap = outcome.score - outcomes[order[0]].score
            rows[candidate] = {
                "label": str(candidate),
                **candidate.record(),
                "samples": samples,
                "score": _number(self.sign * outcome.value),
                "margin": _number(outcome.score.margin),
                "gap": _number(gap.value),
                "gap_margin": _number(gap.margin),
                "tie": candidate != order[0] and abs(gap.value) <= (gap.margin or 0.0),
                "predicted_error": self._predicted_error(candidate),
                "failed": outcome.failed,
            }
            for name, figure in outcome.figures.items():
                rows[candidate] |= {name: _number(figure.value), f"{name}_margin": _number(figure.margin)}
        return rows

    def record(
        self, search: Search, verdict: Verdict, metric: Record, final_samples: int | None, fresh: bool
    ) -> Record:
        final = self.rows(verdict.outcomes, final_samples, verdict.winner)
        for candidate, row in final.items():
            row["roles"] = [role for role, other in verdict.roles.items() if other == candidate]
        notes = list(verdict.notes)
        if values := search.values.get(verdict.winner):
            notes += search.space.ends_reached(values)
        if (error := final[verdict.winner]["predicted_error"] or 0) > _POOR_RECONSTRUCTION:
            notes.append(
                f"The snapshots only approximate the winner's length (predicted error {error:.2f}). "
                "Its score is that of the weights as they were reconstructed."
            )
        if not fresh:
            notes.append(
                "The winner was chosen on the data that scores it here, so its figure is optimistic."
            )
        counted = final_samples is not None
        return {
            "format": SWEEP_FORMAT,
            "version": SWEEP_VERSION,
            "metric": {**metric, "lower_is_better": self.sign == 1},
            "winner": final[verdict.winner],
            "final": list(final.values()),
            "fresh": fresh,
            "notes": notes,
            "budget": search.budget.total,
            "spent": search.spent,
            "defaults": next(iter(search.space.baselines.values()), verdict.winner).record()["settings"],
            "rounds": [
                list(self.rows(outcomes, size if counted else None).values())
                for size, outcomes in sorted(search.rounds.items())
            ],
            "screen": [],
        }
