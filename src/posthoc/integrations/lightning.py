"""Post-hoc EMA in a Lightning `Trainer`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from posthoc import distributed
from posthoc.ema.tracking.recorder import Recorder
from posthoc.errors import require

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = require("lightning.pytorch", "lightning", "the Lightning callback").Callback

__all__ = ["PosthocCallback"]


class PosthocCallback(Recorder, Callback):
    """Updates an `Averager` after each optimizer step, writes snapshots, and resumes with the checkpoint.

    The clock counts the samples of each batch, times the number of processes. Give `batch_size`, for one
    process and one batch, where Lightning cannot tell it. Other arguments are those of `Recorder`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, batch_size: int | None = None, **options: Any
    ) -> None:
        Recorder.__init__(self, Path(folder), **options)
        self._batch_size = batch_size
        self._saved: dict[str, Any] | None = None
        self._pending = self._global_step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # By now the model is on its device and sharded. A second fit() without a checkpoint carries on.
        if self._saved is not None or not self.started:
            self.start(pl_module, self._saved)
        self._saved, self._global_step, self._pending = None, trainer.global_step, 0

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        from lightning.pytorch.utilities.data import extract_batch_size

        # Ranks may have batches of different sizes, but must keep one clock.
        size = torch.tensor(self._batch_size or extract_batch_size(batch))
        if trainer.world_size > 1:
            size = (
                size * trainer.world_size
                if self._batch_size
                else distributed.total(size.to(pl_module.device))
            )
        self._pending += int(size)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step != self._global_step:
            self.step(self._pending)
            self._global_step, self._pending = trainer.global_step, 0

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.snapshot()

    def state_dict(self) -> dict[str, Any]:
        return self._saved or (self.whole_state() if self.started else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict or None
