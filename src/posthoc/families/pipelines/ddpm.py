"""Diffusion over numbered steps (Ho et al. 2020), as diffusers' pipelines are trained."""

from torch import Tensor

PREDICTIONS = ("epsilon", "v_prediction", "sample")


def noised(clean: Tensor, noise: Tensor, alpha_bar: Tensor, prediction: str) -> tuple[Tensor, Tensor]:
    """The network's input and target. `alpha_bar` (N,) is the share of the variance that is signal."""
    signal, spread = alpha_bar.sqrt().view(-1, 1, 1, 1), (1 - alpha_bar).sqrt().view(-1, 1, 1, 1)
    noisy = signal * clean + spread * noise
    if prediction == "v_prediction":
        return noisy, signal * noise - spread * clean
    return noisy, noise if prediction == "epsilon" else clean


def min_snr_weight(alpha_bar: Tensor, gamma: float, prediction: str) -> Tensor:
    """Weighs the error of the clean image by min(SNR, gamma) (Hang et al. 2023)."""
    snr = alpha_bar / (1 - alpha_bar)
    if prediction == "epsilon":
        return (gamma / snr).clamp(max=1)
    return snr.clamp(max=gamma) / (snr + 1 if prediction == "v_prediction" else 1)
