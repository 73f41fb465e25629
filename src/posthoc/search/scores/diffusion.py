"""A diffusers model's or LoRA's denoising loss on held-out images, at fixed noise."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from posthoc.data.config import DataConfig
from posthoc.data.readers.splits import UNSEEN
from posthoc.data.sources import open_data
from posthoc.ema.checkpoint import Checkpoint
from posthoc.ema.finding.opening import open_checkpoint
from posthoc.errors import PosthocError, warn
from posthoc.families.pipelines.files import library
from posthoc.families.pipelines.finetune import Finetune
from posthoc.metrics.reference import shuffled
from posthoc.models.open import open_base
from posthoc.models.run import placed
from posthoc.report.sections import Gallery
from posthoc.scoring.real_pictures import asked_of, real_images
from posthoc.scoring.scorer import Scorer
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial
from posthoc.search.scores.transformers.loading import peft_errors
from posthoc.storage.hashing import weights_fingerprint
from posthoc.weights.adapters import ADAPTER_CONFIG, find_adapter
from posthoc.weights.tensors import read_entries

_FEWEST_IMAGES, _USUAL_DRAWS, _MOST_DRAWS = 3, 384, 10**6
"""The loss varies much with the noise level, so each of few images gets several draws of noise."""
_PICTURES = 6


def _lora_scale(checkpoint: Checkpoint, network: str) -> float:
    """alpha / rank, where diffusers noted the two in the file's metadata."""
    noted = json.loads(checkpoint.files[0][1].metadata.get("lora_adapter_metadata", "{}"))
    config = {name.removeprefix(f"{network}."): value for name, value in noted.items()}
    if not config.get("r") or config.get("lora_alpha") is None:
        return 1.0
    return float(config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1))


class DiffusionScore(Score):
    name, title = "loss", "held-out loss"
    meaning = (
        "The training loss on images that training never saw, with the same noise for every candidate. "
        "It shows overfitting, but not taste: look at the pictures too."
    )
    is_known = True

    def __init__(
        self, base: str, data: str, caption: str | None, draws: int | None, device: torch.device
    ) -> None:
        draws = _USUAL_DRAWS if draws is None else draws
        if not FEWEST_EXAMPLES <= draws <= _MOST_DRAWS:
            raise PosthocError(
                f"--examples is {draws:,}. Give from {FEWEST_EXAMPLES} to {_MOST_DRAWS:,} draws of noise."
            )
        self._model = open_base(base)
        task = self._model.task
        assert isinstance(task, Finetune)
        if device.type == "cuda" and task.family.network == "transformer":
            task.freeze(torch.bfloat16)  # As SD3 and Flux are run. Flux would take 48 GB in float32.
        placed(self._model, device)
        self._task, self._base, self._network = task, base, task.sampled_names[0]
        size = {"resolution": (task.spec.height, task.spec.width), "channels": task.spec.channels}
        config = DataConfig(path=data, split=UNSEEN, captions=caption, labels=False, **size)
        found = open_data(config, adjustable=False)
        images = found.reference
        if task.takes_prompts and not images.spec.captioned:
            raise PosthocError(
                f"{base} draws from text, and {data} has no captions. Put NAME.txt beside each image, "
                "or give one for all with --caption."
            )
        if (count := len(images)) < _FEWEST_IMAGES:
            raise PosthocError(f"{data} holds {count} images, and a sweep needs {_FEWEST_IMAGES}.")
        self._scorer = Scorer(self._model, replace(found, held_out=images))
        _ = self._scorer.held_out  # This encodes the images and captions, before any LoRA is on.
        # Draw d is of image d % count. Other images confirm the winner than chose it.
        order, rounds = shuffled(count), range(math.ceil(draws / count))
        choosing, confirming = order[: count * 2 // 3], order[count * 2 // 3 :]
        self._draws = [n * count + image for part in (choosing, confirming) for n in rounds for image in part]
        self.examples, self._searched = len(self._draws), len(choosing) * len(rounds)
        self.data = f"{data}: {count:,} images, with {self.examples:,} draws of noise in all"
        self.identity = [images.fingerprint(), weights_fingerprint(task.main)]
        if draws != _USUAL_DRAWS:  # Sweeps that stopped under an earlier release noted none.
            self.identity.append(draws)

    @property
    def searched(self) -> int:
        return self._searched

    @contextmanager
    def _applied(self, trial: Trial) -> Iterator[None]:
        with trial.on_disk() as path:
            checkpoint = open_checkpoint(path)
            adapter = find_adapter(checkpoint.entries)
            if (path / ADAPTER_CONFIG).is_file():
                with self._under_peft(path):
                    yield
            elif adapter.pairs or adapter.unknown:
                tensors = read_entries({name.rpartition(":")[2]: e for name, e in checkpoint.entries.items()})
                with self._task.with_adapter(tensors, _lora_scale(checkpoint, self._network)):
                    yield
            else:
                self._load_whole(checkpoint)
                yield

    @contextmanager
    def _under_peft(self, path: Path) -> Iterator[None]:
        with peft_errors("the adapter", f"the {self._network} of {self._base}"):
            adapted = library("peft").PeftModel.from_pretrained(self._task.main, path)
        try:
            yield
        finally:
            adapted.unload()
            vars(self._task.main).pop("peft_config", None)

    def _load_whole(self, checkpoint: Checkpoint) -> None:
        """A tensor at a time, into the network that is there."""
        state, files = self._task.main.state_dict(), [file for _, file in checkpoint.files]
        own = [file for file in files if file.path.parent.name == self._network] or files
        entries = {name: entry for file in own for name, entry in file.entries.items()}
        if any(file.path.parent.name.startswith("text_encoder") for file in files):
            warn(f"the text encoders are averaged too, but candidates are scored with those of {self._base}.")
        for name, tensor in state.items():
            if name not in entries or entries[name].shape != tensor.shape:
                raise PosthocError(
                    f"the checkpoints have no '{name}' that fits the {self._network} of {self._base}. "
                    "Is that their base? Other layouts than diffusers' can be scored with --command."
                )
            tensor.copy_(read_entries({name: entries[name]})[name])

    def part(self, trial: Trial, examples: range) -> Tensor:
        with self._applied(trial):
            return self._scorer.losses(self._model, self._draws[examples.start : examples.stop])

    def gallery(self, sections: Mapping[str, Mapping[str, Trial]]) -> Gallery:
        drawn: dict[int, Tensor] = {}

        def pictures(trial: Trial) -> Tensor:
            if id(trial) not in drawn:
                with self._applied(trial):
                    drawn[id(trial)] = self._scorer.pictures(self._model, range(_PICTURES))
            return drawn[id(trial)]

        rows = {
            title: {caption: pictures(one) for caption, one in row.items()} for title, row in sections.items()
        }
        if (real := real_images(self._scorer, _PICTURES)) is not None:
            first = next(iter(rows))
            rows[first] = {"held-out images": real, **rows[first]}
        return Gallery(rows, asked_of(self._scorer, _PICTURES, ()))
