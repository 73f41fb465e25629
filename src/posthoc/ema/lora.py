"""Averages of LoRA adapters. (A, B) and (-A, -B) are the same adapter, so it is BA that is averaged."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from posthoc.ema.snapshots import Snapshot

if TYPE_CHECKING:
    from torch import Tensor

_DOWN = re.compile(r"(.*)\.(lora_A|lora_embedding_A|lora_down|lora\.down)(\..+)?")
_UP = {
    "lora_A": "lora_B",
    "lora_embedding_A": "lora_embedding_B",
    "lora_down": "lora_up",
    "lora.down": "lora.up",
}
_EXACT_SVD = 512  # Beyond this size only the leading directions are computed.


class LoraPair(NamedTuple):
    down: str  # A, (rank, inputs, ...)
    up: str  # B, (outputs, rank, ...)
    alpha: str | None  # kohya scales BA by alpha / rank


class Factors(NamedTuple):
    down: "Tensor"
    up: "Tensor"
    kept: float  # squared norms of the factored change, and of what its rank cut off
    lost: float


def find_pairs(snapshot: Snapshot) -> list[LoraPair]:
    """The factors named as peft, diffusers or kohya name them."""
    pairs, entries = [], snapshot.entries
    for name, entry in entries.items():
        if "lora" in name and (match := _DOWN.fullmatch(name)) and len(entry.shape) >= 2:
            up, alpha = f"{match[1]}.{_UP[match[2]]}{match[3] or ''}", f"{match[1]}.alpha"
            if up in entries and math.prod(entries[up].shape[1:]) == entry.shape[0]:
                pairs.append(LoraPair(name, up, alpha if alpha in entries else None))
    return pairs


def _leading(matrix: "Tensor", rank: int) -> tuple["Tensor", "Tensor", "Tensor"]:
    """At least `rank` leading singular vectors and values, by subspace iteration if the matrix is large."""
    import torch

    if min(matrix.shape) <= max(_EXACT_SVD, 4 * rank):
        return torch.linalg.svd(matrix, full_matrices=False)
    basis = torch.randn(matrix.shape[1], 2 * rank + 16, generator=torch.Generator().manual_seed(0)).to(matrix)
    for _ in range(4):
        left = torch.linalg.qr(matrix @ basis).Q
        basis = matrix.T @ left
    u, s, vh = torch.linalg.svd(basis.T, full_matrices=False)
    return left @ u, s, vh


def average_products(
    downs: Sequence["Tensor"], ups: Sequence["Tensor"], coefficients: "Tensor", rank: int
) -> Iterator[Factors]:
    """For each row of coefficients, the factors of rank `rank` nearest to the sum of c * B A."""
    import torch
    from torch.nn.functional import pad

    down = torch.cat([tensor.flatten(1) for tensor in downs]).double()
    up = torch.cat([tensor.flatten(1) for tensor in ups], 1).double()
    # In orthonormal bases of the stacked factors, the product is no larger than they are.
    (left, up), (right, down) = torch.linalg.qr(up), torch.linalg.qr(down.T)
    for row in coefficients:
        core = (up * row.repeat_interleave(len(downs[0]))) @ down.T
        u, s, vh = _leading(core, rank)
        root, missing = s[:rank].sqrt(), max(0, rank - len(s))
        kept = float(s[:rank].square().sum())
        yield Factors(
            pad(root[:, None] * vh[:rank] @ right.T, (0, 0, 0, missing)).reshape(rank, *downs[0].shape[1:]),
            pad(left @ u[:, :rank] * root, (0, missing)).reshape(-1, rank, *ups[0].shape[2:]),
            kept,
            max(0.0, float(core.square().sum()) - kept),
        )
