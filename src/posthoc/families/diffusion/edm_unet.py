"""The U-Nets of Karras et al. 2022 under EDM's tensor names: DDPM++, NCSN++ (Song et al. 2021) and ADM."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posthoc.errors import PosthocError
from posthoc.families.diffusion.unet import UNetShape
from posthoc.methods.attention import attention

Direction = Literal["up", "down"]
_MOST_GROUPS, _FEWEST_IN_A_GROUP = 32, 4
_LONGEST_PERIOD, _FOURIER_SCALE = 10_000, 16
_EMBEDDING_MULTIPLE = 4


@dataclass(frozen=True)
class Variant:
    song: bool
    """Whether it has the blocks of Song et al., not those of Dhariwal and Nichol."""
    taps: tuple[int, ...] = (1, 1)
    ncsn: bool = False
    """Random Fourier features of the noise level, and a side path of shrunken inputs."""

    @property
    def filter(self) -> Tensor:
        """(1, 1, k, k), with sum 1."""
        line = torch.tensor(self.taps) / sum(self.taps)
        return line.outer(line)[None, None]

    def norm(self, channels: int) -> nn.GroupNorm:
        groups = min(_MOST_GROUPS, channels // _FEWEST_IN_A_GROUP)
        if not groups or channels % groups:
            raise PosthocError(
                f"a layer of {channels} channels cannot be normalised in {groups} groups. "
                f"Make model.channels a multiple of {_MOST_GROUPS}."
            )
        return nn.GroupNorm(groups, channels, eps=1e-6 if self.song else 1e-5)


FAMILIES = {
    "ddpm++": Variant(song=True),
    "ncsn++": Variant(song=True, taps=(1, 3, 3, 1), ncsn=True),
    "adm": Variant(song=False),
}


def _zeroed(layer: nn.Conv2d) -> nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class _Resample(nn.Module):
    """Halves or doubles the sides, filtering each channel alone."""

    filter: Tensor

    def __init__(self, family: Variant, direction: Direction, padded: bool = True) -> None:
        super().__init__()
        self.direction, self.padding = direction, len(family.taps) // 2 - 1 if padded else 0
        self.register_buffer("filter", family.filter, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        channels = x.shape[1]
        weight = self.filter.to(x.dtype).repeat(channels, 1, 1, 1)
        if self.direction == "down":
            return F.conv2d(x, weight, stride=2, padding=self.padding, groups=channels)
        return F.conv_transpose2d(x, 4 * weight, stride=2, padding=self.padding, groups=channels)


class _SidePath(nn.Conv2d):
    """NCSN++'s step to the next level: convolve, shrink, and only then add the bias."""

    bias: Tensor

    def __init__(self, family: Variant, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=len(family.taps) // 2)
        self.shrink = _Resample(family, "down", padded=False)

    def forward(self, x: Tensor) -> Tensor:
        shrunk = self.shrink(F.conv2d(x, self.weight, padding=self.padding))
        return shrunk + self.bias.to(shrunk.dtype)[:, None, None]


class Block(nn.Module):
    def __init__(
        self,
        family: Variant,
        config: UNetShape,
        inputs: int,
        outputs: int,
        resample: Direction | None = None,
        attend: bool = False,
    ) -> None:
        super().__init__()
        self.song, self.gain = family.song, math.sqrt(0.5) if family.song else 1.0
        self.norm0 = family.norm(inputs)
        self.resample = _Resample(family, resample) if resample else nn.Identity()
        self.conv0 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.affine = nn.Linear(_embedding_channels(config), outputs if family.song else 2 * outputs)
        self.norm1 = family.norm(outputs)
        self.dropout = nn.Dropout(config.dropout)
        self.conv1 = _zeroed(nn.Conv2d(outputs, outputs, 3, padding=1))
        projected = inputs != outputs or (family.song and resample)
        self.skip = nn.Conv2d(inputs, outputs, 1) if projected else nn.Identity()
        self.heads = attend * (1 if family.song else outputs // config.head_channels)
        if self.heads and outputs % self.heads:
            raise PosthocError(
                f"{outputs} channels do not make {self.heads} heads. Change model.head_channels."
            )
        if self.heads:
            self.norm2 = family.norm(outputs)
            self.qkv = nn.Conv2d(outputs, 3 * outputs, 1)
            self.proj = _zeroed(nn.Conv2d(outputs, outputs, 1))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        residual = self.conv0(self.resample(F.silu(self.norm0(x))))
        modulation = self.affine(embedding)[:, :, None, None]
        if self.song:
            residual = self.norm1(residual + modulation)
        else:
            scale, shift = modulation.chunk(2, dim=1)
            residual = torch.addcmul(shift, self.norm1(residual), 1 + scale)
        residual = self.conv1(self.dropout(F.silu(residual)))
        x = (residual + self.skip(self.resample(x))) * self.gain
        return (x + self._attend(x)) * self.gain if self.heads else x

    def _attend(self, x: Tensor) -> Tensor:
        # Stored channels run (head, channel, qkv).
        stacked = self.qkv(self.norm2(x)).flatten(2).unflatten(1, (self.heads, -1, 3))
        query, key, value = stacked.permute(3, 0, 1, 4, 2).contiguous()
        return self.proj(attention(query, key, value).mT.reshape(x.shape))


def _embedding_channels(config: UNetShape) -> int:
    return config.embedding_channels or _EMBEDDING_MULTIPLE * config.channels


class _NoiseFeatures(nn.Module):
    freqs: Tensor

    def __init__(self, family: Variant, channels: int) -> None:
        super().__init__()
        self.family, half = family, channels // 2
        if family.ncsn:
            freqs = torch.randn(half) * _FOURIER_SCALE
        else:
            freqs = _LONGEST_PERIOD ** -(torch.arange(half) / (half - 1 if family.song else half))
        self.register_buffer("freqs", freqs, persistent=family.ncsn)

    def forward(self, noise_level: Tensor) -> Tensor:
        angles = noise_level[:, None] * (2 * math.pi * self.freqs if self.family.ncsn else self.freqs)
        halves = (angles.sin(), angles.cos())
        return torch.cat(halves if self.family.song else halves[::-1], dim=1)


class EdmUNet(nn.Module):
    def __init__(
        self,
        family: Variant,
        config: UNetShape,
        shape: tuple[int, int, int],
        label_dim: int,
        source_channels: int = 0,
    ) -> None:
        super().__init__()
        self.family, self.config = family, config
        features = config.noise_channels or config.channels * (2 if family.ncsn else 1)
        embedding = _embedding_channels(config)
        self.map_noise = _NoiseFeatures(family, features)
        self.map_layer0 = nn.Linear(features, embedding)
        self.map_layer1 = nn.Linear(embedding, embedding)
        labelled = features if family.song else embedding
        self.map_label = nn.Linear(label_dim, labelled, bias=family.song) if label_dim else None

        self.enc, self.dec = nn.ModuleDict(), nn.ModuleDict()
        levels = config.levels(*shape[1:])
        self._build_decoder(levels, self._build_encoder(levels, shape[0] + source_channels))
        height, width, channels = levels[0]
        norm, conv = family.norm(channels), _zeroed(nn.Conv2d(channels, shape[0], 3, padding=1))
        if family.song:
            self.dec.update({f"{height}x{width}_aux_norm": norm, f"{height}x{width}_aux_conv": conv})
        else:
            self.out_norm, self.out_conv = norm, conv

    def _build_encoder(self, levels: list[tuple[int, int, int]], channels: int) -> list[int]:
        """Returns the width of each skip connection."""
        family, config, side = self.family, self.config, channels
        skips: list[int] = []
        for height, width, outputs in levels:
            name = f"{height}x{width}"
            if skips:
                self.enc[f"{name}_down"] = Block(family, config, skips[-1], skips[-1], "down")
                if family.ncsn:
                    self.enc[f"{name}_aux_residual"], side = _SidePath(family, side, skips[-1]), skips[-1]
                skips.append(skips[-1])
            else:
                skips.append(config.channels if family.song else outputs)
                self.enc[f"{name}_conv"] = nn.Conv2d(channels, skips[0], 3, padding=1)
            for index in range(config.blocks):
                attend = height in config.attention
                self.enc[f"{name}_block{index}"] = Block(family, config, skips[-1], outputs, attend=attend)
                skips.append(outputs)
        return skips

    def _build_decoder(self, levels: list[tuple[int, int, int]], skips: list[int]) -> None:
        family, config, inputs = self.family, self.config, skips[-1]
        for height, width, outputs in reversed(levels):
            name = f"{height}x{width}"
            if self.dec:
                self.dec[f"{name}_up"] = Block(family, config, inputs, inputs, "up")
            else:
                self.dec[f"{name}_in0"] = Block(family, config, inputs, inputs, attend=True)
                self.dec[f"{name}_in1"] = Block(family, config, inputs, inputs)
            for index in range(config.blocks + 1):
                attend = height in config.attention and (index == config.blocks or not family.song)
                block = Block(family, config, inputs + skips.pop(), outputs, attend=attend)
                self.dec[f"{name}_block{index}"], inputs = block, outputs

    def embed(self, noise_level: Tensor, label: Tensor | None) -> Tensor:
        features = self.map_noise(noise_level)
        if self.map_label and label is None:
            label = features.new_zeros(features.shape[0], self.map_label.in_features)
        if self.map_label and label is not None and self.family.song:
            features = features + self.map_label(label * math.sqrt(label.shape[1]))
        embedding = self.map_layer1(F.silu(self.map_layer0(features)))
        if self.map_label and not self.family.song:
            embedding = embedding + self.map_label(label)
        return F.silu(embedding)

    def forward(self, x: Tensor, noise_level: Tensor, label: Tensor | None = None) -> Tensor:
        """x (N, C + source_channels, H, W), noise_level (N,) and one-hot labels, to (N, C, H, W)."""
        embedding, side = self.embed(noise_level, label), x
        skips: list[Tensor] = []
        for name, layer in self.enc.items():
            if name.endswith("_aux_residual"):
                x = side = skips[-1] = (x + layer(side)) * math.sqrt(0.5)
            else:
                x = layer(x, embedding) if skips else layer(x)
                skips.append(x)
        for name, layer in self.dec.items():
            if "_block" in name:
                x = torch.cat([x, skips.pop()], dim=1)
            if "_aux_" not in name:
                x = layer(x, embedding)
        norm, conv = [*self.dec.values()][-2:] if self.family.song else (self.out_norm, self.out_conv)
        return conv(F.silu(norm(x)))
