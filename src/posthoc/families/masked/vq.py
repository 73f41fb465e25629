"""The image tokenizer: diffusers' `VQModel` between 8-bit pixels and grids of codes."""

from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from posthoc.devices import to_device
from posthoc.errors import PosthocError, require
from posthoc.methods.sizes import Depth, Width
from posthoc.schema import Section


class AutoencoderConfig(Section):
    channels: tuple[Width, ...] = Field((64, 128, 256), min_length=1)
    """The width of each level. Every level after the first halves the image."""
    blocks: Depth = Field(2, ge=1)
    attention: tuple[NonNegativeInt, ...] = ()
    """The levels with self-attention, counting from 0 at the pixels."""
    mid_attention: bool = False
    groups: PositiveInt = 32
    decoder_norm: Literal["group", "spatial"] = "group"
    codes: int = Field(1024, ge=2, le=2**20)
    code_dim: Width = 8
    latent_channels: Width | None = None
    """The width on either side of the codebook's projections; by default `code_dim`."""
    black: Literal[-1, 0] = -1
    """The value that the network gets for black. White is 1."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(width % self.groups for width in self.channels):
            raise ValueError(f"groups is {self.groups}, which does not divide all of {list(self.channels)}.")
        if self.decoder_norm == "spatial" and any(width % 32 for width in self.channels):
            raise ValueError("with a spatial decoder_norm, all channels must be multiples of 32.")
        if max(self.attention, default=0) >= len(self.channels):
            raise ValueError(f"attention names levels, and these run from 0 to {len(self.channels) - 1}.")
        return self

    @property
    def factor(self) -> int:
        """The edge of the square of pixels that one token stands for."""
        return 1 << (len(self.channels) - 1)


class Autoencoder(nn.Module):
    def __init__(self, config: AutoencoderConfig, colors: int) -> None:
        super().__init__()
        self.config, self.colors = config, colors
        kinds = ["Attn" * (level in config.attention) for level in range(len(config.channels))]
        self.vq = require("diffusers", "diffusers", "An image tokenizer").VQModel(
            in_channels=colors,
            out_channels=colors,
            down_block_types=tuple(f"{kind}DownEncoderBlock2D" for kind in kinds),
            up_block_types=tuple(f"{kind}UpDecoderBlock2D" for kind in reversed(kinds)),
            block_out_channels=config.channels,
            layers_per_block=config.blocks,
            latent_channels=config.latent_channels or config.code_dim,
            num_vq_embeddings=config.codes,
            vq_embed_dim=config.code_dim,
            norm_num_groups=config.groups,
            norm_type=config.decoder_norm,
            mid_block_add_attention=config.mid_attention,
        )

    @property
    def codebook(self) -> Tensor:
        return self.vq.quantize.embedding.weight

    def check_images(self, channels: int, height: int, width: int) -> None:
        if channels not in (1, self.colors):
            raise PosthocError(
                f"the tokenizer does not match: it reads {self.colors}-channel images, and these have "
                f"{channels} channels. Set data.channels={self.colors}, or use another tokenizer."
            )
        if height % self.config.factor or width % self.config.factor:
            raise PosthocError(
                f"the tokenizer does not match: a token covers {self.config.factor} pixels each way, which "
                f"does not divide {height}x{width}. Set data.resolution to a multiple of it."
            )

    def scaled(self, images: Tensor) -> Tensor:
        """uint8 images as the network takes and gives them. Grey is repeated to colour."""
        pixels = to_device(images, self.codebook.device).expand(-1, self.colors, -1, -1).float()
        return pixels * ((1 - self.config.black) / 255) + self.config.black

    def latents(self, pixels: Tensor) -> Tensor:
        """float32 (N, h, w, code_dim)."""
        return self.vq.encode(pixels).latents.permute(0, 2, 3, 1).float()

    @torch.no_grad()
    def nearest(self, latents: Tensor) -> Tensor:
        # In 16 bits, the distances to neighbouring codes would round to the same number.
        with torch.autocast(latents.device.type, enabled=False):
            codebook = self.codebook.float()
            return (codebook.square().sum(1) - 2 * latents @ codebook.T).argmin(-1)

    def pixels(self, vectors: Tensor) -> Tensor:
        """The decoding of (N, h, w, code_dim)."""
        quantized = vectors.permute(0, 3, 1, 2).contiguous()
        spatial = quantized if self.config.decoder_norm == "spatial" else None
        return self.vq.decoder(self.vq.post_quant_conv(quantized), spatial)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """int64 (N, h, w) from uint8 (N, C, H, W)."""
        self.check_images(*images.shape[1:])
        return self.nearest(self.latents(self.scaled(images)))

    @torch.no_grad()
    def decode(self, tokens: Tensor, channels: int | None = None) -> Tensor:
        """uint8 (N, C, H, W) from (N, h, w). With `channels` 1, colour becomes grey."""
        pixels = self.pixels(self.codebook[tokens]).float()
        if channels == 1:
            pixels = pixels.mean(1, keepdim=True)
        black = self.config.black
        return ((pixels - black) * (255 / (1 - black))).round().clamp(0, 255).byte().contiguous()
