import numpy as np
import pytest
import torch

from posthoc.errors import PosthocError
from posthoc.metrics.fit import SourceFit, Thumbnails
from posthoc.metrics.metric import Answers, Samples
from posthoc.metrics.mmd import BANDWIDTH, SCALE

WIDTH, NOISE = 8, 0.6
SPREAD = WIDTH * (1 + NOISE**2)


def scored(sources, variety=1.0, follows=True, seed=0):
    """The real picture of a source is the source plus noise. The model has `variety` times that noise."""
    generator = torch.Generator().manual_seed(seed)
    given, others, truth = (torch.randn(sources, WIDTH, generator=generator) for _ in range(3))
    centres = (given if follows else others).repeat_interleave(2, 0)
    ours = centres + variety * NOISE * torch.randn(2 * sources, WIDTH, generator=generator)
    real = (given + NOISE * truth).repeat_interleave(2, 0)
    return SourceFit().estimate(Samples(ours, answers=(Answers(ours, real, SPREAD),)), None)


def expected(variety):
    def mean_kernel(variance):
        return (1 + 2 * variance / (BANDWIDTH * SPREAD)) ** (-WIDTH / 2)

    ours = (variety * NOISE) ** 2
    return SCALE * (1 + mean_kernel(2 * ours) - 2 * mean_kernel(ours + NOISE**2))


@pytest.mark.parametrize("variety", [0.0, 1.0, 1.5])
def test_the_score_is_that_of_the_closed_form_for_gaussians(variety):
    score = scored(20_000, variety)
    assert score.value == pytest.approx(expected(variety), abs=2 * score.margin)
    assert score.margin < 0.02 * score.value


def test_the_true_variety_beats_less_and_more():
    right = scored(20_000)
    assert all(right.beats(scored(20_000, variety)) for variety in (0.0, 0.7, 1.3))


def test_real_looking_pictures_of_another_source_lose():
    assert scored(100, follows=False).value > 2 * scored(100).value


def test_the_interval_holds_the_truth_95_times_in_100():
    scores = [scored(50, seed=seed) for seed in range(400)]
    assert 0.91 < np.mean([abs(score.value - expected(1.0)) < score.margin for score in scores]) < 0.98


def test_a_last_sample_without_its_partner_is_left_out():
    ours, real = torch.randn(7, WIDTH), torch.randn(7, WIDTH)
    odd, even = (Samples(ours[:n], answers=(Answers(ours[:n], real[:n], SPREAD),)) for n in (7, 6))
    assert SourceFit().estimate(odd, None).value == SourceFit().estimate(even, None).value


def test_samples_without_sources_are_refused():
    with pytest.raises(PosthocError, match="draws from a given picture"):
        SourceFit().estimate(Samples(torch.randn(8, WIDTH)), None)


@pytest.mark.parametrize(
    ("shape", "source", "size"),
    [
        ((1, 28, 28), (1, 7, 7), (1, 7, 7)),
        ((4, 32, 48), (3, 16, 16), (4, 16, 24)),
        ((3, 512, 512), (3, 512, 512), (3, 32, 32)),
        ((3, 16, 48, 48), (3, 12, 12), (3, 4, 12, 12)),
    ],
)
def test_thumbnails_are_small_and_keep_the_mean(shape, source, size):
    thumbnails, pictures = Thumbnails.of(shape, source), torch.randint(256, (2, *shape), dtype=torch.uint8)
    assert thumbnails.size == size
    torch.testing.assert_close(thumbnails(pictures).mean(1), (pictures / 255).flatten(1).mean(1))
