"""NVIDIA's pickles of modules with their source text embedded.

EDM's and EDM2's are a dictionary whose `ema` is the network. LongVideoGAN's are the network itself.
"""

import io
import numbers
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from posthoc.errors import PosthocError
from posthoc.weights.inert import Inert, as_numpy, attributes, buffer_names, module_entries, submodules
from posthoc.weights.layout import DamagedFile, TensorFile, check_stated_size, reading
from posthoc.weights.pickles import load_lazily, realised
from posthoc.weights.sibling_pickles import Template

if TYPE_CHECKING:
    from torch import Tensor

_latest: Template | None = None  # of the pickle that was parsed last


class Part(NamedTuple):
    class_name: str | None
    numbers: dict[str, float]  # its attributes that are plain numbers
    values: dict[str, Any]  # all its public attributes


@dataclass
class Network:
    tensors: dict[str, "Tensor"]
    init_kwargs: dict[str, Any]
    encoder_name: str | None  # None means plain RGB
    encoder_kwargs: dict[str, Any]
    class_name: str | None = None
    nimg: int | None = None
    modules: dict[str, Part] = field(default_factory=dict)  # by name; the network itself is ""
    loss: dict[str, float] = field(default_factory=dict)  # the numbers of the loss that it was trained by


def _open(path: Path) -> tuple[TensorFile, dict[str, Any]]:
    with reading(path):
        top, end = load_lazily(path)
        entries = module_entries(top.get("ema")) if isinstance(top, dict) else {}
        if not entries:
            raise DamagedFile(path, "it is not an EDM2 pickle: it has no network under 'ema'")
        check_stated_size(path, entries.values())
        nimg = as_numpy(top.get("nimg"))
        metadata = {
            "nimg": None if nimg is None else int(nimg),
            "buffers": buffer_names(top["ema"]),
            "posthoc": top.get("posthoc"),
            "length": end,
        }
        return TensorFile(path, "edm2", entries, metadata), top


def open_edm2(path: Path) -> TensorFile:
    global _latest
    with reading(path):
        if _latest and (twin := _latest.twin(path)):
            return twin
        file = _open(path)[0]
        _latest = Template.of(replace(file, entries=dict(file.entries), metadata=dict(file.metadata)))
        return file


def _class_name(record: Any) -> str | None:
    if not isinstance(record, Inert):
        return None
    wrapped = record.args and isinstance(record.args[0], dict)
    return str(record.args[0].get("class_name")) if wrapped else record.name.rpartition(".")[2]


def _init_kwargs(record: Any) -> dict[str, Any]:
    return dict(realised(attributes(record).get("_init_kwargs") or {}))


def _numbers(record: Any) -> dict[str, float]:
    values = {name: as_numpy(value) for name, value in attributes(record).items()}
    return {name: float(value) for name, value in values.items() if isinstance(value, numbers.Real)}


def _parts(network: Any) -> Iterator[tuple[str, Part]]:
    for prefix, state, module in submodules(network):
        public = {key: value for key, value in state.items() if not key.startswith("_")}
        yield prefix.removesuffix("."), Part(_class_name(module), _numbers(module), realised(public))


def read_network(path: str | os.PathLike[str]) -> Network:
    """The weights of an EDM2 pickle, and the arguments its network and encoder were built with."""
    from posthoc.weights.entries import read_entries

    file, top = _open(Path(path))
    with reading(file.path):
        return Network(
            tensors=read_entries(file.entries),
            init_kwargs=_init_kwargs(top["ema"]),
            encoder_name=_class_name(top.get("encoder")),
            encoder_kwargs=_init_kwargs(top.get("encoder")),
            class_name=_class_name(top["ema"]),
            nimg=file.metadata["nimg"],
            modules=dict(_parts(top["ema"])),
            loss=_numbers(top.get("loss_fn")),
        )


def pickled_classes(path: Path) -> list[str | None]:
    """The class of a pickle's object, or those of its dictionary's values."""
    with reading(path):
        top = load_lazily(path)[0]
        return [_class_name(value) for value in (top, *(top.values() if isinstance(top, dict) else ()))]


def read_module(path: Path) -> Network:
    """A pickle that is one network."""
    from posthoc.weights.entries import read_entries

    with reading(path):
        top = load_lazily(path)[0]
        entries = module_entries(top)
        check_stated_size(path, entries.values())
        tensors = read_entries(entries)
        return Network(tensors, _init_kwargs(top), None, {}, _class_name(top), modules=dict(_parts(top)))


def _opcodes(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=2)
    pickler.fast = True  # No memo entries, which would overwrite the file's own.
    pickler.dump(value)
    return buffer.getvalue()[2:-1]


def new_ending(template: TensorFile, items: dict[str, Any]) -> tuple[int, bytes]:
    """A position in the pickle and the bytes that, written there, also set `items` in its dictionary.

    Every byte before stays as it is, so the structure and the embedded text cannot change. The ending
    starts with a one-byte opcode, as the STOP it replaces was, which keeps the last frame valid.
    """
    if any(isinstance(entry.source, bytes) for entry in template.entries.values()):
        raise PosthocError(f"{template.path} uses a pickle protocol before 3. Use --format safetensors.")
    pairs = b"".join(_opcodes(key) + _opcodes(value) for key, value in items.items())
    return template.metadata["length"] - 1, pickle.MARK + pairs + pickle.SETITEMS + pickle.STOP
