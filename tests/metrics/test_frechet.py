import numpy as np
import pytest
import scipy.linalg
import torch

from posthoc.metrics.estimate import Estimate
from posthoc.metrics.frechet import Moments, frechet_distance, frechet_estimate


def cloud(count, width, scale=1.0):
    return torch.randn(count, width, dtype=torch.float64) * scale * torch.logspace(0, -1.5, width)


def distance(first, second):
    return frechet_distance(Moments.of(first), Moments.of(second))


def test_agrees_with_scipy_on_full_rank_input():
    first, second = cloud(500, 96) @ torch.randn(96, 96).double() + 0.2, cloud(700, 96)
    s1, s2 = np.cov(first.numpy().T), np.cov(second.numpy().T)
    shift = (first.mean(0) - second.mean(0)).numpy()
    truth = shift @ shift + np.trace(s1 + s2 - 2 * scipy.linalg.sqrtm(s1 @ s2).real)
    assert distance(first, second) == pytest.approx(truth, rel=1e-9)
    assert frechet_estimate(first, Moments.of(second)).value == pytest.approx(truth, rel=1e-9)


def test_fewer_images_than_features_agree_with_singular_values():
    first, second = cloud(20, 200), cloud(30, 200, 1.3)
    a, b = ((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (first, second))
    shift = first.mean(0) - second.mean(0)
    truth = float(
        shift @ shift + a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    )
    assert distance(first, second) == pytest.approx(truth, rel=1e-7)
    assert frechet_estimate(first, Moments.of(second)).value == pytest.approx(truth, rel=1e-7)


@pytest.mark.parametrize("features", [cloud(10, 40), torch.ones(10, 4), cloud(2, 3)])
def test_a_set_is_at_no_distance_from_itself(features):
    estimate = frechet_estimate(features, Moments.of(features))
    assert 0 <= estimate.value < 1e-9
    assert estimate.margin is None or np.isfinite(estimate.margin)


@pytest.mark.parametrize("count", [12, 60])
def test_the_jackknife_equals_leaving_out_each_sample(count):
    features, real = cloud(count, 24, 0.8) + 0.1, cloud(200, 24)
    without = np.array([distance(features[torch.arange(count) != i], real) for i in range(count)])
    influence = frechet_estimate(features, Moments.of(real)).influence
    np.testing.assert_allclose(influence, (count - 1) * (without.mean() - without), atol=1e-3)


@pytest.mark.parametrize("count", [30, 200])
def test_intervals_match_the_spread_over_seeds_and_pairing_narrows_them(count):
    real = Moments.of(cloud(2000, 48))
    draws = [cloud(count, 48) for _ in range(150)]
    scores = [frechet_estimate(0.7 * draw + 0.1, real) for draw in draws]
    gaps = [
        frechet_estimate(0.75 * draw + 0.1, real) - score for draw, score in zip(draws, scores, strict=True)
    ]
    for estimates in (scores, gaps):
        spread = 1.96 * np.std([estimate.value for estimate in estimates])
        assert 0.85 < np.mean([estimate.margin for estimate in estimates]) / spread < 1.4
    assert gaps[0].margin < scores[0].margin / 3


def test_scores_of_unequal_samples_cannot_be_compared():
    with pytest.raises(ValueError, match="differ in bias"):
        Estimate.mean_of([1, 2, 3]).beats(Estimate.mean_of([1, 2, 3, 4]))
