"""A checkpoint's tensors, put into a model that is already in memory.

Files and models differ: transformers renames layers, stacks experts and stores tied tensors once, and peft
drops the adapter's name. Each library's own conversion does that here, and a tensor left over is an error.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from posthoc.errors import PosthocError, first_few, require

Tensors = Mapping[str, Tensor]
_LOADED_ELSEWHERE = re.compile(r"^(prompt|prefix)_|\.modules_to_save\.")


class Lazy(Mapping[str, Tensor]):
    """Tensors that are made when they are asked for, and not kept."""

    def __init__(self, names: Iterable[str], make: Callable[[str], Tensor]) -> None:
        self._names, self._make = dict.fromkeys(names), make

    def __getitem__(self, name: str) -> Tensor:
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def in_model_names(model: Any, stored: Tensors) -> Iterator[tuple[str, Tensor]]:
    """The tensors as a transformers model holds them, one at a time."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    state, prefix = model.state_dict(), model.base_model_prefix

    sources = defaultdict(list)
    for name in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            yield name, stored[name]
        elif pattern is None:
            yield target, stored[name]
        else:
            sources[target].append((name, pattern))

    for target, parts in sources.items():
        converter = copy.deepcopy(next(rule for rule in converters if parts[0][1] in rule.source_patterns))
        for name, pattern in parts:
            converter.add_tensor(target, name, pattern, stored[name])
        for name, made in converter.convert(target, model=model, config=model.config).items():
            yield name, made[0] if isinstance(made, list) else made


def renamed_on_loading(model: Any, names: Iterable[str]) -> dict[str, str]:
    """What the loader calls each of these, such as `LayerNorm.weight` for an old `LayerNorm.gamma`."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    renamings = [
        rule for rule in get_model_conversion_mapping(model) if isinstance(rule, loading.WeightRenaming)
    ]
    return {name: loading.rename_source_key(name, renamings, [])[0] for name in names}


def split_name(name: str) -> tuple[str, str]:
    """The subfolder that a tensor lies in, and its own name. Of several files, each leads its names."""
    file, _, own = name.rpartition(":")
    return "/".join(PurePosixPath(file).parts[:-1]), own


def _sentence_part(model: Any, folder: str) -> Any:
    """The module of a sentence-transformers model that is saved in `folder`, such as `2_Dense`."""
    number = folder.partition("_")[0] or "0"
    modules = list(model.children())
    if not number.isdecimal() or int(number) >= len(modules) or "/" in folder:
        raise PosthocError(f"the checkpoints' folder '{folder}' is no part of the {type(model).__name__}.")
    return getattr(modules[int(number)], "auto_model", modules[int(number)])


def put_weights(model: Any, stored: Tensors) -> None:
    """Overwrite the model's weights with a checkpoint's. Fails unless the two match, tensor for tensor."""
    if any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__):
        for folder, part in _by_folder(stored).items():
            _put_network(_sentence_part(model, folder), part)
    else:
        _put_network(model, stored)


def _put_network(model: Any, stored: Tensors) -> None:
    if getattr(model, "peft_config", None):
        _put_adapters(model, stored)
    else:
        _put_whole(model, stored)


def _by_folder(stored: Tensors) -> dict[str, Tensors]:
    folders: dict[str, dict[str, str]] = defaultdict(dict)
    for name in stored:
        folder, own = split_name(name)
        folders[folder][own] = name

    def part(names: dict[str, str]) -> Tensors:
        return Lazy(names, lambda own: stored[names[own]])

    return {folder: part(names) for folder, names in folders.items()}


def _refuse(model: Any, unplaced: Iterable[str], unfilled: Iterable[str]) -> None:
    kind = type(model).__name__
    if extra := sorted(unplaced):
        raise PosthocError(f"a {kind} has no place for the checkpoints' {first_few(extra)}.")
    if missing := sorted(unfilled):
        raise PosthocError(f"the checkpoints lack {first_few(missing)}, which a {kind} needs.")


@torch.no_grad()
def _put_whole(model: Any, stored: Tensors) -> None:
    import transformers

    is_converted = isinstance(model, transformers.PreTrainedModel)
    tensors = in_model_names(model, stored) if is_converted else stored.items()
    state = model.state_dict()
    filled = set()
    unplaced = []
    for name, tensor in tensors:
        place = state.get(name)
        if place is None:
            unplaced.append(name)
            continue
        if place.is_meta:
            raise PosthocError(f"'{name}' is offloaded, so it cannot be replaced. Load the model whole.")
        if place.shape != tensor.shape:
            shapes = f"{tuple(tensor.shape)} in the checkpoints and {tuple(place.shape)} in the model"
            raise PosthocError(f"'{name}' has the shape {shapes}.")
        place.copy_(tensor)
        filled.add((place.device, place.data_ptr()))  # A tied tensor is filled under either name.
    parameters = model.named_parameters()
    unfilled = [name for name, place in parameters if (place.device, place.data_ptr()) not in filled]
    _refuse(model, _needed(model, unplaced, "unexpected"), _needed(model, unfilled, "missing"))


def _needed(model: Any, names: list[str], kind: str) -> list[str]:
    """Those of the `missing` or `unexpected` names that the model's own loader would not pass over."""
    passed_over = [*(getattr(model, f"_keys_to_ignore_on_load_{kind}", None) or ())]
    passed_over += [r"rotary_emb\.inv_freq", r"(^|\.)position_ids$"]  # Older releases stored these constants.
    return [name for name in names if not any(re.search(pattern, name) for pattern in passed_over)]


def _put_adapters(model: Any, stored: Tensors) -> None:
    """peft saves the adapter called `default` in the folder itself, and each other one in a subfolder."""
    peft = require("peft", "transformers", "Scoring a peft adapter")
    for folder, state in _by_folder(stored).items():
        adapter = folder or model.active_adapters[0]
        if adapter not in model.active_adapters:  # Such as the frozen reference of a DPO run.
            continue
        try:
            report = peft.set_peft_model_state_dict(model, dict(state.items()), adapter)
        except (KeyError, RuntimeError) as error:
            reason = " ".join(str(error).split())[:300]  # The cause may come only after the first line.
            raise PosthocError(f"the checkpoints do not fit the adapter of this model: {reason}") from error
        _refuse(model, *_left_by_peft(model, adapter, report))


def _left_by_peft(model: Any, adapter: str, report: Any) -> tuple[list[str], list[str]]:
    """The stored tensors that found no place, and the adapter's parameters that got no value."""
    # peft loads a learned prompt apart from the rest, and stores a trained embedding twice.
    unplaced = [name for name in report.unexpected_keys if not _LOADED_ELSEWHERE.search(name)]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    missing = {name for name in report.missing_keys if not name.startswith("prompt_encoder")}
    filled = {id(tensor) for name, tensor in parameters.items() if name not in missing}
    own = [name for name in parameters if adapter in name.split(".")]
    return unplaced, [name for name in own if id(parameters[name]) not in filled]
