"""One training step: each due phase's micro-batches, then its guarded optimizer step."""

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posthoc import distributed
from posthoc.data.types import Batch
from posthoc.devices import autocast, batch_to_device, local_part
from posthoc.errors import PosthocError
from posthoc.seeding import Noise, derive_seed
from posthoc.training.config import TrainConfig
from posthoc.training.meter import Meter
from posthoc.training.optimizers import ScheduledOptimizer
from posthoc.training.parallel import Layout, total_norm
from posthoc.training.phase import Phase, Step, Trainable

_FIRST_LOSS_SCALE = 2.0**10
_STEPS_TO_DOUBLE_SCALE = 1000


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed the generators behind dropout and users' own draws."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class Guard:
    """One phase's loss scale and count of skipped steps. They stay on the device, so no step waits."""

    def __init__(self, scaled: bool, weight: float, device: torch.device) -> None:
        self.scaled = scaled
        # A heavily weighted loss starts with less scaling, or its first steps would all overflow.
        first = _FIRST_LOSS_SCALE / 2 ** round(math.log2(max(weight, 1)))
        self.scale = torch.tensor(first if scaled else 1.0, device=device)
        self.skipped, self.skipped_in_a_row, self.clean_steps = torch.zeros(
            3, dtype=torch.int64, device=device
        )

    def record(self, skip: Tensor) -> None:
        self.skipped = self.skipped + skip
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * skip
        if self.scaled:
            self.clean_steps = (self.clean_steps + 1) * ~skip
            grown = torch.where(self.clean_steps % _STEPS_TO_DOUBLE_SCALE == 0, self.scale * 2, self.scale)
            self.scale = torch.where(skip, self.scale / 2, grown)

    def state_dict(self) -> dict[str, Any]:
        scaling = {"scale": self.scale, "clean_steps": self.clean_steps} if self.scaled else {}
        return {"skipped": self.skipped, **scaling}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        # The precision may have changed since, and then the scale starts afresh.
        for key in self.state_dict().keys() & state.keys():
            setattr(self, key, state[key].to(self.scale.device))


class Stepper:
    def __init__(
        self,
        task: Trainable,
        layout: Layout,
        optimizers: Mapping[str, ScheduledOptimizer],
        config: TrainConfig,
    ) -> None:
        self.task, self.layout, self.optimizers, self.config = task, layout, optimizers, config
        self.device = layout.device
        self.phases = [phase for phase in task.phases() if optimizers.keys() & phase.networks]
        self.guards = {
            phase.name: Guard(config.precision == "fp16", phase.weight, self.device) for phase in self.phases
        }
        self.meter = Meter(self.device)

    def due(self, time: int) -> list[Phase]:
        step = time // self.config.batch
        return [phase for phase in self.phases if time >= phase.start and step % phase.every == 0]

    def step(self, batch: Batch, time: int, fresh: Mapping[str, Batch]) -> None:
        """Train on this rank's share of the global batch that starts at `time`.

        `fresh` holds the batches of the due phases that want their own, by name.
        """
        # Seeding every step leaves no generator state to store.
        seed_globals(derive_seed(self.config.seed, distributed.rank(), time), self.device)
        batch = batch_to_device(batch, self.device)
        for phase in self.due(time):
            own_batch = batch_to_device(fresh[phase.name], self.device) if phase.fresh_batch else batch
            with self._only(phase):
                self.accumulate(phase, own_batch, time)
            self.update(phase, time)
        self.layout.share_buffers()

    @contextmanager
    def _only(self, phase: Phase) -> Iterator[None]:
        others = [
            parameter
            for name, optimizer in self.optimizers.items()
            if name not in phase.networks
            for parameter in optimizer.parameters.values()
        ]
        for parameter in others:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in others:
                parameter.requires_grad_(True)

    def _key(self, name: str, phase: Phase) -> str:
        return name if phase is self.phases[0] else f"{name}/{phase.name}"

    def accumulate(self, phase: Phase, batch: Batch, time: int) -> None:
        config = self.config
        share = config.batch // distributed.world_size()
        noise = Noise.of(torch.arange(time, time + config.batch), config.seed, phase.name, device=self.device)
        own_noise = noise[distributed.rank() * share : (distributed.rank() + 1) * share]
        size = config.micro_batch or share
        for start in range(0, share, size):
            part = slice(start, start + size)
            step = Step(own_noise[part], noise, time)
            micro_batch = {key: value[part] for key, value in batch.items()}
            compute = partial(self._scaled_loss, phase, micro_batch, step, len(step.noise) / share)
            self.layout.backward(phase.networks, compute, last=start + size >= share)

    def _scaled_loss(self, phase: Phase, batch: Batch, step: Step, fraction: float) -> Tensor:
        with autocast(self.device, self.config.precision):
            loss = phase.loss(batch, step).float().mean()
        self.meter.add(self._key("loss", phase), loss, fraction)
        for name, value in step.logged.items():
            self.meter.add(name, value, fraction)
        return loss * (self.guards[phase.name].scale * (phase.weight * fraction))

    @torch.no_grad()
    def update(self, phase: Phase, time: int) -> None:
        guard = self.guards[phase.name]
        optimizers = [self.optimizers[name] for name in phase.networks if name in self.optimizers]
        parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters.values()]
        self.layout.finish_backward(parameters)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # The gradients are already averaged, so every rank reaches the same verdict.
        norm = total_norm(gradients, self.device) / guard.scale
        skip = ~norm.isfinite()
        if gradients and (guard.scaled or self.config.clip_norm):
            shrink = (self.config.clip_norm / norm).clamp(max=1) if self.config.clip_norm else 1
            torch._foreach_mul_([local_part(gradient) for gradient in gradients], shrink / guard.scale)
        for optimizer in optimizers:
            optimizer.step(time, self.config.samples, skip.float())
        guard.record(skip)
        self.meter.add(self._key("grad_norm", phase), norm)
        self.task.after_step(phase, time)

    @property
    def skipped(self) -> int:
        return int(sum(guard.skipped for guard in self.guards.values()))

    def check_health(self, time: int) -> None:
        for name, guard in self.guards.items():
            count = int(guard.skipped_in_a_row)
            if count >= self.config.max_skipped:
                raise PosthocError(
                    f"the gradients of '{name}' were not finite for {count} steps in a row, up to sample "
                    f"{time:,}. The checkpoints are untouched. Check the data, the learning rate and "
                    "train.precision."
                )

    def metrics(self) -> dict[str, float]:
        """Means since the last call, over all ranks, and the state of the optimizers."""
        values = self.meter.take()
        for phase in self.phases:
            optimizer = next(self.optimizers[name] for name in phase.networks if name in self.optimizers)
            norm = total_norm(list(optimizer.parameters.values()), self.device)
            values[self._key("lr", phase)] = optimizer.rate
            values[self._key("param_norm", phase)] = float(norm)
            values[self._key("loss_scale", phase)] = float(self.guards[phase.name].scale)
        return values | {"skipped_steps": self.skipped}
