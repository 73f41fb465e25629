"""A file or folder on its way to a place in a run, or to the list of what is left out."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from posthoc.ema.finding.facts import Checkpoint, Facts
from posthoc.ema.finding.figures import Figure
from posthoc.ema.finding.names import Name
from posthoc.errors import PosthocError
from posthoc.weights.layout import ITEM_SIZES, Entry, Files

_COMPARED = 1024  # values from the middle of each tensor


class LeftOut(NamedTuple):
    path: Path
    reason: str
    expected: bool = False  # True if nothing is lost by it, so that it needs no warning


@dataclass(eq=False)
class Found:
    path: Path
    name: Name
    checkpoint: Checkpoint | None = None
    error: PosthocError | None = None  # in place of a checkpoint
    time: int | None = None
    dated_by: str = ""
    marks: frozenset[str] = frozenset()
    figure: Figure | None = None

    @property
    def facts(self) -> Facts:
        return self.checkpoint.facts if self.checkpoint else Facts("plain")

    @property
    def entries(self) -> dict[str, Entry]:
        return self.checkpoint.entries if self.checkpoint else {}

    def is_like(self, other: "Found") -> bool:
        """Whether the two are of one architecture."""
        shapes = [{name: entry.shape for name, entry in item.entries.items()} for item in (self, other)]
        return shapes[0] == shapes[1]

    def is_copy_of(self, other: "Found") -> bool:
        """Judged by a part of every tensor, which is as good as the whole after a step of training."""
        theirs = other.entries
        with Files() as files:
            return self.entries.keys() == theirs.keys() and all(
                sample(entry, files) == sample(theirs[name], files) for name, entry in self.entries.items()
            )


def sample(entry: Entry, files: Files) -> bytearray:
    """Bytes by which to tell whether two tensors are the same."""
    count = min(entry.numel, _COMPARED)
    sample = bytearray(count * ITEM_SIZES[entry.dtype])
    files.read(entry, (entry.numel - count) // 2, memoryview(sample))
    return sample
