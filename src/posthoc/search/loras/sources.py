"""Where a sweep's LoRAs come from, and what draws their pictures."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from posthoc.report.record import Record
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.checkpoints.timeline import Timeline
from posthoc.search.loras.prompts import Shot

DRAWS_OF_NOISE = 96
"""For each checkpoint's held-out loss: about the work of four pictures."""


class LoraSource(ABC):
    """A candidate of strength 0 is the base."""

    name: str
    pool: Pool
    inputs: Sequence[Path] = ()
    home: Path | None = None
    best = "best"

    identity: Any
    """All that the pictures depend on, besides the candidate and the shots."""
    is_known = True
    """False where the user's own program draws."""
    takes_prompts = True
    takes_shots = True
    """False for a program that draws its own prompts and seeds, the same each time."""
    has_strength = True
    has_base = True
    noted_trigger: str | None = None

    @property
    def line(self) -> Timeline:
        return Timeline(self.pool.runs[0], 0)

    @property
    def base(self) -> Average | None:
        return replace(self.line.single(0), strength=0.0) if self.has_base else None

    @abstractmethod
    def open(self, scratch: Path, are_stills: bool) -> None:
        """Load what draws. `are_stills` tells that the training data is pictures, and not clips."""

    @abstractmethod
    def draw(self, candidate: Average, shots: Sequence[Shot]) -> Tensor:
        """uint8 pictures or clips."""

    @abstractmethod
    def write(self, candidate: Average, path: Path, trigger: str | None) -> None: ...

    @abstractmethod
    def draw_written(self, path: Path, shots: Sequence[Shot]) -> Tensor:
        """From what `write` made."""

    def held_out_identity(self) -> Any:
        """None if there is no held-out data."""
        return None

    def held_out_losses(self, candidate: Average) -> Tensor:
        """Of `DRAWS_OF_NOISE` draws."""
        raise NotImplementedError

    @abstractmethod
    def facts(self) -> Mapping[str, str]:
        """For the top of the report."""

    def describe(self, record: Record) -> None:  # noqa: B027
        """Add what is needed to use the winner."""
