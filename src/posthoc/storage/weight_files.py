"""One way to open every kind of weight file."""

from pathlib import Path

from posthoc.errors import PosthocError
from posthoc.storage.edm2 import open_edm2
from posthoc.storage.layout import DamagedFile, TensorFile, reading
from posthoc.storage.pickles import TORCH_MAGIC
from posthoc.storage.safetensors_file import open_safetensors
from posthoc.storage.text import read_json
from posthoc.storage.torch_file import open_torch

SUFFIXES = (".safetensors", ".pkl", ".pt", ".pth", ".ckpt", ".bin")
INDEX = ".index.json"


def open_weight_file(path: Path, key: str | None = None) -> TensorFile:
    """The format is told from the first bytes, since `.pt`, `.ckpt` and `.bin` promise nothing."""
    with reading(path), path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise DamagedFile(path, "it is a Git LFS pointer; fetch the file with 'git lfs pull'")
    if start[8:9] == b"{" or path.suffix == ".safetensors":
        return open_safetensors(path)
    if start.startswith((b"PK", TORCH_MAGIC)) or path.suffix != ".pkl":
        return open_torch(path, key)
    return open_edm2(path)


def open_shards(index: Path) -> list[TensorFile]:
    """The files that a `*.index.json` lists."""
    try:
        document = read_json(index)
    except PosthocError as error:
        raise DamagedFile(index, "it is missing or not valid JSON") from error
    homes = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(homes, dict) or not homes:
        raise DamagedFile(index, "it has no 'weight_map'")
    for name in homes.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise DamagedFile(index, f"{name!r} is not the name of a file beside it")
    shards = {name: open_weight_file(index.with_name(name)) for name in sorted(set(homes.values()))}
    for tensor, name in homes.items():
        if tensor not in shards[name].entries:
            raise DamagedFile(shards[name].path, f"it lacks '{tensor}', which {index.name} places there")
    return list(shards.values())
