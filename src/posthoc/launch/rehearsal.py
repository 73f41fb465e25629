"""Timing a few steps of a model that is then thrown away."""

from collections.abc import Callable
from time import perf_counter

import numpy as np
import torch

from posthoc import distributed, progress
from posthoc.assembly import build_stepper
from posthoc.config.run import RunConfig
from posthoc.config.targets import Importer
from posthoc.data.sets.views import Subset
from posthoc.data.sources import Data
from posthoc.data.stream import Stream
from posthoc.devices import batch_to_device
from posthoc.errors import quietly
from posthoc.launch.keys import with_values
from posthoc.launch.sizing import with_length
from posthoc.tasks.model import Model

_ITEMS = 4
"""A task may have to encode them."""
_PIXELS_AT_ONCE = 2**16
_ENOUGH_SECONDS, _MOST_STEPS = 0.1, 16


def seconds_a_sample(
    config: RunConfig,
    data: Data,
    new_model: Callable[[RunConfig, Data], Model],
    importer: Importer,
    device: torch.device,
    roughly: bool = False,
) -> float:
    """What training costs here, by rank 0's clock. Every rank calls this.

    `roughly` tries few large pictures at once, and leaves out Adam, whose first use is slow.
    """
    ranks = distributed.world_size()
    batch = min(config.train.batch, (config.train.micro_batch or config.train.batch) * ranks)
    if roughly and device.type == "cpu":
        pixels = data.spec.height * data.spec.width * (data.spec.frames or 1)
        batch = min(batch, max(2, _PIXELS_AT_ONCE // pixels) * ranks)
    config = with_length(with_values(config, {"train.batch": batch, "train.compile": False}), batch)
    few = Data.of(Subset(data.reference, np.arange(min(_ITEMS, len(data.reference)))))
    with quietly(), progress.shown(False):
        task = new_model(config, data).task
        stepper = build_stepper(config, task, importer, device)
        items = batch_to_device(Stream(task.prepare(few)).at(0, batch // ranks), device)
    for network in stepper.layout.trained.values():
        network.train()

    def step(number: int) -> float:
        """Returns the clock once the device has caught up."""
        time = number * batch
        if roughly and config.optimizer.is_plain_adam:
            for phase in stepper.due(time):
                stepper.accumulate(phase, items, time)
        else:
            stepper.step(items, time, {phase.name: items for phase in stepper.phases})
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return float(distributed.gather_objects(perf_counter())[0])

    # The first step chooses kernels and finds memory.
    began = step(0)
    for steps in range(1, _MOST_STEPS + 1):
        seconds = step(steps) - began
        if seconds >= _ENOUGH_SECONDS:
            break
    return seconds / (steps * batch)
