"""Scoring a search's finalists beside the baselines on fresh samples, and naming the winner."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from posthoc.errors import PosthocError
from posthoc.models.choice import GUARD_NOTES
from posthoc.search.engine import Outcome
from posthoc.search.space import Candidate, Space
from posthoc.units import format_calls

_MUST_BEAT_THE_NOISE = ("plain", "per group")
"""Averages are the safer choice, and one length the simpler."""
_ONLY_FOR_COMPARISON = "base"

FinalMeasure = Callable[[Sequence[Candidate]], Iterable[Outcome]]


@dataclass
class Verdict:
    winner: Candidate
    roles: dict[str, Candidate]
    outcomes: dict[Candidate, Outcome]
    curve: list[Candidate]
    """Each costs more than the one before and scores better. The last is the winner."""
    notes: list[str] = field(default_factory=list)


def decide(
    space: Space, finalists: dict[str, Candidate], judge: FinalMeasure, keeps_choice: bool = False
) -> Verdict:
    """Let `judge`, which the search never saw, confirm or overrule its choice.

    With `keeps_choice`, for a judge with less data than the search had, it overrules only beyond its noise.
    """
    roles: dict[str, Candidate] = {}
    outcomes: dict[Candidate, Outcome] = {}

    def enter(more: dict[str, Candidate]) -> dict[str, Candidate]:
        """Score these too, and return all that may win."""
        roles.update(more)
        new = [one for one in dict.fromkeys(more.values()) if one not in outcomes]
        outcomes.update(zip(new, judge(new), strict=True))
        return {
            role: one
            for role, one in roles.items()
            if role in finalists or (role != _ONLY_FOR_COMPARISON and not one.other and space.admits(one))
            if math.isfinite(outcomes[one].value)
        }

    eligible = enter(finalists | space.baselines)
    winner = _best(eligible, outcomes, keeps_choice)
    tracked = {role: one for role, one in space.baselines.items() if role.startswith("tracked")}
    if tracked:
        role = min(tracked, key=lambda role: outcomes[tracked[role]].value)
        if rival := space.at_cost(tracked[role], winner.calls):
            eligible = enter({f"{role} at the winner's cost": rival})
            winner = _best(eligible, outcomes, keeps_choice)
    verdict = Verdict(winner, roles, outcomes, _curve(winner, eligible.values(), outcomes))
    verdict.notes = _notes(verdict, space)
    return verdict


def _best(
    eligible: dict[str, Candidate], outcomes: dict[Candidate, Outcome], keeps_choice: bool
) -> Candidate:
    if not eligible:
        raise PosthocError(
            "no candidate has a finite score. The run may have diverged, or the score is at fault."
        )
    passing = {role: one for role, one in eligible.items() if not outcomes[one].failed} or eligible
    usual = [one for role, one in passing.items() if role not in _MUST_BEAT_THE_NOISE]
    if keeps_choice and "search" in passing:
        usual = [passing["search"]]
    best = min(usual or passing.values(), key=lambda one: outcomes[one].value)
    for one in passing.values():
        if outcomes[one].score.beats(outcomes[best].score):
            best = one
    cheaper = [one for one in passing.values() if (one.calls or 0) < (best.calls or 0)]
    ties = [one for one in cheaper if not outcomes[best].score.beats(outcomes[one].score)]
    return min(ties, key=lambda one: (one.calls, outcomes[one].value), default=best)


def _curve(
    winner: Candidate, others: Iterable[Candidate], outcomes: dict[Candidate, Outcome]
) -> list[Candidate]:
    cheaper = [one for one in others if (one.calls or 0) < (winner.calls or 0)]
    curve: list[Candidate] = []
    for one in sorted(cheaper, key=lambda one: (one.calls, outcomes[one].value)):
        if outcomes[winner].value < outcomes[one].value < (outcomes[curve[-1]].value if curve else math.inf):
            curve.append(one)
    return [*curve, winner]


def _notes(verdict: Verdict, space: Space) -> list[str]:
    choice, winner, outcomes = verdict.roles["search"], verdict.winner, verdict.outcomes
    notes = [
        f"The winner {GUARD_NOTES[guard]}, and no finalist passed every check. Look at its samples."
        for guard in outcomes[winner].failed
    ]
    if winner not in (choice, verdict.roles.get("per group")):
        if (failed := outcomes[choice].failed) and not outcomes[winner].failed:
            reason = f"on the final samples it {GUARD_NOTES[failed[0]]}"
        elif outcomes[choice].value <= outcomes[winner].value:
            reason = "on the final samples it tied with a cheaper setting"
        elif outcomes[winner].score.beats(outcomes[choice].score):
            reason = "it then lost on the final samples"
        else:
            reason = "on the final samples it was behind the winner, within the noise"
        notes.append(f"The search chose {choice}, but {reason}.")
    notes += [
        f"The best setting at {format_calls(one.calls or 0)} {GUARD_NOTES[guard]}."
        for one in verdict.curve[:-1]
        for guard in outcomes[one].failed
    ]
    base = verdict.roles.get(_ONLY_FOR_COMPARISON)
    if base and not outcomes[winner].score.beats(outcomes[base].score):
        notes.append("The winner is no better than the base that the run started from.")
    notes += [
        f"The winner is no better than the {role}, which takes no more calls."
        for role, one in verdict.roles.items()
        if one.other and (one.calls or 0) <= (winner.calls or 0)
        if not outcomes[winner].score.beats(outcomes[one].score)
    ]
    if space.groups and not winner.point.groups:
        notes.append("Separate lengths for groups of layers won nothing beyond the noise.")
    return notes
