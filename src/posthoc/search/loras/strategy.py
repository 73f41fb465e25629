"""Which checkpoints, averages and strengths get pictures, and which of the measures' values are too poor."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from posthoc.metrics.estimate import Estimate
from posthoc.scoring.outcome import Outcome
from posthoc.search.loras.prompts import BLOCK

STRENGTHS = (0.4, 0.6, 0.8, 1.0, 1.2)
_MOST_COPIES = 0.05
_KEPT = {"following": 0.7, "variety": 0.7}
_RUNGS, _NEIGHBOURS, _RACERS = 6, 7, 3


class Cell(NamedTuple):
    """The mean of the checkpoints from one place to another, at a strength."""

    first: int
    last: int
    strength: float = 1.0


def promising(count: int, by_loss: Sequence[int]) -> list[int]:
    """The places of `count` checkpoints without the third whose held-out loss is worst.

    The best pictures often come after the best loss, so it is trusted no further.
    """
    worst = by_loss[len(by_loss) - len(by_loss) // 3 :]
    return [place for place in range(count) if place not in worst]


def limits_from(outcomes: Iterable[Outcome], base: Outcome | None) -> dict[str, float]:
    sound = [outcome for outcome in outcomes if outcome.value < float("inf")]
    limits = {"copies": _MOST_COPIES}
    if not sound:
        return limits
    best = min(outcome.value for outcome in sound)
    start = base.value if base else max(outcome.value for outcome in sound)
    learned = [outcome for outcome in sound if outcome.value <= max((start + best) / 2, best)]
    for name, share in _KEPT.items():
        if values := [outcome.figures[name].value for outcome in learned if name in outcome.figures]:
            limits[name] = share * min(max(values), 1.0)
    return limits


def held_to(outcome: Outcome, limits: Mapping[str, float]) -> Outcome:
    excesses = {}
    for name in limits.keys() & outcome.figures.keys():
        excess = outcome.figures[name].value - limits[name]
        excesses[name] = Estimate(excess if name == "copies" else -excess)
    return replace(outcome, excesses=dict(sorted(excesses.items())))


@dataclass
class LoraSearch:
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
        size = max(self.budget // (_RUNGS + _NEIGHBOURS + 2 * _RACERS) // BLOCK, 1) * BLOCK
        count = min(_RUNGS, len(self.places))
        rungs = [self.places[round((rung + 1) * len(self.places) / count) - 1] for rung in range(count)]
        self._try([Cell(place, place) for place in rungs], size)
        self.limits = limits_from(self.rounds[size].values(), self.base)
        for _ in range(_NEIGHBOURS):
            near = (cell for leader in self._ranked(size) for cell in self._around(leader))
            self._try([cell for cell in near if cell not in self.drawn][:1], size)
        self._try(self._ranked(size)[:_RACERS], 3 * size)
        return list(dict.fromkeys(cell for size in sorted(self.rounds)[::-1] for cell in self._ranked(size)))

    def _try(self, cells: Sequence[Cell], size: int) -> None:
        for cell in cells:
            if self.spent + size - self.drawn.get(cell, 0) <= self.budget:
                self.rounds.setdefault(size, {})[cell] = self.measure(cell, size)
                self.drawn[cell] = size

    def _ranked(self, size: int) -> list[Cell]:
        return sorted(self.rounds[size], key=lambda cell: held_to(self.rounds[size][cell], self.limits).rank)

    def _around(self, cell: Cell) -> list[Cell]:
        first, last, strength = cell
        near = [Cell(first - 1, last + 1, strength)] if self.averages else []
        at = self.strengths.index(strength)
        near += [Cell(first, last, other) for other in self.strengths[max(at - 1, 0) : at + 2]]
        near += [Cell(first + step, last + step, strength) for step in (-1, 1)]
        return [one for one in near if one.first in self.places and one.last in self.places]
