"""The only training loop."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from posthoc import distributed
from posthoc.data.stream import Stream
from posthoc.data.types import Batch
from posthoc.devices import kernels
from posthoc.ema.tracking.averager import Averager
from posthoc.errors import warn
from posthoc.training.background import BackgroundWriter
from posthoc.training.checkpoints import Checkpoints, newest_whole_checkpoint
from posthoc.training.config import LoopConfig
from posthoc.training.folder import RunFolder
from posthoc.training.hooks import Hook
from posthoc.training.journal import Listener
from posthoc.training.meter import Stopwatch
from posthoc.training.stepper import Stepper
from posthoc.training.stopping import Interruptions
from posthoc.units import format_count

# How many of each a run has when `every` is not set.
_SNAPSHOTS, _CHECKPOINTS, _LOG_LINES = 32, 8, 200
_MOST_STEPS_BETWEEN_LOG_LINES = 100


class Trainer:
    """Trains until `train.samples` or until told to stop, from the newest checkpoint in `folder`."""

    def __init__(
        self,
        stepper: Stepper,
        stream: Stream,
        averagers: Mapping[str, Averager],
        config: LoopConfig,
        folder: RunFolder,
        hooks: Sequence[Hook] = (),
        journal: Listener | None = None,
    ) -> None:
        self.stepper, self.stream, self.averagers, self.hooks = stepper, stream, averagers, hooks
        self.config, self.folder, self.journal = config, folder, journal or Listener()
        self.device, self.sharded = stepper.device, stepper.layout.sharded
        self.time = 0
        self.interruptions = Interruptions(config.train.time_limit, config.checkpoint.max_gap)
        self._checkpoints = Checkpoints(folder, config.checkpoint.keep, stepper.layout.shards())
        self._writer = BackgroundWriter(self.device)
        self._stopwatch = Stopwatch(self.device)
        self._snapshot_time = 0
        self._set_intervals()

    def reconfigure(self, config: LoopConfig) -> None:
        """Go on under a config that differs in the run's length. A hook may call this."""
        self.config, self.stepper.config = config, config.train
        self._set_intervals()
        self.journal.move_end(config.train.samples)

    def _set_intervals(self) -> None:
        config, train = self.config, self.config.train
        self._snapshot_every = config.snapshot.interval(train, _SNAPSHOTS)
        self._checkpoint_every = config.checkpoint.interval(train, _CHECKPOINTS)
        most_steps = _MOST_STEPS_BETWEEN_LOG_LINES * train.batch
        self._log_every = config.log.interval(train, max(_LOG_LINES, train.samples // most_steps))

    @property
    def finished(self) -> bool:
        return self.time >= self.config.train.samples

    def run(self) -> None:
        train = self.config.train
        with (
            self.interruptions.catching_signals(),
            kernels(
                tf32=train.tf32, cudnn_benchmark=train.cudnn_benchmark, deterministic=train.deterministic
            ),
            closing(self._writer),
            closing(self.journal),
        ):
            self._begin()
            if not self.finished:
                self._loop()
            self._writer.wait()
            self._conclude()

    def _loop(self) -> None:
        size = self.config.train.batch
        self.journal.begin(self.time, self.config.train.samples)
        self._set_training(True)
        with ExitStack() as stack:

            def batches_from_now(stream: Stream, every: int = 1) -> Iterator[Batch]:
                batches = stream.batches(self.time, size, distributed.rank(), distributed.world_size(), every)
                return stack.enter_context(closing(batches))

            @cache
            def own_batches(name: str, every: int) -> Iterator[Batch]:
                return batches_from_now(self.stream.fork(name), every)

            batches = batches_from_now(self.stream)
            while not self.finished and not self.interruptions.stop:
                began = perf_counter()
                batch = next(batches)
                fresh = {
                    phase.name: next(own_batches(phase.name, phase.every))
                    for phase in self.stepper.due(self.time)
                    if phase.fresh_batch
                }
                loaded = perf_counter()
                self.stepper.step(batch, self.time, fresh)
                self.time += size
                for averager in self.averagers.values():
                    averager.update(size)
                self._stopwatch.add_step(loaded - began, perf_counter() - began)
                self._between_steps()

    def _between_steps(self) -> None:
        """The checkpoint comes last, so that whatever else belongs to its time exists when it does."""
        train, interruptions = self.config.train, self.interruptions
        self._writer.check()
        interruptions.poll()
        self.journal.advance(self.time)
        save = self._due(self._checkpoint_every) or interruptions.stop or interruptions.save_overdue
        if save or self._due(train.max_skipped * train.batch):
            self.stepper.check_health(self.time)
        values: dict[str, float] = {}
        if self._due(self._log_every):
            values = {
                "step": self.time // train.batch,
                **self.stepper.metrics(),
                **self._stopwatch.take(train.batch),
            }
        if self._due(self._snapshot_every):
            self.save_snapshot()
        for hook in self.hooks:
            if hook.every and self._due(hook.every):
                with self._evaluating():
                    values |= hook(self) or {}
        if values:
            self.journal.metrics(values, self.time)
        if save:
            self._save_checkpoint()

    def _due(self, every: int) -> bool:
        """Whether the last step passed a multiple of `every`. Everything is due at the end."""
        return self.finished or (
            every > 0 and self.time // every > (self.time - self.config.train.batch) // every
        )

    def _set_training(self, training: bool) -> None:
        for network in self.stepper.layout.trained.values():
            network.train(training)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.config.train.compile:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._set_training(False)
            stack.callback(self._set_training, True)
            yield

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the first tracked average into every averaged network."""
        with ExitStack() as stack:
            for averager in self.averagers.values():
                if averager.stds:
                    stack.enter_context(averager.applied(averager.stds[0]))
            yield

    def save_snapshot(self) -> None:
        """Store the averages of this time, once."""
        if self._snapshot_time == self.time:
            return
        self._snapshot_time = self.time
        self._writer.wait()
        config = self.config.snapshot
        for name, averager in self.averagers.items():
            plain = config.plain or self.finished or not averager.stds
            pending = averager.capture(prefix=name, dtype=getattr(torch, config.dtype), plain=plain)
            self._writer.submit(partial(pending.write, self.folder.snapshots))

    def _stateful(self) -> dict[str, Mapping[str, Any]]:
        return {
            "optimizers": self.stepper.optimizers,
            "averages": self.averagers,
            "guards": self.stepper.guards,
            "meters": {"steps": self.stepper.meter},
            "hooks": {hook.name: hook for hook in self.hooks},
        }

    def _save_checkpoint(self) -> None:
        # At most one time's copies are in memory; a snapshot of this time has waited already.
        if self._snapshot_time != self.time:
            self._writer.wait()
        task = self.stepper.task
        state: dict[str, Any] = {"networks": {name: task.own_state(name) for name in task.networks}}
        for kind, parts in self._stateful().items():
            state[kind] = {name: part.state_dict() for name, part in parts.items()}
        self._writer.submit(self._checkpoints.capture(self.time, state))
        self.interruptions.saved()

    def _begin(self) -> None:
        checkpoint = distributed.on_rank0(self._rewind)
        if checkpoint is None:
            self._save_checkpoint()
            return
        state = self._checkpoints.load(checkpoint)
        self.time = self._snapshot_time = int(checkpoint.name)
        for name, tensors in state["networks"].items():
            self.stepper.task.networks[name].load_state_dict(tensors, strict=False)
        for kind, parts in self._stateful().items():
            for name in parts.keys() & state.get(kind, {}).keys():
                parts[name].load_state_dict(state[kind][name])
        if not self.finished:
            self.journal.message(f"Resuming from {self.time:,} samples.")

    def _rewind(self) -> Path | None:
        checkpoint = newest_whole_checkpoint(self.folder)
        time = int(checkpoint.name) if checkpoint else 0
        if aside := self.folder.rewind(time, continuing=time < self.config.train.samples):
            self.journal.message(f"What was written after sample {time:,} is set aside in {aside}.")
        return checkpoint

    def _conclude(self) -> None:
        if skipped := self.stepper.skipped:
            warn(f"{skipped:,} steps were skipped because their gradients were not finite.")
        if self.finished:
            self.journal.message(f"Training finished at {format_count(self.time)} samples.")
            return
        number = self.interruptions.signal
        self.journal.message(
            f"Stopped by {signal.Signals(number).name if number else 'the time limit'} and saved at "
            f"{self.time:,} samples. To continue, run the same command with --out {self.folder.path}"
        )
