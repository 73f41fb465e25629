"""Fixed-seed grids during training."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from posthoc import distributed, media
from posthoc.data.types import Batch
from posthoc.errors import PosthocError, warn
from posthoc.media.images import shown_like
from posthoc.media.video import preview_rate
from posthoc.tasks.model import Model
from posthoc.training.hooks import Hook, Training
from posthoc.units import format_count


class Previews(Hook):
    name = "preview"

    def __init__(self, model: Model, every: int, count: int, real: Callable[[Sequence[int]], Batch]) -> None:
        """`real` gives the conditions of seeds from the data, for a task that needs sources."""
        self.task, self.settings, self.every, self.count = model.task, model.settings, every, count
        self._real = real

    def _draw(self, seeds: Sequence[int]) -> Tensor:
        task = self.task
        if not task.source_shape:
            return task.preview(seeds, self.settings).to(task.device)
        condition = self._real(seeds)
        samples = task.sample(seeds, condition, self.settings).cpu()
        return torch.cat([shown_like(condition["source"], samples), samples], -2).to(task.device)

    def __call__(self, trainer: Training) -> dict[str, float]:
        config = trainer.config.train
        # What one pass of training holds, with its gradients, fits without them.
        batch = config.micro_batch or max(config.batch // distributed.world_size(), 1)
        model = Model(self.task, self.settings, {}, precision=config.precision)
        try:
            with trainer.averaged(), model.sampling():
                samples = distributed.spread(range(self.count), self._draw, batch, "Previews").cpu()
                figures = self.task.diagnose()
        except PosthocError as error:  # Such as an overflow in 16 bits, which is no reason to lose the run.
            warn(f"there is no preview at {format_count(trainer.time)}: {error}")
            return {}
        if distributed.rank():
            return figures
        classes = len(self.task.spec.classes)
        rows = math.ceil(len(samples) / classes) if 4 <= classes <= 16 else None
        path: Path = trainer.folder.previews / f"{trainer.time:012d}.{'gif' if samples.ndim == 5 else 'png'}"
        if samples.ndim == 5:
            media.save_video_grid(samples, path, preview_rate(self.task.spec.fps), rows, padding=1)
        else:
            media.save_image_grid(samples, path, rows)
        trainer.journal.picture("preview", path, trainer.time)
        if figures:
            shown = ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in figures.items())
            trainer.journal.message(f"At {format_count(trainer.time)}: {shown}.")
        return figures
