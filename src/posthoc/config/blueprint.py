"""The plain values that a task is built from."""

from collections.abc import Collection
from typing import Any, Literal, Self

from pydantic import Field, field_validator

from posthoc.config.targets import Importer, Target
from posthoc.data.types import DataSpec
from posthoc.devices import Precision
from posthoc.errors import PosthocError, suggestion
from posthoc.limits import MAX_CLIP_FRAMES, check_count
from posthoc.methods.sizes import MAX_EDGE, MAX_WIDTH
from posthoc.schema import Section, Unchecked
from posthoc.schema.choice import Choice
from posthoc.tasks import BUILT_IN_TASKS
from posthoc.tasks.base import Task


class NetworkBlueprint(Section):
    target: str | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    freeze: bool | tuple[str, ...] = False
    """true, or patterns of the parameters to freeze."""
    dtype: Literal["float32", "float16", "bfloat16"] | None = None

    def frozen_patterns(self) -> list[str]:
        if isinstance(self.freeze, bool):
            return ["*"] if self.freeze else []
        return list(self.freeze)


class TaskSections(Section):
    """The task's class says what `model`, `loss` and `sample` may hold."""

    task: Any = "diffusion"
    """A built-in task's name, or `target` and `params`."""
    model: Unchecked = Field(default_factory=dict)
    loss: Unchecked = Field(default_factory=dict)
    sample: Unchecked = Field(default_factory=dict)

    def own_task(self) -> Target | None:
        return None if isinstance(self.task, str) else Target.parse(self.task, "task")

    def task_target(self) -> Target:
        if own := self.own_task():
            return own
        if self.task not in BUILT_IN_TASKS:
            raise PosthocError(f"there is no task '{self.task}'.{suggestion(self.task, BUILT_IN_TASKS)}")
        return Target(target=BUILT_IN_TASKS[self.task])

    def sections(self, importer: Importer) -> dict[str, Section]:
        """`model`, `loss` and `sample`, checked."""
        classes = self._classes(importer)
        return {key: section.parse(getattr(self, key), key) for key, section in classes.items()}

    def without_leftovers(self, importer: Importer, chosen: Collection[str]) -> Self:
        """Without a recipe's keys for a network or an objective in whose place the user chose another."""
        kept = {
            key: section.without_leftovers(getattr(self, key), key, chosen)
            for key, section in self._classes(importer).items()
            if issubclass(section, Choice)
        }
        return self.model_copy(update=kept)

    def _classes(self, importer: Importer) -> dict[str, type[Section]]:
        target = self.task_target().target
        kind = importer.find(target)
        if not (isinstance(kind, type) and issubclass(kind, Task)):
            raise PosthocError(f"task.target '{target}' is not a subclass of posthoc.Task.")
        return {"model": kind.ModelConfig, "loss": kind.LossConfig, "sample": kind.SampleConfig}


class Blueprint(TaskSections):
    data: DataSpec
    networks: dict[str, NetworkBlueprint] = Field(default_factory=dict)
    facts: dict[str, Any] | None = None
    precision: Precision = "fp32"
    """What sampling computes in: the precision of training."""

    @field_validator("data")
    @classmethod
    def _within_limits(cls, data: DataSpec) -> DataSpec:
        for channels, height, width in filter(None, [(data.channels, data.height, data.width), data.source]):
            check_count("the number of channels", channels, MAX_WIDTH)
            check_count("a side of the pictures", max(height, width), MAX_EDGE)
        check_count("the number of frames", data.frames, MAX_CLIP_FRAMES)
        return data

    def targets(self) -> list[Target]:
        """The user's code that building will import."""
        named = [Target(target=n.target, params=n.params) for n in self.networks.values() if n.target]
        return [*named, *filter(None, [self.own_task()])]
