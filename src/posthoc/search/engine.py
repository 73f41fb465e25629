"""The search itself. It knows candidates and their scores, and nothing of models."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from posthoc.errors import PosthocError
from posthoc.metrics.estimate import Estimate
from posthoc.search.space import Candidate, Move, Space

Measure = Callable[[Candidate, int], Estimate]
"""The score on the first so many shared samples; lower is better. More samples extend fewer."""

_EXPLORING_SHARE = 0.45
_CLIMBING_SHARE = 0.75
"""The first round may go on this far while its leader, or a close rival, has neighbours to try."""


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

    def size(self, affordable: float) -> int:
        size = int(min(affordable, self.most or affordable))
        return max(size - size % self.unit if size >= self.unit else size, self.least)


class Search:
    """Best-first walk over neighbouring candidates on few samples, then successive halving of the leaders.

    Scores are only ever compared at equal sizes: a Frechet distance falls as its sample grows.
    """

    def __init__(
        self,
        space: Space,
        measure: Measure,
        budget: Budget,
        screen: Mapping[Candidate, Estimate] | None = None,
    ) -> None:
        """`screen` holds a cheap score, such as held-out loss, of each length at each stopping point."""
        self.space, self.budget, self._measure, self.screen = space, budget, measure, screen or {}
        self.rounds: dict[int, dict[Candidate, Estimate]] = {}
        self._sizes: dict[Candidate, int] = {}

    @property
    def spent(self) -> int:
        return sum(self._sizes.values())

    def run(self) -> Candidate:
        opening, size = self._plan()
        for candidate in opening:
            if self.spent and not self._affords(size, self.budget.total):
                break
            self._score(candidate, size)
        reserved = 2 * len(self.space.groups) * size
        self._explore(size, self.budget.total - reserved)
        return self._race(size, self.budget.total - reserved)

    def refine_groups(self, winner: Candidate) -> Candidate:
        """Try a shorter and a longer length for one group after another, on the first round's size."""
        stds, size, best = self.space.stds, min(self.rounds), winner
        if winner.std not in stds:
            return winner
        place = stds.index(winner.std)
        others = sorted({stds[max(place - 2, 0)], stds[min(place + 2, len(stds) - 1)]} - {winner.std})
        for group in self.space.groups:
            for candidate in [replace(best, groups=(*best.groups, (group, std))) for std in others]:
                if not self._affords(size, self.budget.total):
                    return best
                if self._score(candidate, size).value < self.rounds[size][best].value:
                    best = candidate
        return best

    def ranked(self, size: int) -> list[Candidate]:
        scores = self.rounds[size]
        return sorted(scores, key=lambda candidate: scores[candidate].value)

    def _score(self, candidate: Candidate, size: int) -> Estimate:
        scores = self.rounds.setdefault(size, {})
        if candidate not in scores:
            scores[candidate] = finite(self._measure(candidate, size))
            self._sizes[candidate] = max(size, self._sizes.get(candidate, 0))
        return scores[candidate]

    def _affords(self, samples: int, limit: float) -> bool:
        return self.spent + samples <= limit and not self.budget.expired()

    def _plan(self) -> tuple[list[Candidate], int]:
        """The candidates that are scored whatever the others show, and the first round's size."""
        space, budget = self.space, self.budget
        if budget.total < 2 * budget.least:
            raise PosthocError(
                f"a budget of {budget.total} compares nothing; it must be at least {2 * budget.least}."
            )
        grid, extra = space.grid(), 2 * len(space.groups)
        if budget.most and not space.autoguidance and (len(grid) + extra) * budget.most <= budget.total:
            return grid, budget.most
        opening = self._opening()
        axes = [len(line) for axis, line in space.lines(opening[0]).items() if axis != "std"]
        expected = len(opening) + sum(min(2 * (length - 1), 5) for length in axes)
        if space.autoguidance:
            expected += 4
        return opening, budget.size(budget.total / (expected / _EXPLORING_SHARE + extra))

    def _opening(self) -> list[Candidate]:
        """The baselines and the lengths at the last time; after a screen, its best and every other length."""
        space = self.space
        baselines = list(reversed(space.baselines().values()))
        lengths = [space.usual(std) for std in space.stds]
        if not self.screen:
            return list(dict.fromkeys([*baselines, *lengths]))
        best = sorted(self.screen, key=lambda candidate: self.screen[candidate].value)[:2]
        return list(dict.fromkeys([*baselines, *best, *lengths[1::2]]))

    def _undertrained(self, candidate: Candidate) -> bool:
        """Whether the screen shows its stopping point to be clearly worse than the last one."""

        def best_at(at: int) -> Estimate | None:
            found = [score for other, score in self.screen.items() if other.at == at]
            return min(found, key=lambda score: score.value, default=None)

        last, own = best_at(self.space.times[-1]), best_at(candidate.at)
        return last is not None and own is not None and last.beats(own)

    def _explore(self, size: int, total: int) -> None:
        gains: dict[Move, float] = {}
        while found := self._next_step(size, gains):
            origin, (axis, step), candidate = found
            scores, leaders = self.rounds[size], self.ranked(size)[:3]
            leading = origin in leaders and not scores[leaders[0]].beats(scores[origin])
            share = _CLIMBING_SHARE if leading else _EXPLORING_SHARE
            if not self._affords(size, total if size == self.budget.most else share * total):
                return
            gain = scores[origin].value - self._score(candidate, size).value
            gains[axis, step], gains[axis, -step] = gain, -gain

    def _next_step(self, size: int, gains: Mapping[Move, float]) -> tuple[Candidate, Move, Candidate] | None:
        """From the best candidate that has untried neighbours, by the move that last gained most."""
        for origin in self.ranked(size):
            untried = [
                (origin, move, other)
                for move, other in self.space.neighbours(origin)
                if other not in self.rounds[size] and not self._undertrained(other)
            ]
            if untried:
                return max(untried, key=lambda step: gains.get(step[1], 0.0))
        return None

    def _race(self, size: int, limit: int) -> Candidate:
        count = max(2, (limit - self.spent) // (2 * size))
        while True:
            leaders = self.ranked(size)[:count]
            larger = self.budget.size(min(2 * size, size + (limit - self.spent) / len(leaders)))
            # A round that adds under a quarter would repeat the last one's verdict.
            if len(leaders) < 2 or larger < 1.25 * size or not self._run_round(leaders, larger):
                return leaders[0]
            size, count = larger, max(2, math.ceil(len(leaders) / 2))

    def _run_round(self, leaders: Sequence[Candidate], size: int) -> bool:
        """False if time ran out before two of them could be compared."""
        for candidate in leaders:
            if self.budget.expired():
                break
            self._score(candidate, size)
        return len(self.rounds.get(size, ())) > 1


def finite(estimate: Estimate) -> Estimate:
    """A candidate whose score is not a number loses to every other."""
    return estimate if math.isfinite(estimate.value) else Estimate(math.inf)
