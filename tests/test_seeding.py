import pytest
import torch
from scipy import stats

from posthoc.seeding import Noise


@pytest.mark.parametrize(
    ("draw", "law"), [("uniform", "uniform"), ("normal", "norm"), ("gumbel", "gumbel_r")]
)
def test_draws_follow_their_law(draw, law):
    values = getattr(Noise.of(range(300), 1), draw)("x", 301)
    assert stats.kstest(values.flatten(), law).pvalue > 0.001


def test_an_item_does_not_depend_on_its_batch():
    assert torch.equal(Noise.of([5], 1).normal("x", 7)[0], Noise.of([9, 5, 2], 1).normal("x", 7)[1])


def test_items_names_salts_and_forks_are_uncorrelated():
    noise = Noise.of([0, 1], 0)
    sources = [(noise, "x"), (noise, "y"), (Noise.of([0, 1], 1), "x"), (noise.fork("a"), "x")]
    draws = torch.cat([source.normal(name, 20_000) for source, name in sources])
    assert (draws.corrcoef() - torch.eye(8)).abs().max() < 0.03
