import numpy as np
import pytest

from posthoc.metrics.estimate import Estimate
from posthoc.scoring.outcome import Outcome
from posthoc.search.runs.yardstick import held_to, held_to_both_judges


def outcome(seed, score=40.0, agreement=0.86, detail=0.95, second_judge=45.0):
    noise = np.random.default_rng(seed).normal(size=1000)
    figures = {"agreement": (agreement, 0.35), "detail": (detail, 0.3), "second_judge": (second_judge, 20)}
    estimates = {name: Estimate(value, spread * noise) for name, (value, spread) in figures.items()}
    return Outcome(Estimate(score, 20 * noise), figures=estimates)


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({"score": 30, "agreement": 0.85, "detail": 0.88, "second_judge": 46}, []),
        ({"score": 30, "agreement": 0.77}, ["yardstick_agreement"]),
        ({"score": 30, "detail": 0.7}, ["yardstick_detail"]),
        ({"score": 30, "detail": 1.2}, []),
        ({"score": 30, "detail": 1.45}, ["yardstick_grain"]),
        ({"score": 30, "second_judge": 55}, ["yardstick_second_judge"]),
        ({"score": 80, "second_judge": 70}, []),
    ],
)
def test_a_better_score_may_not_cost_anything_beyond_the_noise(changes, failed):
    assert held_to(outcome(0), outcome(1, **changes), sign=1).failed == failed


@pytest.mark.parametrize(
    ("score", "second_judge", "failed"), [(39.5, 60, ["yardstick_second_judge"]), (25, 50, []), (60, 70, [])]
)
def test_a_tie_with_a_baseline_may_not_be_far_behind_by_the_second_judge(score, second_judge, failed):
    ours = outcome(1, score=score, second_judge=second_judge)
    assert held_to_both_judges(outcome(0), ours, sign=1).failed == failed
