"""A diffusers model's or LoRA's denoising loss on held-out images, at fixed noise."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from posthoc.data.config import DataConfig
from posthoc.data.readers.splits import UNSEEN
from posthoc.data.sources import open_data
from posthoc.data.types import Dataset
from posthoc.ema.finding.opening import open_checkpoint
from posthoc.errors import PosthocError, warn
from posthoc.families.pipelines.adapters.applying import Applied
from posthoc.families.pipelines.adapters.files import adapter_files
from posthoc.families.pipelines.adapters.task import draw_with, wearing
from posthoc.families.pipelines.files import INDEX
from posthoc.families.pipelines.held_out import HeldOutLoss
from posthoc.families.pipelines.task import PipelineTask
from posthoc.metrics.reference import shuffled
from posthoc.models.open import open_base
from posthoc.models.run import placed
from posthoc.report.sections import Gallery
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial
from posthoc.storage.copying import copy_inside
from posthoc.tasks.model import Model
from posthoc.weights.entries import read_entries

_FEWEST_IMAGES, _USUAL_DRAWS, _MOST_DRAWS = 3, 384, 10**6
"""The loss varies much with the noise level, so each of few images gets several draws of noise."""
_PICTURES = 6


def open_pipeline_model(base: str, device: torch.device) -> Model:
    """In its stored precision."""
    model = open_base(base)
    if not isinstance(model.task, PipelineTask):
        raise PosthocError(f"{base} is not a diffusers pipeline, nor one in a single file.")
    return placed(model, device)


def held_out_images(model: Model, name: str, caption: str | None) -> Dataset:
    """At the size that the model draws."""
    spec = model.task.spec
    size = {"resolution": (spec.height, spec.width), "channels": spec.channels}
    config = DataConfig(path=name, captions=caption, labels=False, split=UNSEEN, **size)
    images = open_data(config, adjustable=False).reference
    if model.task.takes_prompts and not images.spec.captioned:
        raise PosthocError(
            f"the pipeline draws from text, and {name} has no captions. Put NAME.txt beside each image, "
            "or give one for all with --caption."
        )
    return images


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
        self._model, self._base = open_pipeline_model(base, device), base
        self._task = cast(PipelineTask, self._model.task)
        self._network = self._task.sampled_names[0]
        self._images = images = held_out_images(self._model, data, caption)
        count = len(images)
        if count < _FEWEST_IMAGES:
            raise PosthocError(f"{data} holds {count} images, and a sweep needs {_FEWEST_IMAGES}.")
        self._loss = HeldOutLoss(self._task, images)
        # Other images confirm the winner than chose it.
        order, rounds = shuffled(count), range(math.ceil(draws / count))
        choosing, confirming = order[: count * 2 // 3], order[count * 2 // 3 :]
        self._draws = [n * count + image for part in (choosing, confirming) for n in rounds for image in part]
        self.examples, self._searched = len(self._draws), len(choosing) * len(rounds)
        self.data = f"{data}: {count:,} images, with {self.examples:,} draws of noise in all"
        self.identity = [images.fingerprint(), self._task.opened.identity, draws]

    @property
    def searched(self) -> int:
        return self._searched

    @contextmanager
    def _applied(self, trial: Trial) -> Iterator[Applied | None]:
        with trial.on_disk() as path:
            if adapter_files(path):
                with wearing(self._task.drawer, path) as applied:
                    yield applied
            else:
                self._load_whole(path, trial.is_delivered)
                yield None

    def _load_whole(self, path: Path, is_delivered: bool) -> None:
        """A tensor at a time, into the network that is there."""
        state, files = self._task.main.state_dict(), [file for _, file in open_checkpoint(path).files]
        own = [file for file in files if file.path.parent.name == self._network] or files
        entries = {name: entry for file in own for name, entry in file.entries.items()}
        has_encoders = any(file.path.parent.name.startswith("text_encoder") for file in files)
        if has_encoders and not is_delivered:  # `complete` adds the base's.
            warn(f"the text encoders are averaged too, but candidates are scored with those of {self._base}.")
        for name, tensor in state.items():
            if name not in entries or entries[name].shape != tensor.shape:
                raise PosthocError(
                    f"the checkpoints have no '{name}' that fits the {self._network} of {self._base}. "
                    "Is that their base? Other layouts than diffusers' can be scored with --command."
                )
            tensor.copy_(read_entries({name: entries[name]})[name])

    def part(self, trial: Trial, examples: range) -> Tensor:
        with self._applied(trial) as applied:
            return self._loss(self._draws[examples.start : examples.stop], applied)

    def complete(self, model: Path) -> None:
        """A whole network in its part's folder becomes a pipeline, with the other parts of the base."""
        opened = self._task.opened
        if not (model / self._network / "config.json").is_file() or (model / INDEX).exists():
            return
        files, others = opened.files, sorted(opened.files.parts.keys() - {self._network})
        if not opened.single_file and all(files.place(part) != files.folder for part in others):
            files.fetch(*others)
            for name in (INDEX, *others):
                if not (model / name).exists():
                    copy_inside(files.folder / name, model / name, files.folder)

    def gallery(self, sections: Mapping[str, Mapping[str, Trial]]) -> Gallery:
        real = self._images.load([item % len(self._images) for item in range(_PICTURES)])
        prompts = list(real["caption"]) if self._task.takes_prompts else []
        drawn: dict[object, Tensor] = {}

        def pictures(trial: Trial) -> Tensor:
            if trial.key not in drawn:
                with self._applied(trial) as applied:
                    drawn[trial.key] = draw_with(self._model, range(_PICTURES), prompts, applied)
            return drawn[trial.key]

        rows = {
            title: {caption: pictures(one) for caption, one in row.items()} for title, row in sections.items()
        }
        first = next(iter(rows))
        rows[first] = {"held-out images": real["image"], **rows[first]}
        return Gallery(rows, prompts)
