"""Unpickling that imports nothing and calls nothing the file names.

Each global becomes a stand-in of ours: a container, the location of a tensor, or an inert record.
"""

import io
import math
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from posthoc.weights.layout import ITEM_SIZES, Entry, is_shape

STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
}
_MAX_EXPANDED = 2**30  # bytes; with strides of 0, a few stored numbers can claim any size
_MAX_REPEATED, _LONGEST_NAME = 200_000, 4096
_TENSOR_MAKER = re.compile(r"torch\._utils\._rebuild_\w+|torch\..*\.ShardedTensor")


class Storage(NamedTuple):
    source: Path | bytes
    offset: int
    nbytes: int
    dtype: str


class Inert(dict[Any, Any]):
    """What the file says about an object of the class called `name`. Its items are the object's items."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __new__(cls, *args: Any, **_: Any) -> "Inert":
        record = super().__new__(cls)
        record.args = args
        return record

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "Inert":
        return type(self)(self, *args)

    def extend(self, items: Any) -> None:
        self.args += tuple(items)

    def __repr__(self) -> str:
        return f"<inert {self.name}>"


def _tensor(storage: Storage, start: int, shape: Any, strides: Any, dtype: str) -> Entry:
    shape, strides, size = tuple(shape), tuple(strides), ITEM_SIZES[dtype]
    are_counts = is_shape(shape) and all(is_shape([number]) for number in (start, *strides))
    if type(storage) is not Storage or not are_counts:
        raise ValueError("a tensor has an impossible layout")
    dense, span, expected = True, 1, 1
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        dense &= length == 1 or stride == expected
        span += (length - 1) * stride
        expected *= length
    if expected and (start + span) * size > storage.nbytes:
        raise ValueError("a tensor reaches past its storage")
    if expected * size > max(storage.nbytes, _MAX_EXPANDED):
        raise ValueError("a tensor is far larger than its storage")
    offset = storage.offset + start * size
    return Entry(storage.source, offset, dtype, shape, None if dense or not expected else strides)


def _stand_in(name: str) -> type[Inert]:
    return type("Inert", (Inert,), {"name": name})


def _local_part(tensor: Any, state: Any) -> Any:
    """Of a DTensor, the shard that its rank saved. Other tensors stay as they are."""
    for values in state if isinstance(state, tuple) else (state,):  # Slots come second.
        if isinstance(values, dict) and type(values.get("_local_tensor")) is Entry:
            return values["_local_tensor"]
    return tensor


def _dtype_name(record: Any) -> str:
    return record.name.rpartition(".")[2]


def storage_dtype(kind: Any) -> str:
    return STORAGE_DTYPES[_dtype_name(kind).removesuffix("Storage")]


class InertUnpickler(pickle.Unpickler):
    """`locate` turns a torch file's reference to a storage, or a storage's own bytes, into a `Storage`."""

    def __init__(self, data: bytes, locate: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self._locate = locate
        self.tensors: list[Entry] = []
        """All that it has come across."""

    def _tensor(self, *args: Any) -> Entry:
        self.tensors.append(_tensor(*args))
        return self.tensors[-1]

    def persistent_load(self, pid: Any) -> Any:
        return self._locate(pid)

    def find_class(self, module: str, name: str, /) -> Any:
        # Functions and classes are made anew for each file, since a pickle can set attributes on them.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "builtins" | "__builtin__", "set" | "frozenset":
                return set if name == "set" else frozenset
            case "builtins" | "__builtin__", "bytes":
                return lambda: b""
            case "_codecs", "encode":
                return lambda text, _: str.encode(text, "latin1")
            case "torch.storage", "_load_from_bytes":
                return lambda payload: self._locate(payload)
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *args: self._tensor(*args[:4], args[0].dtype)
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda *args: self._tensor(*args[:4], _dtype_name(args[6]))
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":
                return lambda rebuild, _, args, state: _local_part(rebuild(*args), state)
            # dill and cloudpickle store a class by value, as a call that gives the class.
            case _, "_load_type":
                return lambda name: self.find_class(
                    "collections" if name == "OrderedDict" else "builtins", name
                )
            case _, "_create_type" | "_create_namedtuple" | "_make_skeleton_class" | "_make_skeleton_enum":
                return lambda *args: _stand_in(next((item for item in args if isinstance(item, str)), ""))
            case _, "_class_setstate":
                return lambda kind, _: kind
        return _stand_in(f"{module}.{name}")


def as_numpy(value: Any) -> Any:
    """The array or scalar of numbers or text that a record describes; anything else as it is."""
    if not isinstance(value, Inert) or not value.name.startswith("numpy."):
        return value
    match value.name.rpartition(".")[2], value.args, value.state:
        case "_reconstruct", _, (_, shape, kind, fortran, bytes(data)):
            order = "F" if fortran else "C"
        case "_frombuffer", (data, kind, shape, order, *_), _:
            pass
        case "scalar", (kind, bytes(data)), _:
            shape, order = (), "C"
        case _:
            return value
    dtype = np.dtype(str(kind.args[0])).newbyteorder(kind.state[1])
    if dtype.kind not in "biufcSU":
        return value
    array = np.frombuffer(data, dtype, math.prod(shape)).reshape(shape, order=order)  # type: ignore[call-overload]
    return array.copy() if shape else array[()]


def attributes(value: Any) -> dict[str, Any]:
    """The instance dictionary of a pickled object, also of one that EDM2's persistence wrapped."""
    if not isinstance(value, Inert):
        return {}
    wrapped = value.name.endswith("._reconstruct_persistent_obj") and value.args
    state = value.args[0].get("state") if wrapped else value.state
    return state if isinstance(state, dict) else {}


def is_unread_tensor(value: Any) -> bool:
    return isinstance(value, Inert) and bool(_TENSOR_MAKER.fullmatch(value.name))


class Repeats:
    """Ends a walk through a pickle whose few objects refer to each other over and over."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._left = _MAX_REPEATED

    def visit(self, value: object, size: int) -> None:
        if id(value) in self._seen:
            self._left -= 1 + size
        if self._left < 0:
            raise ValueError(f"it repeats over {_MAX_REPEATED:,} values")
        self._seen.add(id(value))


def submodules(module: Any, repeats: Repeats | None = None) -> Iterator[tuple[str, dict[str, Any], Any]]:
    """A pickled `nn.Module` and those within it, each with its tensors' prefix and its attributes."""
    repeats, waiting = repeats or Repeats(), [("", module)]
    while waiting:
        prefix, module = waiting.pop()
        state = attributes(module)
        if len(prefix) > _LONGEST_NAME:
            raise ValueError("its modules hold each other without end")
        repeats.visit(module, sum(len(state.get(key, ())) for key in ("_parameters", "_buffers", "_modules")))
        yield prefix, state, module
        waiting += [
            (f"{prefix}{name}.", child) for name, child in reversed(state.get("_modules", {}).items())
        ]


def module_entries(module: Any, repeats: Repeats | None = None) -> dict[str, Entry]:
    """The state dict of a pickled `nn.Module`."""
    entries = {}
    for prefix, state, _ in submodules(module, repeats) if attributes(module) else ():
        hidden = state.get("_non_persistent_buffers_set") or ()
        for name, item in {**state.get("_parameters", {}), **state.get("_buffers", {})}.items():
            if type(item) is Entry and name not in hidden:
                entries[prefix + name] = item
    return entries


def buffer_names(module: Any) -> set[str]:
    return {prefix + name for prefix, state, _ in submodules(module) for name in state.get("_buffers", ())}
