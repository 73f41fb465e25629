"""Any network as D(x, sigma, label, source), the estimate of clean data that samplers and guidance take."""

from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from posthoc.methods.magnitude import Fourier, MPLayer
from posthoc.methods.sizes import Width
from posthoc.schema import Section


class DenoiserConfig(Section):
    sigma_data: PositiveFloat = 0.5
    logvar_channels: Width = 128


def joined(x: Tensor, source: Tensor | None) -> Tensor:
    """The picture that x is to be made from enters as further channels (Saharia et al. 2021)."""
    return x if source is None else torch.cat([x, source], dim=1)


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
        with_logvar: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """x (N, C, H, W) and sigma (N,). `with_logvar` adds the learned log variance of the loss, (N,)."""
        sigma = sigma.reshape(-1, 1, 1, 1)
        denoised = self.denoise(x, sigma, label, source)
        if not with_logvar:
            return denoised
        with torch.autocast(x.device.type, enabled=False):
            return denoised, self.logvar_linear(self.logvar_fourier(self.noise_level(sigma))).flatten()

    @staticmethod
    def noise_level(sigma: Tensor) -> Tensor:
        return sigma.log().flatten() / 4

    def denoise(self, x: Tensor, sigma: Tensor, label: Tensor | None, source: Tensor | None) -> Tensor:
        """Here sigma is (N, 1, 1, 1)."""
        variance = sigma.square() + self.sigma_data**2
        c_in = variance.rsqrt()
        c_skip = self.sigma_data**2 / variance
        c_out = sigma * c_in * self.sigma_data
        output = self.unet(joined(c_in * x, source), self.noise_level(sigma), label).float()
        return torch.addcmul(c_skip * x, output, c_out)  # Eq. 7.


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
        raw: bool = False,
    ) -> Tensor:
        """x (N, C, H, W) and sigma (N,). `raw` gives the network's own prediction."""
        sigma = sigma.reshape(-1, 1, 1, 1)
        t = sigma / (1 + sigma)
        z = x / (1 + sigma)
        output: Tensor = self.unet(joined(z, source), t.flatten(), label).float()
        return output if raw or self.prediction == "x" else z - t * output
