"""Nested state as a JSON outline plus flat named tensors, so that no pickle is needed."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from posthoc.errors import PosthocError


def split_state(state: Any, tensors: dict[str, Tensor], path: tuple[str, ...] = ()) -> Any:
    """The outline of `state`. A CPU copy of each of its tensors goes into `tensors`, under its path."""
    if isinstance(state, Tensor):
        name = "/".join(path)
        tensors[name] = state.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(state, Mapping):
        return {
            "dict": [[key, split_state(value, tensors, (*path, str(key)))] for key, value in state.items()]
        }
    if isinstance(state, list | tuple):
        items = [split_state(value, tensors, (*path, str(index))) for index, value in enumerate(state)]
        return {"tuple": items} if isinstance(state, tuple) else items
    if state is None or isinstance(state, str | int | float):
        return state
    raise PosthocError(
        f"a checkpoint holds tensors and plain values, but {'/'.join(path)} is a {type(state)}."
    )


def join_state(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    match outline:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": pairs}:
            return {key: join_state(value, tensors) for key, value in pairs}
        case {"tuple": items}:
            return tuple(join_state(items, tensors))
        case list():
            return [join_state(item, tensors) for item in outline]
    return outline
