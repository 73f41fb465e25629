"""An `Averager` with a snapshot schedule: what the callbacks for other libraries' trainers share."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from posthoc import distributed
from posthoc.devices import is_sharded, whole
from posthoc.ema.snapshots import DEFAULT_PREFIX, check_prefix
from posthoc.ema.tracking.averager import Averager
from posthoc.ema.tracking.saving import float_dtype
from posthoc.errors import PosthocError


class Recorder:
    """Snapshots `stds` every `snapshot_steps` optimizer steps.

    `prefix`, `dtype` and `plain` are those of `Averager.save`; other arguments go to `Averager`.
    """

    def __init__(
        self,
        folder: Path,
        stds: Iterable[float] = (0.05, 0.10),
        *,
        snapshot_steps: int = 1000,
        prefix: str = DEFAULT_PREFIX,
        dtype: torch.dtype | str = torch.float32,
        plain: bool = False,
        **options: Any,
    ) -> None:
        if type(snapshot_steps) is not int or snapshot_steps < 1:
            raise PosthocError(
                f"snapshot_steps must be a whole number of at least 1, not {snapshot_steps!r}."
            )
        self.folder, self._snapshot_steps = folder, snapshot_steps
        self._saving: dict[str, Any] = {
            "prefix": check_prefix(prefix),
            "dtype": float_dtype(dtype),
            "plain": plain,
        }
        self._options = {"stds": stds, **options}
        self._averager: Averager | None = None
        self._saved_at = 0

    @property
    def started(self) -> bool:
        return self._averager is not None

    @property
    def averager(self) -> Averager:
        if self._averager is None:
            raise PosthocError("there is no Averager until training starts.")
        return self._averager

    def start(self, model: torch.nn.Module, state: Mapping[str, Any] | None) -> None:
        self._averager, self._saved_at = Averager(model, **self._options), 0
        if state is not None:
            distributed.together(lambda: self.averager.load_state_dict(state))

    def whole_state(self) -> dict[str, Any]:
        """The Averager's state for a file that rank 0 writes alone. Under FSDP2 every rank must call this."""
        state = self.averager.state_dict()
        for average in state["averages"].values():
            for name, tensor in average.items():
                if is_sharded(tensor):
                    gathered = whole(tensor)
                    average[name] = gathered.cpu() if distributed.rank() == 0 else None
        return state

    def step(self, samples: int) -> None:
        self.averager.update(samples)
        if self.averager.steps % self._snapshot_steps == 0:
            self.snapshot()

    def snapshot(self) -> None:
        if self.averager.samples != self._saved_at:
            pending = self.averager.capture(**self._saving)
            distributed.together(lambda: pending.write(self.folder))
            self._saved_at = self.averager.samples
