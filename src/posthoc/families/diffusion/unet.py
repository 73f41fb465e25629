"""EDM2's magnitude-preserving U-Net, under EDM2's tensor names.

Constant factors are folded into the weights, which are small, instead of multiplying activations.
"""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from posthoc.devices import autocast
from posthoc.errors import PosthocError
from posthoc.methods.attention import Attends
from posthoc.methods.magnitude import (
    SILU_GAIN,
    Fourier,
    MPLayer,
    UpsamplingLayer,
    concatenate,
    normalise,
    sum_weights,
)
from posthoc.methods.sizes import MAX_WIDTH, Depth, Width
from posthoc.schema import Extended, Section

Share = Annotated[float, Field(ge=0, le=1)]
_USUAL_SIDE, _TOO_SMALL_TO_FOLD = 32, 16


class UNetShape(Section):
    """What every U-Net here is sized by."""

    channels: Width = 192
    multipliers: tuple[PositiveInt, ...] = Field((1, 2, 3, 4), min_length=1)
    """One a level, from the largest resolution down."""
    blocks: Depth = 3
    attention: tuple[PositiveInt, ...] = (16, 8)
    """The heights at which blocks attend."""
    head_channels: PositiveInt = 64
    dropout: float = Field(0.0, ge=0, lt=1)
    noise_channels: Width | None = None
    embedding_channels: Width | None = None

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        widest = self.channels * max(self.multipliers)
        if widest > MAX_WIDTH:
            raise ValueError(
                f"channels times multipliers reaches {widest:,}, and the limit is {MAX_WIDTH:,}."
            )
        return self

    def levels(self, height: int, width: int, fold: int = 1) -> list[tuple[int, int, int]]:
        """The height, width and channels of each level."""
        widths = [self.channels * multiplier for multiplier in self.multipliers]
        stride = fold * 2 ** (len(widths) - 1)
        if height % stride or width % stride:
            raise PosthocError(
                f"a U-Net of {len(widths)} levels needs sides divisible by {stride}, and the data is "
                f"{height}x{width}. Change data.resolution, or shorten model.multipliers."
            )
        height, width = height // fold, width // fold
        return [(height >> level, width >> level, outputs) for level, outputs in enumerate(widths)]


class UNetConfig(UNetShape, Extended):
    added: ClassVar[tuple[str, ...]] = ("fold", "inner_guide")
    fold: int = Field(1, ge=1, le=16)
    """The side of the square of pixels that the first level holds at each place, as channels."""
    inner_guide: bool = False
    """Whether the first level makes a prediction of its own. It sees only a neighbourhood, so steering away
    from it brings out whole shapes, at no further call (after Internal Guidance, arXiv 2512.24176)."""
    label_balance: Share = 0.5
    concat_balance: Share = 0.5
    residual_balance: Share = 0.3
    attention_balance: Share = 0.3
    clip: Annotated[float, Field(gt=0)] | None = 256.0


def levels_for(
    height: int, width: int, fold: int, multipliers: Sequence[int], may_change: bool
) -> tuple[int, list[int]]:
    """The fold and the multipliers of a U-Net that was sized for 32x32, for pictures of another size.

    It gains a level for each doubling, and loses its fold, then levels, where the sides do not divide.
    """

    def divides(fold: int, levels: int) -> bool:
        return math.gcd(height, width) % (fold * 2 ** (levels - 1)) == 0

    levels = list(multipliers)
    if min(height, width) <= _TOO_SMALL_TO_FOLD or not divides(fold, len(levels)):
        fold = 1
    if not may_change:
        return fold, levels
    for _ in range(round(math.log2(min(height, width) / _USUAL_SIDE))):
        if divides(fold, len(levels) + 1):
            levels.append(levels[-1])
    while not divides(fold, len(levels)):
        levels.pop()
    return fold, levels


class _QueryKeyValue(MPLayer):
    """Stored as a 1x1 convolution, and applied as a linear layer to (N, H, W, C)."""

    def effective_weight(self, gain: Tensor | float = 1.0) -> Tensor:
        # Stored rows run (head, channel, qkv). Reordering them gives each head contiguous channels.
        channels = self.weight.shape[1]
        return super().effective_weight(gain).view(channels, 3, channels).transpose(0, 1).flatten(0, 1)


class Block(Attends):
    def __init__(
        self,
        config: UNetConfig,
        inputs: int,
        outputs: int,
        embedding: int,
        *,
        encoder: bool,
        resample: Literal["up", "down"] | None = None,
        attend: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.resample, self.dropout, self.clip = encoder, resample, config.dropout, config.clip
        self.residual_weights = sum_weights(config.residual_balance)
        self.attention_weights = sum_weights(config.attention_balance)
        self.heads = outputs // config.head_channels if attend else 0
        if self.heads and outputs % self.heads:
            raise PosthocError(f"{outputs} channels do not split into heads of {config.head_channels}.")
        self.emb_gain = nn.Parameter(torch.zeros(()))
        first_layer = UpsamplingLayer if resample == "up" else MPLayer
        self.conv_res0 = first_layer(outputs if encoder else inputs, outputs, 3)
        self.emb_linear = MPLayer(embedding, outputs)
        self.conv_res1 = MPLayer(outputs, outputs, 3)
        self.conv_skip = MPLayer(inputs, outputs, 1) if inputs != outputs else None
        if self.heads:
            self.attn_qkv = _QueryKeyValue(outputs, 3 * outputs, 1)
            self.attn_proj = MPLayer(outputs, outputs, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        in_place = not torch.is_grad_enabled()
        if self.resample == "down":
            x = F.avg_pool2d(x, 2)
        if self.encoder:
            x = normalise(x if self.conv_skip is None else self.conv_skip(x), dim=1)

        keep, add = self.residual_weights
        y = self.conv_res0(F.silu(x), SILU_GAIN)
        modulation = (self.emb_linear(embedding, self.emb_gain) + 1)[:, :, None, None].to(y.dtype)
        y = F.silu(y.mul_(modulation) if in_place else y * modulation, inplace=in_place)
        y = self.conv_res1(F.dropout(y, self.dropout, self.training), SILU_GAIN * add)
        if self.resample == "up":
            # CUDA's autocast would repeat the pixels in float32.
            with autocast(x.device, "fp32"):
                x = F.interpolate(x, scale_factor=2.0)
        if self.encoder or self.conv_skip is None:
            x = y.add_(x, alpha=keep)
        else:
            x = y.add_(self.conv_skip(x, keep))

        if self.heads:
            keep, add = self.attention_weights
            x = self.attn_proj(self._attend(x), add).add_(x, alpha=keep)
        return x if self.clip is None else F.hardtanh(x, -self.clip, self.clip, inplace=in_place)

    def _attend(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        qkv = self.attn_qkv(x.permute(0, 2, 3, 1))
        qkv = normalise(qkv.view(count, height * width, 3, self.heads, -1), dim=-1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        y = self.attention(query, key, value)
        return y.transpose(1, 2).reshape(count, height, width, channels).permute(0, 3, 1, 2)


class UNet(nn.Module):
    def __init__(
        self, config: UNetConfig, shape: tuple[int, int, int], label_dim: int, source_channels: int = 0
    ) -> None:
        super().__init__()
        channels, source_channels = shape[0] * config.fold**2, source_channels * config.fold**2
        levels = config.levels(*shape[1:], config.fold)
        widths = [outputs for _, _, outputs in levels]
        self.config = config
        self.embedding_channels = config.embedding_channels or max(widths)
        self.out_gain = nn.Parameter(torch.zeros(()))
        self.emb_fourier = Fourier(config.noise_channels or widths[0])
        self.emb_noise = MPLayer(config.noise_channels or widths[0], self.embedding_channels)
        self.emb_label = MPLayer(label_dim, self.embedding_channels) if label_dim else None
        self.enc = nn.ModuleDict()
        self.dec = nn.ModuleDict()
        skips = self._build_encoder(levels, channels + source_channels + 1)
        self._build_decoder(levels, skips)
        self.out_conv = MPLayer(widths[0], channels, 3)
        if config.inner_guide:
            self.guide_gain = nn.Parameter(torch.zeros(()))
            self.guide_conv = MPLayer(widths[0], channels, 3)

    def _build_encoder(self, levels: list[tuple[int, int, int]], inputs: int) -> list[int]:
        """Returns the width of each skip connection."""
        config, embedding = self.config, self.embedding_channels
        skips: list[int] = []
        for height, width, outputs in levels:
            name = f"{height}x{width}"
            if skips:
                self.enc[f"{name}_down"] = Block(
                    config, inputs, inputs, embedding, encoder=True, resample="down"
                )
            else:
                self.enc[f"{name}_conv"] = MPLayer(inputs, outputs, 3)
                inputs = outputs
            skips.append(inputs)
            for index in range(config.blocks):
                self.enc[f"{name}_block{index}"] = Block(
                    config, inputs, outputs, embedding, encoder=True, attend=height in config.attention
                )
                inputs = outputs
                skips.append(inputs)
        return skips

    def _build_decoder(self, levels: list[tuple[int, int, int]], skips: list[int]) -> None:
        config, embedding = self.config, self.embedding_channels
        inputs = skips[-1]
        for height, width, outputs in reversed(levels):
            name = f"{height}x{width}"
            if self.dec:
                self.dec[f"{name}_up"] = Block(
                    config, inputs, inputs, embedding, encoder=False, resample="up"
                )
            else:
                self.dec[f"{name}_in0"] = Block(config, inputs, inputs, embedding, encoder=False, attend=True)
                self.dec[f"{name}_in1"] = Block(config, inputs, inputs, embedding, encoder=False)
            for index in range(config.blocks + 1):
                self.dec[f"{name}_block{index}"] = Block(
                    config,
                    inputs + skips.pop(),
                    outputs,
                    embedding,
                    encoder=False,
                    attend=height in config.attention,
                )
                inputs = outputs

    def _embed(self, noise_level: Tensor, label: Tensor | None) -> Tensor:
        features = self.emb_fourier(noise_level)
        if self.emb_label is None:
            return F.silu(self.emb_noise(features)) * SILU_GAIN
        keep, add = sum_weights(self.config.label_balance)
        embedding = self.emb_noise(features, keep)
        if label is not None:
            embedding = embedding + self.emb_label(label, add * math.sqrt(label.shape[1]))
        return F.silu(embedding) * SILU_GAIN

    def forward(
        self, x: Tensor, noise_level: Tensor, label: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """x (N, C + source_channels, H, W), noise_level (N,) and one-hot labels, to (N, C, H, W).

        With an inner guide, its prediction comes second.
        """
        embedding = self._embed(noise_level, label)
        fold = self.config.fold
        if fold > 1:
            x = F.pixel_unshuffle(x, fold)
        # The channel of ones stands in for the biases that the layers lack.
        x = torch.cat([x, torch.ones_like(x[:, :1])], dim=1).contiguous(memory_format=torch.channels_last)
        skips: list[Tensor] = []
        for layer in self.enc.values():
            x = layer(x, embedding) if skips else layer(x)
            skips.append(x)
        first_level = skips[self.config.blocks]
        for name, layer in self.dec.items():
            if "_block" in name:
                x = concatenate(x, skips.pop(), self.config.concat_balance)
            x = layer(x, embedding)
        output = self._unfolded(self.out_conv(x, self.out_gain))
        if not self.config.inner_guide:
            return output
        # The guide learns without changing the network that it reads.
        return output, self._unfolded(self.guide_conv(first_level.detach(), self.guide_gain))

    def _unfolded(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(x, self.config.fold) if self.config.fold > 1 else x
