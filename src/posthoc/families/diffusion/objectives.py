"""What a denoising network learns to predict, and by which loss."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from posthoc.families.diffusion.augmentation import AugmentConfig
from posthoc.families.diffusion.denoiser import Denoiser, DenoiserConfig, FlowDenoiser
from posthoc.families.diffusion.gaussian import Gaussian, GaussianDenoiser
from posthoc.methods.corruption import CorruptionConfig
from posthoc.schema import Extended
from posthoc.schema.choice import Choice
from posthoc.seeding import Noise

# Under x-prediction the loss divides by the time, but by no less than this (JiT, Li and He 2025).
_SMALLEST_TIME = 0.05


class Objective(Choice, Extended):
    """The `loss:` section of a denoising task."""

    chosen_by: ClassVar[str] = "objective"
    added: ClassVar[tuple[str, ...]] = ("source_dropout", "corruption", "augment")
    label_dropout: float = Field(0.0, ge=0, lt=1)
    """The share of samples trained without their label, which classifier-free guidance needs."""
    source_dropout: float = Field(0.0, ge=0, lt=1)
    """Likewise for the source. One draw decides both, so that guidance can leave out both."""
    corruption: CorruptionConfig | None = None
    """Of the source in training, so that the model bears another model's output (Ho et al. 2021)."""
    augment: AugmentConfig | None = None
    """Changes to the pictures that the network is told of, and that samples therefore lack."""

    @classmethod
    def choices(cls) -> Mapping[str, type["Objective"]]:
        return OBJECTIVES

    @abstractmethod
    def denoiser(self, network: nn.Module, config: DenoiserConfig) -> nn.Module:
        """`network` as D(x, sigma, label, source), the estimate of clean data that samplers take."""

    def denoiser_for(
        self, network: nn.Module, config: DenoiserConfig, shape: tuple[int, int, int], source_channels: int
    ) -> nn.Module:
        """`denoiser`, for data of this shape."""
        return self.denoiser(network, config)

    @abstractmethod
    def losses(
        self,
        denoiser: nn.Module,
        clean: Tensor,
        label: Tensor | None,
        noise: Noise,
        source: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """For each sample, the loss to train on, and an error that is comparable between candidates."""

    def gradient_scale(self, elements: int) -> float:
        """The loss's factor in the gradient, for samples of so many elements. The logged loss lacks it."""
        return 1.0

    @property
    def sigma_scale(self) -> float:
        """The factor on the noise levels that a sweep tries."""
        return 1.0


class EdmObjective(Objective):
    """Karras et al. 2022, with the learned uncertainty of Karras et al. 2024."""

    added: ClassVar[tuple[str, ...]] = (*Objective.added, "preconditioning", "whitening")
    objective: Literal["edm"] = Field("edm", exclude=True)
    log_sigma_mean: float = -0.4
    log_sigma_std: PositiveFloat = 1.0
    preconditioning: Literal["edm", "gaussian"] = "edm"
    """`gaussian` measures the data's mean and spectrum, and leaves the network only the rest to learn."""
    whitening: float = Field(0.0, ge=0, le=1)
    """With `gaussian`: 0 weighs all frequencies' errors alike, and 1 each by its inverse variance."""

    def denoiser(self, network: nn.Module, config: DenoiserConfig) -> nn.Module:
        return Denoiser(network, config.sigma_data, config.logvar_channels)

    def denoiser_for(
        self, network: nn.Module, config: DenoiserConfig, shape: tuple[int, int, int], source_channels: int
    ) -> nn.Module:
        if self.preconditioning == "edm":
            return self.denoiser(network, config)
        gaussian = Gaussian(shape, config.sigma_data**2, from_source=source_channels == shape[0])
        return GaussianDenoiser(network, gaussian, config.sigma_data, config.logvar_channels)

    def losses(
        self,
        denoiser: nn.Module,
        clean: Tensor,
        label: Tensor | None,
        noise: Noise,
        source: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(denoiser, Denoiser)
        sigma = (noise.normal("sigma") * self.log_sigma_std + self.log_sigma_mean).exp()
        noisy = torch.addcmul(clean, noise.normal("noise", *clean.shape[1:]), sigma.view(-1, 1, 1, 1))
        denoised, guide_error, logvar = denoiser(noisy, sigma, label, source, for_loss=True)
        error = weighted_error(denoised, clean, sigma, denoiser.sigma_data)
        trained_on = error
        if isinstance(denoiser, GaussianDenoiser):
            trained_on = denoiser.whitened_error(denoised - clean, sigma, source, self.whitening)
        return uncertainty_loss(trained_on, logvar) + guide_error, error

    def gradient_scale(self, elements: int) -> float:
        # The paper sums over a sample's elements.
        return elements


class FlowObjective(Objective):
    """Flow matching on straight paths (Lipman et al. 2023), at logit-normal times (Esser et al. 2024)."""

    objective: Literal["flow"] = "flow"
    prediction: Literal["v", "x"] = "v"
    logit_mean: float = Field(0.0, ge=-10, le=10)
    logit_std: float = Field(1.0, gt=0, le=5)
    shift: float = Field(1.0, ge=0.01, le=100)
    """Moves each time t to shift t / (1 + (shift - 1) t), towards the noise that large images need."""

    def denoiser(self, network: nn.Module, config: DenoiserConfig) -> nn.Module:
        return FlowDenoiser(network, self.prediction)

    def losses(
        self,
        denoiser: nn.Module,
        clean: Tensor,
        label: Tensor | None,
        noise: Noise,
        source: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        # The logit of t is ln(sigma), and the shift adds its own logarithm to that.
        logit = noise.normal("sigma") * self.logit_std + self.logit_mean + math.log(self.shift)
        logit, unit_noise = logit.view(-1, 1, 1, 1), noise.normal("noise", *clean.shape[1:])
        sigma = logit.exp()
        noisy = torch.addcmul(clean, unit_noise, sigma)
        output, guide_error, _ = denoiser(noisy, sigma.flatten(), label, source, for_loss=True)
        if self.prediction == "v":
            velocity_error = output - (unit_noise - clean)
        else:
            velocity_error = (clean - output) / logit.sigmoid().clamp(min=_SMALLEST_TIME)
        error = velocity_error.square().flatten(1).mean(1)
        return error + guide_error, error

    @property
    def sigma_scale(self) -> float:
        return self.shift


OBJECTIVES: dict[str, type[Objective]] = {"edm": EdmObjective, "flow": FlowObjective}


def weighted_error(denoised: Tensor, clean: Tensor, sigma: Tensor, sigma_data: float) -> Tensor:
    """Each sample's mean squared error, scaled to be 1 at every noise level for an untrained network."""
    # lambda(sigma) = 1 / c_out^2 (Karras et al. 2022, eq. 8).
    weight = (sigma.square() + sigma_data**2) / (sigma * sigma_data).square()
    return weight * (denoised - clean).square().flatten(1).mean(1)


def uncertainty_loss(error: Tensor, logvar: Tensor) -> Tensor:
    """Evens out noise levels that are learned at different speeds (Karras et al. 2024, eq. 21)."""
    return error * (-logvar).exp() + logvar
