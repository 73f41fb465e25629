"""Solvers of the probability flow ODE, dx/dsigma = (x - D(x, sigma)) / sigma (Karras et al. 2022, eq. 3).

Each takes a denoiser D, x at the first of `sigmas`, and returns x at the last.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from posthoc.methods.editing import Denoise
from posthoc.schema import Section
from posthoc.seeding import Noise

Churn = Callable[[Tensor, float, int], tuple[Tensor, float]]
"""Takes x and its noise level at the start of a numbered step, and returns both with more noise."""
Steps = Annotated[int, Field(gt=0, le=10_000)]
Solver = Callable[[Denoise, Tensor, Sequence[float], Churn], Tensor]


def _no_churn(x: Tensor, sigma: float, step: int) -> tuple[Tensor, float]:
    return x, sigma


def euler(denoise: Denoise, x: Tensor, sigmas: Sequence[float], churn: Churn = _no_churn) -> Tensor:
    """First order, with one call a step."""
    for step, (sigma, target) in enumerate(pairwise(sigmas)):
        x, sigma = churn(x, sigma, step)
        x = torch.lerp(denoise(x, sigma), x, target / sigma)
    return x


def heun(denoise: Denoise, x: Tensor, sigmas: Sequence[float], churn: Churn = _no_churn) -> Tensor:
    """Second order, with two calls a step and one for the step to 0 (Karras et al. 2022, algorithm 2)."""
    for step, (sigma, target) in enumerate(pairwise(sigmas)):
        x, sigma = churn(x, sigma, step)
        slope = (x - denoise(x, sigma)) / sigma
        if target > 0:
            trial = x + (target - sigma) * slope
            trial_slope = (trial - denoise(trial, target)) / target
            slope = (slope + trial_slope) / 2
        x = x + (target - sigma) * slope
    return x


def dpm_solver_2m(denoise: Denoise, x: Tensor, sigmas: Sequence[float], churn: Churn = _no_churn) -> Tensor:
    """DPM-Solver++(2M): second order, with one call a step (Lu et al. 2022, algorithm 2). No churn."""
    previous: Tensor | None = None
    for step, (sigma, target) in enumerate(pairwise(sigmas)):
        denoised = estimate = denoise(x, sigma)
        if previous is not None and target > 0:
            # Extrapolate the last two predictions to the middle of this step, in log sigma.
            length = math.log(sigma / target)
            previous_length = math.log(sigmas[step - 1] / sigma)
            estimate = denoised + (denoised - previous) * (length / (2 * previous_length))
        x = torch.lerp(estimate, x, target / sigma)
        previous = denoised
    return x


class SolverConfig(Section):
    """A subclass may have other `solvers`, or other `sigmas`."""

    solvers: ClassVar[Mapping[str, Solver]] = {"heun": heun, "euler": euler, "dpm++": dpm_solver_2m}
    solver: Literal["heun", "euler", "dpm++"] = "heun"
    steps: Steps = 32
    sigma_min: PositiveFloat = 0.002
    sigma_max: PositiveFloat = 80.0
    rho: PositiveFloat = 7.0
    churn: NonNegativeFloat = 0.0
    churn_min: NonNegativeFloat = 0.0
    churn_max: PositiveFloat | None = None
    churn_noise: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sigma_min >= self.sigma_max:
            raise ValueError(f"sigma_min ({self.sigma_min}) must be below sigma_max ({self.sigma_max}).")
        if self.churn and self.solver == "dpm++":
            raise ValueError("dpm++ takes no churn. Set churn to 0, or solver to heun or euler.")
        return self

    def sigmas(self) -> list[float]:
        """The noise level before each step, then 0 (Karras et al. 2022, eq. 5)."""
        high, low = self.sigma_max ** (1 / self.rho), self.sigma_min ** (1 / self.rho)
        shares = (step / max(self.steps - 1, 1) for step in range(self.steps))
        return [(high + share * (low - high)) ** self.rho for share in shares] + [0.0]

    def visited_sigmas(self) -> list[float]:
        """The noise level of each call of the denoiser, found by a dry run."""
        visited: list[float] = []

        def record(x: Tensor, sigma: float) -> Tensor:
            visited.append(sigma)
            return x

        solve(record, torch.zeros(1), self, Noise.of([0]))
        return visited


def _churn(config: SolverConfig, noise: Noise, x: Tensor, sigma: float, step: int) -> tuple[Tensor, float]:
    """Karras et al. 2022, algorithm 2, lines 4 to 6."""
    if not (config.churn and config.churn_min <= sigma <= (config.churn_max or math.inf)):
        return x, sigma
    gamma = min(config.churn / config.steps, math.sqrt(2) - 1)
    raised = sigma * (1 + gamma)
    spread = config.churn_noise * math.sqrt(raised**2 - sigma**2)
    return x + spread * noise.normal(f"churn{step}", *x.shape[1:]), raised


def solve(
    denoise: Denoise,
    start: Tensor,
    config: SolverConfig,
    noise: Noise | None = None,
) -> Tensor:
    """From unit noise `start` to data. `noise` feeds the churn."""
    churn = _no_churn if noise is None else partial(_churn, config, noise)
    sigmas = config.sigmas()
    return config.solvers[config.solver](denoise, start * sigmas[0], sigmas, churn)
