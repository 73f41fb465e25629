"""All that a checkpoint file holds, and which of its sets of tensors is the model."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from posthoc.errors import PosthocError, suggestion
from posthoc.weights.inert import Repeats, as_numpy, is_unread_tensor, module_entries
from posthoc.weights.layout import DamagedFile, Entry, Files, TensorFile, check_stated_size

TRAINING_KEY = re.compile(
    r"optim(izers?)?(_states?|_state_dict)?|(lr_)?schedulers?(_state_dict)?|(amp_|grad_|loss_)?scaler"
    r"|\w*rng(_states?)?|random_states?|train_state|dataloader|callbacks|loops|averaging_state|hyper_parameters"
)
_MAX_DEPTH = 3


@dataclass
class Contents:
    path: Path
    kind: str  # as in `TensorFile`
    top: dict[Any, Any]  # the saved dictionary, or a safetensors file's metadata
    sets: dict[str, dict[str, Entry]]  # by dotted key; "" is the top
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.kind in ("torch", "pickle"):
            for entries in self.sets.values():
                check_stated_size(self.path, entries.values())

    @cached_property
    def unread(self) -> dict[str, list[str]]:
        """By the key of their set, the names of tensors of a class that is not read, as torchao's are."""
        found = {}
        for key, saved in [("", self.top), *self.top.items()]:
            if isinstance(key, str) and isinstance(saved, dict) and not TRAINING_KEY.fullmatch(key):
                found[key] = [str(name) for name, item in saved.items() if is_unread_tensor(item)]
        return {key: names for key, names in found.items() if names}

    @property
    def models(self) -> list[str]:
        """The keys of the sets that may be a model's weights."""
        keys = [key for key in self.sets if not TRAINING_KEY.fullmatch(key.partition(".")[0])]
        top_is_a_model = any("." in name or name == "weight" for name in self.sets.get("", ()))
        if "" in keys and len(keys) > 1 and not top_is_a_model:
            keys.remove("")  # A loss or a generator's state beside the weights.
        return keys

    def choose(self, key: str | None = None) -> str:
        """The key of the weights. The user's `key` is needed where there are several sets."""
        if self.kind == "safetensors":
            return ""
        for where, names in self.unread.items():
            if key in (None, where) and len(names) > len(self.sets.get(where, ())):
                raise PosthocError(
                    f"{self.path} holds tensors of a class that is not read, such as '{names[0]}': they are "
                    "quantised, or FSDP's ShardedTensors. Have the trainer save or merge plain ones."
                )
        if key is not None:
            if key not in self.sets:
                known = suggestion(key, filter(None, self.sets))
                raise PosthocError(f"{self.path} has no weights under '{key}'.{known}")
            return key
        keys = self.models
        if "pytorch-lightning_version" in self.top and "state_dict" in keys:
            return "state_dict"
        if not keys:
            raise DamagedFile(self.path, "it holds no named tensors")
        if len(keys) > 1 and "" not in keys:
            raise PosthocError(
                f"{self.path} holds several sets of tensors: {', '.join(keys)}. "
                "Choose one with --key, or key= in Python."
            )
        return min(keys)

    def file(self, key: str) -> TensorFile:
        return TensorFile(self.path, self.kind, self.sets[key], self.metadata)


def state_dicts(top: Any) -> dict[str, dict[str, Entry]]:
    """Every module and every dictionary of named tensors in a saved value, by dotted key."""
    sets, repeats = {}, Repeats()

    def visit(value: Any, key: str, depth: int) -> None:
        if entries := module_entries(value, repeats):
            sets[key] = entries
        elif isinstance(value, dict) and depth < _MAX_DEPTH and "param_groups" not in value:
            repeats.visit(value, len(value))
            named = {name: item for name, item in value.items() if isinstance(name, str)}
            if entries := {name: item for name, item in named.items() if type(item) is Entry}:
                sets[key] = entries
            for name, item in named.items():
                if isinstance(item, dict):
                    visit(item, f"{key}.{name}" if key else name, depth + 1)

    visit(top, "", 0)
    return sets


def stored_number(stored: Any) -> float | None:
    """A saved number, be it Python's, numpy's or a tensor of one element."""
    if type(stored) is Entry and stored.numel == 1 and re.fullmatch(r"(u?int|float)\d+", stored.dtype):
        value = np.empty(1, stored.dtype)
        with Files() as files:
            files.read(stored, 0, value.data.cast("B"))
        stored = value[0]
    try:
        stored = as_numpy(stored)
    except (TypeError, ValueError, AttributeError, IndexError):
        return None
    number = stored.item() if isinstance(stored, np.integer | np.floating) else stored
    return number if type(number) in (int, float) and not abs(number) > 1e300 else None


def stored_count(stored: Any) -> int | None:
    """A stored step or epoch: a whole number that is not negative, also as text or in a tensor."""
    if isinstance(stored, str):
        return int(stored) if stored.isdecimal() and len(stored) < 20 else None
    number = stored_number(stored)
    return int(number) if number is not None and number >= 0 and number % 1 == 0 else None


def at(value: Any, *keys: str | int) -> Any:
    """`value[key][key]...` through dictionaries, lists and pickled objects; None where that fails."""
    for key in keys:
        if isinstance(value, dict):
            state = getattr(value, "state", None)
            value = value.get(key, state.get(key) if isinstance(state, dict) else None)
        elif isinstance(value, list) and isinstance(key, int) and value:
            value = value[key]
        else:
            return None
    return value
