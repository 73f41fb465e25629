"""A file or folder on its way to a place in a run, or to the list of what is left out."""

from dataclasses import dataclass
from pathlib import Path

from posthoc.ema.checkpoint import Checkpoint, Facts, Figure, are_copies
from posthoc.ema.finding.names import Name
from posthoc.errors import PosthocError


@dataclass(eq=False)
class Found:
    path: Path
    name: Name
    checkpoint: Checkpoint | None = None
    error: PosthocError | None = None  # in place of a checkpoint
    label: str = ""  # what people call it, if not by the last part of its path
    time: int | None = None
    dated_by: str = ""
    marks: frozenset[str] = frozenset()
    figure: Figure | None = None

    @property
    def facts(self) -> Facts:
        return self.checkpoint.facts if self.checkpoint else Facts()

    @property
    def position(self) -> int | None:
        """Its likeliest place in the run, before the run's unit is known."""
        numbers = (self.facts.step, self.name.step, self.name.epoch, self.name.number)
        return next((number for number in numbers if number is not None), None)

    def is_like(self, other: "Found") -> bool:
        """Whether the two are of one architecture."""
        shapes = [item.checkpoint and item.checkpoint.shapes for item in (self, other)]
        return shapes[0] == shapes[1]

    def is_copy_of(self, other: "Found") -> bool:
        if self.checkpoint is None or other.checkpoint is None:
            return False
        return are_copies(self.checkpoint.entries, other.checkpoint.entries)
