"""Scaled dot-product attention, by the kernel that suits the device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_PLACES = 256


class Attends(nn.Module):
    """A block with self-attention."""

    def __init__(self) -> None:
        super().__init__()
        self.attention: Callable[[Tensor, Tensor, Tensor], Tensor] = attention
        """A network of several views puts its own here."""


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """All are (N, heads, places, channels). `bias` (1, heads, places, places) is added to the logits."""
    places, channels = query.shape[2:]
    # The CPU's fused kernel has a slow backward in 16 bits. For few places, plain products beat it.
    if query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16 and places <= _FEW_PLACES:
        logits = (query @ key.mT).mul_(channels**-0.5)
        return (logits if bias is None else logits.add_(bias)).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, bias)
