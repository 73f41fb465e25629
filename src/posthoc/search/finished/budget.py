"""How many noises and trials a sweep can afford."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from posthoc.methods.fitting.polish import LOOKS

USUAL_MINUTES = 6
_FEWEST_NOISES, _ENOUGH_NOISES, _MOST_NOISES = 2, 16, 96
_TRIALS = (24, 20, 16, 10, 6)
_FEWEST_JUDGED = 8
_FINALISTS = 9
"""Their cost, in multiples of the calls asked for: four at that cost, two at twice, one again."""


@dataclass(frozen=True)
class Costs:
    """Of one picture, in network calls."""

    calls: int
    teacher: int
    looking: float
    """Decoding it, and its features."""
    stock_schedulers: int


@dataclass(frozen=True)
class Sizes:
    searched: int
    """The noises on which levels are searched."""
    trials: int

    @property
    def fitted(self) -> int:
        """The noises that the best levels are fitted on."""
        return 2 * self.searched

    @property
    def screened(self) -> int:
        """The noises that rank the stock schedulers."""
        return max(_FEWEST_NOISES, self.searched // 4)

    @property
    def judged(self) -> int:
        return max(_FEWEST_JUDGED, 2 * self.searched)

    @property
    def stock_trials(self) -> int:
        return self.trials // 2

    @property
    def polishes(self) -> bool:
        """Fewer noises do not tell what pictures have in common from chance."""
        return self.fitted >= _ENOUGH_NOISES

    def cost(self, costs: Costs) -> float:
        picture = costs.calls + costs.looking
        teaching = (self.fitted + self.judged) * (costs.teacher + costs.looking)
        # A trial makes only the calls after the level that it moved, which is about half.
        fitting = self.searched * self.trials * (picture + costs.looking)
        fitting += self.fitted * (picture + self.polishes * LOOKS * costs.looking)
        stock = self.screened * (3 * costs.stock_schedulers + self.stock_trials) * picture
        return teaching + fitting + stock + self.judged * _FINALISTS * picture


def affordable(calls: float, costs: Costs) -> Sizes:
    """The largest sizes within so many calls, or else the smallest. Trials are given up along with noises."""
    ladder = [Sizes(noises, _TRIALS[0]) for noises in range(_MOST_NOISES, _ENOUGH_NOISES - 1, -4)]
    ladder += [
        Sizes(noises, trials) for noises, trials in zip((12, 8, 4, 3, _FEWEST_NOISES), _TRIALS, strict=True)
    ]
    return next((sizes for sizes in ladder if sizes.cost(costs) <= calls), ladder[-1])


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """What `work` takes when it has the device to itself. Other programs do not shrink a sweep on a CPU."""
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    began = clock()
    work()
    return (clock() - began) / (torch.get_num_threads() if device.type == "cpu" else 1)
