"""Which averages of a run's checkpoints to score, when there is room for only a few dozen trials.

Where an average begins and ends matters much more than its shape. So the search finds the best checkpoint,
walks to the best window from there, and only then tries other shapes, soups and strengths.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from posthoc import progress
from posthoc.ema.profiles import PLAIN
from posthoc.metrics.estimate import Z95, Estimate
from posthoc.report.record import CHOICE, Role, RoleKind
from posthoc.search.checkpoints.pool import SOUP, Average, Pool
from posthoc.search.checkpoints.timeline import Timeline, timelines_of
from posthoc.search.engine import Budget, Measure, Search
from posthoc.search.space import Candidate, Space
from posthoc.search.sweep import Shortlist

BEST, BASE = Role(RoleKind.SINGLE, "best checkpoint"), Role(RoleKind.BASE, "base")
_LAST_FEW = 5
_MOST_TRIALS = 48
"""For each run, however large the budget."""
_SINGLES, _WINDOWS = 0.25, 0.6
"""The shares of a run's allowance at which these stages end. Shapes and soups have the rest."""
_SINGLES_ALONE = 0.7
"""The same, where the checkpoints have no mean."""
_STRENGTHS = 1 / 6
"""The share of the budget that is kept for the distance from the base."""
_STRENGTH_STEP, _STRONGEST = 0.2, 2.0
_PROBE_SHARE = 1 / 4
"""Of the examples, for single checkpoints, which differ much more than their averages do."""
_PROBES = (1 / 4, 1 / 2, 1 / 8, 3 / 4)
"""The shares of a run at which single checkpoints are tried first."""
_REACH = 0.6
"""How far the first window reaches to each side of the best checkpoint, as a share of the run up to it."""
_MOVES_AT_THE_END = ((1, 0), (-1, 1), (0, -1), (-1, 0), (0, 1))
_MOVES_INSIDE = ((0, -1), (-1, 1), (1, 0), (0, 1), (-1, 0))
"""Of a window's first and last checkpoint, the likeliest to help first."""
_LEADS = (0.35, 0.7, 1.0, 1.5)
_LONGER, _SHORTER = 1.4, 0.7
"""The power lengths that are tried beside the one most like the best window."""
_PATIENCE = 4
"""A greedy soup is finished when so many checkpoints in a row have not helped."""
_RESAMPLES, _LEAST_CHANCE = 400, 0.05
_DOUBT = 1.5
"""Widens the noise, since the candidates were themselves found on these examples."""


class CheckpointSearch(Search):
    """Each stage is given an allowance: the examples that the whole search may have spent when it ends."""

    def __init__(
        self, pool: Pool, measure: Measure, budget: Budget, *, soup: bool = False, recompute: bool = False
    ) -> None:
        super().__init__(Space((), {}), measure, budget)
        self._pool, self._soup, self._recompute = pool, soup, recompute
        self.timelines = timelines_of(pool, soup)
        self._size = budget.most or 1
        self._probe_size = budget.size(_PROBE_SHARE * self._size)

    def run(self) -> Shortlist[Candidate]:
        """The search's choice, the best single checkpoint, and the simple rivals."""
        size, runs = self._size, len(self.timelines)
        total = min(self.budget.total, _MOST_TRIALS * runs * size)
        with progress.bar("search", total) as self._bar:
            opening = self.timelines[0].single(self.timelines[0].last)
            self.score([self._as_scored(opening)], self._probe_size)
            has_intervals = size > 1 or any(one.score.margin for one in self.rounds[size].values())
            after_strength = total - size * self._recompute
            after_blend = (
                after_strength - size * math.ceil(_STRENGTHS * total / size) * self._pool.has_strength
            )
            after_soup = after_blend - size * has_intervals
            after_runs = after_soup - size * runs * self._soup
            for done, line in enumerate(self.timelines):
                self._explore_run(line, (after_runs - self.spent) / (runs - done))
            if self._soup:
                self._soup_runs(after_soup)
            choice = self._blend(after_blend)
            if self._pool.has_strength:
                choice = self._walk_strength(after_strength, choice)
            if self._recompute:
                choice = self._settle_statistics(total, choice)
        roles = {CHOICE: choice, **self._baselines()}
        return Shortlist(roles, {size: self.rounds[size]}, self.spent, self.budget.total, keeps_choice=True)

    def _as_scored(self, one: Average) -> Average:
        """BatchNorm's statistics do not average, so where they can be measured again, each mean's are."""
        return replace(one, recomputed=True) if self._recompute and one.point.length != PLAIN else one

    def _affords(self, allowance: float, one: Average, size: int) -> bool:
        return self.spent + size - self._sizes.get(one, 0) <= allowance

    def _score_within(self, allowance: float, candidates: Iterable[Average]) -> None:
        for one in map(self._as_scored, candidates):
            if self._affords(allowance, one, self._size):
                self.score([one], self._size)

    def _estimate(self, one: Average) -> Estimate | None:
        """None for a candidate that was not scored, or that gave no number."""
        outcome = self.rounds[self._size].get(one)
        return outcome.score if outcome and outcome.value < math.inf else None

    def _ranked(self, among: Iterable[Average] = ()) -> list[Average]:
        """Best first; by default all that were scored."""
        return cast(list[Average], self.ranked(self._size, [*map(self._as_scored, among)]))

    def _improves(self, allowance: float, one: Average, on: Average) -> bool:
        self._score_within(allowance, [one])
        return one != on and self._ranked([on, one])[:1] == [self._as_scored(one)]

    def _last_few(self, line: Timeline) -> Average:
        return line.window(*line.clipped(line.last + 1 - _LAST_FEW, line.last))

    def _baselines(self) -> dict[Role, Candidate]:
        roles: dict[Role, Candidate] = {}
        for line in self.timelines[:1] if self._soup else self.timelines:
            if line.mixes and not line.is_tracked:
                title = f"mean of the last {min(_LAST_FEW, line.last + 1)}"
                roles[Role(RoleKind.BASELINE, title)] = self._as_scored(self._last_few(line))
        if self._pool.reaches_base and self._size > 1:
            roles[BASE] = replace(self.timelines[0].single(0), strength=0.0)
        for one in self._ranked():
            if one.point.length == PLAIN and one.strength == 1 and not one.recomputed:
                roles.setdefault(BEST, one)
        return roles

    def _explore_run(self, line: Timeline, share: float) -> None:
        """Each stage may go on until its part of `share` is used, so it gets what earlier ones left."""
        start, end = self.spent, self.spent + share
        order = self._order_singles(start + share * (_SINGLES if line.mixes else _SINGLES_ALONE), line)
        self.score([self._as_scored(line.single(order[0]))], self._size)
        if line.mixes:
            if self._size == 1:  # The final table needs this very score, so the search has it for nothing.
                self._score_within(end, [self._last_few(line)])
            first, last = self._walk_windows(start + share * _WINDOWS, line, order[0])
            if last - first < 2:  # Averaging hardly helps, so it matters which checkpoint is the best.
                self._score_within(end, map(line.single, (first, last)))
            self._try_shapes(end, line, first, last)
            if self._ranked()[0] != line.single(order[0]):
                self._walk_windows(end, line, order[0])
                self._greedy_soup(end, line, order)
        # What is left goes to further checkpoints. They matter most where no average has helped.
        nearest = sorted(range(line.last + 1), key=lambda place: abs(place - order[0]))
        self._score_within(end, map(line.single, [*order[:2], *nearest]))

    def _order_singles(self, allowance: float, line: Timeline) -> list[int]:
        """Places, best first: by the stored figures unless the score contradicts them, and else by probes."""
        size, scored = self._probe_size, dict[Candidate, int]()

        def best_after(places: Iterable[int]) -> list[int]:
            for place in places:
                one = self._as_scored(line.single(place))
                if not scored or self._affords(allowance, one, size):
                    self.score([one], size)
                    scored[one] = place
            latest_first = sorted(scored, key=lambda one: -scored[one])
            return [scored[one] for one in self.ranked(size, latest_first)]

        if stored := line.by_stored_figure:
            best_after([stored[0], line.last, stored[len(stored) // 2]])
            trusted, *others = (self.rounds[size][one] for one in scored)
            if trusted.value < math.inf and not any(other.score.beats(trusted.score) for other in others):
                return stored
        order = best_after([line.last, *(int(share * line.last) for share in _PROBES)])
        while gaps := list(_gaps_beside(order[0], set(order))):
            middle = sum(max(gaps, key=lambda gap: gap[1] - gap[0])) // 2
            order = best_after([middle])
            if middle not in order:
                break
        return order

    def _walk_windows(self, allowance: float, line: Timeline, best: int) -> tuple[int, int]:
        """A compass search on the two ends, from the best window so far or one around the best checkpoint."""
        reach = max(2, int((best + 1) * _REACH))
        for start in (line.clipped(best - reach, best + reach), line.clipped(best - reach, best)):
            self._score_within(allowance, [line.window(*start)])
            if self._estimate(self._as_scored(line.window(*start))):  # Else the run may have diverged there.
                break
        windows = {self._as_scored(one): ends for one, ends in line.windows.items()}
        first, last = next((windows[one] for one in self._ranked() if one in windows), start)
        step = max(1, (last - first + 1) // 2)
        moves = list(_MOVES_AT_THE_END if last == line.last else _MOVES_INSIDE)
        while step and self.spent + self._size <= allowance:
            current = line.window(first, last)
            for move in moves:
                ends = line.clipped(first + move[0] * step, last + move[1] * step)
                if ends[0] < ends[1] and self._improves(allowance, line.window(*ends), current):
                    first, last = ends
                    step = max(1, min(step, (last - first + 1) // 2))
                    moves.sort(key=move.__ne__)  # What helped is tried first again.
                    break
            else:
                step //= 2
        return first, last

    def _try_shapes(self, allowance: float, line: Timeline, first: int, last: int) -> None:
        """A shape gives one end of its window little weight, so the window reaches further on that side."""
        if line.is_tracked:
            std = line.std_of(first, last)
            longer_and_later = line.power(_LONGER * std, min(last + 1, line.last))
            self._score_within(allowance, [longer_and_later, line.power(_SHORTER * std, last)])
            return
        width = last - first + 1
        if last < line.last:
            self._score_within(allowance, [line.early(first, min(last + width, line.last))])
        leader = line.window(first, last)
        for lead in _LEADS if width > 1 else ():
            tilted = line.trend(max(0, first - width // 2), last, lead)
            if not self._improves(allowance, tilted, leader):
                break
            leader = tilted

    def _greedy_soup(self, allowance: float, line: Timeline, order: Sequence[int]) -> None:
        """Wortsman et al. 2022: from the best down, a checkpoint joins if the mean gets better."""
        members, refused = [order[0]], 0
        for place in () if line.is_tracked else order[1:]:
            if self._improves(allowance, line.soup([*members, place]), line.soup(members)):
                members, refused = [*members, place], 0
            else:
                refused += 1
            if refused == _PATIENCE:
                break

    def _soup_runs(self, allowance: float) -> None:
        """The same, with each run's best in place of checkpoints; and the mean of them all."""
        leaders: dict[int, Average] = {}
        for one in self._ranked():
            leaders.setdefault(one.run, one)
        best, *others = leaders.values()
        members = [best]
        self._score_within(allowance, [self._pool.soup_of([best, *others])])
        for one in others:
            soup = self._pool.soup_of([*members, one])
            if self._improves(allowance, soup, best):
                members, best = [*members, one], soup

    def _blend(self, allowance: float) -> Average:
        """The leaders in one, each weighed by its chance of being the best; or the best, if that is clear.

        The best of many scores owes some of its lead to luck. A mean of its close rivals owes less.
        """
        leader = self._ranked()[0]
        line, best = self.timelines[leader.run], self._estimate(leader)
        if leader.run == SOUP or line.is_tracked or not line.mixes or not best or not best.margin:
            return leader
        rivals = {one: self._estimate(one) for one in self._ranked() if one.run == leader.run}
        scored = {one: estimate for one, estimate in rivals.items() if estimate}
        chances = dict(zip(scored, _chances_of_best([*scored.values()]), strict=True))
        members = {one: chance for one, chance in chances.items() if chance >= _LEAST_CHANCE}
        if len(members) < 2:
            return leader
        blend = self._as_scored(line.blend(members))
        self._score_within(allowance, [blend])
        gap = (self._estimate(blend) or Estimate(math.inf)) - best
        return blend if gap.value <= (gap.margin or 0) / Z95 else leader

    def _walk_strength(self, allowance: float, leader: Average) -> Average:
        """Toward the base is WiSE-FT (Wortsman et al. 2022), and away from it ExPO (Zheng et al. 2024)."""
        for step in (-_STRENGTH_STEP, _STRENGTH_STEP):
            while 0 < (strength := round(leader.strength + step, 2)) <= _STRONGEST:
                further = replace(leader, strength=strength)
                if not self._improves(allowance, further, leader):
                    break
                leader = further
        return leader

    def _settle_statistics(self, allowance: float, choice: Average) -> Average:
        """It keeps its stored or averaged statistics only where they clearly beat recomputed ones."""
        kept, recomputed = replace(choice, recomputed=False), replace(choice, recomputed=True)
        if self.spent + self._size > allowance:
            return choice
        self.score([kept, recomputed], self._size)
        outcomes = self.rounds[self._size]
        return kept if outcomes[kept].score.beats(outcomes[recomputed].score) else recomputed


def _chances_of_best(estimates: Sequence[Estimate]) -> np.ndarray:
    """How often each would be the lowest on other examples of the same kind."""
    influences = np.array([estimate.influence for estimate in estimates])
    noise = np.atleast_2d(np.cov(influences)) * _DOUBT**2 / influences.shape[1]
    values = [estimate.value for estimate in estimates]
    draws = np.random.default_rng(0).multivariate_normal(values, noise, _RESAMPLES, check_valid="ignore")
    return np.bincount(draws.argmin(1), minlength=len(estimates)) / _RESAMPLES


def _gaps_beside(place: int, scored: set[int]) -> Iterator[tuple[int, int]]:
    """The stretches on either side of `place` that hold checkpoints which have no score yet."""
    before = max((other for other in scored if other < place), default=-1)
    after = min((other for other in scored if other > place), default=place)
    return (gap for gap in ((before, place), (place, after)) if gap[1] - gap[0] > 1)
