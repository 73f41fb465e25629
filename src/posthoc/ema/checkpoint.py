"""Another trainer's checkpoint once it is read: its tensors, its other files, and what the trainer stored."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np

from posthoc.weights.layout import Entry, Files, TensorFile, sample


class Figure(NamedTuple):
    """A validation figure that a trainer stored."""

    name: str  # as the trainer calls it, such as eval_loss
    value: float
    maximize: bool | None  # None if neither the trainer nor the name tells the direction


class LeftOut(NamedTuple):
    path: Path
    reason: str
    expected: bool = False  # True if nothing is lost by it, so that it needs no warning


class Session(NamedTuple):
    """What tells the checkpoints of two trainings apart, where both were saved under one name."""

    session: str | None = None  # different at each start of the trainer
    settings: object = None  # the same within one session
    started: float | None = None
    written: float | None = None  # the file time of its log, which counts only beside other evidence


@dataclass
class Facts:
    """What a trainer stored, or what its way of naming means. Whatever is None is not known."""

    trainer: str | None = None
    step: int | None = None
    counter: int | None = None  # the step, unless it turns out to repeat
    epoch: int | None = None
    date: str | None = None  # of the save, in digits that sort
    training: Session | None = None
    figure: Figure | None = None
    history: dict[int, Figure] = field(default_factory=dict)  # the figures of the run so far, by step
    log: dict[str, np.ndarray] = field(default_factory=dict)  # by name, a row of steps and one of values
    rate: float | None = None  # the learning rate at the save
    full_rate: float | None = None  # the one that its schedule multiplies
    run: str | None = None  # in place of the one that the name gives
    best: str | None = None  # the name of the checkpoint that the trainer then held to be the best
    final: bool = False  # written when training ended
    aside: str | None = None  # why it counts only where the folder has nothing else
    weights: str | None = None  # the set of tensors that the optimizer moved
    ema: str | None = None  # the trainer's own average of them
    loading: str | None = None  # how to load an output, where the trainer's usual way does not

    def complete(self, inner: "Facts") -> None:
        """Add to a folder's facts those of a file in it."""
        for name in {item.name for item in fields(self)} - {"run", "aside"}:
            if getattr(self, name) is None:
                setattr(self, name, getattr(inner, name))


Prefixed = list[tuple[str, TensorFile]]
"""Files, each with the prefix of its tensors' names."""


def entries_of(files: Prefixed) -> dict[str, Entry]:
    return {prefix + name: entry for prefix, file in files for name, entry in file.entries.items()}


@dataclass
class Checkpoint:
    path: Path
    facts: Facts
    files: Prefixed
    mirrors: Prefixed = field(default_factory=list)
    """The trainer's EMA of `files`, or the reverse. An output has the average there too."""
    has_ema: bool = False
    """Whether `mirrors` are the EMA."""
    places: dict[Path, Path] = field(default_factory=dict)
    """For an output that is a folder: each file that it is made from, and where in it that goes."""
    additions: dict[str, str] = field(default_factory=dict)
    """The names and texts of further files that the trainer's loader needs in an output."""
    parts: dict[str, Path] = field(default_factory=dict)
    """By name, the files of a model that its trainer saves side by side."""
    is_shared: bool = False
    """Whether `path` is not all its own: it is one of the parts, or a folder that also holds a run."""
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def entries(self) -> dict[str, Entry]:
        return entries_of(self.files)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self.entries.items()}


def are_copies(first: dict[str, Entry], second: dict[str, Entry]) -> bool:
    """Judged by a part of every tensor, which is as good as the whole after a step of training."""
    if first.keys() != second.keys():
        return False
    with Files() as files:
        return all(sample(entry, files) == sample(second[name], files) for name, entry in first.items())
