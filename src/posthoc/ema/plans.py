"""A solved request: which snapshots to add with which coefficients, and the error to expect."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from posthoc.ema.profiles import Profile, to_record
from posthoc.ema.snapshots import RESULT_FORMAT, VERSION, Snapshot
from posthoc.errors import PosthocError, suggestion
from posthoc.weights.adapters import LoraPair, Pair
from posthoc.weights.coupled import SpectralNorm

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class WeightedSum:
    """One average to make. `error` is None for plain weights that were not stored."""

    time: int
    profile: Profile
    solver: str
    coefficients: dict[Snapshot, float]
    error: float | None
    latest: Snapshot  # gives the tensors that are not averaged, and the form of the output
    truncation: float | None = None  # of LoRA factors; known once they are made
    fingerprint: str | None = None  # of all that an output file depends on
    given: dict[str, "Tensor"] = field(default_factory=dict)  # tensors that take the place of their average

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
            **({"replaced": list(self.given)} if self.given else {}),
            "sources": {snapshot.name: weight for snapshot, weight in self.coefficients.items()},
        }


@dataclass
class Plan:
    """Targets that are made in one pass over the snapshots."""

    targets: list[WeightedSum]
    pairs: list[Pair] = field(default_factory=list)
    rank: int | None = None
    spectral_norms: list[SpectralNorm] = field(default_factory=list)
    only: list[str] | None = None  # the tensors to make, if not all

    @property
    def names(self) -> list[str]:
        return list(self.targets[0].latest.entries) if self.only is None else self.only

    @property
    def sources(self) -> list[Snapshot]:
        needed = (snapshot for target in self.targets for snapshot in (*target.coefficients, target.latest))
        return sorted(dict.fromkeys(needed), key=lambda snapshot: snapshot.time)

    @property
    def coefficients(self) -> np.ndarray:
        sources = self.sources
        return np.array([[target.coefficients.get(item, 0.0) for item in sources] for target in self.targets])

    def shapes(self) -> dict[str, tuple[int, ...]]:
        entries = self.targets[0].latest.entries
        shapes = {name: entries[name].shape for name in self.names}
        for pair in self.pairs:
            if self.rank and isinstance(pair, LoraPair):
                shapes[pair.down] = (self.rank, *shapes[pair.down][1:])
                shapes[pair.up] = (shapes[pair.up][0], self.rank, *shapes[pair.up][2:])
        return shapes

    def give(self, target: WeightedSum, replacements: Mapping[str, "Tensor"]) -> None:
        """Have these tensors stored in place of their averages."""
        latest, shapes = target.latest, self.shapes()
        target.given = {latest.aliases.get(name, name): tensor for name, tensor in replacements.items()}
        for name, tensor in target.given.items():
            if name not in shapes:
                raise PosthocError(
                    f"{latest.path} has no tensor '{name}' to replace.{suggestion(name, shapes)}"
                )
            if tuple(tensor.shape) != shapes[name]:
                raise PosthocError(
                    f"'{name}' has the shape {shapes[name]}, but its replacement has {tuple(tensor.shape)}."
                )
