"""Every model that a set of snapshots can give."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from posthoc.ema.collection import SnapshotSet
from posthoc.tasks.model import Model
from posthoc.tasks.weights import load_weights


class Candidates:
    """All models it returns share one set of networks, so each is valid until the next is asked for."""

    def __init__(self, build: Callable[[], Model], snapshots: Mapping[str, SnapshotSet]) -> None:
        """`build` makes a model with its frozen tensors. `snapshots` has the swept network first."""
        self._build = build
        self._snapshots = snapshots
        self.snapshots = next(iter(snapshots.values()))

    @cached_property
    def template(self) -> Model:
        """For the task and the default settings. Its weights are whichever were loaded last."""
        return self._build()

    @cached_property
    def _guide_template(self) -> Model:
        return self._build()

    def model(
        self,
        std: float | None,
        at: int | None = None,
        *,
        guide: Model | None = None,
        weights: Mapping[str, Tensor] | None = None,
        **settings: Any,
    ) -> Model:
        """The average of length `std` (None for the plain weights) at time `at` (None for the last).

        `weights` stand in for the swept network's reconstruction, if the caller has them already.
        """
        model = self._fill(self.template, std, at, weights)
        return replace(model, guide=guide).with_settings(**settings)

    def guide(self, std: float | None, at: int | None = None) -> Model:
        """Like `model`, on networks of its own: an earlier, weaker model for autoguidance."""
        return self._fill(self._guide_template, std, at, None)

    def _fill(
        self, model: Model, std: float | None, at: int | None, weights: Mapping[str, Tensor] | None
    ) -> Model:
        at = self.snapshots.times[-1] if at is None else at
        for name, snapshots in self._snapshots.items():
            if snapshots is self.snapshots:
                tensors = snapshots.weights(std, at) if weights is None else weights
            else:
                tensors = snapshots.weights(std if snapshots.stds else None, at)
            network = model.task.networks[name]
            trained = [key for key, parameter in network.named_parameters() if parameter.requires_grad]
            load_weights(network, tensors, f"the snapshot of '{name}'", trained)
        return replace(model, origin={"std": std, "samples": at})
