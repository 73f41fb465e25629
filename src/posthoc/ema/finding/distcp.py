"""`torch.distributed.checkpoint`, as FSDP, torchtitan and Megatron-Core write it.

`.metadata` is a pickle of each tensor's shape and chunks. A chunk is a `torch.save` blob in a `.distcp` file.
"""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

from posthoc.ema.finding.trainers import STEP_KEYS
from posthoc.weights.chunks import Chunk, Chunks
from posthoc.weights.contents import TRAINING_KEY, Contents, state_dicts
from posthoc.weights.inert import attributes
from posthoc.weights.layout import ITEM_SIZES, DamagedFile, Entry, reading
from posthoc.weights.pickles import load_lazily
from posthoc.weights.torch_file import Span, load_torch

METADATA = ".metadata"
_MEGATRON_STATE = re.compile(r"(chained_\d+\.)*optimizer\.|rng_state|rerun_state")
Blob = tuple[Path, Span]


def _size(size: Any) -> tuple[int, ...]:
    return tuple(size.args[0])


def _blobs(folder: Path, metadata: dict[str, Any]) -> dict[tuple[str, tuple[int, ...] | None], Blob]:
    """Where each chunk lies, by its tensor's name and its corner."""
    blobs, ends = {}, dict[str, int]()
    for index, place in metadata["storage_data"].items():
        index, place = attributes(index), attributes(place)
        name, end = place["relative_path"], place["offset"] + place["length"]
        if place.get("transform_descriptors"):
            raise DamagedFile(folder, "it was saved with an extension, such as compression, that is not read")
        corner = None if index.get("offset") is None else _size(index["offset"])
        blobs[index["fqn"], corner] = (name, place["offset"], end)
        ends[name] = max(end, ends.get(name, 0))
    paths = {name: folder / name for name in ends}
    for name, path in paths.items():
        if path.name != name or not path.is_file() or path.stat().st_size < ends[name]:
            raise DamagedFile(folder, f"its file {name} is missing or cut short")
    return {key: (paths[name], (start, end)) for key, (name, start, end) in blobs.items()}


def _located(blob: Blob, dtype: str, shape: tuple[int, ...]) -> Entry:
    entry = load_torch(*blob)[0]
    if type(entry) is not Entry or (entry.dtype, entry.numel) != (dtype, math.prod(shape)):
        raise DamagedFile(blob[0], f"a chunk is not the tensor that {METADATA} describes")
    return entry


def _tensor(path: Path, name: str, stored: dict[str, Any], blobs: dict[Any, Blob]) -> Entry:
    properties = stored["properties"].state
    dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name.rpartition(".")[2]
    if dtype not in ITEM_SIZES:
        raise DamagedFile(path, f"tensor '{name}' has the unsupported type {dtype}")
    chunks = []
    for chunk in map(attributes, stored["chunks"]):
        corner, shape = _size(chunk["offsets"]), _size(chunk["sizes"])
        if math.prod(shape):
            _, (start, end) = blobs[name, corner]
            if math.prod(shape) * ITEM_SIZES[dtype] > end - start:
                raise DamagedFile(path, f"tensor '{name}' is larger than the bytes that hold it")
            # A run has thousands of blobs, so each is opened only when it is read.
            chunks.append(Chunk(corner, shape, partial(_located, blobs[name, corner], dtype, shape)))
    shape = _size(stored["size"])
    return Entry(path, 0, dtype, shape, chunks=Chunks(shape, chunks))


def _is_wanted(parents: list[str], leaf: str) -> bool:
    if leaf in STEP_KEYS and len(parents) < 2:
        return True
    return not any(map(TRAINING_KEY.fullmatch, parents)) and not _MEGATRON_STATE.match(leaf)


def open_sharded(folder: Path) -> Contents | None:
    path = folder / METADATA
    if not any(folder.glob("*.distcp")) and not path.is_file():
        return None
    if not path.is_file():
        raise DamagedFile(folder, f"it has no {METADATA}, which is written last")
    with reading(path):
        metadata = attributes(load_lazily(path)[0])
        blobs, top, tensors = _blobs(folder, metadata), dict[str, Any](), set()
        for name, item in metadata["state_dict_metadata"].items():
            # The planner keeps the keys by which it flattened the nested dictionaries.
            *parents, leaf = map(str, (metadata.get("planner_data") or {}).get(name, (name,)))
            if not _is_wanted(parents, leaf):
                continue
            home = top
            for key in parents:
                home = home.setdefault(key, {})
            if "chunks" in attributes(item):
                home[leaf] = _tensor(path, name, attributes(item), blobs)
                tensors.add(name)
            elif leaf in STEP_KEYS:
                home[leaf] = load_torch(*blobs[name, None])[0]
    while len(top) == 1 and isinstance(inner := next(iter(top.values())), dict) and "model" in inner:
        top = inner  # The tutorial's {"app": {"model": ..., "optim": ...}}.
    archives = [blob for (name, _), blob in blobs.items() if name in tensors]
    return Contents(path, "sharded", top, state_dicts(top), {"archives": archives})
