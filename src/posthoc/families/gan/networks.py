"""A generator and discriminators for images or clips of any size."""

import math

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from posthoc.data.types import DataSpec
from posthoc.errors import PosthocError
from posthoc.families.gan.equalised import Conv, Dense, Doubling, Magnitude, Measured, activate, power
from posthoc.methods.resampling import translate
from posthoc.methods.sizes import Depth, Width
from posthoc.schema import Section

_SMALLEST_EDGE = 3
_CHANGE_GAIN = 2


class PyramidConfig(Section):
    """Levels from half the image's size down to an edge of 3 to 6 pixels."""

    channels: PositiveInt = 32
    """The width of the finest level. Each coarser one has twice as many, up to `max_channels`."""
    max_channels: Width = 256
    blocks: Depth = 0
    """Residual convolutions at each level."""

    def widths(self, spec: DataSpec) -> list[int]:
        """From the finest level to the coarsest."""
        levels = (min(spec.height, spec.width) // _SMALLEST_EDGE).bit_length() - 1
        if levels < 1:
            raise PosthocError(
                f"adversarial training needs at least {2 * _SMALLEST_EDGE} pixels each way, and the data is "
                f"{spec.height}x{spec.width}. Raise data.resolution."
            )
        return [min(self.channels << level, self.max_channels) for level in range(levels)]


class _Layer(Magnitude):
    """Activates, divides by the running magnitude, scales each channel by the style, and convolves."""

    def __init__(self, conv: Conv | Doubling, channels: int, style_dim: int) -> None:
        super().__init__()
        self.conv, self.modulation = conv, Dense(style_dim, channels, gain=0.5)

    def forward(self, x: Tensor, style: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and each item's mean square before the division."""
        active = activate(x)
        scale = (1 + self.modulation(style)) * self.inverse()
        y = self.conv(active * scale[:, :, None, None].to(x.dtype))
        return (x + y if isinstance(self.conv, Conv) else y), power(active)


class Generator(Measured):
    """Draws each frame of a clip from the clip's latent and that frame's motion signals.

    The signals change the style. They also slide `sprites` pictures over a still one, all of which are
    added, so that a thing can move without being learnt anew at every place.
    """

    def __init__(
        self, config: PyramidConfig, spec: DataSpec, latent_dim: int, motion_dim: int = 0, sprites: int = 0
    ) -> None:
        super().__init__()
        self.size, self.colors, widths = (spec.height, spec.width), spec.channels, config.widths(spec)
        style_dim, labels = widths[-1], spec.label_width
        self.from_latent = Dense(latent_dim, style_dim, gain=1)
        self.from_label = Dense(labels, style_dim, gain=_label_gain(spec)) if labels else None
        self.from_motion = Dense(motion_dim, style_dim, gain=0.1) if motion_dim else None
        self.to_offsets = Dense(motion_dim, 2 * sprites, gain=0.5) if sprites else None
        self.to_style = Dense(style_dim, style_dim)
        self.coarsest = self._size_at(len(widths))
        self.to_features = Dense(style_dim, widths[-1] * math.prod(self.coarsest))
        layers, self.levels, outputs = [], [], spec.channels * (1 + sprites)
        for level in reversed(range(len(widths))):
            width = widths[level]
            convs: list[Conv | Doubling] = [Conv(width, width, gain=0.3) for _ in range(config.blocks)]
            convs.append(Doubling(width, widths[level - 1]) if level else Doubling(width, outputs, 0.5))
            layers += [_Layer(conv, width, style_dim) for conv in convs]
            self.levels += [level + 1] * config.blocks + [level]
        self.layers = nn.ModuleList(layers)

    def _size_at(self, level: int) -> tuple[int, int]:
        return math.ceil(self.size[0] / 2**level), math.ceil(self.size[1] / 2**level)

    def forward(
        self, latent: Tensor, label: Tensor | None, motion: Tensor | None = None, with_powers: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Images in [-1, 1], or clips (N, C, T, H, W) for `motion` (N, T, D).

        `with_powers` adds the mean squares (images or frames, layers) that `track` takes.
        """
        hidden = self.from_latent(latent)
        if self.from_label is not None:
            hidden = hidden + self.from_label(label)
        if self.from_motion is not None:
            hidden = (hidden[:, None] + self.from_motion(motion)).flatten(0, 1)
        style = activate(self.to_style(activate(hidden)))
        x = self.to_features(style).unflatten(1, (*self.coarsest, -1)).permute(0, 3, 1, 2)
        powers = []
        for layer, level in zip(self.layers, self.levels, strict=True):
            x, square = layer(x, style)
            height, width = self._size_at(level)
            x = x[:, :, :height, :width]
            powers.append(square)
        if self.to_offsets is not None:
            x = self._compose(x, self.to_offsets(motion).flatten(0, 1).float())
        x = x.float().tanh()
        if motion is not None:
            x = x.unflatten(0, motion.shape[:2]).transpose(1, 2)
        return (x, torch.stack(powers, 1)) if with_powers else x

    def _compose(self, x: Tensor, offsets: Tensor) -> Tensor:
        pictures = x.contiguous().unflatten(1, (-1, self.colors))
        reach = min(self.size) / 3
        sprites = translate(pictures[:, 1:], offsets.unflatten(1, (-1, 2)).tanh() * reach)
        return pictures[:, 0] + sprites.sum(1)


class _Pyramid(nn.ModuleList):
    """A discriminator's convolutions, from (N, C, ...) to (N, ..., C). Each level halves every dimension."""

    def __init__(self, config: PyramidConfig, spec: DataSpec, channels: int) -> None:
        super().__init__()
        widths, clips = config.widths(spec), bool(spec.frames)
        for inputs, width in zip((channels, *widths), widths, strict=False):
            self.append(Conv(inputs, width, halve=True, clips=clips))
            self.extend(Conv(width, width, clips=clips, gain=0.3) for _ in range(config.blocks))
        self.width = widths[-1]
        self.places = (spec.height >> len(widths)) * (spec.width >> len(widths))
        self.steps = math.ceil((spec.frames or 1) / 2 ** len(widths))

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        for conv in self:
            x = activate(conv(x)) if conv.stride == 2 else x + activate(conv(x))
        return x.movedim(1, -1)


class Discriminator(nn.Module):
    """One logit for each image or clip. No sample sees another, so how a batch is split changes nothing."""

    def __init__(self, config: PyramidConfig, spec: DataSpec) -> None:
        super().__init__()
        self.convs = _Pyramid(config, spec, spec.channels)
        width, labels = self.convs.width, spec.label_width
        self.from_layout = Dense(self.convs.steps * self.convs.places * width, width)
        # What this path learns of a shape at one place holds at all of them.
        self.to_local = Dense(width, 4 * width)
        self.from_local = Dense(4 * width, width, gain=3)
        self.to_logit = Dense(width, 1)
        self.from_label = Dense(labels, width, gain=_label_gain(spec)) if labels else None

    def forward(self, x: Tensor, label: Tensor | None) -> Tensor:
        places = self.convs(x).flatten(1, -2)
        hidden = activate(self.from_layout(places.flatten(1))) / 2
        hidden = hidden + self.from_local(activate(self.to_local(places)).mean(1))
        logit = self.to_logit(hidden)[:, 0]
        if self.from_label is None:
            return logit
        # The projection of Miyato and Koyama (2018).
        return logit + (hidden * self.from_label(label)).sum(1) / math.sqrt(hidden.shape[1])


class StepwiseDiscriminator(nn.Module):
    """A logit for each of a clip's coarsest steps. They share their weights, so each clip teaches more."""

    def __init__(self, config: PyramidConfig, spec: DataSpec) -> None:
        super().__init__()
        self.convs = _Pyramid(config, spec, 2 * spec.channels)
        width = self.convs.width
        self.from_layout = Dense(self.convs.places * width, width)
        self.to_local = Dense(width, 4 * width)
        self.from_local = Dense(4 * width, width, gain=1.5)
        self.to_logit = Dense(width, 1)

    def forward(self, x: Tensor, label: None = None) -> Tensor:
        # The change is small beside the frames, and would otherwise be noticed late.
        change = _CHANGE_GAIN * x.diff(dim=2, prepend=x[:, :, :1])
        places = self.convs(torch.cat([x, change], 1)).flatten(2, -2)
        layout = activate(self.from_layout(places.flatten(2)))
        local = self.from_local(activate(self.to_local(places)).mean(2))
        return self.to_logit(layout + local)[..., 0]


def _label_gain(spec: DataSpec) -> float:
    """A one-hot vector has far less than unit variance."""
    return math.sqrt(len(spec.classes) or 1)
