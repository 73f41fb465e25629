"""LongVideoGAN's two discriminators (Brooks et al. 2022). Inside, clips are (N, T, H, W, C)."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posthoc.data.types import DataSpec
from posthoc.families.gan.equalised import AFTER_ACTIVATION, Dense, activate
from posthoc.families.long_video.generator import BILINEAR, convolve
from posthoc.methods.resampling import fir
from posthoc.methods.sizes import Width
from posthoc.schema import Section

_HEAD_CONVOLUTIONS = 3


class LongDiscriminatorConfig(Section):
    channels: tuple[Width, ...] = Field((32, 64, 128, 256, 512), min_length=2, max_length=10)
    """Before the first block, and after each. Every block halves space, and all but the first halve time."""
    reach: int = Field(2, ge=0, le=8)
    """The steps each way that those blocks' convolutions see."""
    head: Width = 1024
    """The width of the layers that see whole frames."""


class StackedDiscriminatorConfig(Section):
    channels: tuple[Width, ...] = Field((64, 128, 256, 512, 512, 512, 512), min_length=2, max_length=12)
    """Before the first block, and after each. Every block halves height and width."""


def _squared(x: Tensor) -> Tensor:
    """(..., H, W) in the middle of a square of zeros."""
    down, across = (max(x.shape[-2:]) - size for size in x.shape[-2:])
    return F.pad(x, (across // 2, across - across // 2, down // 2, down - down // 2))


class _Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, reach: int, edge: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 2 * reach + 1, edge, edge))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scale, self.reach = AFTER_ACTIVATION / math.sqrt(self.weight[0].numel()), reach

    def forward(self, x: Tensor) -> Tensor:
        return activate(convolve(x, self.weight * self.scale, self.bias, self.reach))


class _Block(nn.Module):
    bilinear: Tensor

    def __init__(self, inputs: int, outputs: int, reach: int, halved: tuple[int, ...]) -> None:
        super().__init__()
        self.first, self.second = _Conv(inputs, inputs, reach, 3), _Conv(inputs, outputs, reach, 3)
        self.skip, self.halved = Dense(inputs, outputs, gain=1), halved
        self.register_buffer("bilinear", torch.tensor(BILINEAR), persistent=False)

    def _halve(self, x: Tensor) -> Tensor:
        for dim in self.halved:
            x = fir(x, self.bilinear, dim, down=2, padding=(1, 1 + x.shape[dim] % 2))
        return x

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self._halve(self.first(x))) + self.skip(self._halve(x))) / math.sqrt(2)


class LongDiscriminator(nn.Module):
    """One logit for each clip."""

    def __init__(self, config: LongDiscriminatorConfig, spec: DataSpec) -> None:
        super().__init__()
        assert spec.frames
        widths, head = config.channels, config.head
        self.from_colors = Dense(spec.channels, widths[0])
        self.blocks = nn.ModuleList(
            _Block(*pair, config.reach, (1, 2, 3)) if number else _Block(*pair, 0, (2, 3))
            for number, pair in enumerate(pairwise(widths))
        )
        places = math.ceil(max(spec.height, spec.width) / 2 ** len(self.blocks)) ** 2
        steps = math.ceil(spec.frames / 2 ** (len(self.blocks) - 1))
        self.from_frame = Dense(places * widths[-1], head)
        self.over_time = nn.Sequential(*(_Conv(head, head, 1, 1) for _ in range(_HEAD_CONVOLUTIONS)))
        self.from_clip = Dense(steps * head, head)
        self.to_logit = Dense(head, 1, gain=1)

    def forward(self, x: Tensor, label: None = None) -> Tensor:
        x = activate(self.from_colors(_squared(x).movedim(1, -1).contiguous()))
        for block in self.blocks:
            x = block(x)
        x = self.over_time(activate(self.from_frame(x.flatten(2)))[:, :, None, None])
        return self.to_logit(activate(self.from_clip(x.flatten(1))))[:, 0]


class StackedDiscriminator(nn.Module):
    """StyleGAN2's residual discriminator (Karras et al. 2020), on a few `frames` stacked as channels."""

    def __init__(self, config: StackedDiscriminatorConfig, spec: DataSpec, frames: int) -> None:
        super().__init__()
        widths = config.channels
        self.from_colors = Dense(spec.channels * frames, widths[0])
        self.blocks = nn.Sequential(*(_Block(*pair, 0, (2, 3)) for pair in pairwise(widths)))
        places = math.ceil(max(spec.height, spec.width) / 2 ** len(self.blocks)) ** 2
        self.last = _Conv(widths[-1], widths[-1], 0, 3)
        self.from_layout = Dense(places * widths[-1], widths[-1])
        self.to_logit = Dense(widths[-1], 1, gain=1)

    def forward(self, x: Tensor, label: None = None) -> Tensor:
        x = _squared(x).flatten(1, 2).movedim(1, -1).contiguous()[:, None]
        x = self.last(self.blocks(activate(self.from_colors(x))))
        return self.to_logit(activate(self.from_layout(x.flatten(1))))[:, 0]
