"""The names under which a model in memory takes the tensors of its files.

transformers stores tied tensors once and renames some layers, and peft drops the adapter's name.
"""

import re
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import torch

from posthoc.ema.snapshots import Snapshot
from posthoc.errors import warn
from posthoc.storage.text import config_in
from posthoc.weights.adapters import ADAPTER_CONFIG
from posthoc.weights.pretrained import load_part, quiet

_TUNER_TENSOR = re.compile(r"(.*\.(?:lora|hada|lokr|ia3|b?oft|vera|hra)_\w+)(\.weight|\.bias)?")


def model_names(snapshot: Snapshot) -> dict[str, list[str]]:
    """For each stored tensor, every name that `load_state_dict` or the library's own loader looks for."""
    names = {name: [name] for name in (*snapshot.entries, *snapshot.aliases)}
    if adapter := config_in(snapshot.path, ADAPTER_CONFIG):
        copied = adapter.get("modules_to_save") or []
        return {name: list(dict.fromkeys([name, _in_peft(name, copied)])) for name in names}
    config = config_in(snapshot.path)
    if config.get("architectures") and "transformers_version" in config and find_spec("transformers"):
        found = _in_transformers(snapshot.path, str(config["architectures"][0]))
        return {name: found.get(name, [name]) for name in names} | {
            name: [name] for tied in found.values() for name in tied[1:] if name in names
        }
    return names


def _in_peft(name: str, copied_modules: list[str]) -> str:
    if tuned := _TUNER_TENSOR.fullmatch(name):
        is_dora = tuned[1].endswith("magnitude_vector")
        return f"{tuned[1]}.default{'.weight' if is_dora else tuned[2] or ''}"
    for module in copied_modules:
        if inside := re.fullmatch(rf"(.*?{re.escape(module)})\.(.+)", name):
            return f"{inside[1]}.modules_to_save.default.{inside[2]}"
    return "prompt_encoder.default.embedding.weight" if name == "prompt_embeddings" else name


def _in_transformers(folder: Path, architecture: str) -> dict[str, list[str]]:
    """From a model without weights; nothing for one that only the folder's own code could build."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    kind = getattr(transformers, architecture, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return {}
    try:
        config = load_part(transformers, "AutoConfig", folder, f"the config in {folder}")
        with quiet(transformers), torch.device("meta"):
            model = kind(config)
            model.tie_weights()
            state = model.state_dict(keep_vars=True)
            stored = revert_weight_conversion(model, state)
    except Exception as error:  # Each model refuses a config in its own way.
        warn(f"tensors keep the names that they have in {folder}, since its model cannot be built: {error}")
        return {}
    tied = defaultdict(list)
    for name, tensor in state.items():
        tied[id(tensor)].append(name)
    return {name: tied[id(tensor)] for name, tensor in stored.items() if id(tensor) in tied}
