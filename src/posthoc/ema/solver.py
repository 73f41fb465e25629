"""Coefficients that turn stored averages into another one, and the error to expect. Needs no weights.

The paper fits the profiles themselves, which is best if the weights at different times are unrelated.
Real weights drift like a random walk, under which two averages have the covariance K = integral of
G1 G2 dt, where G(t) is a profile's mass after t. The drift solver minimises the error under that K.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from posthoc.ema.profiles import (
    PLAIN,
    ExponentialProfile,
    InstantProfile,
    PowerProfile,
    Profile,
    UniformProfile,
    same,
)
from posthoc.errors import PosthocError

Average = tuple[float, Profile]  # when it ends, and how it weights the time before
SOLVERS = ("drift", "paper")
MIN_RIDGE = 1e-12  # Keeps thousands of nearly equal snapshots from making the system singular.
_PANEL_NODES = 8


def _power_covariance(rows: Sequence[Average], columns: Sequence[Average]) -> np.ndarray:
    def unpack(averages: Sequence[Average]) -> np.ndarray:
        # A plain checkpoint is the limit of a large exponent.
        return np.array([(end, getattr(profile, "exponent", 1e300) + 1) for end, profile in averages]).T

    (ends, powers), result = unpack(columns), np.empty((len(rows), len(columns)))
    for row, (end, power) in zip(result, unpack(rows).T, strict=True):
        a, b = np.minimum(end, ends), np.maximum(end, ends)
        k, m = np.where(end <= ends, power, powers), np.where(end <= ends, powers, power)
        row[:] = a * (k / (k + 1) - (a / b) ** m * (1 / (m + 1) - 1 / (k + m + 1)))
    return result


def _quadrature(averages: Sequence[Average]) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights, on panels that shrink toward each end time and toward zero."""
    breaks = {0.0}
    finest: dict[float, float] = {}
    for end, profile in averages:
        width = float(end)
        if isinstance(profile, UniformProfile):
            breaks.add(max(end - profile.window, 0.0))
        elif isinstance(profile, ExponentialProfile):
            breaks.add(min(profile.warm_until, end))
            width = min(profile.half_life, end * (profile.warmup or 1))
        elif isinstance(profile, PowerProfile):
            width = end / (profile.exponent + 1)
        finest[end] = min(width, finest.get(end, width))
    edges = np.array(sorted(breaks | set(finest)))
    cuts = [edges, edges[-1] * 0.5 ** np.arange(1, 40)]
    for end, width in finest.items():
        # Where other edges lie close together, they make the panels small enough already.
        distances = width * 2.0 ** np.arange(0, 7)
        after = np.searchsorted(edges, end - distances).clip(1)
        cuts.append((end - distances)[(edges[after] - edges[after - 1] > distances / 2) & (distances < end)])
    edges = np.unique(np.concatenate(cuts))
    nodes, weights = np.polynomial.legendre.leggauss(_PANEL_NODES)
    halves = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + halves * (nodes + 1)).ravel(), (halves * weights).ravel()


def covariance(rows: Sequence[Average], columns: Sequence[Average]) -> np.ndarray:
    """K for each pair, for a walk of unit variance per unit of time."""
    if all(isinstance(profile, PowerProfile | InstantProfile) for _, profile in [*rows, *columns]):
        return _power_covariance(rows, columns)
    nodes, weights = _quadrature([*rows, *columns])
    result = np.zeros((len(rows), len(columns)))
    for start in range(0, len(nodes), 1024):
        part = slice(start, start + 1024)
        left, right = (np.array([p.tail(nodes[part], end) for end, p in side]) for side in (rows, columns))
        result += (left * weights[part]) @ right.T
    return result


def profile_products(rows: Sequence[Average], columns: Sequence[Average]) -> np.ndarray:
    """The paper's inner products of power profiles."""
    if other := [profile for _, profile in [*rows, *columns] if not isinstance(profile, PowerProfile)]:
        raise PosthocError(
            f"the paper's solver knows only power profiles, not '{other[0]}'. Use --solver drift."
        )
    (s, g), (t, h) = (
        np.array([(end, profile.exponent) for end, profile in side if isinstance(profile, PowerProfile)]).T
        for side in (rows, columns)
    )
    s, g = s[:, None], g[:, None]
    later = np.maximum(s, t)
    return (g + 1) * (h + 1) * (np.minimum(s, t) / later) ** np.where(s < t, h, g) / ((g + h + 1) * later)


@dataclass
class DriftSystem:
    """The quadratic form of the error, with time scaled so that the targets end at 1."""

    sources: np.ndarray  # (sources, sources), with the ridge
    cross: np.ndarray  # (sources, targets)
    own: np.ndarray  # each target's variance
    baseline: np.ndarray  # each target's squared distance from the plain weights

    @classmethod
    def build(
        cls, sources: Sequence[Average], end: float, targets: Sequence[Profile], ridge: float | np.ndarray
    ) -> "DriftSystem":
        matrix = covariance(sources, sources)
        matrix /= end
        matrix[np.diag_indices_from(matrix)] += ridge
        pairs = np.array([covariance([(end, p)], [(end, p), (end, PLAIN)])[0] for p in targets]) / end
        cross = covariance(sources, [(end, profile) for profile in targets]) / end
        return cls(matrix, cross, pairs[:, 0], pairs[:, 0] - 2 * pairs[:, 1] + 1)

    def bordered(self) -> tuple[np.ndarray, np.ndarray]:
        """The normal equations, with a last row that makes the coefficients sum to 1."""
        matrix = np.pad(self.sources, (0, 1), constant_values=1)
        matrix[-1, -1] = 0
        return matrix, np.pad(self.cross, ((0, 1), (0, 0)), constant_values=1)

    def best(self) -> np.ndarray:
        return np.linalg.solve(*self.bordered())[:-1]

    def squared_errors(self, x: np.ndarray) -> np.ndarray:
        return np.maximum((x * (self.sources @ x - 2 * self.cross)).sum(0) + self.own, 0)


@dataclass(frozen=True)
class Solution:
    """`errors` are expected distances from the true average, in units of the plain weights' distance.

    An error is NaN for the plain weights themselves, unless they were stored.
    """

    coefficients: np.ndarray  # (targets, sources)
    errors: np.ndarray


def paper_coefficients(sources: Sequence[Average], targets: Sequence[Average]) -> np.ndarray:
    products = profile_products(sources, sources)
    products[np.diag_indices_from(products)] *= 1 + MIN_RIDGE
    x = np.linalg.solve(products, profile_products(sources, targets))
    return x / x.sum(0)


def solve(
    sources: Sequence[Average],
    end: float,
    targets: Sequence[Profile],
    *,
    ridge: float | np.ndarray = MIN_RIDGE,
    solver: str = "drift",
) -> Solution:
    """`ridge` is each source's rounding variance over the drift variance of the whole run."""
    if solver not in SOLVERS:
        raise PosthocError(f"'{solver}' is not a solver. Choose from: {', '.join(SOLVERS)}.")
    system = DriftSystem.build(sources, end, targets, ridge)
    x = system.best() if solver == "drift" else paper_coefficients(sources, [(end, p) for p in targets])
    undefined = np.array([profile == PLAIN for profile in targets])
    for row, (time, stored) in enumerate(sources):
        for column, profile in enumerate(targets if time == end else ()):
            if same(stored, profile):  # What was tracked is returned bit for bit.
                x[:, column] = np.arange(len(sources)) == row
                if undefined[column]:
                    undefined[column], system.baseline[column] = False, np.inf
    system.baseline[undefined] = np.nan
    return Solution(x.T, np.sqrt(system.squared_errors(x) / np.maximum(system.baseline, 1e-300)))
