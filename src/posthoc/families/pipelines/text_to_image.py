"""The frozen parts of a latent text-to-image pipeline: its VAE and its text encoders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from posthoc.data.encoded import encode_captions
from posthoc.data.sources import Data
from posthoc.data.types import Dataset, DataSpec
from posthoc.data.vae import Vae
from posthoc.devices import to_device
from posthoc.families.pipelines.kinds.base import Encoders, Text
from posthoc.families.pipelines.pipeline import Pipeline
from posthoc.methods.latents import decode_latents, draw_latents, encode_pictures, latent_shape
from posthoc.methods.text_encoder import TextEncoder
from posthoc.seeding import Noise

_CAPTIONS_AT_ONCE = 16
_REMEMBERED_PROMPTS = 64
_PIXELS_DECODED_AT_ONCE = 2**20


class TextToImage:
    """Training reads these parts' output from the cache, so each is loaded only when it is needed.

    The VAE stays float32: it overflows in float16.
    """

    def __init__(self, pipeline: Pipeline, spec: DataSpec, dtype: torch.dtype) -> None:
        self.pipeline, self.spec, self.dtype = pipeline, spec, dtype
        self._vae: Vae | None = None
        self.encoders: dict[str, TextEncoder] = {}
        """Empty while they are not in memory."""
        self._prompts: dict[str, Text] = {}
        vae = self.vae_on(torch.device("cpu"))
        self.shape = latent_shape(vae, spec)
        self.scale: float = vae.model.config.scaling_factor
        self.shift: float = (pipeline.family.shifts_latents and vae.model.config.shift_factor) or 0.0

    def vae_on(self, device: torch.device) -> Vae:
        self._vae = self._vae or Vae(self.pipeline.network("vae").requires_grad_(False))
        self._vae.model.to(device)
        return self._vae

    @contextmanager
    def _encoding(self) -> Iterator[None]:
        """Between uses the encoders wait on the host: T5 alone would take 9 GB of the device."""
        self.encoders = self.encoders or self.pipeline.text_encoders(self.dtype)
        try:
            yield
        finally:
            self._encoders_on(torch.device("cpu"))

    def _encoders_on(self, device: torch.device) -> Encoders:
        return {part: encoder.to(device) for part, encoder in self.encoders.items()}

    def release(self) -> None:
        """Free the VAE and the text encoders. The features of recent prompts stay."""
        for encoder in self.encoders.values():
            encoder.model.to_empty(device="meta")  # At once, without waiting for the garbage collector.
        self.encoders, self._vae = {}, None

    def prepare(self, data: Data, device: torch.device, prompts: Sequence[str]) -> Data:
        """The data as latents and text features. `prompts` are encoded too, while the encoders are there."""
        data = data.map(self.vae_on(device).cached)
        with self._encoding():
            data = data.map(lambda dataset: self._with_text(dataset, device))
            self.embed(prompts, device)
        self.release()
        return data

    def _with_text(self, dataset: Dataset, device: torch.device) -> Dataset:
        family, encoders = self.pipeline.family, self.encoders
        return encode_captions(
            dataset,
            " ".join([self.pipeline.kind, *(encoder.cache_key() for encoder in encoders.values())]),
            lambda captions: family.encode(self._encoders_on(device), captions),
            _CAPTIONS_AT_ONCE,
        )

    def _remember(self, prompts: Sequence[str], encoders: Encoders) -> None:
        # Each is encoded alone, so that its batch cannot change a bit.
        for prompt in set(prompts) - self._prompts.keys():
            self._prompts[prompt] = self.pipeline.family.encode(encoders, [prompt])

    def embed(self, prompts: Sequence[str], device: torch.device) -> Text:
        """A row for each prompt."""
        if not self._prompts.keys() >= set(prompts):
            if len(self._prompts) > _REMEMBERED_PROMPTS:
                self._prompts = {key: text for key, text in self._prompts.items() if key in ("", *prompts)}
            with self._encoding():
                self._remember(prompts, self._encoders_on(device))
        rows = [self._prompts[prompt] for prompt in prompts]
        return {key: torch.cat([to_device(row[key], device) for row in rows]) for key in rows[0]}

    def draw(self, posterior: Tensor, noise: Noise) -> Tensor:
        return (draw_latents(posterior, noise) - self.shift) * self.scale

    def encode(self, images: Tensor) -> Tensor:
        return (encode_pictures(self.vae_on(images.device), images) - self.shift) * self.scale

    def decode(self, x: Tensor) -> Tensor:
        vae, grey = self.vae_on(x.device), self.spec.channels == 1
        at_once = max(1, _PIXELS_DECODED_AT_ONCE // (self.spec.height * self.spec.width))
        parts = (x / self.scale + self.shift).split(at_once)
        return torch.cat([decode_latents(vae, part, grey) for part in parts])
