"""What `torch.save` writes, zipped or in its first format, read without running it."""

import json
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from posthoc.errors import PosthocError, suggestion
from posthoc.storage.inert import InertUnpickler, Storage, as_numpy, module_entries, storage_dtype
from posthoc.storage.layout import ITEM_SIZES, DamagedFile, Entry, TensorFile, reading
from posthoc.storage.pickles import TORCH_MAGIC, Bytes, mapped, skeleton

_RECORD = "posthoc.json"
_STEP_KEYS = ("global_step", "step")


def _data_start(data: Bytes, member: zipfile.ZipInfo) -> int:
    return member.header_offset + 30 + sum(struct.unpack_from("<HH", data, member.header_offset + 26))


def _load_zipped(path: Path, data: Bytes) -> tuple[Any, Any]:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise DamagedFile(path, "it is compressed, which torch.save never does")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise DamagedFile(path, "it was written on a big-endian machine")

        def locate(reference: Any) -> Storage:
            member = members[f"data/{reference[2]}"]
            start = _data_start(data, member)
            return Storage(path, start, min(member.file_size, len(data) - start), storage_dtype(reference[1]))

        record = json.loads(archive.read(members[_RECORD])) if _RECORD in members else None
        return InertUnpickler(skeleton(archive.read(members["data.pkl"]))[0], locate).load(), record


def _load_unzipped(path: Path, data: Bytes) -> Any:
    """Five pickles, of which the fourth is the value and the fifth orders the storages that follow."""
    pickles, position = [], 0
    for _ in range(5):
        text, position = skeleton(data, position)
        pickles.append(text)
    storages: dict[str, Storage] = {}

    def measure(reference: Any) -> Any:
        if reference[0] == "module":  # A module's class, with its source text.
            return reference[1]
        dtype = storage_dtype(reference[1])
        return storages.setdefault(reference[2], Storage(path, 0, reference[4] * ITEM_SIZES[dtype], dtype))

    InertUnpickler(pickles[3], measure).load()
    for key in InertUnpickler(pickles[4], measure).load():
        storages[key] = storages[key]._replace(offset=position + 8)
        position += 8 + storages[key].nbytes
    if position > len(data):
        raise DamagedFile(path, "it is cut short")
    return InertUnpickler(pickles[3], measure).load()


def _state_dicts(value: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, dict[str, Entry]]]:
    """Every module and every dictionary of named tensors in `value`, by dotted key."""
    if entries := module_entries(value):
        yield key, entries
    elif isinstance(value, dict) and depth < 3 and "param_groups" not in value:
        named = {name: item for name, item in value.items() if isinstance(name, str)}
        if entries := {name: item for name, item in named.items() if type(item) is Entry}:
            yield key, entries
        for name, item in named.items():
            yield from _state_dicts(item, f"{key}.{name}" if key else name, depth + 1)


def _choose(path: Path, top: Any, key: str | None) -> dict[str, Entry]:
    found = dict(_state_dicts(top))
    if key is not None:
        if key not in found:
            raise PosthocError(f"{path} has no weights under '{key}'.{suggestion(key, filter(None, found))}")
        return found[key]
    if "" in found and len(found) > 1 and not any("." in name or name == "weight" for name in found[""]):
        del found[""]  # A loss or a generator's state beside the weights.
    if "pytorch-lightning_version" in top and "state_dict" in found:
        return found["state_dict"]
    if "" in found:
        return found[""]
    if not found:
        raise DamagedFile(path, "it holds no named tensors")
    if len(found) > 1:
        raise PosthocError(
            f"{path} holds several sets of tensors: {', '.join(found)}. Choose one with --key."
        )
    return found.popitem()[1]


def open_torch(path: Path, key: str | None = None) -> TensorFile:
    """The state dict in a checkpoint. `key` says where it is, if there is more than one."""
    with mapped(path) as data:
        if data[: len(TORCH_MAGIC)] == TORCH_MAGIC:
            top, record = _load_unzipped(path, data), None
        else:
            top, record = _load_zipped(path, data)
        steps = [as_numpy(top.get(name)) for name in _STEP_KEYS] if isinstance(top, dict) else []
        step = next((int(step) for step in steps if hasattr(step, "__index__")), None)
        entries = _choose(path, top if isinstance(top, dict) else {}, key)
    return TensorFile(path, "torch", entries, {"step": step, "posthoc": record})


def seal_torch(path: Path, record: dict[str, Any]) -> None:
    """Renew the checksums of a copy whose tensors were overwritten, and add a record that torch ignores."""
    with reading(path), path.open("rb") as start:
        if start.read(len(TORCH_MAGIC)) == TORCH_MAGIC:
            return
    with path.open("r+b") as file, zipfile.ZipFile(file, "a") as archive:
        for member in archive.infolist():
            file.seek(member.header_offset + 26)
            file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
            member.CRC = 0
            for done in range(0, member.file_size, 2**22):
                member.CRC = zlib.crc32(file.read(min(2**22, member.file_size - done)), member.CRC)
            # The checksum stands a second time, in a descriptor after the data or else in the header.
            if not member.flag_bits & 8:
                file.seek(member.header_offset + 14)
            elif file.read(4) != b"PK\x07\x08":
                file.seek(-4, 1)
            file.seek(file.tell())
            file.write(struct.pack("<I", member.CRC))
        root = archive.namelist()[0].partition("/")[0]
        archive.writestr(zipfile.ZipInfo(f"{root}/{_RECORD}"), json.dumps(record))
