"""The Frechet distance between Gaussians fitted to two sets of features, in float64."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.metrics.estimate import Estimate

_EPSILON = torch.finfo(torch.float64).eps


@dataclass(frozen=True, eq=False)
class Moments:
    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, features: Tensor) -> Self:
        mean, centred = _centre(features)
        return cls(mean, centred.T @ centred / (len(features) - 1))

    @cached_property
    def factor(self) -> Tensor:
        """R, of shape (features, rank), with R R' equal to the covariance."""
        lower, failed = torch.linalg.cholesky_ex(self.covariance)
        if not failed:
            return lower
        values, vectors = torch.linalg.eigh(self.covariance)
        kept = values > values[-1] * len(values) * _EPSILON
        kept[-1] = True
        return vectors[:, kept] * values[kept].clamp(min=0).sqrt()


def _centre(features: Tensor) -> tuple[Tensor, Tensor]:
    if len(features) < 2:
        raise PosthocError(f"a Frechet distance needs at least 2 images, and there are {len(features)}.")
    features = features.double()
    mean = features.mean(0)
    return mean, features - mean


def _above_rounding(eigenvalues: Tensor) -> Tensor:
    # An eigenvalue that should be 0 comes out near 1e-16, and its square root would add 1e-8.
    return eigenvalues.where(eigenvalues > eigenvalues[-1].abs() * 4 * _EPSILON, 0.0)


def frechet_distance(first: Moments, second: Moments) -> float:
    """|m1 - m2|^2 + tr(S1 + S2 - 2 (S1 S2)^(1/2)).

    With S2 = R R', the product S1 S2 has the eigenvalues of the symmetric R' S1 R.
    """
    eigenvalues = _above_rounding(torch.linalg.eigvalsh(second.factor.T @ first.covariance @ second.factor))
    spread = first.covariance.trace() + second.covariance.trace() - 2 * eigenvalues.sqrt().sum()
    return max(float((first.mean - second.mean).square().sum() + spread), 0.0)


def frechet_estimate(features: Tensor, reference: Moments) -> Estimate:
    """The distance with its jackknife noise, for the price of one eigendecomposition."""
    mean, centred = _centre(features)
    count, shift = len(features), mean - reference.mean
    eigenvalues, loadings = _spectrum(centred @ reference.factor)
    norms, root_trace = centred.square().sum(1), eigenvalues.sqrt().sum()
    value = shift @ shift + reference.covariance.trace()
    value += norms.sum() / (count - 1) - 2 * root_trace / math.sqrt(count - 1)
    if count < 3:
        return Estimate(max(float(value), 0.0))

    # Without sample i, the scatter matrix loses `weight` times that sample's outer product.
    weight = count / (count - 1)
    without = (shift - centred / (count - 1)).square().sum(1) - weight * norms / (count - 2)
    without -= 2 * _root_trace_change(eigenvalues, weight * loadings) / math.sqrt(count - 2)
    return Estimate(max(float(value), 0.0), ((count - 1) * (without.mean() - without)).numpy())


def _spectrum(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of rows' rows, and each row's squared length along each eigenvector."""
    few_rows = len(rows) < rows.shape[1]
    values, vectors = torch.linalg.eigh(rows @ rows.T if few_rows else rows.T @ rows)
    values = _above_rounding(values)
    return values, vectors.square() * values if few_rows else (rows @ vectors).square() * (values > 0)


def _root_trace_change(eigenvalues: Tensor, loadings: Tensor) -> Tensor:
    """tr (A - u u')^(1/2) - tr A^(1/2) for each row u, given its squares in A's eigenbasis.

    That is the integral over t > 0 of log(1 - u'(A + t)^-1 u) / (2 pi sqrt t). Over log t it
    is smooth and dies away at both ends, so unit steps of the trapezoid rule give about 7 digits.
    """
    nodes = eigenvalues[-1].clamp(min=1e-200) * torch.arange(-36, 36, dtype=torch.float64).exp()
    shares = loadings @ (eigenvalues[:, None] + nodes).reciprocal()
    return torch.log1p(-shares.clamp(max=1 - _EPSILON)) @ nodes.sqrt() / (2 * math.pi)
