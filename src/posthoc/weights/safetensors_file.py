"""The safetensors header. The library reads and writes whole tensors; reconstruction needs parts of them."""

import json
from collections.abc import Mapping
from pathlib import Path

from posthoc.weights.layout import ITEM_SIZES, DamagedFile, Entry, TensorFile, is_shape, reading, reserve

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}
_MAX_HEADER = 10**8


def open_safetensors(path: Path) -> TensorFile:
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > min(size, _MAX_HEADER):
            raise DamagedFile(path, "it is cut short, or not a safetensors file")
        header = json.loads(file.read(start - 8))
        metadata = header.pop("__metadata__", None)
        metadata = {} if metadata is None else metadata
        if not isinstance(metadata, dict) or not all(isinstance(text, str) for text in metadata.values()):
            raise DamagedFile(path, "its metadata is not all text")
        entries, end = {}, start
        for name, item in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
            if item["dtype"] not in _DTYPES:
                raise DamagedFile(path, f"tensor '{name}' has the unsupported type {item['dtype']}")
            if not isinstance(item["shape"], list) or not is_shape(item["shape"]):
                raise DamagedFile(path, f"tensor '{name}' has an impossible shape")
            entries[name] = entry = Entry(path, end, _DTYPES[item["dtype"]], tuple(item["shape"]))
            end += entry.nbytes
            if item["data_offsets"] != [entry.offset - start, end - start]:
                raise DamagedFile(path, f"the shape and the bytes of tensor '{name}' do not agree")
    if end != size:
        problem = "it is cut short" if size < end else "it is too long"
        raise DamagedFile(path, f"{problem} ({size:,} bytes of {end:,})")
    return TensorFile(path, "safetensors", entries, metadata)


def create_safetensors(
    path: Path,
    tensors: Mapping[str, tuple[str, tuple[int, ...]]],
    metadata: Mapping[str, str],
    spare: int = 0,
) -> dict[str, Entry]:
    """Make a file with room for tensors of the given types and shapes, and say where each goes.

    `spare` bytes are left in the header for `rewrite_metadata`.
    """
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    entries, end = {}, 0
    # Wide types come first, so that every tensor is aligned.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda pair: -ITEM_SIZES[pair[1][0]]):
        entries[name] = entry = Entry(path, end, dtype, shape)
        end += entry.nbytes
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [entry.offset, end]}
    text = json.dumps(header, separators=(",", ":")).encode() + b" " * spare
    text += b" " * (-len(text) % 8)
    start = 8 + len(text)
    reserve(path, start + end)
    with path.open("r+b") as file:
        file.write(len(text).to_bytes(8, "little") + text)
    return {name: entry._replace(offset=start + entry.offset) for name, entry in entries.items()}


def rewrite_metadata(path: Path, metadata: Mapping[str, str]) -> None:
    with path.open("r+b") as file:
        room = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(room)) | {"__metadata__": dict(metadata)}
        text = json.dumps(header, separators=(",", ":")).encode()
        if len(text) > room:
            raise ValueError(f"the new metadata does not fit the header of {path}")
        file.seek(8)
        file.write(text.ljust(room))
