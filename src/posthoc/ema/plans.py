"""A solved request: which snapshots to add with which coefficients, and the error to expect."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from posthoc.ema.profiles import Profile, to_record
from posthoc.ema.snapshots import RESULT_FORMAT, VERSION, Snapshot
from posthoc.ema.summing.coupled import SpectralNorm
from posthoc.weights.adapters import LoraPair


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
    fingerprint: str | None = None  # of all that an output file depends on
    replaced: tuple[str, ...] = ()  # tensors that were given, and are not the average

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
            "fingerprint": self.fingerprint,
            **({"replaced": list(self.replaced)} if self.replaced else {}),
            "sources": {snapshot.path.name: weight for snapshot, weight in self.coefficients.items()},
        }


@dataclass
class Plan:
    """Targets that are made in one pass over the snapshots."""

    targets: list[Target]
    pairs: list[LoraPair] = field(default_factory=list)
    rank: int | None = None
    spectral_norms: list[SpectralNorm] = field(default_factory=list)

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
        if self.rank:
            for down, up, *_ in self.pairs:
                shapes[down] = (self.rank, *shapes[down][1:])
                shapes[up] = (shapes[up][0], self.rank, *shapes[up][2:])
        return shapes


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
