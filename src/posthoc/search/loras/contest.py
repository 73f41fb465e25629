"""Which pair to show next, and who has won, as a function of the choices so far."""

import itertools
import random
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Choice = Literal["left", "right", "tie"]
_USUAL_LENGTH, _SHORTEST_FINAL = 12, 4
_POINTS_OF_LEFT = {"left": 1.0, "right": 0.0, "tie": 0.5}


class Pair(NamedTuple):
    left: int
    right: int
    place: int
    """Which of their pictures."""


@dataclass
class Contest:
    """Each meets each once. The two with the most points then meet until the choices are used up.

    A tie of points goes to the entrant that is listed first.
    """

    entrants: list[int]
    pictures: int
    seed: int
    choices: list[tuple[Pair, Choice]] = field(default_factory=list)

    def __post_init__(self) -> None:
        shuffler = random.Random(self.seed)
        self._meetings = list(itertools.combinations(self.entrants, 2))
        shuffler.shuffle(self._meetings)
        self.length = max(_USUAL_LENGTH, len(self._meetings) + _SHORTEST_FINAL)
        self._places = shuffler.sample(range(self.pictures), self.pictures)
        # Sides are swapped within each two questions, so that a habit of choosing one side favours nobody.
        self._swaps = [swap for _ in range(self.length) for swap in shuffler.sample((False, True), 2)]

    @property
    def is_settled(self) -> bool:
        return len(self.choices) == self.length

    @property
    def pair(self) -> Pair:
        number = len(self.choices)
        first, second = self._meetings[number] if number < len(self._meetings) else self._last_two()
        place = self._places[number % self.pictures]
        return Pair(second, first, place) if self._swaps[number] else Pair(first, second, place)

    def choose(self, choice: Choice) -> None:
        self.choices.append((self.pair, choice))

    def _last_two(self) -> list[int]:
        points = self._points(self.choices[: len(self._meetings)])
        return sorted(sorted(self.entrants, key=lambda one: -points[one])[:2], key=self.entrants.index)

    def final(self) -> dict[int, float]:
        """The points of the last two against each other, with the winner first."""
        two = self._last_two()
        points = self._points([(pair, choice) for pair, choice in self.choices if {*pair[:2]} == {*two}])
        return {one: points[one] for one in sorted(two, key=lambda one: -points[one])}

    def _points(self, choices: list[tuple[Pair, Choice]]) -> dict[int, float]:
        points = dict.fromkeys(self.entrants, 0.0)
        for pair, choice in choices:
            points[pair.left] += _POINTS_OF_LEFT[choice]
            points[pair.right] += 1 - _POINTS_OF_LEFT[choice]
        return points
