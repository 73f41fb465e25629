"""The search itself. It knows candidates and their scores, and nothing of models."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

from posthoc import distributed, progress
from posthoc.errors import PosthocError
from posthoc.metrics.estimate import Z95
from posthoc.report.record import CHOICE, Role, RoleKind
from posthoc.scoring.outcome import Outcome
from posthoc.search.proposals import Observation, Proposer
from posthoc.search.space import CALLS, LENGTH, Candidate, Space, Values
from posthoc.search.sweep import Shortlist, Verdict
from posthoc.units import format_calls

_EXPLORING_SHARE, _CHEAPER_SHARE = 0.62, 0.1
"""Of the budget: for the first round, and for races among cheaper settings. The main race has the rest."""
_TRIALS_AN_AXIS, _FEWEST_TRIALS, _FEWEST_OPENING_TRIALS = 6, 12, 4
_STEADY_SAMPLES = 40
"""With fewer samples a trial, noise costs more than further trials gain."""
_BATCHES = 8
"""After the opening. Each is one pass over the snapshots."""
_BATCHES_A_TURN = 2
_TURNS, _CONTROLS_SHARE = _BATCHES // _BATCHES_A_TURN, 0.15
"""The seeds change so many times, unless scoring the control on each would take more than this share."""
_CHEAPER_EVERY = 3
"""One trial in so many is made at a lower cost."""
_COST_LEVELS = (2, 4, 8)
_TRIES = 200
"""Proposals to go through for one that is new and valid."""
_GROUP_STEP = 0.3
_LEAST_GROWTH = 1.25
"""A round that grows by less would repeat the last one's verdict."""


Measure = Callable[[Sequence[Candidate], int], Iterable[Outcome]]
"""Each candidate's outcome on the first so many shared samples. More samples extend fewer."""
FreshMeasure = Callable[[Sequence[Candidate], range], Iterable[Outcome]]
"""Each candidate's outcome on these numbers of other samples, which `Measure` never uses."""


@dataclass(frozen=True)
class Budget:
    total: int
    """Samples over all candidates."""
    least: int = 1
    most: int | None = None
    """The fewest and the most samples for one candidate."""
    unit: int = 1
    """Sizes are multiples of this where they can be, so that classes stay balanced."""
    expired: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        if self.total < 2 * self.least:
            raise PosthocError(
                f"a budget of {self.total} compares nothing; it must be at least {2 * self.least}."
            )

    def size(self, affordable: float) -> int:
        size = int(min(affordable, self.most or affordable))
        return max(size - size % self.unit if size >= self.unit else size, self.least)


class Search:
    """Bayesian optimisation on few samples, then successive halving of the leaders.

    Scores are only ever compared at equal sizes and on the same seeds, so that most of their noise cancels.
    """

    def __init__(
        self, space: Space, measure: Measure, budget: Budget, fresh: FreshMeasure | None = None
    ) -> None:
        """With `fresh`, the first round changes its seeds as it goes, and so cannot learn their luck."""
        self._fresh, self._spent_afresh = fresh, 0
        self._luck: dict[int, float] = {}
        """How much worse the control scored on each turn's seeds than on the first."""
        self.space, self.budget, self._measure = space, budget, measure
        self._proposer = Proposer(space)
        self.rounds: dict[int, dict[Candidate, Outcome]] = {}
        self.values: dict[Candidate, Values] = {}
        """Where each candidate of the first round lies."""
        self._sizes: dict[Candidate, int] = {}
        self._bar = progress.Bar("search", budget.total, 0)

    @property
    def spent(self) -> int:
        return sum(self._sizes.values()) + self._spent_afresh

    def run(self) -> Shortlist[Candidate]:
        """Its choice, cheaper finalists, one with lengths for groups, and the space's baselines."""
        with progress.bar("search", self.budget.total) as self._bar:
            size = self._explore()
            limit = self.budget.total - 2 * len(self.space.groups) * size
            cheaper = {level: self._within(level, size) for level in self._levels()}
            cheaper = {level: entrants for level, entrants in cheaper.items() if entrants}
            share = int(_CHEAPER_SHARE * self.budget.total / len(_COST_LEVELS))
            best = self.race(self.ranked(size), size, limit - share * len(cheaper))
            roles = {CHOICE: best}
            for level, entrants in cheaper.items():
                if level < (best.calls or 0):
                    leader = self.race(entrants, size, min(self.spent + share, limit))
                    roles[Role(RoleKind.FINALIST, f"best at {format_calls(level)}")] = leader
            refined = self._with_groups(best, size)
            if refined != best:
                roles[Role(RoleKind.CAUTIOUS, "per group")] = refined
        baselines = self.space.baselines
        return Shortlist(
            roles | baselines,
            self.rounds,
            self.spent,
            self.budget.total,
            barred={one for one in baselines.values() if not self.space.admits(one)} - {*roles.values()},
            rematch=self._at_the_winners_cost,
        )

    def _at_the_winners_cost(self, verdict: Verdict[Candidate]) -> dict[Role, Candidate]:
        """The best of the models that the user has anyway, with as many steps as the winner pays for."""
        shipped = verdict.of_kind(RoleKind.SHIPPED)
        if not shipped:
            return {}
        role = min(shipped, key=lambda role: verdict.outcomes[shipped[role]].value)
        rival = self.space.at_cost(shipped[role], verdict.winner.calls)
        return {Role(RoleKind.SHIPPED, f"{role.title} at the winner's cost"): rival} if rival else {}

    def ranked(self, size: int, among: Iterable[Candidate] | None = None) -> list[Candidate]:
        outcomes = self.rounds[size]
        scored = [candidate for candidate in among or outcomes if candidate in outcomes]
        return sorted(scored, key=lambda candidate: outcomes[candidate].rank)

    def score(self, candidates: Sequence[Candidate], size: int) -> None:
        """Add them to the round of this size. Once time has run out, only the very first is scored."""
        outcomes = self.rounds.get(size, {})
        new = [candidate for candidate in candidates if candidate not in outcomes]
        if not new or (self.spent and self.budget.expired()):
            return
        self.rounds[size] = outcomes
        for candidate, outcome in zip(new, self._measure(new, size), strict=True):
            outcomes[candidate] = outcome
            self._sizes[candidate] = max(size, self._sizes.get(candidate, 0))
            self._bar.advance(self.spent - self._bar.done)
            if self.budget.expired():
                return

    def race(self, entrants: Sequence[Candidate], size: int, limit: int) -> Candidate:
        """Halve the `entrants`, who come best first, and double their samples, until `limit` is spent."""
        count = 2
        while count < len(entrants) and self._race_cost(entrants[: count + 1], size) <= limit - self.spent:
            count += 1
        leaders = list(entrants[:count])
        while len(leaders) > 1:
            paid = sum(min(size, self._sizes.get(one, 0)) for one in leaders)
            affordable = (paid + limit - self.spent) / len(leaders)
            larger = self.budget.size(affordable if len(leaders) == 2 else min(2 * size, affordable))
            if larger < _LEAST_GROWTH * size:
                break
            self.score(leaders, larger)
            if larger not in self.rounds or len(ranked := self.ranked(larger, leaders)) < 2:
                break
            size, leaders = larger, ranked[: math.ceil(len(ranked) / 2)]
        return leaders[0]

    def _race_cost(self, entrants: Sequence[Candidate], size: int) -> int:
        # One that was scored on fresh seeds has no samples to extend.
        cost, count = sum(size for one in entrants if one not in self._sizes), len(entrants)
        while count > 1:
            cost, count, size = cost + count * size, math.ceil(count / 2), 2 * size
        return cost

    def _levels(self) -> list[int]:
        most = self.space.most_calls or max(candidate.calls or 0 for candidate in self.values)
        return list(dict.fromkeys(most // divisor for divisor in _COST_LEVELS if most >= divisor))

    def _within(self, calls: int, size: int) -> list[Candidate]:
        return [candidate for candidate in self.ranked(size) if (candidate.calls or 0) <= calls]

    def _plan(self) -> tuple[int, int]:
        """The first round's candidates and their samples."""
        budget, refining = self.budget, 2 * len(self.space.groups)
        count = max(_FEWEST_TRIALS, _TRIALS_AN_AXIS * sum(axis.is_free for axis in self.space.axes))
        whole_budget = budget.total // (budget.most or budget.total) - refining
        grid = self.space.grid(2 * max(count, whole_budget))
        if grid is not None:
            distinct = len(set(map(self.space.candidate, grid)) - {None})
            count = max(distinct, 1) if distinct <= max(count, whole_budget) else count
        if budget.most and count <= whole_budget:
            return whole_budget, budget.most
        exploring = _EXPLORING_SHARE * budget.total
        steady = min(_STEADY_SAMPLES, exploring / min(count, _FEWEST_TRIALS))
        size = budget.size(max(exploring / (count + refining), steady))
        affordable = budget.total if size == budget.most else exploring
        return max(2, int(affordable / size) - refining), size

    def _explore(self) -> int:
        """The first round; returns its size."""
        count, size = self._plan()
        grid = self.space.grid(2 * count)
        if grid is not None and len(everything := self._new(grid, len(grid))) <= count:
            self._try(everything, size)
        else:
            at_first = max(count // 4, min(count, _FEWEST_OPENING_TRIALS))
            opening = self._new(islice(self._proposer.opening(), _TRIES + count), at_first)
            self._try(opening, size)
            batch = math.ceil((count - len(opening)) / _BATCHES)
            costs, batches = cycle(self._costs()), 0
            while self.values and (left := count - len(self.values)) > 0 and not self.budget.expired():
                wanted = list(islice(costs, min(batch, left)))
                # Rank 0 proposes for all, since ranks could differ in the last digit.
                found = distributed.on_rank0(partial(self._proposed, wanted, size))
                if not found:
                    break
                turn, batches = 1 + batches // _BATCHES_A_TURN, batches + 1
                self._try(dict(zip(map(self._made, found), found, strict=True)), size, turn)
        if not self.values:
            raise PosthocError(
                f"no setting that the sweep may try costs at most {self.space.most_calls} calls. "
                "Allow more calls, or leave the steps and the guidance to the sweep."
            )
        return size

    def _costs(self) -> list[int | None]:
        """The calls of one trial after another; None leaves them to the proposer."""
        axis = self.space.axis(CALLS)
        if axis is None or not axis.is_free:
            return [None]
        return [cost for level in self._levels() for cost in (*[None] * (_CHEAPER_EVERY - 1), level)]

    def _made(self, values: Values) -> Candidate:
        candidate = self.space.candidate(values)
        assert candidate
        return candidate

    def _new(
        self, proposals: Iterable[Values], count: int, taken: Iterable[Candidate] = ()
    ) -> dict[Candidate, Values]:
        """The first `count` that are valid and untried."""
        found: dict[Candidate, Values] = {}
        for values in proposals:
            candidate = self.space.candidate(values)
            if candidate and candidate not in self.values and candidate not in taken:
                found.setdefault(candidate, values)
            if len(found) == count:
                break
        return found

    def _proposed(self, costs: Sequence[int | None], size: int) -> list[Values]:
        trials = [
            Observation(self.values[candidate], outcome.value, _worst_excess(outcome))
            for candidate, outcome in self.rounds[size].items()
        ]
        found: dict[Candidate, Values] = {}
        for proposals in self._proposer.propose(trials, costs):
            found |= self._new(islice(proposals, _TRIES), 1, found)
        return list(found.values())

    def _try(self, found: Mapping[Candidate, Values], size: int, turn: int = 0) -> None:
        if turn and self._changes_seeds(size):
            self._score_afresh(list(found), size, turn)
        else:
            self.score(list(found), size)
        self.values |= {one: values for one, values in found.items() if one in self.rounds.get(size, ())}

    def _changes_seeds(self, size: int) -> bool:
        return self._fresh is not None and _CONTROLS_SHARE * self.budget.total >= _TURNS * size

    def _score_afresh(self, candidates: Sequence[Candidate], size: int, turn: int) -> None:
        """Add them to the first round, on this turn's seeds.

        The round's first candidate is scored on those too. What it gains or loses by them is taken out.
        """
        assert self._fresh
        outcomes, numbers = self.rounds[size], range(turn * size, (turn + 1) * size)
        if turn not in self._luck:
            control = next(iter(outcomes))
            (again,) = self._fresh([control], numbers)
            luck = again.value - outcomes[control].value
            self._luck[turn] = luck if math.isfinite(luck) else 0.0
            self._spent_afresh += size
        for candidate, outcome in zip(candidates, self._fresh(candidates, numbers), strict=True):
            score = replace(outcome.score, value=outcome.score.value - self._luck[turn])
            outcomes[candidate] = replace(outcome, score=score)
            self._spent_afresh += size
            self._bar.advance(self.spent - self._bar.done)
            if self.budget.expired():
                return

    def _with_groups(self, winner: Candidate, size: int) -> Candidate:
        """Try a shorter and a longer length for one group after another, on the first round's size."""
        axis, best = self.space.axis(LENGTH), winner
        if axis is None or winner.point.std is None:
            return winner
        steps = {axis.value(axis.place(winner.point.std) + step) for step in (-_GROUP_STEP, _GROUP_STEP)}
        others = sorted(std for std in steps - {winner.point.std} if isinstance(std, float))
        if self.space.groups and self._luck and winner in self._sizes:
            # Its rivals will have the shared seeds, which its race has drawn already.
            (self.rounds[size][winner],) = self._measure([winner], size)
        for group in self.space.groups:
            points = [replace(best.point, groups=(*best.point.groups, (group, std))) for std in others]
            if self.spent + size * len(points) <= self.budget.total:
                rivals = [replace(best, point=point) for point in points]
                self.score(rivals, size)
                best = self.ranked(size, [best, *rivals])[0]
        return best


def _worst_excess(outcome: Outcome) -> float:
    """Less a standard error, since all trials share the luck of their few seeds."""
    excesses = [excess.value - (excess.margin or 0) / Z95 for excess in outcome.excesses.values()]
    return max(excesses, default=-1.0)
