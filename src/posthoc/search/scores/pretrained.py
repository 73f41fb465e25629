"""Candidates as transformers models, each opened by the loader that its user would call."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from posthoc.ema.finding.opening import open_checkpoint
from posthoc.errors import PosthocError, require
from posthoc.search.scores.base import Trial
from posthoc.storage.remote import localise, stored_base
from posthoc.storage.text import config_in
from posthoc.weights.adapters import ADAPTER_CONFIG
from posthoc.weights.guard import check_folder
from posthoc.weights.pretrained import MODEL_FILES, load_network, load_part


@contextmanager
def peft_errors(adapter: object, base: object) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]  # The cause may come only after the first line.
        raise PosthocError(f"cannot put {adapter} on {base}: {reason}") from error


class Pretrained:
    """Only one model is in memory at a time. Under adapters, the base stays loaded."""

    def __init__(self, like: Path, kind: str, base: str | None, device: torch.device) -> None:
        """`like` is one of the checkpoints, and `kind` an `AutoModel` class."""
        self._library = require("transformers", "transformers", "Scoring a transformers model")
        self._like, self._kind, self._device = like, kind, device
        check_folder(like)
        self._adapter, self._adapted = config_in(like, ADAPTER_CONFIG), None
        if not self._adapter and not config_in(like):
            raise PosthocError(
                f"{like} has no config.json, so it is not a transformers model. "
                "Score it with --score FILE.py:NAME or --command 'CMD {}'."
            )
        self.base_name = base or self._adapter.get("base_model_name_or_path")
        if self._adapter and not self.base_name:
            raise PosthocError(f"{like} does not say which model it adapts. Name that with --base.")
        try:
            self._base = localise(base, MODEL_FILES) if base else None
            if self.base_name and not base:
                self._base = stored_base(self.base_name, like / ADAPTER_CONFIG, MODEL_FILES)
        except PosthocError as error:
            raise PosthocError(f"{error} Say where the base model is with --base.") from error
        self._model_folder = self._base if self._adapter and self._base else like
        self.config = load_part(
            self._library, "AutoConfig", self._model_folder, f"the config in {self._model_folder}"
        )
        self.identity = [
            self.base_name,
            [file.stat().st_mtime_ns for file in sorted(self._model_folder.iterdir())],
        ]

    def companion(self, kind: str, what: str, *files: str) -> Any:
        """A tokenizer or processor: the checkpoint's own, the run's, or the base's."""
        for folder in filter(None, [self._like, self._like.parent, self._base]):
            if any((folder / file).is_file() for file in files):
                return load_part(self._library, kind, folder, f"the {what} in {folder}")
        raise PosthocError(
            f"there is no {what} in {self._like} or beside it. Save it into {self._like.parent} with "
            "save_pretrained, or name a model that has it with --base."
        )

    def _network(self, folder: Path, unused: str | None = None, **options: Any) -> Any:
        what = f"the model in {self._model_folder}"
        # 16-bit arithmetic is slow on most processors, and 32-bit weights would crowd an accelerator.
        dtype = None if self._device.type == "cpu" else self.config.dtype
        network = load_network(self._library, self._kind, folder, what, unused=unused, dtype=dtype, **options)
        return network.to(self._device)

    def open(self, trial: Trial) -> Any:
        if trial.is_delivered:
            self._adapted = None
        with trial.on_disk() as path:
            if not self._adapter:
                return self._network(path)
            with peft_errors(self._like, self.base_name):
                if self._adapted is None:
                    self._adapted = self._with_adapter(path)
                else:
                    self._adapted.load_adapter(path, "default")
        return self._adapted.eval()

    def _with_adapter(self, path: Path) -> Any:
        peft, head = require("peft", "diffusers", "Scoring a peft adapter"), {}
        # A classifier's adapter brings a head of its own, which the base may lack or have at another size.
        for name, entry in open_checkpoint(path).entries.items():
            if name.endswith("classifier.weight"):
                self.config.num_labels = entry.shape[0]
                head = {"config": self.config, "ignore_mismatched_sizes": True, "unused": "classifier"}
        return peft.PeftModel.from_pretrained(self._network(self._model_folder, **head), path)
