"""Scores built on all pairs of samples. The rows are shared out, so every rank must make each call.

Pairs are compared in float32 on the device that holds the real features. What is kept of them is summed,
or measured again, in float64 on the CPU.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.devices import widest_float
from posthoc.errors import PosthocError
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.precision import computing_in

BLOCK_ELEMENTS = 2**22
"""Pairs at once on a CPU. Other devices need more to be kept busy."""
NEIGHBOURS = 3
_SPARE_NEIGHBOURS = 4
"""Candidates beyond those wanted, in case float32 put near ties in the wrong order."""


def by_rows(work: Callable[..., Tensor], columns: Tensor, *rows: Tensor) -> Tensor:
    """`work` on blocks of rows, each brought to the device of `columns`. In float64, on the CPU."""
    mine = distributed.share_of(len(rows[0]))
    size = max(1, BLOCK_ELEMENTS * (1 if columns.is_cpu else 8) // len(columns))
    blocks = zip(*(part[mine.start : mine.stop].to(columns).split(size) for part in rows), strict=True)
    with computing_in("fp32", columns.device):
        results = torch.cat([work(*block) for block in blocks])
    return distributed.gather(results.cpu().double())


def squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    distances = torch.addmm(columns.square().sum(1), rows, columns.T, alpha=-2)
    return distances.add_(rows.square().sum(1, keepdim=True))


def _kernel_sums(rows: Tensor, columns: Tensor) -> Tensor:
    """Of the cubic kernel less its constant 1, which cancels in KID and would cost digits."""
    scaled = columns.T / columns.shape[1]

    def work(block: Tensor) -> Tensor:
        dots = block @ scaled
        return (dots + 3).mul_(dots).add_(3).mul_(dots).sum(1, dtype=widest_float(columns.device))

    return by_rows(work, columns, rows)


def kernel_means(features: Tensor) -> Tensor:
    """Each sample's mean kernel with the others."""
    own = (features.cpu().double().square().mean(1) + 1) ** 3 - 1
    return (_kernel_sums(features, features) - own) / (len(features) - 1)


def kid_estimate(features: Tensor, real: Tensor, real_term: float | None = None) -> Estimate:
    """The unbiased squared MMD under the kernel (x'y / d + 1)^3 (Binkowski et al. 2018).

    All pairs count, which has the mean of the usual average over subsets and less noise.
    `real_term` is the mean of `kernel_means(real)`, if the caller has it.
    """
    real_term = float(kernel_means(real).mean()) if real_term is None else real_term
    within, between = kernel_means(features.to(real)), _kernel_sums(features, real) / len(real)
    value = float(within.mean() - 2 * between.mean()) + real_term
    return Estimate(value, (2 * (within - between)).numpy() if len(features) > 2 else None)


class _Neighbours:
    """Finds the nearest of `points` on their device."""

    def __init__(self, points: Tensor) -> None:
        self.points = points.cpu()
        self.slack = 1e-7 * float(self.points.norm(dim=1).max())
        """Keeps equal distances equal under rounding."""
        # Distances from dot products keep more digits about the mean.
        self._mean = self.points.mean(0)
        self._centred = points - self._mean.to(points)
        self._norms = self._centred.square().sum(1)

    def distances(self, rows: Tensor, place: int, radii: Tensor | None = None) -> Tensor:
        """Each row's distance to its `place`-th nearest point, counting from 1, or to the points' balls."""
        rows = rows.cpu()
        radii = torch.zeros(len(self.points), dtype=torch.float64) if radii is None else radii
        offsets = self._norms - radii.square().to(self._norms.dtype).to(self._norms.device)
        count = min(place + _SPARE_NEIGHBOURS, len(self.points))

        def candidates(block: Tensor) -> Tensor:
            return torch.addmm(offsets, block, self._centred.T, alpha=-2).topk(count, largest=False).indices

        found = by_rows(candidates, self._centred, rows - self._mean).long()
        exact = [(rows.double() - self.points[column]).norm(dim=1) - radii[column] for column in found.T]
        return torch.stack(exact, 1).kthvalue(place).values


def _covered(rows: Tensor, centres: Tensor) -> float:
    neighbours = _Neighbours(centres)
    # A centre is its own nearest neighbour.
    radii = neighbours.distances(centres, NEIGHBOURS + 1) + neighbours.slack
    return float((neighbours.distances(rows, 1, radii) <= 0).double().mean())


def precision_recall(features: Tensor, real: Tensor) -> tuple[float, float]:
    """The share of samples on the real manifold, and the reverse (Kynkaanniemi et al. 2019, k = 3)."""
    if min(len(features), len(real)) <= NEIGHBOURS:
        raise PosthocError(f"precision and recall need more than {NEIGHBOURS} images on each side.")
    return _covered(features, real), _covered(real, features.to(real))
