"""The generator that enlarges clips (Brooks et al. 2022): StyleGAN3's layers (Karras et al. 2021), each of
which also sees the small frames. Inside, clips are (N, T, H, W, C)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posthoc.data.types import DataSpec
from posthoc.families.gan.equalised import EPSILON, Dense, Magnitude, Mapping, Measured, clamped, lrelu, power
from posthoc.families.long_video.generator import OUTPUT_SCALE, everywhere
from posthoc.methods.resampling import crop, extend, fir, lowpass
from posthoc.methods.sizes import Width
from posthoc.schema import Section

_TAPS = 6
"""Of a filter, for each sample at the lower of its two rates."""
# In cycles across the picture's longer edge. The last stopband is relative to the last cutoff.
_FIRST_CUTOFF, _FIRST_STOPBAND, _LAST_STOPBAND = 2, 2**2.1, 2**0.3
_CRITICAL_LAYERS = 2
"""So many last layers have their cutoff at the limit of the picture's resolution."""


class AliasFreeConfig(Section):
    widths: tuple[Width, ...] = Field((*[512] * 9, 362, 256, 181, 128, 128), min_length=3, max_length=64)
    """The channels of each layer. Their resolutions rise geometrically to the picture's."""
    style_dim: Width = 512
    margin: int = Field(10, ge=0, le=64)
    """Pixels beyond each edge that the layers keep, so that the padding does not show."""
    alias_free: bool = True
    """false enlarges bilinearly and activates at the layer's own resolution, at a fraction of the cost."""
    residual: bool = False
    """Whether the network draws only the difference from the bilinear enlargement."""


class _Band(NamedTuple):
    """What a layer's output can hold. Frequencies are in cycles across the picture's longer edge."""

    rate: float
    cutoff: float
    transition: float
    size: tuple[int, int]


def _bands(config: AliasFreeConfig, height: int, width: int) -> list[_Band]:
    """Of each layer, and of the colour layer after them."""
    count, edge, bands = len(config.widths), max(height, width), []
    for number in range(count + 1):
        progress = min(number / (count - _CRITICAL_LAYERS), 1)
        cutoff = _FIRST_CUTOFF * (edge / 2 / _FIRST_CUTOFF) ** progress
        stopband = _FIRST_STOPBAND * (edge / 2 * _LAST_STOPBAND / _FIRST_STOPBAND) ** progress
        # Rounded first, since a stopband may fit a rate exactly.
        shrink = 2 ** max(math.floor(round(math.log2(edge / (2 * stopband)), 9)), 0)
        rate, margins = edge / shrink, 2 * config.margin * (number < count - 1)
        size = (math.ceil(height / shrink) + margins, math.ceil(width / shrink) + margins)
        bands.append(_Band(rate, cutoff, 2 * (max(stopband, rate / 2) - cutoff), size))
    return bands


def _tent(factor: int) -> Tensor:
    """The filter of bilinear enlargement."""
    taps = 1 - (torch.arange(2 * factor) - (factor - 0.5)).abs() / factor
    return taps / factor


class _Activation(nn.Module):
    """The activation between two bands. At twice their rate, the frequencies that it adds can be removed."""

    up_filter: Tensor | None
    down_filter: Tensor | None

    def __init__(self, before: _Band, after: _Band, alias_free: bool) -> None:
        super().__init__()
        self.down = 2 if alias_free else 1
        self.padding_before = 2 if alias_free else 1
        """Of the 3x3 convolution before it. The filters use all that it can give."""
        rate = self.down * after.rate
        self.up = round(rate / before.rate)
        filters: list[Tensor | None] = [_tent(self.up) if self.up > 1 else None, None]
        if alias_free:
            filters = [
                lowpass(_TAPS * factor, band.cutoff / rate, band.transition / rate)
                for factor, band in ((self.up, before), (self.down, after))
            ]
        self.register_buffer("up_filter", filters[0], persistent=False)
        self.register_buffer("down_filter", filters[1], persistent=False)
        lost = sum(len(taps) - 1 for taps in filters if taps is not None)
        self.padding, growth = [], 2 * (self.padding_before - 1)
        for old, new in zip(before.size, after.size, strict=True):
            total = (new - 1) * self.down + 1 + lost - (old + growth) * self.up
            front = (total + self.up) // 2
            self.padding.append((front, total - front))
        self.size = after.size

    def forward(self, x: Tensor) -> Tensor:
        for axis in (1, 0):
            if self.up_filter is None:
                x = crop(x, 2 + axis, self.size[axis])
            else:
                x = fir(x, self.up_filter, 2 + axis, up=self.up, padding=self.padding[axis])
        x = clamped(lrelu(x))
        if self.down_filter is None:
            return x
        return fir(fir(x, self.down_filter, 2, down=self.down), self.down_filter, 3, down=self.down)


class _Condition(nn.Module):
    """The small frames at a layer's rate and size. Each axis is one fixed linear map."""

    rows: Tensor
    columns: Tensor

    def __init__(self, small: tuple[int, int], band: _Band, margin: int) -> None:
        super().__init__()
        edge = max(small)
        scale = band.rate / edge
        factor = round(max(scale, 1 / scale))
        self.filter = lowpass(_TAPS * factor, 1 / (4 * factor), _TAPS / (4 * factor)) if factor > 1 else None
        for name, length, size in zip(("rows", "columns"), small, band.size, strict=True):
            lines = extend(torch.eye(length), 0, edge + 2 * margin)
            if self.filter is not None:
                lines = (_stretched if scale > 1 else _shrunk)(lines, self.filter, factor)
            lines = crop(lines, 0, size) if len(lines) > size else extend(lines, 0, size)
            self.register_buffer(name, lines.contiguous(), persistent=False)

    def forward(self, small: Tensor) -> Tensor:
        """(N, T, h, w, C) to (N, T, H, W, C)."""
        wide = self.columns @ small
        return (self.rows @ wide.flatten(3)).unflatten(3, wide.shape[3:])


def _shrunk(lines: Tensor, taps: Tensor, factor: int) -> Tensor:
    padding = ((3 * factor + 1) // 2, 3 * factor // 2)
    return fir(extend(lines, 0, len(lines) + 2 * factor), taps, 0, down=factor, padding=padding)


def _stretched(lines: Tensor, taps: Tensor, factor: int) -> Tensor:
    padding = ((5 * factor - 1) // 2, 3 * factor // 2)
    return fir(extend(lines, 0, len(lines) + 2), taps, 0, up=factor, padding=padding)


class Layer(Magnitude):
    """A modulated convolution. Without an `activation` it is the colour layer: 1x1, and not demodulated."""

    def __init__(
        self, inputs: int, outputs: int, style_dim: int, condition: _Condition, activation: _Activation | None
    ) -> None:
        super().__init__()
        self.condition, self.activation = condition, activation
        self.affine = Dense(style_dim, inputs, gain=1, bias=1)
        edge = 3 if activation else 1
        self.weight = nn.Parameter(torch.randn(outputs, inputs, edge, edge))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        """`x` is (clips, T, H, W, C), with the condition as its last channels."""
        scale = self.affine(style).float()
        if self.activation is None:
            x = x * everywhere(scale[:, None] * self.inverse(), x)
            return clamped(F.linear(x, self.weight.flatten(1) / math.sqrt(x.shape[-1]), self.bias))
        # Both norms cancel in the demodulation. They keep the convolution within the range of 16 bits.
        scale = scale * (scale.square().mean(1, keepdim=True) + EPSILON).rsqrt()
        weight = self.weight * self.weight.square().sum((1, 2, 3), keepdim=True).rsqrt()
        frames = (x * everywhere(scale[:, None] * self.inverse(), x)).flatten(0, 1).movedim(-1, 1)
        y = F.conv2d(frames, weight, padding=self.activation.padding_before).movedim(1, -1)
        variance = (scale[:, None].square() * weight.square().sum((2, 3))).sum(2)
        y = y.unflatten(0, x.shape[:2]) * everywhere((variance[:, None] + EPSILON).rsqrt(), y)
        return self.activation(y + self.bias.to(y.dtype))


def enlarged(clips: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, C, T, h, w), bilinearly."""
    return F.interpolate(clips.flatten(1, 2), size, mode="bilinear").unflatten(1, clips.shape[1:3])


class AliasFreeGenerator(Measured):
    """Draws each frame alone, from the clip's latent and the small frames within `context` of it."""

    def __init__(self, config: AliasFreeConfig, spec: DataSpec, latent_dim: int, context: int) -> None:
        super().__init__()
        assert spec.source
        self.context, self.residual, self.size = context, config.residual, (spec.height, spec.width)
        self.mapping = Mapping(latent_dim, config.style_dim)
        bands, seen = _bands(config, *self.size), spec.source[0] * (2 * context + 1)
        widths = [0, *config.widths, spec.channels]
        self.layers = nn.ModuleList()
        for number, (before, after) in enumerate(zip([bands[0], *bands], bands, strict=False)):
            condition = _Condition(spec.source[1:], before, config.margin)
            is_last = number == len(config.widths)
            activation = None if is_last else _Activation(before, after, config.alias_free)
            inputs, outputs = widths[number] + seen, widths[number + 1]
            self.layers.append(Layer(inputs, outputs, config.style_dim, condition, activation))

    def forward(
        self, latent: Tensor, small: Tensor, with_powers: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Clips (N, C, T, H, W) from `small` (N, C, T + 2 context, h, w), both about in [-1, 1]."""
        # Each frame's window becomes channels: all of the first colour, then the second, and so on.
        windows = small.unfold(2, 2 * self.context + 1, 1).movedim(1, -2).flatten(4)
        style, x, powers = self.mapping(latent), None, []
        for layer in self.layers:
            assert isinstance(layer, Layer)
            seen = layer.condition(windows)
            x = seen if x is None else torch.cat([x, seen.to(x.dtype)], -1)
            powers += [power(x)] if with_powers else []
            x = layer(x, style)
        assert x is not None
        clips = x.movedim(-1, 1).float() * OUTPUT_SCALE
        if self.residual:
            clips = clips + enlarged(crop(small, 2, clips.shape[2]), self.size)
        return (clips, torch.stack(powers, 1)) if with_powers else clips
