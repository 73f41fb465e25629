"""The names under which a model in memory takes the tensors of its files.

transformers stores tied tensors once, renames some layers and splits stacked experts. peft drops the
adapter's name, and sentence-transformers gives each of its modules a folder.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from posthoc.ema.point import Weights
from posthoc.ema.snapshots import Snapshot
from posthoc.errors import warn
from posthoc.search.scores.transformers.placing import in_model_names, renamed_on_loading, split_name
from posthoc.storage.text import config_in
from posthoc.weights.adapters import ADAPTER_CONFIG
from posthoc.weights.layout import Entry
from posthoc.weights.pretrained import load_part, quiet

_TUNER_TENSOR = re.compile(
    r"(.*\.(?:(?:lora|hada|lokr|ia3|b?oft|vera|hra)_\w+|trainable_tokens_delta))(\.weight|\.bias)?"
)


class Naming:
    """Turns one checkpoint's stored tensors into what `load_state_dict` takes, and back."""

    def __init__(self, snapshot: Snapshot) -> None:
        folder, stored = snapshot.path, [*snapshot.entries, *snapshot.aliases]
        adapter = config_in(folder, ADAPTER_CONFIG)
        self._outline = None if adapter else _outline(folder)
        self._names = {name: [name] for name in stored}
        """For each stored tensor, every name that the model or its library's loader looks for."""
        self._merged: list[str] = []
        """The stored tensors that the model holds in another shape, such as one expert's."""
        if (folder / "modules.json").is_file() and find_spec("sentence_transformers"):
            self._names = self._in_sentence_model(stored, adapter)
        elif adapter:
            self._names = {name: list(dict.fromkeys([name, _in_peft(name, adapter)])) for name in stored}
        elif self._outline is not None:
            kept, reshaped = _in_transformers(self._outline, stored)
            self._merged = [name for name in stored if name in reshaped]
            self._names = {name: kept.get(name, [name]) for name in stored if name not in reshaped}
            self._names |= {name: [name] for tied in kept.values() for name in tied[1:] if name in stored}

    def _in_sentence_model(self, stored: list[str], adapter: dict[str, Any]) -> dict[str, list[str]]:
        release = tuple(map(int, re.findall(r"\d+", version("sentence-transformers"))[:2]))
        network = "0.model" if release >= (5, 4) else "0.auto_model"
        own_names = [split_name(name)[1] for name in stored]
        kept = {} if self._outline is None else _in_transformers(self._outline, own_names)[0]
        names = {}
        for name in stored:
            folder, own = split_name(name)
            if folder:
                names[name] = [f"{folder.partition('_')[0]}.{own}"]
            elif adapter:
                names[name] = [f"{network}.{_in_peft(own, adapter).removeprefix('base_model.model.')}"]
            else:
                names[name] = [f"{network}.{inner}" for inner in kept.get(own, [own])]
        return names

    def to_model(self, stored: Mapping[str, torch.Tensor]) -> Weights:
        merged = {name: stored[name] for name in self._merged if name in stored}
        weights = dict(in_model_names(self._outline, merged)) if merged else {}
        for name, tensor in stored.items():
            if name not in merged:
                weights |= dict.fromkeys(self._names.get(name, [name]), tensor)
        return weights

    def to_stored(self, weights: Weights) -> Weights:
        """Those of a model's tensors that the checkpoint has a place for."""
        stored = {
            name: weights[one] for name, names in self._names.items() for one in names if one in weights
        }
        if self._merged:
            from transformers.core_model_loading import revert_weight_conversion

            split = revert_weight_conversion(self._outline, dict(weights))
            stored |= {name: split[name].contiguous() for name in self._merged if name in split}
        return stored


def shapes_only(entries: Mapping[str, Entry]) -> Weights:
    """Tensors without values, to learn what a `Naming` makes of them."""
    return {name: torch.empty(entry.shape, device="meta") for name, entry in entries.items()}


def _in_peft(name: str, adapter: dict[str, Any]) -> str:
    if tuned := _TUNER_TENSOR.fullmatch(name):
        is_dora = tuned[1].endswith("magnitude_vector")
        return f"{tuned[1]}.default{'.weight' if is_dora else tuned[2] or ''}"
    for module in adapter.get("modules_to_save") or ():
        if inside := re.fullmatch(rf"(.*?{re.escape(module)})\.(.+)", name):
            return f"{inside[1]}.modules_to_save.default.{inside[2]}"
    return "prompt_encoder.default.embedding.weight" if name == "prompt_embeddings" else name


def _outline(folder: Path) -> Any:
    """The transformers model without weights; None for any other, or one that needs the folder's own code."""
    config = config_in(folder)
    if not (config.get("architectures") and "transformers_version" in config and find_spec("transformers")):
        return None
    import transformers

    kind = getattr(transformers, str(config["architectures"][0]), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None
    try:
        with quiet(transformers), torch.device("meta"):
            model = kind(load_part(transformers, "AutoConfig", folder, f"the config in {folder}"))
            model.tie_weights()
    except Exception as error:  # Each model refuses a config in its own way.
        warn(f"tensors keep the names that they have in {folder}, since its model cannot be built: {error}")
        return None
    return model


def _in_transformers(outline: Any, names: list[str]) -> tuple[dict[str, list[str]], set[str]]:
    """The model's names for each tensor that it stores as it is, and the names of those that it reshapes."""
    from transformers.core_model_loading import revert_weight_conversion

    state, tied = outline.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in state.items():
        tied[id(tensor)].append(name)
    stored = revert_weight_conversion(outline, dict(state))
    kept = {name: tied[id(tensor)] for name, tensor in stored.items() if id(tensor) in tied}
    reshaped = stored.keys() - kept.keys() - state.keys()
    unknown = [name for name in names if name not in stored and name not in state]
    kept |= {
        old: tied[id(state[new])] for old, new in renamed_on_loading(outline, unknown).items() if new in state
    }
    return kept, reshaped
