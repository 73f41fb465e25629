"""LongVideoGAN's first generator (Brooks et al. 2022): a clip is a function of filtered noise alone.

Inside, clips are (N, T, H, W, C). Nothing is padded along time: each convolution uses up a step at each end.
"""

import math
from typing import Annotated, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor, nn

from posthoc.data.types import DataSpec
from posthoc.families.gan.equalised import (
    EPSILON,
    Dense,
    Magnitude,
    Mapping,
    Measured,
    activate,
    clamped,
    power,
)
from posthoc.families.gan.motion import filter_bank
from posthoc.methods.resampling import crop, fir, lowpass
from posthoc.methods.sizes import Width
from posthoc.schema import Section

BILINEAR = (1 / 8, 3 / 8, 3 / 8, 1 / 8)
OUTPUT_SCALE = 0.25
_GAIN = math.sqrt(2)
_SPARE_STEPS = (2, 4, 5)
"""At each end of a block's input, by halvings of the frame rate; further ones need as many as the last."""
_HALVING_REACH = 5
"""The steps at each end of the halved styles that the filter's zero padding reaches."""
Taps = Annotated[int, Field(ge=4, le=2**16)]


class NoiseConfig(Section):
    channels: int = Field(8, gt=0, le=64)
    filters: int = Field(128, gt=0, le=512)
    """Each smooths every channel. Their lengths rise geometrically from `shortest` to `longest` frames."""
    shortest: Taps = 125
    longest: Taps = 5000

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.shortest > self.longest:
            raise ValueError(f"shortest is {self.shortest}, which is more than longest, {self.longest}.")
        return self


class LongGeneratorConfig(Section):
    noise: NoiseConfig = NoiseConfig()
    style_dim: Width = 1024
    style_gain: float = Field(1, gt=0, le=16)
    """Scales the styles' effect on the blocks. Below 1, an untrained network's clips change more calmly."""
    slow_colors: bool = False
    """Whether the colour layer has a style of its own, from the longest filter alone."""
    temporal: tuple[Width, ...] = Field((512, 512, 512, 512, 256, 256), min_length=1, max_length=9)
    """The widths of the blocks that convolve over time. All but the last double the frame rate."""
    spatial: tuple[Width, ...] = Field((128, 128, 64, 64), max_length=32)
    """The widths of the blocks after them, which see one frame at a time."""
    enlarging: tuple[NonNegativeInt, ...] = (1, 3, 6, 8)
    """The blocks that double height and width, counted from 0 through both lists."""

    @model_validator(mode="after")
    def _names_blocks(self) -> Self:
        count = len(self.temporal) + len(self.spatial)
        if max(self.enlarging, default=0) >= count:
            raise ValueError(
                f"enlarging names block {max(self.enlarging)}, but temporal and spatial give blocks 0 to "
                f"{count - 1}. Set all three together."
            )
        return self


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, time_padding: int = 0) -> Tensor:
    """(N, T, H, W, C) by `weight` (out, C, t, h, w), which keeps height and width."""
    padding = (time_padding, weight.shape[3] // 2, weight.shape[4] // 2)
    return F.conv3d(x.movedim(-1, 1), weight, bias, padding=padding).movedim(1, -1)


def everywhere(values: Tensor, x: Tensor) -> Tensor:
    """(N, T, C), for every pixel of `x`."""
    return values[:, :, None, None].to(x.dtype)


class _Modulated(Magnitude):
    """StyleGAN2's modulated convolution, with a style for each frame."""

    def __init__(self, inputs: int, outputs: int, config: LongGeneratorConfig, span: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, span, 3, 3))
        self.affine = Dense(config.style_dim, inputs, gain=config.style_gain, bias=1)

    def forward(self, x: Tensor, w: Tensor, added: Tensor, gain: float = 1) -> Tensor:
        weight = self.weight / math.sqrt(self.weight[0].numel())
        style = self.affine(crop(w, 1, x.shape[1]))
        y = convolve(x * everywhere(style * self.inverse(), x), weight)
        variance = F.linear(crop(style, 1, y.shape[1]).square(), weight.square().sum((2, 3, 4)))
        return added.to(y.dtype).addcmul(y, everywhere(gain * (variance.float() + EPSILON).rsqrt(), y))


class _Block(nn.Module):
    """Two convolutions beside a skip. `size` is that of its output, if it enlarges."""

    bilinear: Tensor

    def __init__(
        self, inputs: int, outputs: int, config: LongGeneratorConfig, span: int, size: tuple[int, int] | None
    ) -> None:
        super().__init__()
        self.first = _Modulated(inputs, inputs, config, span)
        self.second = _Modulated(inputs, outputs, config, span)
        self.skip = nn.Parameter(torch.randn(outputs, inputs))
        self.first_bias = nn.Parameter(torch.zeros(inputs))
        self.second_bias = nn.Parameter(torch.zeros(outputs))
        self.size, self.used_steps = size, 2 * (span - 1)
        self.register_buffer("bilinear", torch.tensor(BILINEAR), persistent=False)

    def _doubled(self, x: Tensor, dim: int, length: int) -> Tensor:
        return crop(fir(x, self.bilinear, dim, up=2, padding=(2, 1)), dim, length)

    def forward(self, x: Tensor, w: Tensor, doubled_to: int | None = None) -> tuple[Tensor, list[Tensor]]:
        """The output, at twice the frame rate if `doubled_to` gives its length, and both inputs."""
        # The activation's gain goes into small tensors. After the sum, it cancels the sum's 1 / sqrt(2).
        hidden = clamped(activate(self.first(x, w, self.first_bias * _GAIN, _GAIN)))
        skip = self.skip * (self.first.inverse() / math.sqrt(x.shape[-1]))
        y = self.second(hidden, w, F.linear(crop(x, 1, x.shape[1] - self.used_steps), skip))
        if doubled_to:
            y = self._doubled(y, 1, doubled_to)
        if self.size:
            y = self._doubled(self._doubled(y, 2, self.size[0]), 3, self.size[1])
        return clamped(activate(y + (self.second_bias * _GAIN).to(y.dtype))), [x, hidden]


class _ToColors(Magnitude):
    def __init__(self, inputs: int, colors: int, style_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(colors, inputs))
        self.bias = nn.Parameter(torch.zeros(colors))
        self.affine = Dense(style_dim, inputs, gain=1, bias=1)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        style = self.affine(crop(w, 1, x.shape[1])) * (self.inverse() / math.sqrt(x.shape[-1]))
        colors = x.flatten(2, 3) @ (style[..., None] * self.weight.T)
        return clamped(colors.float() + self.bias).unflatten(2, x.shape[2:4]) * OUTPUT_SCALE


class LongGenerator(Measured):
    filters: Tensor
    halving: Tensor

    def __init__(self, config: LongGeneratorConfig, spec: DataSpec) -> None:
        super().__init__()
        noise, style_dim, widths = config.noise, config.style_dim, (*config.temporal, *config.spatial)
        self.halvings = len(config.temporal) - 1
        self.period = 2**self.halvings
        """The frames to a step of the slowest block."""
        self.register_buffer("filters", filter_bank(noise.filters, noise.shortest, noise.longest))
        self.register_buffer("halving", lowpass(2 * _HALVING_REACH + 2, 1 / 8, 6 / 8))

        def size_before(block: int) -> tuple[int, int]:
            factor = 2 ** sum(number >= block for number in set(config.enlarging))
            return math.ceil(spec.height / factor), math.ceil(spec.width / factor)

        self.mapping = Mapping(noise.channels * noise.filters, style_dim)
        self.color_mapping = Mapping(noise.channels, style_dim) if config.slow_colors else None
        self.constant = nn.Parameter(torch.randn(*size_before(0), widths[0]))
        self.from_style = Dense(style_dim, widths[0], gain=1)
        self.blocks = nn.ModuleList()
        for number, (inputs, outputs) in enumerate(zip((widths[0], *widths), widths, strict=False)):
            span = 3 if number < len(config.temporal) else 1
            size = size_before(number + 1) if number in config.enlarging else None
            self.blocks.append(_Block(inputs, outputs, config, span, size))
        self.to_colors = _ToColors(widths[-1], spec.channels, style_dim)

    def noise_length(self, frames: int) -> int:
        """Of the white noise from which `frames` frames come out as they would in an endless clip."""
        steps = math.ceil(frames / self.period) + 2 * (_SPARE_STEPS[-1] + _HALVING_REACH)
        return steps * self.period + self.filters.shape[1] - 1

    def _signals(self, noise: Tensor) -> Tensor:
        """(N, frames, channels, filters)."""
        with torch.autocast(noise.device.type, enabled=False):
            signals = F.conv1d(noise.flatten(0, 1)[:, None], self.filters[:, None])
        return signals.unflatten(0, noise.shape[:2]).movedim(-1, 1).contiguous()

    def _styles(self, signals: Tensor) -> list[Tensor]:
        """(N, steps, style_dim) at the frame rate, at half of it, and so on."""
        styles = [self.mapping(signals.flatten(2))]
        for _ in range(self.halvings):
            styles.append(fir(styles[-1], self.halving, 1, down=2, padding=(_HALVING_REACH,) * 2))
        return styles

    def forward(
        self, noise: Tensor, frames: int, starts: Tensor | None = None, with_powers: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Clips (N, C, frames, H, W), about in [-1, 1], from the middle of white noise (N, channels, L).

        With `starts` (N,), they begin at these frames of clips that are one `period` longer.
        """
        made = frames if starts is None else frames + self.period

        def steps(halvings: int) -> int:
            return math.ceil(made / 2**halvings) + 2 * _SPARE_STEPS[min(halvings, len(_SPARE_STEPS) - 1)]

        signals = self._signals(noise)
        styles, slow_signals, tracked = self._styles(signals), signals[..., -1], []
        slowest = self.from_style(crop(styles[-1], 1, steps(self.halvings)))
        x = (self.constant + slowest[:, :, None, None]) / math.sqrt(2)
        for number, block in enumerate(self.blocks):
            halvings = self.halvings - number
            if halvings == 0 and starts is not None:
                x, styles[0], slow_signals = (
                    self._from(starts, crop(one, 1, steps(0))) for one in (x, styles[0], slow_signals)
                )
            x, inputs = block(x, styles[max(halvings, 0)], steps(halvings - 1) if halvings > 0 else None)
            tracked += [power(one) for one in inputs] if with_powers else []
        color_style = styles[0] if self.color_mapping is None else self.color_mapping(slow_signals)
        clips = self.to_colors(x, color_style).movedim(-1, 1)
        return (clips, torch.stack([*tracked, power(x)], 1)) if with_powers else clips

    def _from(self, starts: Tensor, x: Tensor) -> Tensor:
        """Each item of (N, T, ...) from its start on, one `period` shorter."""
        times = starts[:, None] + torch.arange(x.shape[1] - self.period, device=x.device)
        rows = times + torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
        return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)
