"""What a layout learns about a checkpoint, and the checkpoint once it is read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from posthoc.ema.finding.figures import Figure
from posthoc.weights.contents import stored_number
from posthoc.weights.layout import Entry, TensorFile


@dataclass
class Facts:
    """What a trainer stored, or what its way of naming means. Whatever is None is not known."""

    layout: str
    step: int | None = None
    counter: int | None = None  # the step, unless it turns out to repeat
    epoch: int | None = None
    figure: Figure | None = None
    history: dict[int, Figure] = field(default_factory=dict)  # the figures of the run so far, by step
    run: str | None = None  # in place of the one that the name gives
    best: str | None = None  # the name of the checkpoint that the trainer then held to be the best
    final: bool = False  # written when training ended
    aside: str | None = None  # why it counts only where the folder has nothing else
    weights: str | None = None  # the set of tensors that the optimizer moved
    ema: str | None = None  # the trainer's own average of them, which its loader prefers

    def complete(self, inner: "Facts") -> None:
        """Add to a folder's facts those of a file in it."""
        if self.layout == "plain":
            self.layout = inner.layout
        for name in ("step", "counter", "epoch", "figure", "best"):
            if getattr(self, name) is None:
                setattr(self, name, getattr(inner, name))


@dataclass
class Checkpoint:
    path: Path
    facts: Facts
    files: list[tuple[str, TensorFile]]  # each with its tensors' name prefix
    mirrors: list[tuple[str, TensorFile]] = field(default_factory=list)  # further places for an average
    companions: list[Path] = field(default_factory=list)  # files that an output takes over unchanged
    notes: list[str] = field(default_factory=list)  # on weights in it that are left out

    @property
    def entries(self) -> dict[str, Entry]:
        return {prefix + name: entry for prefix, file in self.files for name, entry in file.entries.items()}


def at(value: Any, *keys: str | int) -> Any:
    """`value[key][key]...` through dictionaries, lists and pickled objects; None where that fails."""
    for key in keys:
        if isinstance(value, dict):
            state = getattr(value, "state", None)
            value = value.get(key, state.get(key) if isinstance(state, dict) else None)
        elif isinstance(value, list) and isinstance(key, int) and value:
            value = value[key]
        else:
            return None
    return value


def count(stored: Any) -> int | None:
    """A stored step or epoch: a whole number that is not negative, also as text or in a tensor."""
    if isinstance(stored, str):
        return int(stored) if stored.isdecimal() and len(stored) < 20 else None
    number = stored_number(stored)
    return int(number) if number is not None and number >= 0 and number % 1 == 0 else None
