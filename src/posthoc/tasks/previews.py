"""Fixed-seed grids during training."""

import math
from pathlib import Path

from posthoc import distributed, media
from posthoc.media.video import PREVIEW_FPS
from posthoc.schema import Section
from posthoc.tasks.base import Task
from posthoc.training.hooks import Hook
from posthoc.training.trainer import Trainer
from posthoc.units import format_count


class Previews(Hook):
    name = "preview"

    def __init__(self, task: Task, settings: Section, every: int, count: int) -> None:
        self.task, self.settings, self.every, self.count = task, settings, every, count

    def __call__(self, trainer: Trainer) -> dict[str, float]:
        # Sharded networks gather their weights from every rank, so then all must take part.
        if distributed.rank() and not trainer.sharded:
            return {}
        with trainer.averaged():
            samples = self.task.preview(range(self.count), self.settings).cpu()
            figures = self.task.diagnose()
        if distributed.rank():
            return figures
        classes = len(self.task.spec.classes)
        rows = math.ceil(len(samples) / classes) if 4 <= classes <= 16 else None
        path: Path = trainer.folder.previews / f"{trainer.time:012d}.{'gif' if samples.ndim == 5 else 'png'}"
        if samples.ndim == 5:
            media.save_video_grid(samples, path, PREVIEW_FPS, rows, padding=1)
        else:
            media.save_image_grid(samples, path, rows)
        trainer.journal.picture("preview", path, trainer.time)
        if figures:
            shown = ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in figures.items())
            trainer.journal.message(f"At {format_count(trainer.time)}: {shown}.")
        return figures
