"""Averages of LoRA adapters. (A, B) and (-A, -B) are the same adapter, so it is BA that is averaged."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

_EXACT_SVD = 512  # Beyond this size only the leading directions are computed.
_JITTER, _TINY = 1e-12, 1e-100

Columns = tuple["Tensor", float]
"""What spans the leading left singular vectors of a sum of products, and that sum's squared norm."""


class NearestFactors(NamedTuple):
    down: "Tensor"
    up: "Tensor"
    kept: float  # squared norms of the factored change, and of what its rank cut off
    lost: float


def leading_singular(matrix: "Tensor", rank: int) -> tuple["Tensor", "Tensor", "Tensor"]:
    """At least `rank` leading singular vectors and values, by subspace iteration if the matrix is large."""
    import torch

    if min(matrix.shape) <= max(_EXACT_SVD, 4 * rank):
        return torch.linalg.svd(matrix, full_matrices=False)
    basis = torch.randn(matrix.shape[1], 2 * rank + 16, generator=torch.Generator().manual_seed(0)).to(matrix)
    for _ in range(4):
        left = torch.linalg.qr(matrix @ basis).Q
        basis = matrix.T @ left
    u, s, vh = torch.linalg.svd(basis.T, full_matrices=False)
    return left @ u, s, vh


def average_products(
    downs: Sequence["Tensor"], ups: Sequence["Tensor"], coefficients: "Tensor", rank: int
) -> Iterator[NearestFactors]:
    """For each row of coefficients, the factors of rank `rank` nearest to the sum of c * B A."""
    import torch
    from torch.nn.functional import pad

    down = torch.cat([tensor.flatten(1) for tensor in downs]).double()
    up = torch.cat([tensor.flatten(1) for tensor in ups], 1).double()
    weights = coefficients.repeat_interleave(len(downs[0]), 1)
    is_thin = len(down) <= min(len(up), down.shape[1])
    find_columns = _columns_by_grams if is_thin else _columns_by_products
    for row, (columns, whole) in zip(weights, find_columns(down, up, weights, rank), strict=True):
        # The sum itself is projected, so an error in the columns costs only its square.
        basis = torch.linalg.qr(columns).Q
        projected = (basis.T @ up * row) @ down
        norms = projected.norm(dim=1)
        root, missing = norms.sqrt(), rank - len(norms)
        kept = float(norms.square().sum())
        new_down = projected / root.clamp(min=_TINY)[:, None]
        yield NearestFactors(
            pad(new_down, (0, 0, 0, missing)).reshape(rank, *downs[0].shape[1:]),
            pad(basis * root, (0, missing)).reshape(-1, rank, *ups[0].shape[2:]),
            kept,
            max(0.0, whole - kept),
        )


def _columns_by_products(down: "Tensor", up: "Tensor", weights: "Tensor", rank: int) -> Iterator[Columns]:
    for row in weights:
        change = (up * row) @ down
        yield leading_singular(change, rank)[0][:, :rank], float(change.square().sum())


def _columns_by_grams(down: "Tensor", up: "Tensor", weights: "Tensor", rank: int) -> Iterator[Columns]:
    """With L L' = A A', the thin B L has the left singular vectors of B A. No large matrix is factored."""
    import torch

    of_up, of_down = up.T @ up, down @ down.T
    # Checkpoints may share rows of A, which would leave no Cholesky factor.
    of_down.diagonal().mul_(1 + _JITTER).add_(_TINY)
    lower = torch.linalg.cholesky_ex(of_down).L
    for row in weights:
        mixed = row[:, None] * lower
        gram = mixed.T @ of_up @ mixed
        if len(gram) <= _EXACT_SVD:
            vectors = torch.linalg.eigh(gram).eigenvectors.flip(1)
        else:
            vectors = leading_singular(gram, rank)[0]
        yield up @ (mixed @ vectors[:, :rank]), float(gram.trace())


def through_middle(down: "Tensor", middle: "Tensor") -> "Tensor":
    """One factor in place of A and what lies between A and B: a diagonal, or a convolution."""
    import torch

    if middle.ndim <= 2 and middle.numel() == len(down):
        return down.double() * middle.double().view(-1, *[1] * (down.ndim - 1))
    return torch.einsum("ab...,bi->ai...", middle.double(), down.double().flatten(1))


def split_core(factors: NearestFactors, shape: Sequence[int]) -> tuple[NearestFactors, "Tensor"]:
    """The reverse of `through_middle`, for a middle of this shape. A convolution takes a second SVD."""
    import torch
    from torch.nn.functional import pad

    rank, inputs = factors.down.shape[:2]
    if len(shape) <= 2 and math.prod(shape) == rank:
        return factors, torch.ones(*shape, dtype=torch.float64)
    # B's columns are orthogonal, so weighting by their norms gives the error of the whole product.
    norms = factors.up.flatten(1).norm(dim=0).view(-1, *[1] * (factors.down.ndim - 1))
    weighted = (factors.down * norms).movedim(1, -1).reshape(-1, inputs)
    down = leading_singular(weighted, rank)[2][:rank]
    down = pad(down, (0, 0, 0, rank - len(down)))
    kept = float((weighted @ down.T).square().sum())
    lost = factors.lost + max(0.0, factors.kept - kept)
    return NearestFactors(down, factors.up, kept, lost), torch.einsum("ai...,bi->ab...", factors.down, down)
