"""One transformers model, opened once by its own loader, and filled with each candidate."""

import copy
import gc
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from posthoc.ema.finding.opening import open_checkpoint
from posthoc.errors import PosthocError, first_few, require
from posthoc.search.scores.base import Trial
from posthoc.search.scores.transformers.placing import put_weights, split_name
from posthoc.storage.remote import localise, pinned, stored_base
from posthoc.storage.stamps import stamp
from posthoc.storage.text import config_in
from posthoc.weights.adapters import ADAPTER_CONFIG
from posthoc.weights.guard import check_folder
from posthoc.weights.layout import ITEM_SIZES
from posthoc.weights.pretrained import MODEL_FILES, load_part, quiet

TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
)
OWN_TRAINER = "Score it with your own Trainer: posthoc.sweep_checkpoints(run, out, trainer=trainer)."
_LOADERS = {
    "CAUSAL_LM": ("AutoModelForCausalLM", "AutoModelForImageTextToText"),
    "SEQ_2_SEQ_LM": ("AutoModelForSeq2SeqLM",),
    "SEQ_CLS": ("AutoModelForSequenceClassification",),
    "TOKEN_CLS": ("AutoModelForTokenClassification",),
    "QUESTION_ANS": ("AutoModelForQuestionAnswering",),
    "FEATURE_EXTRACTION": ("AutoModel",),
}
"""By the task type of a peft adapter."""
_ADAPTER_PREFIX = "base_model.model."
_HEADS = ("classifier", "score", "classifier.out_proj", "classification_head.out_proj", "classifier.1")
_SHARE_FOR_WEIGHTS = 0.7
"""Of a GPU's free memory. The rest is for the activations."""


@contextmanager
def peft_errors(adapter: object, base: object) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]  # The cause may come only after the first line.
        raise PosthocError(f"cannot put {adapter} on {base}: {reason}") from error


class LoadedModel:
    """Holds one model, in its stored precision. Under adapters, only their tensors change."""

    def __init__(self, like: Path, base: str | None, device: torch.device, loader: str = "AutoModel") -> None:
        """`like` is one of the checkpoints. `loader` serves where they do not name their own class."""
        self._library = require("transformers", "transformers", "Scoring a transformers model")
        self.like, self._device, self._loader = like, device, loader
        self._adapter = config_in(like, ADAPTER_CONFIG)
        if not self._adapter and not config_in(like):
            raise PosthocError(
                f"{like} has no config.json, so it is not a transformers model. "
                "Score it with --score FILE.py:NAME or --command 'CMD {}'."
            )
        self.base_name = base or self._adapter.get("base_model_name_or_path")
        self._base = self._find_base(base)
        self._folder = self._base if self._adapter and self._base else like
        self.config = self._read_config(self._folder)
        if self._adapter:
            self._take_adapters_head()
        self.identity = [self.base_name, stamp(self._folder), device.type]
        self.virtual_tokens = int(self._adapter.get("num_virtual_tokens") or 0)
        """The positions that a learned prompt takes."""
        self._model: Any = None
        self._held: Hashable = None

    def _find_base(self, given: str | None) -> Path | None:
        if given:
            return localise(given, MODEL_FILES)
        if not self._adapter:
            return None
        if not self.base_name:
            raise PosthocError(f"{self.like} does not say which model it adapts. Name that with --base.")
        name, revision = str(self.base_name), self._adapter.get("revision")
        try:
            if revision and not Path(name).exists():
                name = pinned(name, str(revision))
            return stored_base(name, self.like / ADAPTER_CONFIG, only=MODEL_FILES)
        except PosthocError as error:
            raise PosthocError(f"{error} Say where the base model is with --base.") from error

    def _read_config(self, folder: Path) -> Any:
        return load_part(self._library, "AutoConfig", folder, f"the config in {folder}")

    @cached_property
    def _stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of an adapter's tensors, by their names in the base."""
        entries = open_checkpoint(self.like).entries
        return {split_name(name)[1].removeprefix(_ADAPTER_PREFIX): entries[name].shape for name in entries}

    def _take_adapters_head(self) -> None:
        """A classifier's adapter brings a head of its own, and its class names only in a config beside it."""
        sizes = [self._stored_shapes.get(f"{head}.weight") for head in _HEADS]
        size = next(filter(None, sizes), None)
        if size is None:
            return
        self.config.num_labels = size[0]
        for folder in (self.like.parent, self.like):
            names = config_in(folder).get("id2label")
            if isinstance(names, dict) and set(names) == set(map(str, range(size[0]))):
                self.config.id2label = {int(number): name for number, name in names.items()}

    @cached_property
    def outline(self) -> Any:
        """The model without its weights, which tells its class and its layers."""
        outlines = [outline for outline in map(self._outline_by, self._class_names()) if outline is not None]
        if not outlines:
            raise PosthocError(f"transformers cannot build the model in {self._folder}. {OWN_TRAINER}")
        if not self._adapter:
            return outlines[0]
        # A base may open with its vision tower or without. The adapter's layers tell which was trained.
        adapted = {name.rsplit(".", 2)[0] for name in self._stored_shapes}
        return max(outlines, key=lambda outline: len(adapted & dict(outline.named_modules()).keys()))

    def _class_names(self) -> list[str]:
        named = [str(name).removeprefix("FSDP") for name in self.config.architectures or ()]
        if not self._adapter:
            return named[:1] or [self._loader]
        if task := self._adapter.get("task_type"):
            return list(_LOADERS.get(task, ()))
        trained_as = (self._adapter.get("auto_mapping") or {}).get("base_model_class")
        return [str(trained_as)] if trained_as else [self._loader, *named]

    def _outline_by(self, name: str) -> Any:
        kind = getattr(self._library, name, None)
        with quiet(self._library), torch.device("meta"):
            try:
                if name.startswith("AutoModel") and kind:
                    return kind.from_config(copy.deepcopy(self.config), trust_remote_code=False)
                if isinstance(kind, type) and issubclass(kind, self._library.PreTrainedModel):
                    return kind(copy.deepcopy(self.config))
            except (ValueError, AttributeError):  # The class does not go with this config.
                pass
        return None

    def companion(self, kind: str, what: str, *files: str) -> Any:
        """A tokenizer or processor: the checkpoint's own, the run's, or the base's."""
        for folder in filter(None, [self.like, self.like.parent, self._base]):
            if any((folder / file).is_file() for file in files):
                return load_part(self._library, kind, folder, f"the {what} in {folder}")
        raise PosthocError(
            f"there is no {what} in {self.like} or beside it. Save it into {self.like.parent} with "
            "save_pretrained, or name a model that has it with --base."
        )

    @cached_property
    def tokenizer(self) -> Any:
        return self.companion("AutoTokenizer", "tokenizer", *TOKENIZER_FILES)

    def add_tokenizer(self, model: Path) -> None:
        """Save it into the folder `model`, if the checkpoints brought none."""
        if not any((model / file).is_file() for file in TOKENIZER_FILES):
            self.tokenizer.save_pretrained(model)

    @cached_property
    def vocabulary(self) -> int | None:
        """The rows of the token embedding, with any that an adapter's training added."""
        rows = getattr(self.config.get_text_config(), "vocab_size", None)
        if rows is None or not self._adapter:
            return rows
        layers = (self.outline.get_input_embeddings(), self.outline.get_output_embeddings())
        names = [name for name, layer in self.outline.named_modules() if layer in layers]
        for name in names:
            for ending in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
                if shape := self._stored_shapes.get(f"{name}.{ending}"):
                    return shape[0]
        if (self.like / "tokenizer_config.json").is_file():  # As peft's own loader has it.
            return max(rows, len(self.tokenizer))
        return rows

    def open(self, trial: Trial) -> Any:
        """The model with the candidate's weights, until the next is asked for."""
        is_packed = not self._adapter and getattr(self.config, "quantization_config", None)
        if trial.is_delivered or (is_packed and trial.key != self._held):
            self.close()
            with trial.on_disk() as path:
                self._model = self._load(path)
        elif trial.key != self._held:
            self._held = None
            if self._model is None:
                self._model = self._load(self.like)
            put_weights(self._model, trial.tensors())
        self._held = trial.key
        return self._model.eval()

    def forget(self) -> None:
        """The caller has changed the model, so it no longer holds the last candidate."""
        self._held = None

    def close(self) -> None:
        """Give back the model's memory, and the files that it maps."""
        self._model = self._held = None
        gc.collect()

    def _device_map(self) -> dict[str, Any]:
        """The one device if the weights fit there, and else all GPUs."""
        one_device = {"device_map": {"": self._device}}
        if self._device.type != "cuda" or torch.distributed.is_initialized():
            return one_device
        torch.cuda.empty_cache()
        size = sum(
            entry.numel * ITEM_SIZES[entry.dtype] for entry in open_checkpoint(self._folder).entries.values()
        )
        if size <= _SHARE_FOR_WEIGHTS * torch.cuda.mem_get_info(self._device)[0]:
            return one_device
        free = {number: torch.cuda.mem_get_info(number)[0] for number in range(torch.cuda.device_count())}
        if size > sum(free.values()):
            raise PosthocError(
                f"the model in {self._folder} takes {size / 1e9:.1f} GB, and the GPUs have "
                f"{sum(free.values()) / 1e9:.1f} GB free. Free some, or pass --device cpu."
            )
        return {"device_map": "balanced", "max_memory": free} if len(free) > 1 else one_device

    def _load_sentence_model(self, path: Path) -> Any:
        """Its transformer is only the first of its modules."""
        library = require("sentence_transformers", "sentence-transformers", "Loading an embedder")
        kind = config_in(path, "config_sentence_transformers.json").get("model_type")
        kind = kind if kind in ("CrossEncoder", "SparseEncoder") else "SentenceTransformer"
        check_folder(path)
        with quiet(self._library):
            return getattr(library, kind)(str(path), device=str(self._device), trust_remote_code=False)

    def _load(self, path: Path) -> Any:
        if self._loader == "AutoModel" and (path / "modules.json").is_file():
            return self._load_sentence_model(path)
        folder, options = path, self._device_map()
        if self._adapter:
            folder = self._folder
            options |= {"config": copy.deepcopy(self.config), "ignore_mismatched_sizes": True}
        kind, what = type(self.outline).__name__, f"the model in {folder}"
        model, report = load_part(
            self._library, kind, folder, what, dtype="auto", output_loading_info=True, **options
        )
        left_random = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if missing := sorted(left_random - (self._stored_shapes.keys() if self._adapter else set())):
            raise PosthocError(f"{what} lacks {first_few(missing)}, which a {kind} needs.")
        return self._with_adapter(model, path) if self._adapter else model

    def _with_adapter(self, model: Any, path: Path) -> Any:
        peft = require("peft", "transformers", "Scoring a peft adapter")
        check_folder(path)
        with peft_errors(self.like, self.base_name), quiet(self._library), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # Added rows that the adapter did not store are random.
            if self.vocabulary != getattr(self.config.get_text_config(), "vocab_size", None):
                model.resize_token_embeddings(self.vocabulary)
            return peft.PeftModel.from_pretrained(model, path, torch_device="cpu")
