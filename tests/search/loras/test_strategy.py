import numpy as np
import pytest
import torch

from posthoc.metrics.estimate import Estimate
from posthoc.scoring.outcome import Outcome
from posthoc.search.loras.measures import Seen, _following
from posthoc.search.loras.prompts import Shots
from posthoc.search.loras.strategy import Cell, LoraSearch, promising


def outcome(learned, fault, start):
    """Likeness grows without end, and from `start` on one measure is poor."""
    figures = {"following": 0.8, "variety": 0.8, "copies": 0.0}
    if learned >= start:
        figures[fault] = 0.5 if fault == "copies" else 0.2
    return Outcome(Estimate(-learned), figures={name: Estimate(value) for name, value in figures.items()})


def search(fault, start, budget=156, count=12):
    def measure(cell, _):
        return outcome(((cell.first + cell.last) / 2 + 1) * cell.strength, fault, start)

    strategy = LoraSearch(measure, range(count), budget, outcome(0, fault, 1))
    best = strategy.run()[0]
    assert strategy.spent <= budget
    return -measure(best, 0).value


@pytest.mark.parametrize("fault", ["following", "variety", "copies"])
def test_the_choice_has_nearly_the_best_likeness_that_keeps_each_measure(fault):
    assert 8.4 <= search(fault, start=9.5) < 9.5


@pytest.mark.parametrize("budget", [24, 60, 156, 1000])
def test_a_run_that_copies_from_its_first_checkpoint_is_weakened(budget):
    assert search("copies", start=0.9, budget=budget, count=4) < 0.9


def test_held_out_loss_prunes_only_its_worst_third():
    assert promising(6, [1, 2, 0, 3, 5, 4]) == [0, 1, 2, 3] and promising(3, []) == [0, 1, 2]
    tried = LoraSearch(lambda cell, _: outcome(cell.last, "copies", 9), [0, 1, 2, 3], 400, None).run()
    assert max(cell.last for cell in tried) == 3 and Cell(2, 3) in tried


@pytest.mark.parametrize("response", [0.0, 0.5, 1.0])
def test_following_is_the_share_of_the_bases_response_whatever_the_seeds_do(response):
    shots, generator = Shots(list("abcdefgh"), 0)(range(16)), torch.Generator().manual_seed(0)
    by_prompt, by_seed, subject = torch.randn(3, 8, 300, generator=generator)
    asked, seeds = ["abcdefgh".index(shot.prompt) for shot in shots], [shot.seed for shot in shots]

    def seen(values):
        return Seen(shots, values, values, None, True)

    base = seen(by_prompt[asked] + 2 * by_seed[seeds])
    adapted = seen(response * by_prompt[asked] + 2 * by_seed[seeds] + 3 * subject[0])
    np.testing.assert_allclose(_following(adapted, base).value, response, atol=1e-5)
    deaf = seen(torch.randn(16, 300, generator=generator))
    assert _following(adapted, deaf) is None
