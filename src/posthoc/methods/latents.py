"""A VAE's latent space, normalised as EDM2 does: each channel to mean 0 and a set deviation."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from pydantic import PositiveFloat, model_validator
from torch import Tensor, nn

from posthoc.data.sources import Data
from posthoc.data.types import Dataset, DataSpec
from posthoc.data.vae import Vae
from posthoc.devices import autocast
from posthoc.errors import PosthocError, warn
from posthoc.methods.pixels import to_pixels
from posthoc.schema import Location, Section
from posthoc.seeding import Noise

EDM2_VAE = "stabilityai/sd-vae-ft-mse"
EDM2_MEAN, EDM2_STD = (5.81, 3.25, 0.12, -2.15), (4.17, 4.62, 3.71, 3.28)
_MEASURED_ITEMS = 1024
_DECODED_AT_ONCE = 8
_SAME_SCALE = 0.05
"""Statistics that were measured on parts of one data set differ by less than this share."""


def draw_latents(posterior: Tensor, noise: Noise) -> Tensor:
    """One sample of each (N, 2C, H, W) posterior: means, then standard deviations."""
    mean, std = posterior.chunk(2, dim=1)
    return torch.addcmul(mean, std, noise.normal("posterior", *mean.shape[1:]))


def _factor(vae: Vae) -> int:
    return int(2 ** (len(vae.model.config.block_out_channels) - 1))


def latent_shape(vae: Vae, spec: DataSpec) -> tuple[int, int, int]:
    config, factor = vae.model.config, _factor(vae)
    if spec.channels not in (1, config.in_channels):
        raise PosthocError(f"the VAE takes {config.in_channels} channels, and the data has {spec.channels}.")
    if spec.height % factor or spec.width % factor:
        raise PosthocError(
            f"the VAE needs sides divisible by {factor}, and the data is {spec.height}x{spec.width}. "
            "Change data.resolution."
        )
    return config.latent_channels, spec.height // factor, spec.width // factor


def encode_pictures(vae: Vae, images: Tensor) -> Tensor:
    """The likeliest unscaled latents of uint8 images."""
    with autocast(images.device, "fp32"):
        posteriors = [vae.encode(part)["latent"] for part in images.split(_DECODED_AT_ONCE)]
    return torch.cat(posteriors).chunk(2, dim=1)[0]


def decode_latents(vae: Vae, latents: Tensor, grey: bool = False) -> Tensor:
    """uint8 images from unscaled latents."""
    latents = latents.to(vae.model.dtype)
    # Splitting would tie an exported program to one batch size.
    parts = [latents] if torch.compiler.is_exporting() else latents.split(_DECODED_AT_ONCE)
    # Stable Diffusion's VAE overflows in float16, and it runs only once a picture.
    with autocast(latents.device, "fp32"):
        images = torch.cat([vae.model.decode(part).sample.float() for part in parts])
    images = images.mean(1, keepdim=True) if grey else images
    return to_pixels((images - vae.black) * (2 / (1 - vae.black)) - 1)


class LatentConfig(Section):
    vae: Location | None = None
    """A diffusers `AutoencoderKL` to train in the latent space of."""
    latent_mean: tuple[float, ...] | None = None
    latent_std: tuple[PositiveFloat, ...] | None = None
    """Of each channel. By default EDM2's figures for its VAE, and measured on the data for any other."""

    @model_validator(mode="after")
    def _statistics_match(self) -> Self:
        if len(self.latent_mean or ()) != len(self.latent_std or ()):
            raise ValueError("latent_mean and latent_std go together, with one number a channel each.")
        return self


class LatentSpace(nn.Module):
    """Its buffers are stored with a model. The VAE is not: it is loaded by name when first needed."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, config: LatentConfig, spec: DataSpec, sigma_data: float, facts: Mapping[str, Any] | None
    ) -> None:
        super().__init__()
        self.spec, self.sigma_data = spec, sigma_data
        ready_made = spec.kind == "latents"
        self.name = config.vae or (EDM2_VAE if ready_made and spec.channels == len(EDM2_MEAN) else None)
        self._vaes: dict[str, Vae] = {}
        if ready_made:
            self.facts: dict[str, Any] = {"latent_shape": [spec.channels, spec.height, spec.width]}
        elif facts is None:
            vae = self._load(self.name, torch.device("cpu"))
            self.facts = {"latent_shape": list(latent_shape(vae, spec)), "vae_fingerprint": vae.fingerprint}
        else:
            self.facts = dict(facts)
        self.shape: tuple[int, int, int] = tuple(self.facts["latent_shape"])

        channels, mean, std = self.shape[0], config.latent_mean, config.latent_std
        if not mean and self.name == EDM2_VAE:
            mean, std = EDM2_MEAN, EDM2_STD
        if mean and len(mean) != channels:
            raise PosthocError(f"the latents have {channels} channels, and their normalisation {len(mean)}.")
        self._to_measure = not mean and facts is None
        self.register_buffer("mean", torch.tensor(mean or [0.0] * channels).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std or [1.0] * channels).view(-1, 1, 1))

    def _load(self, name: str | None, device: torch.device) -> Vae:
        if name is None:
            raise PosthocError("nothing says which VAE made these latents")
        if name not in self._vaes:
            # EDM2 feeds its VAE pixels in [0, 1].
            self._vaes[name] = Vae.load(name, device, black=0)
        self._vaes[name].model.to(device)
        return self._vaes[name]

    def decoder(self, name: str | None) -> Vae:
        """The VAE of that name, or else the one that the model was trained with."""
        try:
            vae = self._load(name or self.name, self.mean.device)
        except PosthocError as error:
            raise PosthocError(
                f"turning latents into pictures needs their VAE, but {str(error).rstrip('.')}. A copy in a "
                "folder will do: sample.vae=FOLDER, or for `posthoc sample`, --set vae=FOLDER."
            ) from error
        channels = vae.model.config.latent_channels
        if channels != self.shape[0]:
            raise PosthocError(
                f"{name or self.name} has {channels} latent channels, and the model {self.shape[0]}."
            )
        return vae

    def prepare(self, data: Data) -> Data:
        if data.spec.kind == "pixels":
            vae = self._load(self.name, self.mean.device)
            if self.facts.get("vae_fingerprint", vae.fingerprint) != vae.fingerprint:
                raise PosthocError(f"the VAE {self.name} has changed since this run began. Restore it.")
            data = data.map(vae.cached)
        if self._to_measure:
            self._measure(data.reference)
        return data

    def _measure(self, dataset: Dataset) -> None:
        items = torch.linspace(0, len(dataset) - 1, min(len(dataset), _MEASURED_ITEMS)).long().tolist()
        means, stds = dataset.load(items)["latent"].double().chunk(2, dim=1)
        variance, mean = torch.var_mean(means, dim=(0, 2, 3), correction=0)
        self.mean.copy_(mean.view(-1, 1, 1))
        self.std.copy_((variance + stds.square().mean((0, 2, 3))).sqrt().clamp(min=1e-6).view(-1, 1, 1))
        self._to_measure = False

    def check_guide(self, guide: "LatentSpace") -> None:
        """A guide is given the model's latents as they are, so it must have learned on the same scale."""
        ratio = (guide.sigma_data / guide.std) / (self.sigma_data / self.std)
        shift = (guide.mean - self.mean) / self.std
        if max((ratio - 1).abs().max(), shift.abs().max()) <= _SAME_SCALE:
            return
        if guide.sigma_data != self.sigma_data:
            raise PosthocError(
                f"the guide's latents are scaled to sigma_data {guide.sigma_data:g}, and the model's to "
                f"{self.sigma_data:g}. Train the guide with the same model.sigma_data."
            )
        warn(
            "the guide's latents are normalised otherwise than the model's, which distorts its guidance. "
            "Train both with the same model.latent_mean and model.latent_std."
        )

    def draw(self, posterior: Tensor, noise: Noise) -> Tensor:
        return (draw_latents(posterior, noise) - self.mean) * (self.sigma_data / self.std)

    def picture_shape(self, vae: Vae) -> tuple[int, int, int]:
        channels = self.spec.channels if self.spec.kind == "pixels" else vae.model.config.in_channels
        return channels, self.shape[1] * _factor(vae), self.shape[2] * _factor(vae)

    def encode(self, images: Tensor, vae: Vae) -> Tensor:
        return (encode_pictures(vae, images) - self.mean) * (self.sigma_data / self.std)

    def decode(self, x: Tensor, vae: Vae) -> Tensor:
        grey = self.spec.kind == "pixels" and self.spec.channels == 1
        return decode_latents(vae, x * (self.std / self.sigma_data) + self.mean, grey)
