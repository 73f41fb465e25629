"""Any network as D(x, sigma, label, source), the estimate of clean data that samplers and guidance take."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from posthoc.methods.guidance import guide
from posthoc.methods.magnitude import Fourier, MPLayer
from posthoc.methods.sizes import Width
from posthoc.schema import Section


class DenoiserConfig(Section):
    sigma_data: PositiveFloat = 0.5
    logvar_channels: Width = 128


class Denoised(NamedTuple):
    """What a denoiser gives its loss."""

    value: Tensor
    """Denoised data, or a flow's own prediction."""
    guide_error: Tensor | float
    """For each sample, how far the inner guide's prediction is from the network's. 0 without one."""
    logvar: Tensor | None = None
    """EDM2's learned log variance of the loss, (N,)."""


def joined(x: Tensor, source: Tensor | None) -> Tensor:
    """The picture that x is to be made from enters as further channels (Saharia et al. 2021)."""
    return x if source is None else torch.cat([x, source], dim=1)


def steered(output: Tensor | tuple[Tensor, Tensor], inner_guidance: float) -> Tensor:
    """A network's output in float32, steered away from its inner guide's."""
    if isinstance(output, Tensor):
        return output.float()
    main, weaker = output
    return guide(main, (1 - inner_guidance, weaker))


def guide_error(output: Tensor | tuple[Tensor, Tensor]) -> Tensor | float:
    """The inner guide learns to give the network's output, which is a steadier target than the data."""
    if isinstance(output, Tensor):
        return 0.0
    main, weaker = output
    return (weaker.float() - main.detach()).square().flatten(1).mean(1)


class Denoiser(nn.Module):
    """EDM's preconditioning (Karras et al. 2022, table 1) keeps `unet`'s input and target at unit variance.

    `unet` is called as `unet(x, noise_level, label)`, with `noise_level = ln(sigma) / 4`.
    """

    def __init__(self, unet: nn.Module, sigma_data: float = 0.5, logvar_channels: int = 128) -> None:
        super().__init__()
        self.sigma_data = sigma_data
        self.unet = unet
        self.logvar_fourier = Fourier(logvar_channels)
        self.logvar_linear = MPLayer(logvar_channels, 1)

    def forward(
        self,
        x: Tensor,
        sigma: Tensor,
        label: Tensor | None = None,
        source: Tensor | None = None,
        *,
        inner_guidance: float = 1.0,
        for_loss: bool = False,
    ) -> Tensor | Denoised:
        """x (N, C, H, W) and sigma (N,)."""
        c_noise = sigma.log().flatten() / 4
        scaled, to_data = self.precondition(x, sigma.reshape(-1, 1, 1, 1), source)
        output = self.unet(joined(scaled, source), c_noise, label)
        denoised = to_data(steered(output, inner_guidance))
        if not for_loss:
            return denoised
        with torch.autocast(x.device.type, enabled=False):
            logvar = self.logvar_linear(self.logvar_fourier(c_noise)).flatten()
        return Denoised(denoised, guide_error(output), logvar)

    def precondition(
        self, x: Tensor, sigma: Tensor, source: Tensor | None
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The network's input, and the function from its output to denoised data."""
        variance = sigma.square() + self.sigma_data**2
        c_in = variance.rsqrt()
        c_skip = self.sigma_data**2 / variance
        c_out = sigma * c_in * self.sigma_data
        return c_in * x, lambda output: torch.addcmul(c_skip * x, output, c_out)  # Eq. 7.


class FlowDenoiser(nn.Module):
    """A flow's z = (1 - t) x + t e is x + sigma e, scaled by 1 - t, for sigma = t / (1 - t).

    `unet` is called as `unet(z, t, label)`, and predicts the velocity v = e - x, or x.
    """

    def __init__(self, unet: nn.Module, prediction: Literal["v", "x"] = "v") -> None:
        super().__init__()
        self.prediction = prediction
        self.unet = unet

    def forward(
        self,
        x: Tensor,
        sigma: Tensor,
        label: Tensor | None = None,
        source: Tensor | None = None,
        *,
        inner_guidance: float = 1.0,
        for_loss: bool = False,
    ) -> Tensor | Denoised:
        """x (N, C, H, W) and sigma (N,)."""
        sigma = sigma.reshape(-1, 1, 1, 1)
        t = sigma / (1 + sigma)
        z = x / (1 + sigma)
        output = self.unet(joined(z, source), t.flatten(), label)
        prediction = steered(output, inner_guidance)
        if for_loss:
            return Denoised(prediction, guide_error(output))
        return prediction if self.prediction == "x" else z - t * prediction
