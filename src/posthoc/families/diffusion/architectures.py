"""The networks that a denoising task can be built on, as `model.architecture` names them."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field
from torch import nn

from posthoc.families.diffusion.denoiser import DenoiserConfig
from posthoc.families.diffusion.dit import DiT, DiTConfig
from posthoc.families.diffusion.edm_unet import FAMILIES, EdmUNet
from posthoc.families.diffusion.unet import UNet, UNetConfig, UNetShape
from posthoc.methods.latents import LatentConfig
from posthoc.schema.choice import Choice


class NetworkConfig(LatentConfig, DenoiserConfig, Choice):
    """The `model:` section of a denoising task."""

    chosen_by: ClassVar[str] = "architecture"

    @classmethod
    def choices(cls) -> Mapping[str, type["NetworkConfig"]]:
        return ARCHITECTURES

    @abstractmethod
    def network(self, shape: tuple[int, int, int], label_dim: int, source_channels: int = 0) -> nn.Module:
        """Called as `network(x, noise_level, label)`, with the source's channels in x, to give `shape`."""


class Edm2Config(NetworkConfig, UNetConfig):
    """The default. A section that names another `architecture` is read by that one's class."""

    architecture: Literal["edm2"] = Field("edm2", exclude=True)

    def network(self, shape: tuple[int, int, int], label_dim: int, source_channels: int = 0) -> nn.Module:
        return UNet(self, shape, label_dim, source_channels)


class EdmConfig(NetworkConfig, UNetShape):
    architecture: Literal["ddpm++", "ncsn++", "adm"]

    def network(self, shape: tuple[int, int, int], label_dim: int, source_channels: int = 0) -> nn.Module:
        return EdmUNet(FAMILIES[self.architecture], self, shape, label_dim, source_channels)


class TransformerConfig(NetworkConfig, DiTConfig):
    architecture: Literal["dit"] = "dit"

    def network(self, shape: tuple[int, int, int], label_dim: int, source_channels: int = 0) -> nn.Module:
        return DiT(self, shape, label_dim, source_channels)


ARCHITECTURES: dict[str, type[NetworkConfig]] = {
    "edm2": Edm2Config,
    **dict.fromkeys(FAMILIES, EdmConfig),
    "dit": TransformerConfig,
}
"""Each class has a field `architecture` that takes its name."""
