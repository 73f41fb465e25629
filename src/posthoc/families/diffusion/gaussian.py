"""A denoiser that starts from the best one for Gaussian data, so that its network learns only the rest.

EDM's preconditioning takes data for white noise. Pictures are far from white, and a short run would spend
much of its time learning that. Here EDM's table 1 is applied to each frequency, with that one's own variance.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posthoc.devices import autocast
from posthoc.families.diffusion.denoiser import Denoiser

_LEAST_VARIANCE = 1e-5
"""About that of rounding pixels to 8 bits."""
_PRIOR_PICTURES = 16
"""A frequency's variance leans to its neighbours' with the weight of so many pictures."""


def _cosines(length: int) -> Tensor:
    """The orthonormal DCT-II, with a row for each frequency."""
    places = torch.arange(length, dtype=torch.float64)
    rows = torch.cos(math.pi / length * places[:, None] * (places + 0.5))
    return F.normalize(rows, dim=1).float()


class Gaussian(nn.Module):
    """The data as independent normal coefficients: a DCT of each principal axis of its colours.

    With `from_source`, a coefficient's mean follows that of a source of the same shape. A source of zeros
    stands for none.
    """

    down: Tensor
    across: Tensor
    colours: Tensor
    mean: Tensor
    variance: Tensor
    source_mean: Tensor
    source_slope: Tensor
    variance_given_source: Tensor
    is_measured: Tensor

    def __init__(self, shape: tuple[int, int, int], variance: float, from_source: bool) -> None:
        super().__init__()
        channels, height, width = shape
        self.from_source = from_source
        self.register_buffer("down", _cosines(height), persistent=False)
        self.register_buffer("across", _cosines(width), persistent=False)
        self.register_buffer("colours", torch.eye(channels))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.full(shape, variance))
        self.register_buffer("is_measured", torch.zeros(()))
        if from_source:
            self.register_buffer("source_mean", torch.zeros(shape))
            self.register_buffer("source_slope", torch.zeros(shape))
            self.register_buffer("variance_given_source", torch.full(shape, variance))

    def coefficients(self, x: Tensor) -> Tensor:
        """(N, C, H, W) to the same shape. The transform is orthonormal, so white noise stays white."""
        with autocast(x.device, "fp32"):
            return self.down @ _mixed(self.colours, x) @ self.across.T

    def picture(self, coefficients: Tensor) -> Tensor:
        with autocast(coefficients.device, "fp32"):
            return _mixed(self.colours.T, self.down.T @ coefficients @ self.across)

    def moments(self, source: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each coefficient's mean and variance."""
        if source is None or not self.from_source:
            return self.mean, self.variance
        is_given = source.abs().amax((1, 2, 3), keepdim=True) > 0
        shift = self.source_slope * (self.coefficients(source) - self.source_mean)
        return self.mean + is_given * shift, torch.where(is_given, self.variance_given_source, self.variance)

    @torch.no_grad()
    def measure(self, clean: Tensor, source: Tensor | None) -> None:
        """Take the moments of these pictures."""
        pixels = clean.transpose(0, 1).flatten(1).cpu().double()
        _, axes = torch.linalg.eigh(torch.atleast_2d(pixels.cov(correction=0)))
        self.colours.copy_(axes.T)
        coefficients = self.coefficients(clean)
        self.mean.copy_(coefficients.mean(0))
        centred = coefficients - self.mean
        self.variance.copy_(_steady_variance(centred))
        self.is_measured.fill_(1)
        if source is None or not self.from_source:
            return
        given = self.coefficients(source)
        self.source_mean.copy_(given.mean(0))
        given = given - self.source_mean
        self.source_slope.copy_((given * centred).mean(0) / (given.square().mean(0) + _LEAST_VARIANCE))
        self.variance_given_source.copy_(_steady_variance(centred - self.source_slope * given))


def _mixed(matrix: Tensor, x: Tensor) -> Tensor:
    """`matrix` applied to each pixel's channels."""
    return (matrix @ x.flatten(2)).reshape(x.shape)


def _steady_variance(centred: Tensor) -> Tensor:
    """Of each coefficient. From a few pictures alone, some would be far too small."""
    count = len(centred)
    own = centred.square().mean(0) + _LEAST_VARIANCE
    nearby = F.avg_pool2d(own.log(), 3, stride=1, padding=1, count_include_pad=False).exp()
    return (count * own + _PRIOR_PICTURES * nearby) / (count + _PRIOR_PICTURES)


class GaussianDenoiser(Denoiser):
    """Until `gaussian` has measured the data, it is EDM's denoiser."""

    def __init__(self, unet: nn.Module, gaussian: Gaussian, sigma_data: float, logvar_channels: int) -> None:
        super().__init__(unet, sigma_data, logvar_channels)
        self.gaussian = gaussian

    def precondition(
        self, x: Tensor, sigma: Tensor, source: Tensor | None
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        gaussian = self.gaussian
        mean, variance = gaussian.moments(source)
        c_in = (variance + sigma.square()).rsqrt()
        c_skip = variance * c_in.square()
        c_out = sigma * variance.sqrt() * c_in
        centred = gaussian.coefficients(x) - mean

        def to_data(output: Tensor) -> Tensor:
            return gaussian.picture(mean + c_skip * centred + c_out * gaussian.coefficients(output))

        return gaussian.picture(c_in * centred), to_data

    def whitened_error(
        self, difference: Tensor, sigma: Tensor, source: Tensor | None, power: float
    ) -> Tensor:
        """Each sample's mean squared `difference`, with each frequency divided by its variance to `power`.

        That is the variance which the Gaussian part leaves, so an untrained network scores 1.
        """
        _, variance = self.gaussian.moments(source)
        noise_variance = sigma.view(-1, 1, 1, 1).square()
        left = variance * noise_variance / (variance + noise_variance)
        weight = left**-power
        squares = self.gaussian.coefficients(difference).square()
        return (weight * squares).flatten(1).mean(1) / (weight * left).flatten(1).mean(1)
