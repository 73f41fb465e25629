"""Layers with an equalised learning rate (Karras et al. 2018): unit weights, scaled when they are used."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SLOPE = 0.2
_LIMIT = 256
_MAGNITUDE_DECAY = 0.999
EPSILON = 1e-8
AFTER_ACTIVATION = math.sqrt(2 / (1 + _SLOPE**2))
"""The gain that restores the magnitude which `activate` takes away."""


def activate(x: Tensor) -> Tensor:
    return F.leaky_relu(x, _SLOPE)


def lrelu(x: Tensor) -> Tensor:
    """StyleGAN's activation, which carries its own gain."""
    return activate(x) * math.sqrt(2)


def clamped(x: Tensor) -> Tensor:
    """Within what 16 bits can convolve without an overflow (Karras et al. 2020)."""
    return F.hardtanh(x, -_LIMIT, _LIMIT)  # Its backward pass is far quicker than that of `clamp`.


class Dense(nn.Module):
    """`rate` slows the layer's learning. `bias` is its initial value."""

    def __init__(
        self, inputs: int, outputs: int, gain: float = AFTER_ACTIVATION, rate: float = 1, bias: float = 0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full((outputs,), bias / rate))
        self.scale, self.rate = rate * gain / math.sqrt(inputs), rate

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x * self.scale, self.weight, self.bias if self.rate == 1 else self.bias * self.rate)


class Mapping(nn.Module):
    """StyleGAN's mapping network, from noise (..., inputs) to styles (..., outputs)."""

    def __init__(self, inputs: int, outputs: int, rate: float = 0.01) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Dense(size, outputs, gain=1, rate=rate) for size in (inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt()
        for layer in self.layers:
            x = lrelu(layer(x))
        return x


class Magnitude(nn.Module):
    """The running root mean square of a tensor, which its reader divides it by."""

    log_magnitude: Tensor

    def __init__(self) -> None:
        super().__init__()
        # A logarithm, since a reconstructed average may weigh some snapshots negatively.
        self.register_buffer("log_magnitude", torch.zeros(()))

    def inverse(self) -> Tensor:
        return (-self.log_magnitude).exp()


def power(x: Tensor) -> Tensor:
    """Each item's mean square."""
    norm = torch.linalg.vector_norm(x.detach(), dim=tuple(range(1, x.ndim)), dtype=torch.float32)
    return norm.square() / x[0].numel()


class Measured(nn.Module):
    """A generator that, called `with_powers`, also returns (items, magnitudes): a `power` for each of its
    `Magnitude`s, in their order as modules."""

    @torch.no_grad()
    def track(self, powers: Tensor) -> None:
        """Move the running magnitudes toward one batch's mean squares."""
        logs = [module.log_magnitude for module in self.modules() if isinstance(module, Magnitude)]
        old = torch.stack(logs)
        new = torch.lerp(powers, (2 * old).exp(), _MAGNITUDE_DECAY).log() / 2
        for log, value in zip(logs, torch.where(new.isfinite(), new, old), strict=True):
            log.copy_(value)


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
