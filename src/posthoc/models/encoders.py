"""Filling the cache of encodings ahead of training."""

from dataclasses import dataclass
from typing import Any

from posthoc.data.config import DataConfig
from posthoc.data.encoded import entries_of
from posthoc.data.sources import open_data
from posthoc.data.vae import Vae
from posthoc.distributed import choose_device
from posthoc.errors import PosthocError
from posthoc.families.masked.tokenizer import as_tokens, autoencoder_of
from posthoc.methods.text_encoder import DEFAULT_LENGTH, TextEncoder
from posthoc.models.open import open_base


@dataclass(frozen=True)
class Encoders:
    """The options of `posthoc data encode`."""

    vae: str | None = None
    edm2_pixels: bool = False
    tokenizer: str | None = None
    text_encoder: str | None = None
    text_length: int | None = None
    truncate_text: bool = False
    batch: int | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        if not (self.vae or self.tokenizer or self.text_encoder):
            raise PosthocError("name an encoder, such as --vae stabilityai/sd-vae-ft-mse, or a --tokenizer.")
        if self.vae and self.tokenizer:
            raise PosthocError("--vae and --tokenizer both encode the pictures. Give one at a time.")

    def fill_cache(self, config: DataConfig) -> tuple[int, list[dict[str, Any]]]:
        """The number of items, and a description of each entry that holds them."""
        device = choose_device(self.device)
        dataset = open_data(config).reference
        if self.vae:
            vae = Vae.load(self.vae, device, black=0 if self.edm2_pixels else -1)
            dataset = vae.cached(dataset, self.batch)
        if self.text_encoder:
            text = TextEncoder(self.text_encoder, self.text_length or DEFAULT_LENGTH, self.truncate_text)
            dataset = text.to(device).cached(dataset)
        if self.tokenizer:
            network = autoencoder_of(open_base(self.tokenizer), self.tokenizer)
            dataset = as_tokens(dataset, network.to(device), self.batch)
        return len(dataset), [
            {
                "path": str(entry.folder),
                "keys": list(entry.arrays),
                "bytes": entry.size,
                "reused": entry.reused,
            }
            for entry in entries_of(dataset)
        ]
