"""EDM preconditioning (Karras et al. 2022, table 1) around any network."""

import torch
from torch import Tensor, nn

from posthoc.nets.magnitude import Fourier, MPLayer


class Denoiser(nn.Module):
    """Predicts clean data from noisy data, keeping `unet`'s input and target at unit variance.

    `unet` is called as `unet(x, noise_level, label)`, with `noise_level = ln(sigma) / 4`.
    """

    def __init__(self, unet: nn.Module, sigma_data: float = 0.5, logvar_channels: int = 128) -> None:
        super().__init__()
        self.sigma_data = sigma_data
        self.unet = unet
        self.logvar_fourier = Fourier(logvar_channels)
        self.logvar_linear = MPLayer(logvar_channels, 1)

    def forward(
        self, x: Tensor, sigma: Tensor, label: Tensor | None = None, *, with_logvar: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """x (N, C, H, W) and sigma (N,). `with_logvar` adds the learned log variance of the loss, (N,)."""
        noise_level = sigma.log().flatten() / 4
        sigma = sigma.reshape(-1, 1, 1, 1)
        variance = sigma.square() + self.sigma_data**2
        scale = variance.rsqrt()
        output = self.unet(x * scale, noise_level, label).float()
        denoised = torch.addcmul(x * (self.sigma_data**2 / variance), output, sigma * scale * self.sigma_data)
        if not with_logvar:
            return denoised
        with torch.autocast(x.device.type, enabled=False):
            return denoised, self.logvar_linear(self.logvar_fourier(noise_level)).flatten()
