"""What a user asks a model to draw, by the command or in Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from posthoc.data.types import Batch
from posthoc.errors import PosthocError
from posthoc.limits import MAX_SAMPLES, check_count
from posthoc.tasks.base import Task
from posthoc.tasks.interpolation import interpolated
from posthoc.tasks.labels import Label, class_numbers, with_prompts
from posthoc.tasks.pictures import Pictures, start_condition


@dataclass(frozen=True)
class SampleRequest:
    """`Model.sample` says what each field means."""

    seeds: Sequence[int]
    label: Label | Sequence[Label] | None = None
    prompt: str | Sequence[str] | None = None
    image: Pictures | None = None
    mask: Pictures | None = None
    strength: float | None = None
    noise: Tensor | None = None
    interpolate: int | None = None

    def for_task(self, task: Task, settings: Any) -> tuple[Sequence[int], Batch]:
        """The seed and the condition of each sample, checked. Interpolation adds samples."""
        if len(self.seeds) == 0:
            raise PosthocError("there are no seeds to sample. Give some, as in range(16).")
        check_count("the number of samples", len(self.seeds) * (1 + (self.interpolate or 0)), MAX_SAMPLES)
        condition = self._subject(task)
        condition |= start_condition(
            task, settings, self.seeds, self.image, self.mask, self.strength, self.noise
        )
        if self.interpolate is None:
            return self.seeds, condition
        return interpolated(task, self.seeds, condition, self.interpolate)

    def _subject(self, task: Task) -> Batch:
        """Each seed's class or prompt. Several prompts take turns, as classes do."""
        if self.label is not None and self.prompt is not None:
            raise PosthocError("give a class or a prompt, not both.")
        if self.label is not None:
            # A seed equal to the class's number has that class's turn.
            condition = task.condition(class_numbers(task.spec.classes, self.label, len(self.seeds)))
            if not condition:
                hint = " Give a prompt." if task.takes_prompts else ""
                raise PosthocError(f"this model takes no class.{hint}")
            return condition
        if task.source_shape and task.spec.classes:
            raise PosthocError("this model must be told the class of its picture. Give --class.")
        if self.prompt is None:
            return task.condition(self.seeds)
        if not task.takes_prompts:
            raise PosthocError("this model was not trained on text, so it takes no prompt.")
        return with_prompts({}, self.seeds, [self.prompt] if isinstance(self.prompt, str) else self.prompt)
