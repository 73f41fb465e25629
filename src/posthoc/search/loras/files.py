"""Another trainer's LoRA files, drawn by a diffusers pipeline or by the user's own program."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor

from posthoc import distributed, progress
from posthoc.data.readers.listing import natural
from posthoc.ema.collection import SnapshotSet
from posthoc.errors import PosthocError, first_line, quietly
from posthoc.families.pipelines.adapters.applying import Applied
from posthoc.families.pipelines.adapters.files import EXPERT, TRIGGER_PHRASE, adapter_files
from posthoc.families.pipelines.adapters.loaders import PIPELINE
from posthoc.families.pipelines.adapters.task import as_trained, draw_with, wearing
from posthoc.families.pipelines.diffusers import RECORD
from posthoc.families.pipelines.held_out import HeldOutLoss
from posthoc.families.pipelines.stock import scheduler_for_adapters
from posthoc.families.pipelines.task import PipelineTask
from posthoc.report.record import Record
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.loras.prompts import BLOCK, Shot
from posthoc.search.loras.sources import DRAWS_OF_NOISE, LoraSource
from posthoc.search.loras.subject import open_pictures, stills
from posthoc.search.scores.diffusion import held_out_images, open_pipeline_model
from posthoc.search.scores.program import Program
from posthoc.storage.atomic import write_text

_FRAMES_OF_CLIPS = 17
_LARGEST_KEPT, _MOST_PICTURES = 1024, 128


class TrainersFiles(LoraSource):
    def __init__(self, run: SnapshotSet) -> None:
        self.pool = Pool([run])
        self.name, self.best = run.folder.resolve().name, f"best{self.pool.suffix}"
        self.inputs = run.paths
        self.files = adapter_files(self.pool.like.path)
        self.noted_trigger = self.files[0].trigger if self.files else None
        self.has_strength = self.pool.has_strength and not any(file.is_anchored for file in self.files)
        # A single file is written under another name, which no longer tells its expert.
        expert = self.files[0].named_expert if len(self.files) == 1 else None
        self._noted = {EXPERT: expert} if expert else {}

    def write(self, candidate: Average, path: Path, trigger: str | None) -> None:
        self.pool.write(
            candidate, path, metadata=self._noted | ({TRIGGER_PHRASE: trigger} if trigger else {})
        )

    def draw(self, candidate: Average, shots: Sequence[Shot]) -> Tensor:
        with self.pool.written(candidate, self.scratch, self._noted) as path:
            return self.draw_written(path, shots)

    def open(self, scratch: Path, are_stills: bool) -> None:
        self.scratch = scratch

    def facts(self) -> dict[str, str]:
        run = self.pool.runs[0]
        return {"Checkpoints": f"{len(run.snapshots):,} in {run.folder}, up to {run.times[-1]:,} {run.unit}"}


class DrawnByPipeline(TrainersFiles):
    def __init__(
        self,
        run: SnapshotSet,
        base: str,
        settings: Mapping[str, Any],
        held_out: str | None,
        caption: str | None,
        device: torch.device,
    ) -> None:
        super().__init__(run)
        if not self.files:
            raise PosthocError(
                f"{self.pool.like.path} holds no LoRA or other adapter. Whole networks are judged by their "
                "pictures with --draw, or by their loss on held-out images with --metric loss."
            )
        self._base, self._settings, self._device = base, settings, device
        self._held_out, self._caption = held_out, caption

    def open(self, scratch: Path, are_stills: bool) -> None:
        super().open(scratch, are_stills)
        model = open_pipeline_model(self._base, self._device)
        self._task = task = cast(PipelineTask, model.task)
        usual: dict[str, Any] = {}
        if not (task.opened.files.folder / RECORD).is_file():  # One of our exports brings its sampler.
            usual["scheduler"] = scheduler_for_adapters(task.drawer.pipe)
        if task.spec.frames:
            usual["frames"] = 1 if are_stills else _FRAMES_OF_CLIPS
        self._model = model.with_settings(**usual | dict(self._settings))
        self._model.settings = task.completed(self._model.settings)
        # A file that does not fit its base is refused before anything is drawn.
        with wearing(task.drawer, self.pool.like.path) as applied:
            self._applied: Applied = applied
        self._model.settings = as_trained(self._model.settings, applied)
        self.takes_prompts = task.takes_prompts
        self.identity = [task.opened.identity, self._sample(), self._device.type]
        if self._held_out:
            self._images = held_out_images(self._model, self._held_out, self._caption)
            self._loss = HeldOutLoss(task, self._images)

    def _sample(self) -> dict[str, Any]:
        spec, settings = self._task.spec, self._model.settings.model_dump(mode="json", exclude_defaults=True)
        return settings | {"height": spec.height, "width": spec.width, "precision": self._model.precision}

    def _draw(self, shots: Sequence[Shot], applied: Applied | None) -> Tensor:
        prompts = [shot.prompt for shot in shots if shot.prompt is not None]
        return draw_with(self._model, [shot.seed for shot in shots], prompts, applied)

    def draw(self, candidate: Average, shots: Sequence[Shot]) -> Tensor:
        return self._draw(shots, None) if candidate.strength == 0 else super().draw(candidate, shots)

    def draw_written(self, path: Path, shots: Sequence[Shot]) -> Tensor:
        with wearing(self._task.drawer, path) as applied:
            return self._draw(shots, applied)

    def held_out_identity(self) -> Any:
        return self._images.fingerprint() if self._held_out else None

    def held_out_losses(self, candidate: Average) -> Tensor:
        with (
            self.pool.written(candidate, self.scratch, self._noted) as path,
            wearing(self._task.drawer, path) as applied,
        ):
            return self._loss(range(DRAWS_OF_NOISE), applied)

    def facts(self) -> dict[str, str]:
        drawn = ", ".join(f"{name} {value}" for name, value in self._sample().items() if name != "fitted")
        dtype = str(self._task.main.dtype).removeprefix("torch.")
        base = f"{self._base} ({type(self._task.drawer.pipe).__name__}, {dtype})"
        return super().facts() | {"Base": base, "Drawn with": drawn, "Loaded by": self._applied.loader.title}

    def describe(self, record: Record) -> None:
        record.details.update(base=self._task.model.base, sample=self._sample())
        if self._applied.loader is not PIPELINE and hasattr(self._task.drawer.pipe, "load_lora_weights"):
            record.notes.append(
                f"diffusers' load_lora_weights does not take in all of these files as they are, so they were "
                f"loaded by {self._applied.loader.title}. `posthoc sample` does the same."
            )


class DrawnByProgram(TrainersFiles):
    """The base is a candidate whose factors are 0, where the adapter has such."""

    is_known = False

    def __init__(self, run: SnapshotSet, command: str, timeout: float | None) -> None:
        super().__init__(run)
        self._command, self._program = command, Program(command, ("{}", "{out}"), timeout)
        self.takes_prompts = self.takes_shots = "{prompts}" in command
        self.has_base = self.has_strength and self.pool.reaches_base
        self.identity = self._program.identity
        self._shape: tuple[int, tuple[int, int]] | None = None
        """The number and the size of the first pictures."""

    def draw_written(self, path: Path, shots: Sequence[Shot]) -> Tensor:
        return distributed.on_rank0(lambda: self._run(path, shots))

    def _run(self, path: Path, shots: Sequence[Shot]) -> Tensor:
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as scratch:
            out, asked = Path(scratch, "pictures"), Path(scratch, "prompts.json")
            out.mkdir()
            rows = [
                {"prompt": prompt, "seed": seed, "file": str((out / f"{number:03}.png").absolute())}
                for number, (prompt, seed) in enumerate(shots)
            ]
            write_text(asked, json.dumps(rows, indent=1))
            self._program.run({"{}": path, "{out}": out, "{prompts}": asked})
            return self._read(out, len(shots))

    def _read(self, out: Path, asked: int) -> Tensor:
        """In the order of their names."""
        name = self._program.name
        files = sorted(filter(Path.is_file, out.rglob("*")), key=lambda file: natural(str(file)))
        try:
            size = self._shape[1] if self._shape else _size_of(files)
            with quietly(), progress.shown(False):
                drawn = open_pictures(str(out), size)
        except PosthocError as error:
            raise PosthocError(f"'{name}' left no usable pictures in {{out}}: {first_line(error)}") from error
        self._shape = self._shape or (len(drawn), size)
        if self.takes_shots and len(drawn) != asked:
            raise PosthocError(f"{{prompts}} asked for {asked} pictures, and '{name}' drew {len(drawn)}.")
        if not self.takes_shots and len(drawn) != self._shape[0]:
            raise PosthocError(
                f"'{name}' drew {self._shape[0]} pictures for one LoRA and {len(drawn)} for another. "
                "Draw the same prompts and seeds each time."
            )
        if not BLOCK // 2 <= len(drawn) <= _MOST_PICTURES:
            raise PosthocError(
                f"'{name}' drew {len(drawn):,} pictures. Draw 2 to {_MOST_PICTURES}; 16 is good."
            )
        return stills(drawn.load(range(len(drawn)))["image"])

    def facts(self) -> dict[str, str]:
        return super().facts() | {"Drawn by": self._command}

    def describe(self, record: Record) -> None:
        if not self.takes_shots:
            record.notes.append(
                "The program drew its own prompts and seeds, so prompt following was not measured. "
                "With {prompts} in the command, it is told what to draw."
            )


def _size_of(files: Sequence[Path]) -> tuple[int, int]:
    """That of the first picture, to which the others are brought. Videos are read as small squares."""
    for file in files:
        if file.suffix.lower() in Image.registered_extensions():
            try:
                with Image.open(file) as picture:
                    shrink = max(1, max(picture.size) / _LARGEST_KEPT)
                    return round(picture.height / shrink), round(picture.width / shrink)
            except (OSError, Image.DecompressionBombError) as error:
                raise PosthocError(f"cannot read {file.name}: {error}") from error
    return _LARGEST_KEPT // 4, _LARGEST_KEPT // 4
