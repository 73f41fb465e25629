"""A solved request: which snapshots to add with which coefficients, and the error to expect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from posthoc.ema.lora import LoraPair
from posthoc.ema.profiles import PLAIN, Profile, to_record
from posthoc.ema.snapshots import RESULT_FORMAT, VERSION, Snapshot

POOR_ERROR = 0.25


@dataclass(eq=False)
class Target:
    """One average to make. `error` is None for plain weights that were not stored."""

    time: int
    profile: Profile
    solver: str
    coefficients: dict[Snapshot, float]
    error: float | None
    latest: Snapshot  # gives the tensors that are not averaged, and the form of the output
    truncation: float | None = None  # of LoRA factors; known once they are made

    def record(self) -> dict[str, Any]:
        """Plain values for the output's metadata."""
        return {
            "format": RESULT_FORMAT,
            "version": VERSION,
            "time": self.time,
            "unit": self.latest.unit,
            "profile": to_record(self.profile),
            "solver": self.solver,
            "predicted_error": self.error,
            "truncation_error": self.truncation,
            "sources": {snapshot.path.name: weight for snapshot, weight in self.coefficients.items()},
        }

    def doubt(self, snapshots: Sequence[Snapshot]) -> str | None:
        """Why the result may be poor and what would help, if it may."""
        where = f"at {self.time:,} {self.latest.unit}"
        if self.error is None:
            return f"the plain weights {where} were not stored, so they are estimated."
        if self.error <= POOR_ERROR:
            return None
        if self.solver == "paper":
            cure = "Try --solver drift"
        elif self.time not in {snapshot.time for snapshot in snapshots}:
            cure = "Choose a time at which there is a snapshot"
        elif all(snapshot.profile == PLAIN for snapshot in snapshots):
            cure = "Choose a longer average, or keep checkpoints more often"
        else:
            cure = "Choose a length nearer to a tracked one; next time, track this one or snapshot more often"
        return (
            f"{self.profile} {where} has a predicted error of {self.error:.2g}, where 1 is no better than "
            f"the plain weights. {cure}."
        )


@dataclass
class Plan:
    """Targets that are made in one pass over the snapshots."""

    targets: list[Target]
    pairs: list[LoraPair] = field(default_factory=list)
    rank: int | None = None

    @property
    def sources(self) -> list[Snapshot]:
        needed = (snapshot for target in self.targets for snapshot in (*target.coefficients, target.latest))
        return sorted(dict.fromkeys(needed), key=lambda snapshot: snapshot.time)

    @property
    def coefficients(self) -> np.ndarray:
        sources = self.sources
        return np.array([[target.coefficients.get(item, 0.0) for item in sources] for target in self.targets])

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: entry.shape for name, entry in self.targets[0].latest.entries.items()}
        for down, up, _ in self.pairs if self.rank else ():
            shapes[down] = (self.rank or 0, *shapes[down][1:])
            shapes[up] = (shapes[up][0], self.rank or 0, *shapes[up][2:])
        return shapes


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
