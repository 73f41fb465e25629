"""Which averages of a run's checkpoints to score, when there is room for only a few dozen trials.

Where an average begins and ends matters much more than its shape. So the search finds the best checkpoint,
walks to the best window from there, and only then tries other shapes, soups and strengths.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from posthoc import progress
from posthoc.ema.profiles import MixedProfile
from posthoc.metrics.estimate import Z95
from posthoc.report.record import CHOICE, Kind, Role
from posthoc.scoring.outcome import Outcome
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.checkpoints.timeline import Timeline, timelines_of
from posthoc.search.engine import Budget, Measure, Search
from posthoc.search.space import Candidate, Space
from posthoc.search.sweep import Shortlist

BEST, BASE = Role(Kind.SINGLE, "best checkpoint"), Role(Kind.BASE, "base")
RECOMPUTED_LEADERS = 5
_LAST_FEW = 5
_FIRST_ROUND_SHARE = 1 / 3
"""Of the examples. Averages of one run err on the same examples, so few of them tell two apart."""
_MOST_TRIALS = 48
_EXPLORING_SHARE = 0.65
_SINGLES, _WINDOWS, _SHAPES = 0.25, 0.7, 0.9
"""The shares of a run's trials at which these stages end. Soups have the rest."""
_STRENGTHS = 1 / 8
"""The share of all trials that is kept for the distance from the base."""
_AMPLE_TRIALS = 20
_RACED_SINGLES = 3
_PATIENCE = 4
"""A greedy soup is finished when so many checkpoints in a row have not helped."""
_STRENGTH_STEP, _STRONGEST = 0.2, 2.0
_PROBES = (1 / 4, 1 / 2, 1 / 8, 3 / 4)
"""The shares of a run at which single checkpoints are tried first."""
_MOVES = ((-1, 1), (1, 0), (-1, 0), (0, 1), (0, -1))
"""Of a window's first and last checkpoint."""
_LEADS = (0.35, 0.7, 1.0, 1.5)
_LONGER, _SHORTER = 1.4, 0.7
"""The power lengths that are tried beside the one most like the best window."""


class CheckpointSearch(Search):
    def __init__(
        self, pool: Pool, measure: Measure, budget: Budget, *, soup: bool = False, recompute: bool = False
    ) -> None:
        super().__init__(Space((), {}), measure, budget)
        self._pool, self._soup, self._recompute = pool, soup, recompute
        self.timelines = timelines_of(pool, soup)
        self._most = budget.most or 1
        self._size = budget.size(_FIRST_ROUND_SHARE * self._most)
        self._singles: dict[Average, int] = {}
        self._widest: dict[int, Average] = {}
        """By run."""

    @property
    def _count(self) -> int:
        return len(self.rounds.get(self._size, ()))

    def _score_within(self, allowance: float, candidates: Iterable[Average]) -> None:
        """Score them in turn, for as long as the first round has fewer candidates than `allowance`."""
        for one in candidates:
            if self._count < allowance:
                self.score([one], self._size)

    def _ranked(self, among: Iterable[Candidate] | None = None) -> list[Average]:
        return cast(list[Average], self.ranked(self._size, among))

    def _improves(self, allowance: float, one: Average, on: Average) -> bool:
        self._score_within(allowance, [one])
        return one != on and self._ranked([on, one])[:1] == [one]

    def run(self) -> Shortlist[Candidate]:
        """The search's choice, the best single checkpoint, and the simple rivals."""
        total, size = self.budget.total, self._size
        is_raced = size < self._most
        affordable = total * (_EXPLORING_SHARE if is_raced else 1) // size
        trials = min(affordable, _MOST_TRIALS * len(self.timelines))
        trials -= RECOMPUTED_LEADERS + 1 if self._recompute else 0
        for_strength = math.ceil(trials * _STRENGTHS) if self._pool.has_strength else 0
        for_soup = len(self.timelines) if self._soup else 0
        with progress.bar("search", total) as self._bar:
            for done, line in enumerate(self.timelines):
                left = trials - for_strength - for_soup - self._count
                self._explore_run(line, left / (len(self.timelines) - done))
            if self._soup:
                self._soup_runs(trials)
            if self._pool.has_strength:
                self._walk_strength(trials)
            singles = self._ranked(self._singles)
            best_single = self.race(singles[:_RACED_SINGLES], size, self.spent + (total - self.spent) // 4)
            choice = self._choose(self._entrants())
        is_plain = best_single.point.std is None
        roles = {CHOICE: choice, **self._baselines(), **({BEST: best_single} if is_plain else {})}
        return Shortlist(roles, self.rounds, self.spent, total, keeps_choice=True)

    def _choose(self, entrants: list[Average]) -> Average:
        """Race them, and give what that leaves of the budget to those that dropped out."""
        self.race(entrants, self._size, self.budget.total)
        size = max(self.rounds)
        for one in entrants[: 2 * RECOMPUTED_LEADERS]:
            if self.spent + size - self._size <= self.budget.total:
                self.score([one], size)
        outcomes = self.rounds[size]
        leader, *others = cast(list[Average], self.ranked(size, entrants)) or entrants
        # A soup's members were picked to suit some of these same examples, which flatters it.
        rival = next((one for one in others if _shape(one) != "soup"), None)
        if _shape(leader) == "soup" and rival and _is_tie(outcomes[rival], outcomes[leader]):
            return rival
        return leader

    def _last_few(self, line: Timeline) -> Average:
        return line.window(*line.clipped(line.last + 1 - _LAST_FEW, line.last))

    def _baselines(self) -> dict[Role, Candidate]:
        roles: dict[Role, Candidate] = {}
        for line in self.timelines[:1] if self._soup else self.timelines:
            if line.last and not line.is_tracked and not line.snapshots.structure.refusal:
                title = f"mean of the last {min(_LAST_FEW, line.last + 1)}"
                roles[Role(Kind.BASELINE, title)] = replace(self._last_few(line), recomputed=self._recompute)
        if self._pool.reaches_base and self._most > 1:
            roles[BASE] = replace(self.timelines[0].single(0), strength=0.0)
        return roles

    def _entrants(self) -> list[Average]:
        """The best of each shape, then the second best, and so on. Near twins would share their luck."""
        ranked, seen = self._ranked(), Counter[str]()
        best, turns = ranked[0], {}
        for one in ranked:
            turns[one] = seen[_shape(one)]
            seen[_shape(one)] += 1
        ranked.sort(key=lambda one: (one != best and one not in self._widest.values(), turns[one]))
        if not self._recompute:
            return ranked
        again = [replace(one, recomputed=True) for one in ranked[:RECOMPUTED_LEADERS]]
        self.score(again, self._size)
        outcomes = self.rounds[self._size]
        leader = outcomes[self._ranked(again)[0]].score
        # Averaged statistics stay only where they beat recomputed ones clearly.
        return self._ranked([*again, *(one for one in ranked if outcomes[one].score.beats(leader))])

    def _explore_run(self, line: Timeline, trials: float) -> None:
        """Each stage may go on until its share of `trials` is used, so it gets what earlier ones left."""
        start = self._count
        if line.last == 0 or line.snapshots.structure.refusal:
            self._find_best_single(start + max(1, trials), line, ample=True)
            return
        order = self._find_best_single(start + max(1, trials * _SINGLES), line, trials >= _AMPLE_TRIALS)
        first, last = self._walk_windows(start + trials * _WINDOWS, line, order[0])
        allowance = start + trials * _SHAPES
        self._widen(allowance, line, first, last)
        if last - first < 2:  # Averaging hardly helps, so it matters which checkpoint is the best.
            order = self._find_best_single(allowance, line, ample=True)
        self._try_shapes(allowance, line, first, last)
        allowance = start + trials
        if not line.is_tracked and len(order) > last - first:
            self._score_within(allowance, [line.soup(order[: last - first + 1])])
            self._greedy_soup(allowance, line, order)
        self._walk_windows(allowance, line, self._find_best_single(allowance, line, ample=True)[0])

    def _find_best_single(self, allowance: float, line: Timeline, ample: bool) -> list[int]:
        """Places, best first: by the stored figures where the score bears them out, and else by the score."""
        stored = line.by_stored_figure
        scored = {place for one, place in self._singles.items() if one.run == line.number}

        def best_after(places: Iterable[int]) -> list[int]:
            for place in places:
                self._score_within(allowance, [one := line.single(place)])
                if one in self.rounds[self._size]:
                    self._singles[one] = place
                    scored.add(place)
            latest_first = map(line.single, sorted(scored, reverse=True))
            return [self._singles[one] for one in self._ranked(latest_first)]

        trusted = stored[: 3 if ample else 1]
        probes = 1 if stored else 2
        shares = () if scored else _PROBES[: 2 * probes if ample else probes]
        order = best_after([line.last, *trusted, *(int(share * line.last) for share in shares)])
        if stored and order[0] in stored[: max(3, len(stored) // 4)]:
            return list(dict.fromkeys([order[0], *stored]))
        while self._count < allowance and (gaps := list(_gaps_beside(order[0], scored))):
            before, after = max(gaps, key=lambda gap: gap[1] - gap[0])
            order = best_after([(before + after) // 2])
            if order[0] == line.last and not ample:
                break
        return order

    def _walk_windows(self, allowance: float, line: Timeline, best: int) -> tuple[int, int]:
        """A compass search on the two ends, from a window around the best checkpoint."""
        reach = max(2, (best + 1) // 2)
        starts = [(line.last + 1 - _LAST_FEW, line.last), (best - reach, best + reach)]
        self._score_within(allowance, [line.window(*line.clipped(*ends)) for ends in starts])
        tried = [one for one in self._ranked() if one in line.windows]
        first, last = line.windows[tried[0]] if tried else line.clipped(*starts[0])
        step, moves = max(1, (last - first + 1) // 3), list(_MOVES)
        while step and self._count < allowance:
            for move in moves:
                ends = line.clipped(first + move[0] * step, last + move[1] * step)
                if ends[0] < ends[1] and self._improves(
                    allowance, line.window(*ends), line.window(first, last)
                ):
                    first, last = ends
                    # What helped is tried first again, and in proportion to the new window.
                    step = max(step, (last - first + 1) // 4)
                    moves.sort(key=move.__ne__)
                    break
            else:
                step //= 2
        return first, last

    def _widen(self, allowance: float, line: Timeline, first: int, last: int) -> None:
        """Keep for the race the widest window around this one that is not clearly worse.

        On few examples a narrow window is often ahead by luck, and a wide one is the safer guess.
        """
        outcomes, narrow = self.rounds[self._size], line.window(first, last)
        while narrow in outcomes and outcomes[narrow].score.margin and (first, last) != (0, line.last):
            step = math.ceil((last - first + 1) / 2)
            first, last = line.clipped(first - step, last + step)
            self._score_within(allowance, [wider := line.window(first, last)])
            if wider not in outcomes or outcomes[narrow].score.beats(outcomes[wider].score):
                break
            self._widest[line.number] = wider

    def _try_shapes(self, allowance: float, line: Timeline, first: int, last: int) -> None:
        if not line.is_tracked and last - first > 1:
            # A tilt gives the earliest checkpoints little weight, so the window may reach further back.
            longer, leader = max(0, first - (last - first + 1) // 2), None
            for lead in _LEADS:
                tilted = line.trend(longer, last, lead)
                if not self._improves(allowance, tilted, leader or line.window(longer, last)):
                    break
                leader = tilted
        # A power profile's weight is centred earlier than its end by about as much as the window's is.
        std = line.std_of(first, last)
        longer_and_later = line.power(_LONGER * std, min(last + 1, line.last))
        self._score_within(
            allowance, [line.power(std, last), longer_and_later, line.power(_SHORTER * std, last)]
        )

    def _greedy_soup(self, allowance: float, line: Timeline, order: Sequence[int]) -> None:
        """Wortsman et al. 2022: from the best down, a checkpoint joins if the mean gets better."""
        members, refused = [order[0]], 0
        for place in order[1:]:
            if self._improves(allowance, line.soup([*members, place]), line.soup(members)):
                members, refused = [*members, place], 0
            elif (refused := refused + 1) == _PATIENCE:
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
            if self._improves(allowance, soup := self._pool.soup_of([*members, one]), best):
                members, best = [*members, one], soup

    def _walk_strength(self, allowance: float) -> None:
        """Toward the base is WiSE-FT (Wortsman et al. 2022), and away from it ExPO (Zheng et al. 2024)."""
        leader = self._ranked()[0]
        for step in (-_STRENGTH_STEP, _STRENGTH_STEP):
            while 0 < (strength := round(leader.strength + step, 2)) <= _STRONGEST:
                if not self._improves(allowance, further := replace(leader, strength=strength), leader):
                    break
                leader = further


def _shape(one: Average) -> str:
    length = one.point.length
    return length.name if isinstance(length, MixedProfile) else type(length).__name__


def _is_tie(outcome: Outcome, leader: Outcome) -> bool:
    """Whether it is at most a standard error behind."""
    gap = outcome.score - leader.score
    return gap.value <= (gap.margin or 0) / Z95


def _gaps_beside(place: int, scored: set[int]) -> Iterator[tuple[int, int]]:
    """The stretches on either side of `place` that hold checkpoints which have no score yet."""
    before = max((other for other in scored if other < place), default=-1)
    after = min((other for other in scored if other > place), default=place)
    return (gap for gap in ((before, place), (place, after)) if gap[1] - gap[0] > 1)
