"""Averages of LoKr adapters, whose change of a weight is the Kronecker product of two factors.

Rearranged, the mean of the products is the sum of c vec(W1) vec(W2)^T. Its best part of rank 1 is kept.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from posthoc.ema.summing.lora import average_products, split_core, through_middle

if TYPE_CHECKING:
    from torch import Tensor

_ROUNDS = 4  # of fitting each factor to the other, where one is held to a low rank


def _product(stored: Sequence["Tensor"]) -> "Tensor":
    """A factor's values, from itself, from its `a` and `b`, or from those and a Tucker core."""
    if len(stored) == 1:
        return stored[0].double().flatten()
    if len(stored) == 2:
        return (stored[0].double() @ stored[1].double().flatten(1)).flatten()
    return (stored[0].double().T @ through_middle(stored[1], stored[2]).flatten(1)).flatten()


class Factor:
    """W1 or W2 of every checkpoint. `stored` has each checkpoint's tensors, as `_product` takes them."""

    def __init__(self, stored: Sequence[Sequence["Tensor"]]) -> None:
        import torch

        self._stored = stored
        self.is_whole = len(stored[0]) == 1
        self.values = torch.stack([_product(tensors) for tensors in stored])

    def nearest(self, coefficients: "Tensor") -> list["Tensor"]:
        """The tensors, in the stored form, that come nearest to this sum of the checkpoints' values."""
        if self.is_whole:
            return [(coefficients @ self.values).view(self._stored[0][0].shape)]
        ups, downs, *cores = zip(*self._stored, strict=True)
        rank = len(downs[0])
        if not cores:
            (factors,) = average_products(downs, ups, coefficients[None], rank)
            return [factors.up, factors.down]
        through = list(map(through_middle, downs, cores[0]))
        (factors,) = average_products(through, [up.T for up in ups], coefficients[None], rank)
        factors, core = split_core(factors, cores[0][0].shape)
        return [factors.up.T, factors.down, core]

    def fitted_to(self, other: "Factor", partner: "Tensor", coefficients: "Tensor") -> list["Tensor"]:
        """The best of its form, given the values of the `other` factor's `partner`."""
        overlaps = other.values @ partner / partner.square().sum()
        return self.nearest(coefficients * overlaps.nan_to_num(0))


def average_kronecker(
    first: Factor, second: Factor, coefficients: "Tensor", latest: int
) -> tuple[list["Tensor"], float, float]:
    """The tensors of both factors, and the squared norms of the mean change that they keep and lose."""
    import torch

    # In an orthonormal basis of the W1s, the leading direction is a problem of checkpoints by checkpoints.
    basis, inside = torch.linalg.qr(first.values.T)
    weighted = inside * coefficients
    squares, directions = torch.linalg.eigh(weighted @ (second.values @ second.values.T) @ weighted.T)
    left = basis @ directions[:, -1]
    # Only the product counts. The latest W1 lends its size and sign, so 16 bits hold both as well as before.
    size = float(first.values[latest].norm()) or 1.0
    left = left * (size if left @ first.values[latest] >= 0 else -size)
    first_tensors = first.nearest(torch.linalg.pinv(inside) @ (basis.T @ left))
    left = _product(first_tensors)
    second_tensors = second.fitted_to(first, left, coefficients)
    for _ in range(0 if first.is_whole and second.is_whole else _ROUNDS):
        first_tensors = first.fitted_to(second, _product(second_tensors), coefficients)
        left = _product(first_tensors)
        second_tensors = second.fitted_to(first, left, coefficients)
    right = _product(second_tensors)
    overlap = coefficients @ ((first.values @ left) * (second.values @ right))
    kept = float(2 * overlap - left.square().sum() * right.square().sum())
    return [*first_tensors, *second_tensors], kept, max(0.0, float(squares.sum()) - kept)
