"""Layers with an equalised learning rate (Karras et al. 2018): unit weights, scaled when they are used."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SLOPE = 0.2
AFTER_ACTIVATION = math.sqrt(2 / (1 + _SLOPE**2))
"""The gain that restores the magnitude which `activate` takes away."""


def activate(x: Tensor) -> Tensor:
    return F.leaky_relu(x, _SLOPE)


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, gain: float = AFTER_ACTIVATION) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scale = gain / math.sqrt(inputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x * self.scale, self.weight, self.bias)


class Conv(nn.Module):
    """Over images, or with `clips` over time as well. With `halve`, every dimension halves."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        halve: bool = False,
        clips: bool = False,
        gain: float = AFTER_ACTIVATION,
    ) -> None:
        super().__init__()
        edge, self.stride = (4, 2) if halve else (3, 1)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, *[3] * clips, edge, edge))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scale = gain / math.sqrt(self.weight[0].numel())

    def forward(self, x: Tensor) -> Tensor:
        convolve = F.conv3d if x.ndim == 5 else F.conv2d
        return convolve(x, self.weight * self.scale, self.bias, self.stride, 1)


class Doubling(nn.Module):
    """A transposed convolution. Its kernel is twice its stride, so all pixels get equally many taps."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs, 4, 4))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scale = gain / math.sqrt(4 * inputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv_transpose2d(x, self.weight * self.scale, self.bias, 2, 1)
