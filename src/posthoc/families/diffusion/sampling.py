"""The sampler's settings, and the guided prediction that each of its steps takes."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn

from posthoc.methods.fitting.stored import Fitted
from posthoc.methods.guidance import guide
from posthoc.methods.solvers import SolverConfig
from posthoc.schema import Extended, Location

_SHAPES_ARE_SETTLED = 0.25
"""Below this noise level, inner guidance would only harden edges."""


class DiffusionSettings(SolverConfig, Extended):
    added: ClassVar[tuple[str, ...]] = ("inner_guidance", "contrast", "fitted")
    guidance: NonNegativeFloat = 1.0
    guidance_interval: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """The noise levels between which guidance is on (Kynkaanniemi et al. 2024)."""
    inner_guidance: NonNegativeFloat | None = None
    """The weight of guidance by `model.inner_guide`, which costs no call. 1 is off."""
    vae: Location | None = None
    """Decodes a latent model's samples in place of `model.vae`."""
    contrast: float = Field(1.0, ge=0.5, le=2)
    """A factor on the result. Just above 1, it turns a background that is nearly black or white into that."""
    fitted: Fitted | None = None
    """A sampler from a sweep, in place of the solver. The other settings are those that it was fitted to."""

    @model_validator(mode="after")
    def _interval_ordered(self) -> Self:
        if self.guidance_interval and self.guidance_interval[0] >= self.guidance_interval[1]:
            raise ValueError("guidance_interval must run from the lower noise level to the higher.")
        return self

    def replace(self, **changes: Any) -> Self:
        """Whoever sets the solver, its steps or the guidance gets the solver, and not the fitted sampler."""
        if changes.keys() & {*SolverConfig.model_fields, "guidance", "guidance_interval"}:
            changes = {"fitted": None, **changes}
        return super().replace(**changes)

    @property
    def calls(self) -> int:
        if self.fitted:
            return self.fitted.calls
        return sum(1 if self.guidance_at(sigma) == 1 else 2 for sigma in self.visited_sigmas())

    def guidance_at(self, sigma: float) -> float:
        low, high = self.guidance_interval or (0, sigma)
        return self.guidance if low < sigma <= high else 1.0


@dataclass(frozen=True)
class Conditioned:
    """A denoiser with the labels and sources of one batch."""

    denoiser: nn.Module
    label: Tensor | None
    source: Tensor | None
    inner_guidance: float = 1.0

    def __call__(self, x: Tensor, sigma: float) -> Tensor:
        """The estimate of the clean data under `x`."""
        # len(x) would tie an exported program to one batch size.
        sigmas = x.new_full(x.shape[:1], sigma)
        # A user's own denoiser need not take what it has no use for.
        conditions = [self.label] if self.source is None else [self.label, self.source]
        if self.inner_guidance == 1 or sigma <= _SHAPES_ARE_SETTLED:
            return self.denoiser(x, sigmas, *conditions)
        return self.denoiser(x, sigmas, *conditions, inner_guidance=self.inner_guidance)


@dataclass(frozen=True)
class Predictions:
    """The model's prediction, and the weaker one that guidance steers away from."""

    main: Conditioned
    weaker: Conditioned

    def both(self, x: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
        """Two calls. One network under two labels makes them in one batch (Ho and Salimans 2022)."""
        main, weaker = self.main, self.weaker
        only_labels_differ = main.denoiser is weaker.denoiser and main.source is None
        if not only_labels_differ or main.label is None or weaker.label is None:
            return main(x, sigma), weaker(x, sigma)
        joined = replace(main, label=torch.cat([main.label, weaker.label]))
        outputs = joined(torch.cat([x, x]), sigma)
        count = x.shape[0]
        return outputs[:count], outputs[count:]

    def needed(self, x: Tensor, sigma: float, is_guided: bool) -> tuple[Tensor, Tensor | None]:
        """For a fitted sampler, which weighs the two itself."""
        return self.both(x, sigma) if is_guided else (self.main(x, sigma), None)

    def guided(self, x: Tensor, sigma: float, weight: float) -> Tensor:
        """weaker + weight (main - weaker). At weight 1 that is the main prediction, for one call."""
        if weight == 1:
            return guide(self.main(x, sigma))
        main, weaker = self.both(x, sigma)
        return guide(main, (1 - weight, weaker))
