"""An adapter's files as its trainer wrote them, and what they say of how to use it."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from posthoc.ema.finding.opening import open_checkpoint
from posthoc.errors import PosthocError
from posthoc.storage.text import config_in, parse_json
from posthoc.weights.adapters import ADAPTER_CONFIG
from posthoc.weights.entries import read_entries
from posthoc.weights.layout import TensorFile

DIFFUSERS_LORA, PEFT_LORA = "pytorch_lora_weights.safetensors", "adapter_model.safetensors"
TRIGGER_PHRASE = "modelspec.trigger_phrase"
EXPERT = "expert"
"""The key under which a sweep notes what its input's name said: high_noise or low_noise."""
PEFT_PREFIX = "base_model.model."
EMBEDDING_PREFIX = "bundle_emb."
"""OneTrainer stores new words' embeddings as bundle_emb.WORD.ENCODER."""

_ADAPTER_TENSOR = re.compile(r"[._]lora[._](A|B|down|up|linear_layer)|\.(lokr|hada|b?oft)_")
_MAGNITUDE = re.compile(r"dora_scale|magnitude")
_NOISE = re.compile(r"(?i).*(high|low)[-_ ]?noise")


def _expert_in(name: object) -> str | None:
    named = _NOISE.match(str(name))
    return f"{named[1].lower()}_noise" if named else None


@dataclass
class AdapterFile:
    stored: TensorFile

    @property
    def named_expert(self) -> str | None:
        return _expert_in(self.path.name) or _expert_in(self.stored.metadata.get(EXPERT))

    @property
    def experts(self) -> tuple[str, ...]:
        """Which of a model's two it was trained on, as in Wan 2.2, as far as that is told."""
        if self.named_expert:
            return (self.named_expert,)
        # musubi notes the low-noise base also where it trains both, but then no last timestep.
        noted = self.stored.metadata
        base = _expert_in(noted.get("ss_sd_model_name"))
        if base == "low_noise" and str(noted.get("modelspec.timestep_range", "1000")).endswith("1000"):
            return ("high_noise", "low_noise")
        return (base,) if base else ()

    @property
    def path(self) -> Path:
        return self.stored.path

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """All but the embeddings of new words."""
        entries = self.stored.entries.items()
        return read_entries({name: one for name, one in entries if not name.startswith(EMBEDDING_PREFIX)})

    @cached_property
    def embeddings(self) -> dict[str, Tensor]:
        """By WORD.ENCODER."""
        entries = self.stored.entries.items()
        bundled = {name: one for name, one in entries if name.startswith(EMBEDDING_PREFIX)}
        return {name.removeprefix(EMBEDDING_PREFIX): one for name, one in read_entries(bundled).items()}

    @property
    def is_pefts(self) -> bool:
        """diffusion-pipe also writes peft's config, but beside tensors under ComfyUI's names."""
        has_names = any(name.startswith(PEFT_PREFIX) for name in self.stored.entries)
        has_config = (self.path.parent / ADAPTER_CONFIG).is_file()
        return has_names and has_config and self.path.stem == Path(PEFT_LORA).stem

    @cached_property
    def settings(self) -> dict[str, Any]:
        """peft's config. diffusers keeps it in the file, with a part's name before each key."""
        if self.is_pefts:
            return config_in(self.path.parent, ADAPTER_CONFIG)
        noted = parse_json(self.stored.metadata.get("lora_adapter_metadata", "{}"), self.path)
        if not isinstance(noted, dict):
            raise PosthocError(f"the lora_adapter_metadata of {self.path} should hold keys and values.")
        if any(key.endswith("megatron_config") and value for key, value in noted.items()):
            raise PosthocError(f"{self.path} asks peft to import a module (megatron_config). Remove that.")
        return noted

    @property
    def rewrites_base(self) -> bool:
        """PiSSA, OLoRA and their kin take their starting factors out of the base as they load."""
        starts = [value for key, value in self.settings.items() if key.endswith("init_lora_weights")]
        return any(isinstance(start, str) and start not in ("gaussian", "eva") for start in starts)

    @property
    def is_anchored(self) -> bool:
        """Whether its effect is not in proportion to a factor, so that no file can have another strength."""
        return self.rewrites_base or any(map(_MAGNITUDE.search, self.stored.entries))

    @property
    def clip_skip(self) -> int | None:
        """As diffusers counts it. kohya counts from 1, and ignores it but for Stable Diffusion 1."""
        noted = self.stored.metadata
        is_version_1 = str(noted.get("ss_base_model_version", "sd_v1")).startswith("sd_v1")
        count = str(noted.get("ss_clip_skip"))
        if is_version_1 and noted.get("ss_v2") != "True" and count.isdecimal() and int(count) > 1:
            return int(count) - 1
        return None

    @property
    def trigger(self) -> str | None:
        """The words that call up the subject, where the trainer noted them."""
        noted = self.stored.metadata
        if phrase := noted.get(TRIGGER_PHRASE) or noted.get("trained_words"):  # The second is SimpleTuner's.
            return str(phrase)
        if words := dict.fromkeys(name.rpartition(".")[0] for name in self.embeddings):
            return " ".join(words)
        # Each folder's count of each tag. ai-toolkit notes its trigger word as the only tag.
        with suppress(ValueError, AttributeError, TypeError):
            tags = Counter[str]()
            for counts in json.loads(noted.get("ss_tag_frequency", "{}")).values():
                tags.update(counts)
            if len(tags) == 1:
                return next(iter(tags)).strip()
        return None


def _holds_adapter(file: TensorFile) -> bool:
    has_config = (file.path.parent / ADAPTER_CONFIG).is_file() and file.path.stem == Path(PEFT_LORA).stem
    return has_config or any(map(_ADAPTER_TENSOR.search, file.entries))


def adapter_files(path: Path) -> list[AdapterFile]:
    """Those of a file or a checkpoint's folder. None for a whole network."""
    files = [file for _, file in open_checkpoint(path).files if _holds_adapter(file)]
    # Our own export holds one adapter twice, for diffusers and for peft.
    files = [file for file in files if file.path.name == DIFFUSERS_LORA] or files
    return [AdapterFile(file) for file in files]


def one_adapter(path: Path) -> list[AdapterFile]:
    """`adapter_files`, where each is for another part of the pipeline."""
    files = adapter_files(path)
    if not files:
        raise PosthocError(f"{path} holds no LoRA or other adapter.")
    if len({(file.path.parent, "low_noise" in file.experts) for file in files}) < len(files):
        raise PosthocError(
            f"{path} holds {len(files):,} adapters, such as {files[0].path.name}. Name one of them, or let "
            "`posthoc sweep` find the best."
        )
    return files


def is_adapter(path: Path) -> bool:
    try:
        return path.exists() and bool(adapter_files(path))
    except PosthocError:
        return False
