"""What a model folder's own files may ask of transformers, peft and diffusers.

Those libraries act on names in a folder's JSON files: they fetch kernels and further models, import modules,
and read files elsewhere. `trust_remote_code=False` stops some of that, and `check_folder` the rest.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from posthoc.errors import PosthocError, require
from posthoc.storage.remote import is_url
from posthoc.storage.text import read_json

MAX_LAYERS = 2048
"""Building a model takes time for each layer, even with no memory behind its tensors."""
MAX_RANK = 8192
EXPORTED_CODE = "posthoc_sampler"
"""The module of an exported pipeline's sampler. Whoever opens one here gives diffusers the plain class."""

_SETTINGS_FILES = (
    *("config*.json", "adapter_config.json", "generation_config.json", "*.index*.json"),
    *("*tokenizer_config.json", "*processor_config.json", "model_index.json"),
    *("modules.json", "sentence_*_config.json"),
)
"""Those that the libraries read. A trainer's own settings may lie beside them."""
_LIBRARIES = {"diffusers", "transformers", "peft", "sentence_transformers", "torch"}
_KERNEL = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_LAYERS = re.compile(r"(.*_)?(n|num)_(.*_)?(layers?|blocks|experts)|.*layers(_per_block)?|depths?")
# Each of these names a second model, which the library would fetch.
_OTHER_MODEL = {"backbone", "audio_tokenizer_name_or_path", "shadow_model", "adapters"}
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "diffusion_pytorch_model*")
_WIDTHS = ("hidden_size", "hidden_sizes", "n_embd", "d_model", "dim", "embed_dim", "block_out_channels")
_LENGTHS = ("vocab_size", "n_positions", "n_inner", "intermediate_size", "d_ff", "ffn_dim", "num_labels")
_UNCHECKED_WEIGHTS = 2**26
_FILES = {"weight_map", "transformers_weights", "configuration_files", "fast_tokenizer_files"}


def check_folder(folder: Path) -> None:
    """Refuse a model, adapter, tokenizer or pipeline folder whose files ask for more than its own content.

    An adapter's base is left to `storage.remote.stored_base`, and `auto_map` to `trust_remote_code=False`.
    """
    for place in (folder, *_parts(folder)):
        for file in sorted({file for pattern in _SETTINGS_FILES for file in place.glob(pattern)}):
            if file.is_file() and not file.name.startswith("."):
                _check_file(file)


def _parts(folder: Path) -> list[Path]:
    """The folders of a pipeline's or a sentence model's parts. Other subfolders are not loaded."""
    if (folder / "model_index.json").is_file() or (folder / "modules.json").is_file():
        return [path for path in folder.iterdir() if path.is_dir()]
    return []


def _check_file(file: Path) -> None:
    settings = read_json(file)
    if file.name == "model_index.json" and isinstance(settings, dict):
        _check_pipeline(file, settings)
    for keys, value in _values(settings):
        if harm := _harm(file.name, keys, value):
            raise PosthocError(
                f"{file} sets {'.'.join(keys)} to {value!r}, {harm}. If you trust the file, change that line."
            )
    if file.name == "config.json" and isinstance(settings, dict):
        _check_sizes(file, settings)
    trained_from_text = isinstance(settings, dict) and settings.get("prompt_tuning_init") == "TEXT"
    if trained_from_text and not settings.get("inference_mode"):
        raise PosthocError(f"{file} makes peft fetch a tokenizer. Set its inference_mode to true.")


def _check_sizes(file: Path, config: dict[str, Any]) -> None:
    """The libraries make what a weight file lacks at its stated size, and only then complain."""
    stored = sum(
        path.stat().st_size for name in _WEIGHT_FILES for path in file.parent.glob(name) if path.exists()
    )
    if not stored:
        return
    parts: dict[tuple[str, ...], dict[str, int]] = {}
    for (*part, key), value in _values(config):
        if type(value) is int:
            sizes = parts.setdefault(tuple(part), {})
            sizes[key] = max(value, sizes.get(key, 0))
    for sizes in parts.values():
        width = max(sizes.get(key, 1) for key in _WIDTHS)
        length = max(sizes.get(key, 1) for key in _LENGTHS)
        # At the least, a model has one square matrix and one of each length, at two bits a weight.
        if width * max(width, length) > _UNCHECKED_WEIGHTS + 4 * stored:
            raise PosthocError(
                f"{file} states a matrix of {width:,} by {max(width, length):,}, which the "
                f"{stored:,} bytes of weights beside it cannot hold. Fetch it again, or mend it."
            )


def _values(value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every plain value at any depth, with the keys that lead to it."""
    waiting: list[tuple[tuple[str, ...], Any]] = [((), value)]
    while waiting:
        keys, value = waiting.pop()
        if isinstance(value, dict):
            waiting += [((*keys, key), item) for key, item in value.items()]
        elif isinstance(value, list):
            waiting += [(keys, item) for item in value]
        elif keys:
            yield keys, value


def _harm(file: str, keys: tuple[str, ...], value: Any) -> str | None:
    """What a library would do on finding `value` under `keys`, if it must not."""
    key = keys[-1]
    if key == "trust_remote_code" and value and len(keys) > 1:  # Among arguments that are passed on.
        return "which would run the folder's own code"
    if type(value) is int and value > MAX_LAYERS and _LAYERS.fullmatch(key):
        return f"and the limit is {MAX_LAYERS:,}"
    if type(value) is int and value > MAX_RANK and (keys == ("r",) or keys[0] == "rank_pattern"):
        return f"and the limit for a rank is {MAX_RANK:,}"
    if not isinstance(value, str):
        return None
    if "/" in value and any(map(_KERNEL.fullmatch, keys)):
        return "which would fetch and run code from the Hub"
    names_model = "/" in value and not _OTHER_MODEL.isdisjoint(keys)
    if names_model or value.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return "which would load another model"
    names_class = (file, key) == ("modules.json", "type") or (key == "activation_function" and "." in value)
    names_module = names_class or key == "parent_library"
    if names_module and value.partition(".")[0] not in _LIBRARIES:
        return "which would import and run that module"
    if key == "megatron_core" and value != "megatron.core":
        return "which would import and run that module"
    names_file = not _FILES.isdisjoint(keys) or (file, key) == ("modules.json", "path")
    if names_file and _leads_outside(value):
        return "which lies outside its folder"
    return None


def _leads_outside(name: str) -> bool:
    path = PureWindowsPath(name)  # It takes both kinds of slash.
    return is_url(name) or bool(path.anchor) or ".." in path.parts


def _check_pipeline(file: Path, index: dict[str, Any]) -> None:
    """Each part is `[library, class]`, and diffusers imports that library."""
    for name, part in index.items():
        if not (isinstance(part, list) and len(part) == 2 and isinstance(part[0], str)):
            continue
        if (name, part[0]) == ("_class_name", EXPORTED_CODE):
            continue
        if name == "_class_name" or _leads_outside(name) or not _is_known_library(part[0]):
            raise PosthocError(
                f"{file} takes '{name}' from '{part[0]}', which is no part of diffusers or transformers. "
                "posthoc runs no code that a stored file names."
            )


def _is_known_library(name: str) -> bool:
    """A safety checker and the like are named by their pipeline's package inside diffusers."""
    if name in ("diffusers", "transformers"):
        return True
    pipelines = require("diffusers.pipelines", "diffusers", "A pipeline")
    return name.isidentifier() and not name.startswith("_") and hasattr(pipelines, name)
