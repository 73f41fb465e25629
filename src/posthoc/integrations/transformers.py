"""Post-hoc EMA in the `Trainer` of Hugging Face transformers."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posthoc import distributed
from posthoc.ema.tracking.recorder import Recorder
from posthoc.errors import PosthocError, require
from posthoc.weights.entries import read_entries
from posthoc.weights.safetensors_file import open_safetensors
from posthoc.weights.tensors import write_tensors

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = require("transformers", "transformers", "the transformers callback").TrainerCallback

__all__ = ["PosthocCallback"]

STATE_FILE = "posthoc_averager.safetensors"


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


def _write_state(path: Path, state: dict[str, Any]) -> None:
    if distributed.rank():
        return
    averages = state["averages"]
    tensors = {f"{label}/{name}": t.cpu() for label in averages for name, t in averages[label].items()}
    write_tensors(path, tensors, {"averager": json.dumps(state | {"averages": list(averages)})})


def _read_state(path: Path) -> dict[str, Any]:
    file = open_safetensors(path)
    state = json.loads(file.metadata["averager"])
    state["averages"] = {label: {} for label in state["averages"]}
    for key, tensor in read_entries(file.entries).items():
        label, _, name = key.partition("/")
        state["averages"][label][name] = tensor
    return state


class PosthocCallback(Recorder, TrainerCallback):
    """Updates an `Averager` after each optimizer step, writes snapshots, and resumes with the checkpoint.

    `folder` is by default `snapshots` in the output folder. Each step counts as a full global batch.
    Other arguments are those of `Recorder`.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, **options: Any) -> None:
        Recorder.__init__(self, Path(folder or ""), **options)
        self._folder_given = folder is not None

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if not self._folder_given:
            self.folder = Path(args.output_dir, "snapshots")
        self.start(
            objects["model"], _read_state(self._state_path(args, state)) if state.global_step else None
        )

    def _state_path(self, args: Any, state: Any) -> Path:
        # The Trainer does not tell callbacks which checkpoint it resumes from.
        places = [_checkpoint(args, state) / STATE_FILE]
        if isinstance(args.resume_from_checkpoint, str):
            places.insert(0, Path(args.resume_from_checkpoint, STATE_FILE))
        for path in places:
            if path.is_file():
                return path
        raise PosthocError(
            f"training resumes at step {state.global_step}, but {places[0]} is missing. If the checkpoint is "
            "elsewhere, also name it in TrainingArguments(resume_from_checkpoint=...). If its saving was cut "
            "short, resume from an earlier one."
        )

    def _follow_jit_checkpoint(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """After SIGTERM, `enable_jit_checkpoint` saves just before one of four hooks, and skips `on_save`."""
        if getattr(args, "enable_jit_checkpoint", False) and control.should_training_stop:
            saved = self.whole_state()
            if _checkpoint(args, state).is_dir():
                _write_state(_checkpoint(args, state) / STATE_FILE, saved)

    on_step_begin = on_pre_optimizer_step = _follow_jit_checkpoint

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.step(
            (state.train_batch_size or args.train_batch_size)
            * args.gradient_accumulation_steps
            * args.world_size
        )
        self._follow_jit_checkpoint(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._follow_jit_checkpoint(args, state, control)
        # on_train_end is too late: load_best_model_at_end has replaced the weights by then.
        if control.should_training_stop or state.global_step >= state.max_steps:
            self.snapshot()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = self.whole_state()
        distributed.together(lambda: _write_state(_checkpoint(args, state) / STATE_FILE, saved))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Stopping early after an epoch's evaluation passes no other hook. The averages are still right
        # unless they need the weights, which may be those of an earlier checkpoint by now.
        needs_weights = self._saving["plain"] or self.averager.steps % self.averager.every
        if not (args.load_best_model_at_end and needs_weights):
            self.snapshot()
