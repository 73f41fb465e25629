"""Scores built on all pairs of samples. The rows are shared out, so every rank must make each call."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.errors import PosthocError
from posthoc.metrics.estimate import Estimate

_BLOCK_ELEMENTS = 2**23
NEIGHBOURS = 3
COPY_RATIO = 1 / 3


def share_of(count: int) -> range:
    """This rank's part of `count` items. The parts in rank order are the items in order."""
    rank, world = distributed.rank(), distributed.world_size()
    return range(count * rank // world, count * (rank + 1) // world)


def _by_rows(rows: Tensor, columns: int, work: Callable[[Tensor], Tensor]) -> Tensor:
    mine = share_of(len(rows))
    blocks = rows[mine.start : mine.stop].split(max(1, _BLOCK_ELEMENTS // columns))
    return distributed.gather(torch.cat([work(block.double()) for block in blocks]))


def _kernel_sums(rows: Tensor, columns: Tensor) -> Tensor:
    scaled = columns.double().T / columns.shape[1]
    return _by_rows(rows, len(columns), lambda block: (block @ scaled).add_(1).pow_(3).sum(1))


def kernel_means(features: Tensor) -> Tensor:
    """Each sample's mean kernel with the others."""
    if len(features) < 2:
        raise PosthocError(f"KID needs at least 2 images on each side, and one has {len(features)}.")
    own = (features.double().square().mean(1) + 1) ** 3
    return (_kernel_sums(features, features) - own) / (len(features) - 1)


def kid_estimate(features: Tensor, real: Tensor, real_term: float | None = None) -> Estimate:
    """The unbiased squared MMD under the kernel (x'y / d + 1)^3 (Binkowski et al. 2018).

    All pairs count, which has the mean of the usual average over subsets and less noise.
    `real_term` is the mean of `kernel_means(real)`, if the caller has it.
    """
    real_term = float(kernel_means(real).mean()) if real_term is None else real_term
    within, between = kernel_means(features), _kernel_sums(features, real) / len(real)
    value = float(within.mean() - 2 * between.mean()) + real_term
    return Estimate(value, (2 * (within - between)).numpy() if len(features) > 2 else None)


def _nearest(rows: Tensor, columns: Tensor, place: int) -> Tensor:
    """Each row's distance to its `place`-th nearest column, counting from 1."""
    columns = columns.double()
    return _by_rows(
        rows, len(columns), lambda block: torch.cdist(block, columns).topk(place, largest=False).values[:, -1]
    )


def _covered(rows: Tensor, centres: Tensor) -> float:
    # A centre is its own nearest neighbour. The slack keeps equal distances equal under rounding.
    radii = _nearest(centres, centres, NEIGHBOURS + 1) + 1e-7 * float(centres.norm(dim=1).max())
    centres = centres.double()
    inside = _by_rows(
        rows, len(centres), lambda block: (torch.cdist(block, centres) <= radii).any(1).double()
    )
    return float(inside.mean())


def precision_recall(features: Tensor, real: Tensor) -> tuple[float, float]:
    """The share of samples on the real manifold, and the reverse (Kynkaanniemi et al. 2019, k = 3)."""
    if min(len(features), len(real)) <= NEIGHBOURS:
        raise PosthocError(f"precision and recall need more than {NEIGHBOURS} images on each side.")
    return _covered(features, real), _covered(real, features)


@dataclass(frozen=True)
class Copies:
    share: float
    """Samples nearer to a real image than a third of `real_median_distance`."""
    median_distance: float
    """From a sample to its nearest real image."""
    real_share: float
    """Real images that near to another: what `share` would be for new real data."""
    real_median_distance: float
    """From a real image to its nearest other."""


def find_copies(features: Tensor, real: Tensor) -> Copies:
    distances = _nearest(features, real, 1)
    among_real = _nearest(real[:2000], real, 2)
    limit = COPY_RATIO * among_real.median() + 1e-7 * float(real.norm(dim=1).max())
    return Copies(
        share=float((distances < limit).double().mean()),
        median_distance=float(distances.median()),
        real_share=float((among_real < limit).double().mean()),
        real_median_distance=float(among_real.median()),
    )
