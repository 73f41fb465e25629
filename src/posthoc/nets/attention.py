"""Scaled dot-product attention, by the kernel that suits the device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_PLACES = 256


class Attends(nn.Module):
    """A block with self-attention."""

    views = 1
    """So many neighbours in the batch show one object, and attend to each other."""


def attention(query: Tensor, key: Tensor, value: Tensor, views: int = 1) -> Tensor:
    """All are (N, heads, places, channels). Each group of `views` items shares its places."""
    if views > 1:
        joined = (x.unflatten(0, (-1, views)).transpose(1, 2).flatten(2, 3) for x in (query, key, value))
        return attention(*joined).unflatten(2, (views, -1)).transpose(1, 2).flatten(0, 1)
    places, channels = query.shape[2:]
    # The CPU's fused kernel has a slow backward in 16 bits. For few places, plain products beat it.
    if query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16 and places <= _FEW_PLACES:
        return (query @ key.mT).mul_(channels**-0.5).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value)
