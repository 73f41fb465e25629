"""Work that runs between steps, such as previews and scores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from posthoc.ema.tracking.averager import Averager
from posthoc.training.config import LoopConfig
from posthoc.training.folder import RunFolder
from posthoc.training.journal import Listener


class Training(Protocol):
    """What a hook may use of the trainer."""

    time: int
    config: LoopConfig
    device: torch.device
    folder: RunFolder
    averagers: Mapping[str, Averager]
    journal: Listener
    sharded: bool
    """While it is true, all ranks must call a network equally often."""

    @property
    def finished(self) -> bool: ...

    def averaged(self) -> AbstractContextManager[None]: ...

    def save_snapshot(self) -> None: ...


class Hook(ABC):
    """Runs on every rank each `every` samples and at the end, without gradients and in eval mode."""

    name: str
    every: int

    @abstractmethod
    def __call__(self, trainer: Training) -> dict[str, float] | None:
        """Returns values for `metrics.jsonl`, if any."""

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors to keep in checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass
