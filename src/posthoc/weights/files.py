"""One way to open every kind of weight file."""

import json
from pathlib import Path
from typing import Any

from posthoc.errors import PosthocError
from posthoc.storage.text import read_json
from posthoc.weights.contents import Contents, state_dicts
from posthoc.weights.layout import DamagedFile, TensorFile, reading
from posthoc.weights.nvidia_pickles import open_edm2
from posthoc.weights.pickles import TORCH_MAGIC, load_lazily
from posthoc.weights.safetensors_file import open_safetensors
from posthoc.weights.torch_file import torch_contents

SUFFIXES = (".safetensors", ".pkl", ".pt", ".pth", ".ckpt", ".bin", ".pth.tar", ".pt.tar")
INDEX = ".index.json"
_TRAILER = b"\nposthoc "  # Unpickling stops at the pickle's end, so a record can follow it.


def _start(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(512)


def _format(path: Path) -> str:
    """It is told from the first bytes, since `.pt`, `.ckpt` and `.bin` promise nothing."""
    start = _start(path)
    if start.startswith(b"version https://git-lfs"):
        raise DamagedFile(path, "it is a Git LFS pointer; fetch the file with 'git lfs pull'")
    if start[8:9] == b"{" or path.suffix == ".safetensors":
        return "safetensors"
    return "torch" if start.startswith((b"PK", TORCH_MAGIC)) or path.suffix != ".pkl" else "pickle"


def starts_like_weights(path: Path) -> bool:
    """Whether a file of any name is one of `torch.save` or safetensors."""
    try:
        start = _start(path)
    except DamagedFile:
        return False
    zipped = start.startswith(b"PK") and b"/data.pkl" in start
    return zipped or start.startswith(TORCH_MAGIC) or start[4:10] == b'\0\0\0\0{"'


def open_weight_file(path: Path, key: str | None = None) -> TensorFile:
    """`key` says where a torch checkpoint keeps its state dict, if it holds more than one."""
    kind = _format(path)
    if kind == "torch":
        contents = torch_contents(path)
        return contents.file(contents.choose(key))
    return open_safetensors(path) if kind == "safetensors" else open_edm2(path)


def _pickle_contents(path: Path) -> Contents:
    value, end = load_lazily(path)
    top = value if isinstance(value, dict) else {}
    with reading(path), path.open("rb") as file:
        file.seek(end)
        record = json.load(file) if file.read(len(_TRAILER)) == _TRAILER else top.get("posthoc")
        return Contents(path, "pickle", top, state_dicts(value), {"posthoc": record})


def seal_pickle(path: Path, record: dict[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(_TRAILER + json.dumps(record).encode())


def read_contents(path: Path) -> Contents:
    """All that a weight file holds, before one set of tensors is chosen."""
    kind = _format(path)
    if kind == "safetensors":
        file = open_safetensors(path)
        return Contents(path, kind, file.metadata, {"": file.entries}, file.metadata)
    return torch_contents(path) if kind == "torch" else _pickle_contents(path)


def open_shards(index: Path) -> list[TensorFile]:
    """The files that a `*.index.json` lists."""
    try:
        document = read_json(index)
    except PosthocError as error:
        raise DamagedFile(index, "it is missing or not valid JSON") from error
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise DamagedFile(index, "it has no 'weight_map'")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise DamagedFile(index, f"{name!r} is not the name of a file beside it")
    shards = {name: open_weight_file(index.with_name(name)) for name in sorted(set(weight_map.values()))}
    for tensor, name in weight_map.items():
        if tensor not in shards[name].entries:
            raise DamagedFile(shards[name].path, f"it lacks '{tensor}', which {index.name} places there")
    return list(shards.values())
