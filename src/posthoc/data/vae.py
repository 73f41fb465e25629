"""A diffusers `AutoencoderKL` as an encoder for the cache."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from posthoc.data.encoded import encode_images
from posthoc.data.types import Dataset
from posthoc.devices import to_device
from posthoc.errors import PosthocError, require
from posthoc.storage.hashing import weights_fingerprint
from posthoc.storage.remote import localise
from posthoc.storage.text import read_json
from posthoc.weights.pretrained import load_network

__all__ = ["Vae"]


@dataclass(frozen=True)
class Vae:
    """`black` is the value that the model gets for black: -1 in diffusers, but 0 in EDM2's latents."""

    model: Any
    black: float = -1.0

    @classmethod
    def load(cls, name: str, device: torch.device | str = "cpu", black: float = -1.0) -> Self:
        """From a folder or a Hub name: of the VAE itself, or of a pipeline with a `vae` subfolder."""
        # Of a pipeline on the Hub, only the VAE is fetched.
        folder = localise(name, only=("config.json", "diffusion_pytorch_model.*", "vae/*"))
        folder = folder / "vae" if (folder / "vae/config.json").is_file() else folder
        if not (folder / "config.json").is_file():
            raise PosthocError(f"{name} is not a diffusers model folder: it has no config.json.")
        config = read_json(folder / "config.json")
        kind = config.get("_class_name") if isinstance(config, dict) else None
        if kind != "AutoencoderKL":
            raise PosthocError(f"{name} is not an AutoencoderKL{f', but a {kind}' if kind else ''}.")
        diffusers = require("diffusers", "diffusers", "Encoding with a VAE")
        model = load_network(diffusers, "AutoencoderKL", folder, f"the VAE in {folder}")
        return cls(model.to(device).requires_grad_(False), black)

    @cached_property
    def fingerprint(self) -> str:
        settings = {key: value for key, value in self.model.config.items() if not key.startswith("_")}
        return weights_fingerprint(self.model, "vae", json.dumps(settings, sort_keys=True), float(self.black))

    @torch.no_grad()
    def encode(self, images: Tensor) -> dict[str, Tensor]:
        """`latent`, unscaled means then deviations, from uint8 (N, C, H, W). Grey is repeated to colour."""
        channels = self.model.config.in_channels
        if images.shape[1] not in (1, channels):
            raise PosthocError(f"the VAE takes {channels} channels, and the data has {images.shape[1]}.")
        factor = 2 ** (len(self.model.config.block_out_channels) - 1)
        if images.shape[2] % factor or images.shape[3] % factor:
            size = "x".join(map(str, images.shape[2:]))
            raise PosthocError(f"the VAE needs a resolution that is a multiple of {factor}, not {size}.")
        pixels = to_device(images, self.model.device).expand(-1, channels, -1, -1).float()
        posterior = self.model.encode(pixels * ((1 - self.black) / 255) + self.black).latent_dist
        return {"latent": torch.cat([posterior.mean, posterior.std], dim=1)}

    def cached(self, dataset: Dataset, batch: int | None = None) -> Dataset:
        """`dataset` as latents, from the cache."""
        return encode_images(dataset, self.fingerprint, self.encode, batch)
