"""Masked-token training and parallel decoding (Chang et al. 2022, 2023). Tokens are (N, L)."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.methods.pixels import check_finite
from posthoc.seeding import Noise

MEAN_SHARE = 2 / math.pi
"""The share of tokens that the cosine schedule masks on average."""


def mask_counts(noise: Noise, length: int) -> Tensor:
    return (length * torch.cos(noise.uniform("mask ratio") * (math.pi / 2))).round().clamp(min=1).long()


def _lowest(values: Tensor, counts: Tensor) -> Tensor:
    """Exactly `counts` places of each row, however many values tie."""
    return values.argsort(dim=1, stable=True).argsort(dim=1) < counts[:, None]


def training_mask(noise: Noise, length: int) -> Tensor:
    return _lowest(noise.uniform("mask places", length), mask_counts(noise, length))


def masked_cross_entropy(logits: Tensor, tokens: Tensor, mask: Tensor, smoothing: float = 0.0) -> Tensor:
    """Each sample's sum over its masked places."""
    each = F.cross_entropy(
        logits.float().flatten(0, 1), tokens.flatten(), reduction="none", label_smoothing=smoothing
    )
    return (each.view_as(tokens) * mask).sum(1)


def decode(
    predict: Callable[[Tensor, int], Tensor],
    tokens: Tensor,
    mask_id: int,
    steps: int,
    temperature: float,
    noise: Noise,
) -> Tensor:
    """Fill the places that hold `mask_id`. `predict(tokens, step)` gives logits (N, L, codes).

    Each step draws every open place and reopens the least confident. Samples may differ in their open places.
    """
    open_at_first = (tokens == mask_id).sum(1)
    for step in range(steps):
        is_open, progress = tokens == mask_id, (step + 1) / steps
        logits = predict(tokens, step).float()
        annealed, draws = temperature * (1 - progress), noise.fork(step)
        # The largest of logits plus Gumbel noise is a draw from their softmax at that temperature.
        perturbed = logits + annealed * draws.gumbel("token", *logits.shape[1:]) if annealed else logits
        drawn = perturbed.argmax(-1)
        tokens = torch.where(is_open, drawn, tokens)
        if step + 1 < steps:
            confidence = logits.gather(-1, drawn[..., None])[..., 0]
            confidence = confidence + annealed * draws.gumbel("confidence", tokens.shape[1])
            scheduled = (open_at_first * math.cos(progress * math.pi / 2)).long()
            counts = scheduled.minimum(is_open.sum(1) - 1).clamp(min=1)
            reopened = _lowest(confidence.masked_fill(~is_open, math.inf), counts) & is_open
            tokens = tokens.masked_fill(reopened, mask_id)
    check_finite(logits)
    return tokens
