"""The search for the noise levels of a sampler's steps, and for the steps that are worth guiding."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor

from posthoc.methods.fitting.fit import Fit, Plan, PlannedStep, fit, shared_steps
from posthoc.methods.fitting.steps import Predict
from posthoc.methods.fitting.stored import MOST_STEPS, Fitted
from posthoc.methods.fitting.teacher import Teacher

_LEVEL_STRIDE, _LEAD_STRIDE, _FINEST_SHARE = 0.4, 0.08, 0.1
"""The first moves, in natural logarithms, and the share of that at which a move is given up."""
_KNOTS = 5
_CROWDING = 1.25
"""Above 1, first guesses crowd toward the low levels."""


@dataclass(frozen=True, eq=False)
class ScoredPlan:
    plan: Plan
    fitted: Fitted
    score: float


def calls_of(plan: Plan) -> int:
    return sum(1 + step.guided for step in plan)


def first_guess(teacher: Teacher, guided: Sequence[bool]) -> Plan:
    """Levels between which about equal parts of the teacher's picture are decided."""
    levels, undecided = teacher.undecided
    shares = ((np.arange(len(guided))[::-1] + 0.5) / len(guided)) ** _CROWDING
    rising = undecided + 1e-9 * np.arange(len(undecided))
    # At the highest levels, rounding in 16 bits can make an estimate worse than a plain grey.
    most = min(rising[-1], max(float(teacher.final.std()), rising[len(rising) // 2]))
    logs = np.interp(shares * most, rising, np.log(levels))
    # Fine detail counts for more than its few pixels, so the levels go halfway to even ratios.
    chosen = np.exp((logs + np.linspace(logs[0], logs[-1], len(logs))) / 2)
    return tuple(PlannedStep(_rounded(level), guide) for level, guide in zip(chosen, guided, strict=True))


def guidance_patterns(calls: int) -> list[tuple[bool, ...]]:
    """Ways to spend the calls on steps with and without the guide, whose steps are one stretch."""
    patterns = []
    for count in sorted({calls // 2, round(calls / 3), calls // 4, 0}, reverse=True):
        plain = min(calls - 2 * count, MOST_STEPS - count)
        for before in sorted({0, min(1, plain), plain // 2}):
            patterns.append((False,) * before + (True,) * count + (False,) * (plain - before))
    return list(dict.fromkeys(patterns))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _moves(steps: int, leads: bool) -> Iterator[tuple[str, np.ndarray]]:
    """All levels together, and then one or, where there are many, a smooth stretch of them."""
    knots = min(steps, _KNOTS)
    if steps > 1:
        yield "level", np.full(steps, 0.5)
    for peak in np.eye(knots)[::-1]:
        yield "level", np.interp(np.linspace(0, 1, steps), np.linspace(0, 1, knots), peak)
    if leads:  # Before the last step, a lead only does harm.
        yield "lead", np.eye(steps)[-1]


def _moved(plan: Plan, field: str, logs: np.ndarray) -> Plan:
    moved = []
    for step, log in zip(plan, logs, strict=True):
        value = _rounded(getattr(step, field) * math.exp(log))
        moved.append(step._replace(level=value) if field == "level" else step._replace(lead=value))
    return tuple(moved)


def descend(
    score: Callable[[Plan], float],
    plan: Plan,
    highest: float,
    goes_on: Callable[[], bool],
    leads: bool = False,
) -> Plan:
    """A pattern search (Hooke and Jeeves 1961) for a plan of lower score, for as long as `goes_on`."""
    scores = {plan: score(plan)}

    def improves(other: Plan) -> bool:
        levels = [highest * 1.001, *(step.level for step in other)]
        if other not in scores and goes_on() and all(high > low for high, low in pairwise(levels)):
            scores[other] = score(other)
        return scores.get(other, math.inf) < scores[plan]

    moves = list(_moves(len(plan), leads))
    shares = [1.0 if field == "lead" else -1.0 for field, _ in moves]
    while goes_on() and max(map(abs, shares)) > _FINEST_SHARE:
        for number, (field, shape) in enumerate(moves):
            stride = _LEVEL_STRIDE if field == "level" else _LEAD_STRIDE
            for share in (shares[number], -shares[number]):
                other = _moved(plan, field, share * stride * shape)
                if improves(other):
                    plan, shares[number] = other, share
                    break
            else:
                shares[number] /= 2
    return plan


def search_fit(
    predict: Predict,
    teacher: Teacher,
    calls: int,
    guided: bool | Sequence[tuple[bool, ...]] = False,
    trials: float = 30,
    judge: Callable[[Tensor], float] | None = None,
) -> list[ScoredPlan]:
    """Fitted samplers of at most `calls` calls, the best first. A noise costs about `trials * calls`.

    `guided` says whether there is a guide, or lists the patterns to try. `judge` scores the results for the
    teacher's noises, lower being better; by default it is their distance from the teacher's.
    """
    judge = judge or teacher.distance
    found: dict[Plan, ScoredPlan] = {}
    best: Fit | None = None
    spent = 0

    def score(plan: Plan) -> float:
        nonlocal best, spent
        if plan not in found:
            spent += calls_of(plan[shared_steps(plan, best.plan) if best else 0 :])
            tried = fit(predict, teacher, plan, best)
            found[plan] = ScoredPlan(plan, tried.fitted, judge(tried.final))
            if best is None or found[plan].score < found[best.plan].score:
                best = tried
        return found[plan].score

    if isinstance(guided, bool):
        guided = guidance_patterns(calls) if guided else [(False,) * min(calls, MOST_STEPS)]
    start = min((first_guess(teacher, pattern) for pattern in guided), key=score)
    descend(score, start, teacher.levels[-1], lambda: spent < trials * calls, leads=True)
    return sorted(found.values(), key=lambda trial: trial.score)
