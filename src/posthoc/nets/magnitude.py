"""Magnitude-preserving layers (Karras et al. 2024, appendix B)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-4
SILU_GAIN = 1 / 0.596
"""Brings SiLU's output back to unit magnitude. Callers fold it into the next layer's weight."""


def _row_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(
        weight, dim=tuple(range(1, weight.ndim)), keepdim=True, dtype=torch.float32
    )


def normalise(x: Tensor, dim: int) -> Tensor:
    """Unit root mean square along `dim`."""
    # A mean of squares is several times faster on a CPU than vector_norm over channels-last data.
    square = x.float().square().mean(dim, keepdim=True)
    return x * (square.add(1e-30).sqrt() + EPSILON).reciprocal().to(x.dtype)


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
        force_weight_norm(self)

    def effective_weight(self, gain: Tensor | float = 1.0) -> Tensor:
        scale = gain / (_row_norms(self.weight) + EPSILON * self.root_fan_in)
        return self.weight * scale.to(self.weight.dtype)

    def forward(self, x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        weight = self.effective_weight(gain).to(x.dtype)
        if weight.ndim == 2:
            return F.linear(x, weight)
        return F.conv2d(x, weight, padding=weight.shape[-1] // 2)


@torch.no_grad()
def force_weight_norm(network: nn.Module) -> None:
    """Put every trained `MPLayer` row back at unit magnitude, so that the learning rate keeps its meaning.

    It runs between steps on the stored weights. Rows are independent, so FSDP2 shards need no exchange.
    """
    layers = [m for m in network.modules() if isinstance(m, MPLayer) and m.weight.requires_grad]
    if not layers:
        return
    rows = [m.weight.to_local() if hasattr(m.weight, "to_local") else m.weight for m in layers]
    magnitudes = [_row_norms(weight) for weight in rows]
    torch._foreach_div_(magnitudes, [layer.root_fan_in for layer in layers])
    torch._foreach_add_(magnitudes, EPSILON)
    torch._foreach_div_(rows, magnitudes)
