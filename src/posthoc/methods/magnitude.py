"""Magnitude-preserving layers (Karras et al. 2024, appendix B)."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posthoc.devices import is_sharded, local_part

EPSILON = 1e-4
_NEARLY_ZERO = 1e-12
"""Rounding loses it beside any usual weight, and a row of zeros gets a length to divide by."""
SILU_GAIN = 1 / 0.596
"""Brings SiLU's output back to unit magnitude. Callers fold it into the next layer's weight."""


def _row_dims(rows: Tensor) -> tuple[int, ...]:
    return tuple(range(1, rows.ndim))


def _norms(rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=_row_dims(rows), keepdim=True, dtype=dtype)


class _ToLength(torch.autograd.Function):
    """gain * x / (|x| + epsilon) for each row x (eq. 47). Autograd's own backward takes twice the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Any, epsilon: float) -> Tensor:
        norm = _norms(x)
        divisor = norm + epsilon
        scale = torch.div(gain, divisor).to(x.dtype)
        ctx.save_for_backward(x, norm, divisor, scale)
        return x * scale

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, norm, divisor, scale = ctx.saved_tensors
        # A convolution gives its weight's gradient channels last, and mixed layouts are slow to combine.
        gradient = gradient.contiguous()
        along_x = (gradient * x).sum(_row_dims(x), keepdim=True, dtype=torch.float32) / divisor
        radial = (along_x / norm.clamp(min=1e-30)).to(x.dtype)
        tangential = torch.addcmul(gradient, x, radial, value=-1)
        return tangential.mul_(scale), along_x.sum() if ctx.needs_input_grad[1] else None, None


def _fused_to_length(rows: Tensor, gain: Tensor | float, epsilon: float) -> Tensor:
    """The same by weight normalisation's kernel, which takes one pass each way, and no row of zeros.

    The kernel has no epsilon. The gain makes up for that, except in the gradient along each row.
    """
    norm = _norms(rows.detach(), rows.dtype)
    return torch._weight_norm(rows, norm / (norm + epsilon) * gain)


def _learns_eagerly_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def normalise(x: Tensor, dim: int) -> Tensor:
    """Unit root mean square along `dim`, which is best the innermost in memory."""
    vectors, root_count = x.movedim(dim, -1), math.sqrt(x.shape[dim])
    # In float32, the fused gradient's error would add up over the layers to more than rounding does.
    is_fused = x.dtype == torch.bfloat16 and _learns_eagerly_on_cpu(x)
    to_length = _fused_to_length if is_fused else _ToLength.apply
    rows = to_length(vectors.flatten(0, -2), root_count, EPSILON * root_count)
    return rows.view(vectors.shape).movedim(-1, dim)


def sum_weights(balance: float) -> tuple[float, float]:
    """The factors of a and b in a sum that keeps unit magnitude; `balance` is b's share."""
    length = math.hypot(1 - balance, balance)
    return (1 - balance) / length, balance / length


def concatenate(a: Tensor, b: Tensor, balance: float) -> Tensor:
    """Join along channels, so that b has the share `balance` whatever the two widths."""
    width = a.shape[1] + b.shape[1]
    parts = []
    for part, share in zip((a, b), sum_weights(balance), strict=True):
        factor = share * math.sqrt(width / part.shape[1])
        parts.append(part if math.isclose(factor, 1) else part * factor)
    return torch.cat(parts, dim=1)


class Fourier(nn.Module):
    """(N,) to (N, channels) random Fourier features, always in float32."""

    freqs: Tensor
    phases: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("freqs", 2 * math.pi * torch.randn(channels))
        self.register_buffer("phases", 2 * math.pi * torch.rand(channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.phases.float(), x.float()[:, None], self.freqs.float()).cos() * math.sqrt(2)


class MPLayer(nn.Module):
    """A bias-free convolution, or a linear layer if `kernel` is 0, whose rows act with unit length."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, *([kernel, kernel] if kernel else [])))
        self.root_fan_in = math.sqrt(inputs * max(kernel, 1) ** 2)
        self.fixed: dict[torch.dtype, Tensor] | None = None
        """Within `fixed_weights`, the effective weight in each type that it has been used in."""
        force_weight_norm(self)

    def effective_weight(self, gain: Tensor | float = 1.0) -> Tensor:
        if _learns_eagerly_on_cpu(self.weight):
            return _fused_to_length(self.weight + _NEARLY_ZERO, gain, EPSILON * self.root_fan_in)
        return _ToLength.apply(self.weight, gain, EPSILON * self.root_fan_in)

    def weight_for(self, x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        """The effective weight in the type and layout of the activations."""
        # A compiled network outlives `fixed_weights`, while an exported one should hold the fixed weights.
        is_compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
        fixed = {} if is_compiled or self.fixed is None else self.fixed
        if x.dtype not in fixed:
            weight = self.effective_weight(gain)
            layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
            fixed[x.dtype] = weight.to(x.dtype, memory_format=layout)
        return fixed[x.dtype]

    def forward(self, x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        weight = self.weight_for(x, gain)
        if weight.ndim == 2:
            return F.linear(x, weight)
        return F.conv2d(x, weight, padding=weight.shape[-1] // 2)


class UpsamplingLayer(MPLayer):
    """Repeats each pixel 2x2 and convolves 3x3, as one transposed convolution with 4/9 of the products."""

    def effective_weight(self, gain: Tensor | float = 1.0) -> Tensor:
        weight = super().effective_weight(gain * 4).transpose(0, 1).flip(2, 3)
        # Taps that fall on copies of the same pixel are summed, which the 4 makes of this mean.
        return F.avg_pool2d(weight.contiguous(memory_format=torch.channels_last), 2, stride=1, padding=1)

    def forward(self, x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        return F.conv_transpose2d(x, self.weight_for(x, gain), stride=2, padding=1)


@contextmanager
def fixed_weights(networks: Iterable[nn.Module]) -> Iterator[None]:
    """Normalise each weight once for the whole block, in which no weight or gain may change or learn.

    Sharded layers are left out, since keeping their whole weights would undo the sharding.
    """
    modules = (module for network in networks for module in network.modules())
    layers = [m for m in modules if isinstance(m, MPLayer) and m.fixed is None and not is_sharded(m.weight)]
    for layer in layers:
        layer.fixed = {}
    try:
        yield
    finally:
        for layer in layers:
            layer.fixed = None


@torch.no_grad()
def force_weight_norm(network: nn.Module) -> None:
    """Put every trained `MPLayer` row back at unit magnitude, so that the learning rate keeps its meaning.

    It runs between steps on the stored weights. Rows are independent, so FSDP2 shards need no exchange.
    """
    layers = [m for m in network.modules() if isinstance(m, MPLayer) and m.weight.requires_grad]
    if not layers:
        return
    rows = [local_part(layer.weight) for layer in layers]
    magnitudes = [_norms(weight) for weight in rows]
    torch._foreach_div_(magnitudes, [layer.root_fan_in for layer in layers])
    torch._foreach_add_(magnitudes, EPSILON)
    torch._foreach_div_(rows, magnitudes)
