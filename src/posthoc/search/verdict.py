"""Scoring a search's finalists beside the baselines on fresh samples, and naming the winner."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from posthoc.errors import PosthocError
from posthoc.models.choice import GUARD_NOTES, YARDSTICK_NOTES
from posthoc.report.record import CHOICE, Role, RoleKind
from posthoc.scoring.outcome import Outcome
from posthoc.search.sweep import C, Shortlist, Verdict
from posthoc.units import format_calls

NEGLIGIBLE_GAIN = 0.001
"""As a share of the score."""


def decide(shortlist: Shortlist[C], judge: Callable[[Sequence[C]], Iterable[Outcome]]) -> Verdict[C]:
    """Let `judge`, which the search never saw, confirm or overrule its choice."""
    outcomes: dict[C, Outcome] = {}

    def among(roles: dict[Role, C]) -> Verdict[C]:
        new = [one for one in dict.fromkeys(roles.values()) if one not in outcomes]
        outcomes.update(zip(new, judge(new), strict=True))
        return _verdict(replace(shortlist, roles=roles), outcomes)

    verdict = among(shortlist.roles)
    if rivals := shortlist.rematch(verdict):
        verdict = among(shortlist.roles | rivals)
    verdict.notes = [*_on_the_choice(verdict), *_on_guards(verdict), *_on_rivals(verdict)]
    return verdict


def _verdict(shortlist: Shortlist[C], outcomes: dict[C, Outcome]) -> Verdict[C]:
    roles = shortlist.roles
    eligible = {
        role: one
        for role, one in roles.items()
        if role.kind not in (RoleKind.BASE, RoleKind.OTHER) and one not in shortlist.barred
        if outcomes[one].value < math.inf
    }
    if not eligible:
        raise PosthocError(
            "no candidate has a finite score. The run may have diverged, or the score is at fault."
        )
    shipped = min(
        (role for role in roles if role.kind is RoleKind.SHIPPED),
        key=lambda role: (role not in eligible, outcomes[roles[role]].rank),
        default=None,
    )
    passing = {role: one for role, one in eligible.items() if not outcomes[one].failed} or eligible
    if shipped and shipped in passing:
        worst = outcomes[roles[shipped]].value
        passing = {role: one for role, one in passing.items() if outcomes[one].value <= worst}
    winner = _simplest_tie(_best(passing, outcomes, shortlist.keeps_choice), passing, outcomes)
    return Verdict(winner, roles, outcomes, _curve(winner, eligible.values(), outcomes), shipped)


def _best(passing: Mapping[Role, C], outcomes: Mapping[C, Outcome], keeps_choice: bool) -> C:
    usual = [one for role, one in passing.items() if role.kind is not RoleKind.CAUTIOUS]
    if keeps_choice and CHOICE in passing:
        usual = [passing[CHOICE]]
    best = min(usual or passing.values(), key=lambda one: outcomes[one].value)
    for one in passing.values():
        if outcomes[one].score.beats(outcomes[best].score):
            best = one
    return best


def _simplest_tie(best: C, passing: Mapping[Role, C], outcomes: Mapping[C, Outcome]) -> C:
    """A single checkpoint or a cheaper setting in place of `best`, if that gains nothing on it."""
    score = outcomes[best].score
    for role, one in passing.items():
        gain = outcomes[one].score - score
        is_certain = gain.margin is not None and gain.value > gain.margin
        if (
            role.kind is RoleKind.SINGLE
            and gain.value <= NEGLIGIBLE_GAIN * abs(score.value)
            and not is_certain
        ):
            return one
    cheaper = [one for one in passing.values() if (one.calls or 0) < (best.calls or 0)]
    ties = [one for one in cheaper if not score.beats(outcomes[one].score)]
    return min(ties, key=lambda one: (one.calls, outcomes[one].value), default=best)


def _curve(winner: C, others: Iterable[C], outcomes: Mapping[C, Outcome]) -> list[C]:
    cheaper = [one for one in others if (one.calls or 0) < (winner.calls or 0)]
    curve: list[C] = []
    to_beat = math.inf
    for one in sorted(cheaper, key=lambda one: (one.calls, outcomes[one].value)):
        if outcomes[winner].value < outcomes[one].value < to_beat:
            curve.append(one)
            to_beat = outcomes[one].value
    return [*curve, winner]


def _on_the_choice(verdict: Verdict[C]) -> list[str]:
    """Why the search's choice did not win."""
    choice, winner = verdict.roles[CHOICE], verdict.winner
    if winner == choice:
        return []
    chosen, won = verdict.outcomes[choice], verdict.outcomes[winner]
    if chosen.failed and not won.failed:
        reason = f"on the final samples it {GUARD_NOTES[chosen.failed[0]]}"
    elif chosen.value <= won.value:
        simpler = "a cheaper setting" if winner.calls else "a single checkpoint"
        reason = f"on the final samples it tied with {simpler}"
    elif won.score.beats(chosen.score):
        reason = "it then lost on the final samples"
    else:
        reason = "on the final samples it was behind the winner, within the noise"
    return [f"The search chose {choice}, but {reason}."]


def _on_guards(verdict: Verdict[C]) -> list[str]:
    notes = [
        f"The winner {GUARD_NOTES[guard]}, and no finalist passed every check. Look at its samples."
        for guard in verdict.outcomes[verdict.winner].failed
    ]
    return notes + [
        f"The best setting at {format_calls(one.calls or 0)} {GUARD_NOTES[guard]}."
        for one in verdict.curve[:-1]
        for guard in verdict.outcomes[one].failed
        if guard not in YARDSTICK_NOTES
    ]


def _on_rivals(verdict: Verdict[C]) -> list[str]:
    """The models that cannot win, but are as good."""
    winner, notes = verdict.winner, []
    for role, one in verdict.of_kind(RoleKind.BASE, RoleKind.OTHER).items():
        if verdict.outcomes[winner].score.beats(verdict.outcomes[one].score):
            continue
        if role.kind is RoleKind.BASE:
            notes.append("The winner is no better than the base that the run started from.")
        elif one.calls and one.calls <= (winner.calls or 0):
            notes.append(f"The winner is no better than the {role.title}, which takes no more calls.")
    return notes
