"""Which checkpoints, averages and strengths get pictures, and which values of the measures are too poor."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from posthoc.metrics.estimate import Estimate
from posthoc.scoring.outcome import Outcome
from posthoc.search.loras.prompts import BLOCK

STRENGTHS = (0.4, 0.6, 0.8, 1.0, 1.2)
_MOST_COPIES = 0.05
_KEPT_SHARE = 0.6
_SHARE_OF_MARGIN = 0.5
"""A few pictures have a wide interval, so a guard allows only half of it: about one standard error."""
_RUNGS, _NEIGHBOURS, _RACERS = 6, 7, 3
_RACE_LENGTH = 3
"""In times the pictures of a first look."""


class Cell(NamedTuple):
    """The mean of the checkpoints from one place to another, at a strength."""

    first: int
    last: int
    strength: float = 1.0


def promising(count: int, by_loss: Sequence[int]) -> list[int]:
    """The places of `count` checkpoints, without the third whose held-out loss is worst.

    The best pictures often come long after the best loss, so it is trusted no further.
    """
    worst = by_loss[len(by_loss) - len(by_loss) // 3 :]
    return [place for place in range(count) if place not in worst]


def copies(outcome: Outcome) -> bool:
    return "copies" in outcome.figures and outcome.figures["copies"].value > _MOST_COPIES


def limits_from(outcomes: Iterable[Outcome], base: Outcome | None) -> dict[str, float]:
    """The worst that a winner may be by each measure.

    Learning a subject costs some variety and some response to prompts, and how much depends on the subject.
    So the limits are a share of the best among the candidates that have gained half of the most likeness.
    """
    limits = {"copies": _MOST_COPIES}
    sound = [outcome for outcome in outcomes if outcome.value < math.inf]
    original = [outcome for outcome in sound if not copies(outcome)] or sound
    if not original:
        return limits
    best = min(outcome.value for outcome in original)
    start = base.value if base else max(outcome.value for outcome in original)
    learned = [outcome for outcome in original if outcome.value <= max((start + best) / 2, best)]
    for name in ("following", "variety"):
        if values := [outcome.figures[name].value for outcome in learned if name in outcome.figures]:
            of_base = base.figures[name].value if base and name in base.figures else 1.0
            limits[name] = _KEPT_SHARE * max(min(max(values), of_base, 1.0), 0.0)
    return limits


def held_to(outcome: Outcome, limits: Mapping[str, float]) -> Outcome:
    """With its guards. A copy counts however few pictures there are."""
    excesses = {}
    for name, figure in outcome.figures.items():
        if name == "copies":
            excesses[name] = Estimate(figure.value - limits[name])
        elif limits.get(name):
            noise = None if figure.influence is None else _SHARE_OF_MARGIN * figure.influence
            excesses[name] = Estimate(limits[name] - figure.value, noise)
    return replace(outcome, excesses=excesses)


@dataclass
class LoraSearch:
    """A ladder of checkpoints, a climb from the best rung, and a race. All get the same prompts and seeds."""

    measure: Callable[[Cell, int], Outcome]
    """On the first so many pictures."""
    places: Sequence[int]
    budget: int
    base: Outcome | None
    averages: bool = True
    strengths: Sequence[float] = STRENGTHS
    limits: dict[str, float] = field(default_factory=dict)
    rounds: dict[int, dict[Cell, Outcome]] = field(default_factory=dict)
    drawn: dict[Cell, int] = field(default_factory=dict)

    @property
    def spent(self) -> int:
        return sum(self.drawn.values())

    def run(self) -> list[Cell]:
        """The candidates that were tried, from the best down."""
        looks = _RUNGS + _NEIGHBOURS + (_RACE_LENGTH - 1) * _RACERS
        size = max(self.budget // looks // BLOCK, 1) * BLOCK
        count = min(_RUNGS, len(self.places))
        rungs = [self.places[round((rung + 1) * len(self.places) / count) - 1] for rung in range(count)]
        self._try([Cell(place, place) for place in rungs], size)
        self.limits = limits_from(self.rounds[size].values(), self.base)

        race = (_RACE_LENGTH - 1) * _RACERS * size if self.budget >= looks * size else 0
        while self.spent + size + race <= self.budget and (cell := next(self._untried(size), None)):
            self._try([cell], size)
        self._try(self._ranked(self.rounds[size])[:_RACERS], _RACE_LENGTH * size)

        latest = {cell: self.rounds[size][cell] for cell, size in self.drawn.items()}
        return self._ranked(latest)

    def _try(self, cells: Sequence[Cell], size: int) -> None:
        for cell in cells:
            if self.spent + size - self.drawn.get(cell, 0) <= self.budget:
                self.rounds.setdefault(size, {})[cell] = self.measure(cell, size)
                self.drawn[cell] = size

    def _ranked(self, outcomes: Mapping[Cell, Outcome]) -> list[Cell]:
        """Copying is the worst fault. Likeness compares only among those with as many pictures."""

        def rank(cell: Cell) -> tuple[float, ...]:
            outcome = held_to(outcomes[cell], self.limits)
            faults = outcome.value == math.inf, copies(outcome), bool(outcome.failed)
            return *faults, -self.drawn[cell], outcome.value

        return sorted(outcomes, key=rank)

    def _untried(self, size: int) -> Iterator[Cell]:
        """The most hopeful first."""
        outcomes = self.rounds[size]
        ranked, near = self._ranked(outcomes), []
        if copies(outcomes[ranked[0]]):  # Then all do.
            near.append(Cell(self.places[0], self.places[0]))
            near += [Cell(self.places[0], self.places[0], one) for one in reversed(self.strengths) if one < 1]
        for first, last, strength in ranked:
            if self.averages:
                near.append(Cell(max(first - 1, self.places[0]), min(last + 1, self.places[-1]), strength))
            near += [Cell(first, last, one) for one in self.strengths if one > strength][:1]
            near += [Cell(first + step, last + step, strength) for step in (1, -1)]
            near += [Cell(first, last, one) for one in self.strengths if one < strength][-1:]
            # A later checkpoint that overshoots may do at a lower strength.
            near += [Cell(first + 2, last + 2, one) for one in self.strengths if one < strength][-1:]
        inside = (cell for cell in near if cell.first in self.places and cell.last in self.places)
        return (cell for cell in inside if cell not in self.drawn)
