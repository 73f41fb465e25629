"""From the places of tensors in files to tensors in memory."""

from collections.abc import Mapping

import torch
from torch import Tensor

from posthoc.weights.layout import Entry, Files


def tensor_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def read_entries(entries: Mapping[str, Entry]) -> dict[str, Tensor]:
    tensors = {}
    with Files() as files:
        for name, entry in entries.items():
            tensors[name] = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device="cpu")
            files.read(entry, 0, tensor_bytes(tensors[name]))
    return tensors
