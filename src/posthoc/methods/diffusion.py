"""EDM2's loss and sampler (Karras et al. 2022 and 2024)."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from posthoc.schema import Section
from posthoc.seeding import Noise


def weighted_error(denoised: Tensor, clean: Tensor, sigma: Tensor, sigma_data: float) -> Tensor:
    """Each sample's mean squared error, scaled to be 1 at every noise level for an untrained network."""
    weight = (sigma.square() + sigma_data**2) / (sigma * sigma_data).square()
    return weight * (denoised - clean).square().flatten(1).mean(1)


def uncertainty_loss(error: Tensor, logvar: Tensor) -> Tensor:
    """Evens out the noise levels as they are learned at different speeds. It can be negative."""
    return error * (-logvar).exp() + logvar


class HeunConfig(Section):
    steps: PositiveInt = 32
    sigma_min: PositiveFloat = 0.002
    sigma_max: PositiveFloat = 80.0
    rho: PositiveFloat = 7.0
    churn: float = Field(0.0, ge=0)
    churn_min: float = Field(0.0, ge=0)
    churn_max: PositiveFloat | None = None
    churn_noise: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.sigma_min >= self.sigma_max:
            raise ValueError(f"sigma_min ({self.sigma_min}) must be below sigma_max ({self.sigma_max}).")
        return self

    def sigmas(self) -> list[float]:
        """The noise level before each step, then 0."""
        high, low = self.sigma_max ** (1 / self.rho), self.sigma_min ** (1 / self.rho)
        shares = (step / max(self.steps - 1, 1) for step in range(self.steps))
        return [(high + share * (low - high)) ** self.rho for share in shares] + [0.0]


def heun_sample(
    denoise: Callable[[Tensor, float], Tensor], start: Tensor, config: HeunConfig, noise: Noise | None = None
) -> Tensor:
    """Integrate from unit noise `start` to data in 2 * steps - 1 calls. `noise` feeds the churn."""
    sigmas = config.sigmas()
    x = start * sigmas[0]
    for step, (sigma, target) in enumerate(pairwise(sigmas)):
        if noise is not None and config.churn and config.churn_min <= sigma <= (config.churn_max or math.inf):
            raised = sigma * (1 + min(config.churn / config.steps, math.sqrt(2) - 1))
            spread = config.churn_noise * math.sqrt(raised**2 - sigma**2)
            x, sigma = x + spread * noise.normal(f"churn{step}", *x.shape[1:]), raised
        slope = (x - denoise(x, sigma)) / sigma
        if target > 0:
            trial = x + (target - sigma) * slope
            slope = (slope + (trial - denoise(trial, target)) / target) / 2
        x = x + (target - sigma) * slope
    return x
