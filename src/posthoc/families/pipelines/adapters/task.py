"""Drawing with an adapter on a finished pipeline."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from posthoc.data.types import Batch
from posthoc.families.pipelines.adapters.applying import Applied, adapter_on
from posthoc.families.pipelines.drawing import Drawer
from posthoc.families.pipelines.opening import Opened
from posthoc.families.pipelines.settings import DrawSettings
from posthoc.families.pipelines.task import PipelineConfig, PipelineTask
from posthoc.schema import Location, Section
from posthoc.storage.hashing import digest
from posthoc.storage.stamps import stamp
from posthoc.tasks.model import Model

_PIXELS_AT_ONCE, _MOST_AT_ONCE = 2**20, 4


@contextmanager
def wearing(drawer: Drawer, path: Path) -> Iterator[Applied]:
    """`adapter_on` for a drawer, whose encoded prompts stay unless the adapter changes a text encoder."""
    drawer.widen()  # Loaders give the adapter the base's type, so it must have its last one.
    with adapter_on(drawer.pipe, path) as applied, ExitStack() as stack:
        if applied.changes_prompts:
            drawer.forget_prompts()
            stack.callback(drawer.forget_prompts)
        yield applied


def as_trained(settings: Any, applied: Applied | None) -> DrawSettings:
    """With the clip skip that the adapter was trained at, unless the settings have their own."""
    if applied is None or applied.clip_skip is None:
        return settings
    return settings.replace(options={"clip_skip": applied.clip_skip} | settings.options)


def draw_with(model: Model, seeds: Sequence[int], prompts: Sequence[str], applied: Applied | None) -> Tensor:
    """A picture for each seed and its prompt, if there are any. The batches are always the same few."""
    spec = model.task.spec
    batch = (
        _MOST_AT_ONCE
        if _MOST_AT_ONCE * spec.height * spec.width * (spec.frames or 1) <= _PIXELS_AT_ONCE
        else 1
    )
    options = {"options": as_trained(model.settings, applied).options} if applied else {}
    condition = {"caption": list(prompts)} if prompts else {}
    return torch.cat([pictures for _, pictures in model.batches(seeds, condition, batch, **options)])


class _SharedBase:
    """One pipeline for all the adapters that are open on it. It keeps one on until another is needed."""

    def __init__(self, opened: Opened, drawer: Drawer) -> None:
        self.opened, self.drawer = opened, drawer
        self._stack = ExitStack()
        self._worn: tuple[object, Applied] | None = None

    def take_off(self) -> None:
        self._worn = None
        self._stack.close()

    def wear(self, owner: object, path: Path) -> Applied:
        if self._worn is None or self._worn[0] is not owner:
            self.take_off()
            self._worn = owner, self._stack.enter_context(wearing(self.drawer, path))
        return self._worn[1]


class AdapterConfig(PipelineConfig):
    adapter: Location
    """Its file, or its checkpoint's folder."""


class AdapterTask(PipelineTask):
    """Any trainer's adapter on a pipeline. Comparing several takes the memory of one base."""

    ModelConfig: ClassVar[type[Section]] = AdapterConfig
    _bases: ClassVar[WeakValueDictionary[str, _SharedBase]] = WeakValueDictionary()

    def open_base(self, revision: str | None) -> tuple[Opened, Drawer]:
        key = digest(self.model.base, revision, stamp(self.model.base))
        self._shared = self._bases.get(key) or _SharedBase(*super().open_base(revision))
        self._bases[key], self._token = self._shared, object()
        return self._shared.opened, self._shared.drawer

    def to(self, device: torch.device | str) -> None:
        self._shared.take_off()
        super().to(device)

    def sample(self, seeds: Sequence[int], condition: Batch, settings: DrawSettings) -> Tensor:
        applied = self._shared.wear(self._token, Path(self.model.adapter))
        return super().sample(seeds, condition, as_trained(settings, applied))
