"""The Frechet distance at 2,048 features, against SciPy's `sqrtm` form on the same moments."""

import argparse
import time

import numpy as np
import scipy.linalg
import torch

from posthoc.metrics.frechet import Moments, frechet_distance


def with_scipy(first, second):
    s1, s2, shift = first.covariance.numpy(), second.covariance.numpy(), (first.mean - second.mean).numpy()
    return shift @ shift + np.trace(s1 + s2 - 2 * scipy.linalg.sqrtm(s1 @ s2).real)


def with_posthoc(first, second):
    # A new object, so that the reference's factor is not reused from the last repeat.
    return frechet_distance(first, Moments(second.mean, second.covariance))


def network_like(width, shift):
    """Correlated, non-negative features whose variances fall over several decades."""
    mixing = torch.randn(width, width) * torch.logspace(0, -2, width)[:, None] / width**0.5
    return Moments.of((torch.randn(3 * width, width) @ mixing + shift).relu())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    pair = network_like(arguments.features, 0.0), network_like(arguments.features, 0.05)
    values, seconds = {}, {}
    for method in (with_scipy, with_posthoc) * arguments.repeats:
        began = time.perf_counter()
        values[method] = method(*pair)
        seconds[method] = min(seconds.get(method, np.inf), time.perf_counter() - began)
    for method, value in values.items():
        print(f"{method.__name__:14} {value:.12f}  {seconds[method]:.2f} s")
    print(
        f"relative difference {abs(values[with_posthoc] / values[with_scipy] - 1):.1e}, "
        f"{seconds[with_scipy] / seconds[with_posthoc]:.1f} times faster, {torch.get_num_threads()} threads"
    )


if __name__ == "__main__":
    main()
