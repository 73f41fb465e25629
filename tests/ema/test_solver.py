import numpy as np
import pytest
from scipy.integrate import quad

from posthoc import PosthocError
from posthoc.ema.profiles import PLAIN, ExponentialProfile, PowerProfile, UniformProfile
from posthoc.ema.solver import covariance, profile_products, solve

power = PowerProfile.from_std


def test_exponents_and_blend_have_the_published_values():
    for std, exponent in {0.05: 16.9721986, 0.10: 6.93720394, 0.15: 3.55786877, 0.25: 0.719823958}.items():
        assert power(std).exponent == pytest.approx(exponent, rel=1e-8)
        assert power(std).std == std
    assert 1 - power(0.05).blend(1000, 1) == pytest.approx(0.9821795063, abs=1e-10)


@pytest.mark.parametrize("std", [0, -0.1, 12**-0.5, 0.3, float("nan"), "0.1", True])
def test_an_impossible_std_is_refused_with_the_range(std):
    with pytest.raises(PosthocError, match=r"above 0 and below .*0\.2887"):
        power(std)


def test_drift_solver_gives_the_check_values():
    assert covariance([(0.5, power(0.05))], [(1, power(0.10))])[0, 0] == pytest.approx(0.47349320, abs=1e-8)
    sources = [(time, power(std)) for time in (0.25, 0.5, 0.75, 1) for std in (0.05, 0.10)]
    expected = [-0.000152, 0.000063, -0.002389, 0.000181, -0.004958, -0.032729, 0.364785, 0.675200]
    assert solve(sources, 1, [power(0.075)], ridge=0).coefficients[0] == pytest.approx(expected, abs=1e-6)


def test_paper_solver_gives_the_check_values():
    assert profile_products([(1000, power(0.05))], [(2000, power(0.10))]) == pytest.approx(2.336517136e-05)
    sources = [(time, power(std)) for time in (1000, 2000, 3000, 4000) for std in (0.05, 0.10)]
    expected = [0, -0.000001, 0.000131, -0.000788, 0.011582, -0.044665, 0.336424, 0.697317]
    solution = solve(sources, 4000, [power(0.075)], solver="paper")
    assert solution.coefficients[0] == pytest.approx(expected, abs=1e-6)


def test_covariances_of_all_profiles_agree_with_adaptive_integration():
    averages = [
        (400, PLAIN),
        (1000, power(0.004)),
        (700, power(0.27)),
        (900, ExponentialProfile(3)),
        (1000, ExponentialProfile(50, warmup=0.09)),
        (800, UniformProfile(130)),
    ]
    kinks = [400, 50 / 0.09, 670, 700, 800, 870, 900, 980]
    for (a, p), row in zip(averages, covariance(averages, averages), strict=True):
        for (b, q), value in zip(averages, row, strict=True):
            product = lambda t, a=a, b=b, p=p, q=q: p.tail(np.array(t), a) * q.tail(np.array(t), b)  # noqa: E731
            assert value == pytest.approx(quad(product, 0, 1000, points=kinks, epsabs=1e-9)[0], abs=1e-7)


@pytest.mark.parametrize("solver", ["drift", "paper"])
def test_2000_snapshots_of_four_lengths_give_a_stable_solve(solver):
    sources = [(time, power(std)) for time in range(1, 501) for std in (0.02, 0.05, 0.10, 0.2)]
    solution = solve(sources, 500, [power(0.075)], ridge=1e-7, solver=solver)
    assert solution.coefficients.sum() == pytest.approx(1)
    assert np.abs(solution.coefficients).sum() < 100
    assert solution.errors[0] < (0.002 if solver == "drift" else 0.05)
