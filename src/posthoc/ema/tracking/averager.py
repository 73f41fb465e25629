"""Running averages of any model's weights, in anyone's training loop."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from posthoc import distributed
from posthoc.devices import is_sharded, queues_copies
from posthoc.ema.profiles import PLAIN, ExponentialProfile, PowerProfile, Profile, format_number
from posthoc.ema.snapshots import DEFAULT_PREFIX, check_prefix
from posthoc.ema.tracking.history import History
from posthoc.ema.tracking.running import HostCopy, RunningAverage, blend_in
from posthoc.ema.tracking.saving import PendingSnapshots, float_dtype, stored_copy
from posthoc.ema.tracking.tracked import BUFFER_POLICIES, Slot, Tracked, check_whole, reshard
from posthoc.errors import PosthocError, warn
from posthoc.storage.hashing import digest, weights_hash
from posthoc.storage.text import check_format

_FORMAT, _VERSION = "posthoc-averager", 1
_RECENT = ":recent"
_Length = tuple[str, float]  # std, decay or half_life, and its value


def _label(length: _Length) -> str:
    # No dots: checkpoint libraries join nested keys with them.
    return f"{length[0]}={format_number(length[1])}".replace(".", "_")


def _describe(labels: Iterable[str], warmup: float | None) -> str:
    lengths = ", ".join(sorted(labels)).replace("0_", "0.")
    return f"{lengths or 'nothing'} (warmup {float(warmup or 0)})"


def _count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise PosthocError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return operator.index(value)


class Averager:
    """Tracks averages of a model's trainable tensors, in float32 or better, on a clock of samples.

    `stds` are power profiles. `decays` (per step, at the first step's batch size) and `half_lives` (in
    samples) are classic exponential ones; `warmup` caps their half-life at that share of the time so far.
    `every` does the work only on each k-th call, for the same profile. `device="cpu"` keeps the averages
    off the accelerator. BatchNorm's running statistics are averaged and other buffers are copied from the
    model; `buffers="copy"` or `"average"` treats all floating-point ones alike. Under FSDP2, make the
    Averager after sharding.
    """

    def __init__(
        self,
        model: nn.Module,
        stds: Iterable[float] = (0.05, 0.10),
        *,
        decays: Iterable[float] = (),
        half_lives: Iterable[float] = (),
        warmup: float | None = None,
        every: int = 1,
        device: torch.device | str | None = None,
        buffers: str = "auto",
    ) -> None:
        if buffers not in BUFFER_POLICIES:
            raise PosthocError(f"buffers must be 'auto', 'copy' or 'average', not {buffers!r}.")
        self.every = _count(every, "every")
        self.samples = self.steps = 0
        self._waiting = 0  # samples since the averages last moved
        self._batch = 0  # of the first step
        self._warmup = warmup
        given = {"std": stds, "decay": decays, "half_life": half_lives}
        lengths = [
            (kind, value)
            for kind, values in given.items()
            for value in (values if isinstance(values, Iterable) else [values])
        ]
        self._profiles = {length: self._profile(length) for length in lengths}
        if len(self._profiles) < len(lengths):
            raise PosthocError(f"a length is given twice: {', '.join(f'{k} {v}' for k, v in lengths)}.")
        self._model = model
        self._device = None if device is None else torch.device(device)
        self._buffers = buffers
        self._track(Tracked(model, buffers))
        self._history = History.starting(self._hash_weights())

    def _track(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._averages = {length: RunningAverage(self._weights(), self._device) for length in self._profiles}
        self._host_copy: HostCopy | None = None

    @property
    def stds(self) -> tuple[float, ...]:
        return tuple(value for kind, value in self._profiles if kind == "std")

    def _profile(self, length: _Length) -> PowerProfile | ExponentialProfile:
        kind, value = length
        if kind == "std":
            return PowerProfile.from_std(value)
        if kind == "decay":
            return ExponentialProfile.from_decay(value, self._batch or 1, self._warmup)
        return ExponentialProfile(value, self._warmup)

    def _set_batch(self, batch: int) -> None:
        self._batch = batch
        self._profiles = {length: self._profile(length) for length in self._profiles}

    def _weights(self) -> list[Tensor]:
        return [slot.tensor for slot in self._tracked.averaged]

    def _hash_weights(self) -> str:
        """The same on every rank, which buffers are not."""
        slots = [slot for slot in self._tracked.averaged if slot.name not in self._tracked.buffers]
        own = weights_hash({slot.name: slot.tensor for slot in slots})
        sharded = any(slot.shard is not None for slot in slots)
        return digest(self.samples, distributed.gather_objects(own) if sharded else own)[:16]

    def _name_run(self) -> None:
        if not self._history.is_named:
            self._history = self._history.named(self._hash_weights())

    @torch.no_grad()
    def update(self, samples: int) -> None:
        """Call after each optimizer step, with the samples that went into it, counted over all ranks."""
        samples = _count(samples, "samples")
        if not self._batch:
            self._set_batch(samples)
        self.samples += samples
        self.steps += 1
        self._waiting += samples
        if self.steps % self.every:
            return
        if self._averages:
            self._move([profile.blend(self.samples, self._waiting) for profile in self._profiles.values()])
        self._waiting = 0

    def _move(self, blends: list[float]) -> None:
        averages, weights = list(self._averages.values()), self._weights()
        self._receive()
        self._follow_model(weights)
        source = weights[0].device
        offloaded = averages[0].tensors[0].is_cpu and queues_copies(source)
        if offloaded and all(weight.device == source for weight in weights):
            self._host_copy = self._host_copy or HostCopy(averages)
            self._host_copy.send(blends, weights)
        else:
            blend_in(averages, blends, weights)

    def _receive(self) -> None:
        if self._host_copy:
            self._host_copy.receive()

    def _follow_model(self, weights: list[Tensor]) -> None:
        check_whole(self._tracked.averaged[0].name, weights[0])
        if is_sharded(weights[0]):
            raise PosthocError("the model was sharded after the Averager was made. Shard it first.")
        for average in self._averages.values():
            if self._device is None and average.tensors[0].device != weights[0].device:
                average.follow(weights)

    def _values(self, length: _Length) -> Iterator[tuple[Slot, Tensor]]:
        """An average as of now. The steps it is waiting for count, but looking does not change it."""
        self._receive()
        blend = self._profiles[length].blend(self.samples, self._waiting) if self._waiting else 0.0
        for index, slot in enumerate(self._tracked.averaged):
            yield slot, self._averages[length].value(index, slot.tensor.detach(), blend)

    def _warn_if_untrained(self, length: _Length) -> None:
        name = f"the average with {length[0]} {length[1]}"
        if not self.samples:
            warn(f"{name} was never updated: it is 100% the initial weights. Call update() after each step.")
        elif (initial := 1 - self._profiles[length].blend(self.samples, self.samples)) > 0.5:
            warn(f"{name} is still {initial:.1%} the initial weights. Shorten it, or give a warmup.")

    def _choose(self, **given: float | None) -> _Length:
        asked = [(kind, value) for kind, value in given.items() if value is not None] or list(self._profiles)
        if len(asked) != 1 or asked[0] not in self._profiles:
            tracked = ", ".join(f"{kind}={value}" for kind, value in self._profiles) or "none"
            raise PosthocError(
                f"name one of the tracked averages: {tracked}. posthoc.reconstruct gives any other length."
            )
        return asked[0]

    @contextmanager
    def applied(
        self, std: float | None = None, *, decay: float | None = None, half_life: float | None = None
    ) -> Iterator[None]:
        """Put one average into the model for the block, then restore the weights and buffers exactly."""
        length = self._choose(std=std, decay=decay, half_life=half_life)
        self._warn_if_untrained(length)
        slots = [*self._tracked.averaged, *self._tracked.copied]
        reshard(self._model)
        saved = [slot.tensor.detach().to(self._device or slot.tensor.device, copy=True) for slot in slots]
        try:
            for slot, value in self._values(length):
                slot.tensor.detach().copy_(value)
            yield
        finally:
            reshard(self._model)
            for slot, value in zip(slots, saved, strict=True):
                slot.tensor.detach().copy_(value)

    @torch.no_grad()
    def capture(
        self, *, prefix: str | None = None, dtype: torch.dtype | str = torch.float32, plain: bool = False
    ) -> PendingSnapshots:
        """Copy the averages to the CPU, to be written later. Under FSDP2 every rank must call this."""
        prefix, stored = check_prefix(DEFAULT_PREFIX if prefix is None else prefix), float_dtype(dtype)
        if not (plain or self._averages):
            raise PosthocError("this Averager tracks no average. Give it stds, or save with plain=True.")
        for slot in self._tracked.averaged:
            check_whole(slot.name, slot.tensor)
        self._name_run()
        self._history = self._history.with_capture(self.samples)
        sources: list[tuple[Profile, Iterable[tuple[Slot, Tensor]]]] = []
        for length, profile in self._profiles.items():
            self._warn_if_untrained(length)
            sources.append((profile, self._values(length)))
        if plain:
            sources.append((PLAIN, ((slot, slot.tensor) for slot in self._tracked.averaged)))
        copied = self._to_cpu(((slot, slot.tensor) for slot in self._tracked.copied), stored)
        averages = [(profile, self._to_cpu(values, stored) | copied) for profile, values in sources]
        record = {"steps": self.steps, "copied": [*copied], "aliases": self._tracked.aliases}
        own = averages if distributed.rank() == 0 else []
        return PendingSnapshots(prefix, self.samples, self._history, record, own)

    def _to_cpu(self, values: Iterable[tuple[Slot, Tensor]], dtype: torch.dtype) -> dict[str, Tensor]:
        tensors = {}
        for slot, part in values:
            whole = slot.gathered(part.detach())
            if distributed.rank() == 0:
                tensors[slot.name] = stored_copy(whole, None if slot.name in self._tracked.buffers else dtype)
        return tensors

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        prefix: str | None = None,
        dtype: torch.dtype | str = torch.float32,
        plain: bool = False,
    ) -> list[Path]:
        """Write a snapshot of each average, and with `plain` one of the weights. Only rank 0 writes."""
        return self.capture(prefix=prefix, dtype=dtype, plain=plain).write(folder)

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, which are DTensors under FSDP2.

        Late in a very long run, each average gains a second entry, for its recent part.
        """
        self._receive()
        if self.samples:
            self._name_run()
        parts = {_label(length): average.tensors for length, average in self._averages.items()}
        parts |= {_label(length) + _RECENT: a.recent for length, a in self._averages.items() if a.share}
        slots = self._tracked.averaged
        averages = {
            label: {slot.name: slot.as_whole(tensor) for slot, tensor in zip(slots, tensors, strict=True)}
            for label, tensors in parts.items()
        }
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "run": self._history.run,
            "samples": self.samples,
            "steps": self.steps,
            "waiting": self._waiting,
            "batch": self._batch,
            "warmup": float(self._warmup or 0),
            "averages": averages,
            "recent_shares": {_label(length): average.share for length, average in self._averages.items()},
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`. A state that does not fit changes nothing."""
        check_format(dict(state), _FORMAT, _VERSION, "the saved state")
        saved = state.get("averages", {})
        here = _describe(map(_label, self._averages), self._warmup)
        there = _describe((label for label in saved if not label.endswith(_RECENT)), state["warmup"])
        if there != here:
            raise PosthocError(f"the saved state tracks {there}, but this Averager tracks {here}.")
        tracked = self._tracked
        if self._buffers == "auto" and saved:
            # A run that began by copying its statistics goes on so, or its snapshots would not fit together.
            names = next(iter(saved.values())).keys()
            tracked = tracked.copying_buffers() if names.isdisjoint(tracked.buffers) else tracked
        loaded = {label: tracked.shares_of(tensors) for label, tensors in saved.items()}
        self._receive()
        if len(tracked.averaged) != len(self._tracked.averaged):
            self._track(tracked)
        for length, average in self._averages.items():
            label = _label(length)
            recent = loaded.get(label + _RECENT, [])
            average.restore(loaded[label], recent, float(state["recent_shares"][label]) if recent else 0.0)
        self.samples, self.steps, self._waiting = (int(state[key]) for key in ("samples", "steps", "waiting"))
        self._history = self._history.resumed(str(state["run"]), self.samples)
        self._set_batch(int(state["batch"]))
