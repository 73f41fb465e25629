"""Where to look next: Thompson sampling from a Gaussian process, near the best trials so far.

This follows TuRBO (Eriksson et al. 2019), with ranks for scores (Salinas et al. 2020), and with guards as
constraints that are drawn from the same process (Eriksson and Poloczek 2021).
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from posthoc.search.space import CALLS, LENGTH, TIME, Axis, Space, Values
from posthoc.tasks.settings import Range

_POOL = 600
_PARENTS = 4
_AXES_CHANGED, _STEP = 3, 0.25
"""A new trial differs from its parent on about so many axes, each by about this share of its range."""
_OPENING_SPREAD = 0.15
_NEARLY_TRIED = 0.1
"""As a share of a range. A trial this near to an earlier one would tell little."""
_LENGTH_SCALE, _NOISE, _PRIOR_SPREAD = 1.0, 0.05, 0.75
"""The medians of the log-normal priors on the process's parameters, and the priors' spread."""
_FITTING_STEPS = 30


@dataclass(frozen=True)
class Observation:
    """A trial as the proposer sees it."""

    values: Values
    score: float
    """Lower is better."""
    excess: float
    """By how much its worst guard is exceeded; at most 0 if none is."""


class Proposer:
    """Seeded, so that a resumed sweep asks for the same candidates again."""

    def __init__(self, space: Space, seed: int = 0) -> None:
        self.space, self.random = space, np.random.default_rng(seed)
        self._free = [axis for axis in space.axes if axis.is_free]

    def opening(self) -> Iterator[Values]:
        """Known and usual settings; then for each choice of kinds, values ever further from the middles."""
        yield from self.space.known_good.values()
        usual = {
            axis.name: axis.nearest(self.space.usual[axis.name])
            for axis in self.space.axes
            if self.space.usual.get(axis.name) is not None
        }
        yield {axis.name: axis.value(0.5) for axis in self.space.axes} | usual
        # The usual length and stopping point are good guesses, which a run's own sampler often is not.
        weights = {name: usual[name] for name in (LENGTH, TIME) if name in usual}
        cost = {CALLS: usual[CALLS]} if CALLS in usual else {}
        kinds = {
            axis.name: axis.values
            for axis in self._free
            if isinstance(axis.values, tuple) and not axis.is_ordered
        }
        for turn in itertools.count(1):
            for choice in _varied(list(kinds.values())):
                places = self.random.normal(0.5, _OPENING_SPREAD * turn, len(self.space.axes))
                values = {
                    axis.name: axis.value(place + _shift(axis, cost))
                    for axis, place in zip(self.space.axes, places.tolist(), strict=True)
                }
                yield values | cost | (weights if turn == 1 else {}) | dict(zip(kinds, choice, strict=True))

    def propose(self, trials: Sequence[Observation], costs: Sequence[int | None]) -> list[Iterator[Values]]:
        """For each place in a batch, values from the most promising down. A cost pins the place's calls."""
        tried = self._encode([trial.values for trial in trials])
        posterior, draws = _fit(tried, trials), {}
        for cost in dict.fromkeys(costs):
            pool = self._pool(trials, cost)
            inputs = self._encode(pool)
            distances = np.linalg.norm(inputs[:, None] - tried, axis=2).min(1)
            draws[cost] = self._draws(pool, *posterior(inputs), distances < _NEARLY_TRIED)
        return [next(draws[cost]) for cost in costs]

    def _draws(
        self, pool: list[Values], mean: np.ndarray, covariance: np.ndarray, last: np.ndarray
    ) -> Iterator[Iterator[Values]]:
        """The pool, in the order of one draw from the process after another. Some always come `last`."""
        root = np.linalg.cholesky(covariance + 1e-6 * np.eye(len(pool)))
        while True:
            score, excess = (mean + root @ self.random.normal(size=mean.shape)).T
            yield map(pool.__getitem__, np.lexsort((score, np.maximum(excess, 0), last)))

    def _pool(self, trials: Sequence[Observation], cost: int | None) -> list[Values]:
        ranked = sorted(trials, key=lambda trial: trial.score)
        parents = [*ranked[: _PARENTS // 2], *[trial for trial in ranked if trial.excess <= 0][:_PARENTS]]
        if cost is None:
            return [self._near(parents[n % len(parents)].values) for n in range(_POOL)]
        parents = [*parents[:1], *[trial for trial in ranked if trial.values[CALLS] <= cost][:2]]
        return [self._near(parents[n % len(parents)].values, cost) for n in range(_POOL // 4)]

    def _near(self, parent: Values, cost: int | None = None) -> Values:
        values = dict(parent)
        changed = self.random.random(len(self._free)) < _AXES_CHANGED / len(self._free)
        changed[self.random.integers(len(changed))] = True
        for axis in itertools.compress(self._free, changed):
            if isinstance(axis.values, tuple) and (not axis.is_ordered or len(axis.values) < 5):
                values[axis.name] = axis.values[self.random.integers(len(axis.values))]
            else:
                values[axis.name] = axis.value(self.random.normal(axis.place(parent[axis.name]), _STEP))
        values |= {CALLS: cost} if cost else {}
        for axis in self._free:
            if shift := _shift(axis, values) - _shift(axis, parent):
                values[axis.name] = axis.value(axis.place(values[axis.name]) + shift)
        return values

    def _columns(self, axis: Axis, values: Values) -> list[float]:
        if isinstance(axis.values, tuple) and not axis.is_ordered:
            return [float(values[axis.name] == value) for value in axis.values]
        if not self.space.is_active(axis, values):
            return [0.5]
        return [axis.place(values[axis.name]) - _shift(axis, values)]

    def _encode(self, rows: Sequence[Values]) -> np.ndarray:
        return np.array([[x for axis in self._free for x in self._columns(axis, row)] for row in rows])


def _varied(lists: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Every combination, in an order in which all the lists change at once, as in a Latin square."""

    def diagonal(places: tuple[int, ...]) -> list[int]:
        return [(place - places[0]) % len(values) for place, values in zip(places, lists, strict=True)]

    ordered = sorted(itertools.product(*(range(len(values)) for values in lists)), key=diagonal)
    return [tuple(values[place] for place, values in zip(places, lists, strict=True)) for places in ordered]


def _shift(axis: Axis, values: Values) -> float:
    """How far the best place on `axis` is expected to lie, at the cost in `values`, from its usual one."""
    return axis.values.shift_at(values[CALLS]) if isinstance(axis.values, Range) and CALLS in values else 0.0


def _fit(
    inputs: np.ndarray, trials: Sequence[Observation]
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """From inputs to the means (N, 2) of the score and the excess, and the covariance that both have."""
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import Matern, WhiteKernel

    scores = _normal_ranks([trial.score for trial in trials])
    shape = Matern(np.full(inputs.shape[1], _LENGTH_SCALE), (1e-3, 1e3), nu=2.5)
    kernel = shape + WhiteKernel(_NOISE, (1e-6, 10))
    fitted = GaussianProcessRegressor(kernel, optimizer=_most_probable).fit(inputs, scores).kernel_

    excess = np.array([trial.excess for trial in trials])
    # Scaled but not centred, since its sign is what counts. Without guards it is far below 0.
    excess = np.clip(excess / (excess.std() + 1e-9), -10, 10)
    targets = np.stack([scores, excess], 1)
    process = GaussianProcessRegressor(fitted.k1, alpha=fitted.k2.noise_level, optimizer=None)
    process.fit(inputs, targets - targets.mean(0))

    def posterior(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, covariance = process.predict(points, return_cov=True)
        return mean + targets.mean(0), covariance[..., 0]

    return posterior


def _normal_ranks(scores: Sequence[float]) -> np.ndarray:
    """Ranks as quantiles of a normal distribution, so that a few terrible scores do not flatten the rest."""
    numbers = np.array(scores)
    shares = ((numbers[:, None] > numbers).sum(1) + (numbers[:, None] == numbers).sum(1) / 2) / len(numbers)
    return np.array([NormalDist().inv_cdf(share) for share in shares])


def _most_probable(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, float]:
    """The log parameters, under normal priors around `start`. A few dozen trials cannot fix them alone."""
    from scipy.optimize import minimize

    def with_prior(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(parameters)
        offset = (parameters - start) / _PRIOR_SPREAD
        return value + offset @ offset / 2, gradient + offset / _PRIOR_SPREAD

    found = minimize(with_prior, start, jac=True, bounds=bounds, options={"maxiter": _FITTING_STEPS})
    return found.x, found.fun
