"""Whole tensors, to and from files. Nothing in a file is ever executed."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.storage.atomic import atomic_path
from posthoc.weights.entries import read_entries, tensor_bytes
from posthoc.weights.files import INDEX, open_shards, open_weight_file
from posthoc.weights.layout import ITEM_SIZES, Files
from posthoc.weights.safetensors_file import create_safetensors


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def read_tensors(path: str | os.PathLike[str], key: str | None = None) -> dict[str, Tensor]:
    """The tensors of a safetensors file, a sharded model's index, a torch checkpoint or an EDM2 pickle.

    `key` chooses among several state dicts in one torch checkpoint.
    """
    path = Path(path)
    files = open_shards(path) if path.name.endswith(INDEX) else [open_weight_file(path, key)]
    return read_entries({name: entry for file in files for name, entry in file.entries.items()})


def write_tensors(
    path: str | os.PathLike[str], tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    """Write a safetensors file atomically. Tensors may share memory, and have any layout or device."""
    layout = {name: (dtype_name(tensor.dtype), tuple(tensor.shape)) for name, tensor in tensors.items()}
    for name, (dtype, _) in layout.items():
        if dtype not in ITEM_SIZES:
            raise PosthocError(f"tensor '{name}' has the type {dtype}, which safetensors cannot store.")
    if not all(isinstance(value, str) for value in (metadata or {}).values()):
        raise TypeError("safetensors metadata values must be strings")
    with atomic_path(path) as partial, Files(writable=True) as files:
        for name, entry in create_safetensors(partial, layout, metadata or {}).items():
            files.write(entry, 0, tensor_bytes(tensors[name].detach().cpu().contiguous()))
