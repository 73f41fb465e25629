"""Scoring a search's choice against the baselines on fresh samples, and the record of it all."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from posthoc.errors import PosthocError
from posthoc.metrics.estimate import Estimate
from posthoc.search.engine import Search, finite
from posthoc.search.space import Candidate

SWEEP_FORMAT, SWEEP_VERSION = "posthoc-sweep", 1
_POOR_RECONSTRUCTION = 0.3


@dataclass
class Verdict:
    winner: Candidate
    roles: dict[str, Candidate]
    scores: dict[Candidate, Estimate]
    notes: list[str] = field(default_factory=list)


def decide(search: Search, score: Callable[[Candidate], Estimate]) -> Verdict:
    """Run the search, then let `score`, which it never saw, confirm or overrule its choice."""
    choice = search.run()
    space, first_round = search.space, search.ranked(min(search.rounds))
    roles = {"search": choice, **space.baselines()}
    if choice.guide or choice.settings != space.defaults:
        usual = [other for other in first_round if other == space.usual(other.std, other.at)]
        roles["length alone"] = usual[0]
    if (refined := search.refine_groups(choice)) != choice:
        roles["per group"] = refined
    scores = {candidate: finite(score(candidate)) for candidate in dict.fromkeys(roles.values())}

    verdict = Verdict(choice, roles, scores)
    for role, candidate in roles.items():
        # The simpler averages take over by any margin. Plain weights and extra lengths must beat the noise.
        ours, theirs = scores[verdict.winner], scores[candidate]
        if theirs.beats(ours) if role in ("plain", "per group") else theirs.value < ours.value:
            verdict.winner = candidate
    if not math.isfinite(scores[verdict.winner].value):
        raise PosthocError(
            "no candidate has a finite score. The run may have diverged, or the score is at fault."
        )
    if verdict.winner not in (choice, refined):
        verdict.notes.append(f"The search chose {choice}, which then lost on the final samples.")
    if space.groups and not verdict.winner.groups:
        verdict.notes.append("Separate lengths for groups of layers won nothing beyond the noise.")
    return verdict


def _number(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


@dataclass(frozen=True)
class Recorder:
    """Turns scores into the plain values of `sweep.json`."""

    predicted_error: Callable[[Candidate], float | None]
    sign: int = 1
    """-1 where higher is better, and the search was given the negated score."""

    def rows(
        self, scores: Mapping[Candidate, Estimate], samples: int | None, leader: Candidate | None = None
    ) -> list[dict[str, Any]]:
        """Best first. `gap` is how much worse each is than the leader, on the same samples."""
        order = sorted(scores, key=lambda candidate: (candidate != leader, scores[candidate].value))
        rows = []
        for candidate in order:
            score, gap = scores[candidate], scores[candidate] - scores[order[0]]
            rows.append(
                {
                    "label": str(candidate),
                    **candidate.record(),
                    "samples": samples,
                    "score": _number(self.sign * score.value),
                    "margin": _number(score.margin),
                    "gap": _number(gap.value),
                    "gap_margin": _number(gap.margin),
                    "tie": candidate != order[0] and abs(gap.value) <= (gap.margin or 0.0),
                    "predicted_error": _number(self.predicted_error(candidate)),
                }
            )
        return rows

    def record(
        self, search: Search, verdict: Verdict, metric: dict[str, Any], final_samples: int | None, fresh: bool
    ) -> dict[str, Any]:
        final = self.rows(verdict.scores, final_samples, verdict.winner)
        for row in final:
            row["roles"] = [
                role for role, other in verdict.roles.items() if other.record().items() <= row.items()
            ]
        notes = list(verdict.notes)
        if (error := final[0]["predicted_error"] or 0) > _POOR_RECONSTRUCTION:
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
            "winner": final[0],
            "final": final,
            "fresh": fresh,
            "notes": notes,
            "budget": search.budget.total,
            "spent": search.spent,
            "defaults": dict(search.space.defaults),
            "rounds": [
                self.rows(scores, size if counted else None) for size, scores in sorted(search.rounds.items())
            ],
            "screen": self.rows(search.screen, None),
        }
