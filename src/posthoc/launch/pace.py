"""Following a run's real speed: to say how long it will take, and to end it on time."""

import math
from collections.abc import Callable
from time import monotonic

from posthoc import distributed
from posthoc.config.run import RunConfig
from posthoc.launch.keys import with_values
from posthoc.launch.sizing import Allowance
from posthoc.launch.summary import time_line
from posthoc.training.hooks import Hook, Training
from posthoc.units import format_count

_FEWEST_STEPS, _FEWEST_SECONDS = 3, 1.0
"""To measure a speed from. The first step does not count."""
_LOOKS = 100
"""At the clock, in a run."""
_WORTH_A_CHANGE, _WORTH_A_WORD = 0.02, 0.25
"""Shares of the run's length."""
_SWEEP_GIVES_UP = 0.3
"""The share of its time that a late run may take from the sweep, to finish its decay."""
_HALVINGS = 6


class _Speed(Hook):
    """Looks at the clock after each step until it knows the speed."""

    name = "pace"

    def __init__(self, config: RunConfig) -> None:
        self.config, self.every = config, config.train.batch
        self._marks: list[tuple[int, float]] = []

    def _measure(self, time: int) -> float | None:
        """Samples a second, mostly of late, and by rank 0's clock."""
        now = distributed.gather_objects(monotonic())[0]
        self._marks.append((time, now))
        earlier = self._marks[: len(self._marks) // 2]
        for then_time, then in reversed(earlier):
            if time - then_time >= _FEWEST_STEPS * self.config.train.batch and now - then >= _FEWEST_SECONDS:
                return float((time - then_time) / (now - then))
        return None


class Forecast(_Speed):
    """Says once how long training will take."""

    def __call__(self, trainer: Training) -> None:
        if trainer.finished or (speed := self._measure(trainer.time)) is None:
            return
        trainer.journal.message(time_line(self.config, (self.config.train.samples - trainer.time) / speed))
        self.every = 0


class Pace(_Speed):
    """Changes a run's length so that it ends on time.

    No change alters a rate that has been used. So the stored config always describes the whole run, which
    resumes and repeats exactly.
    """

    def __init__(
        self, config: RunConfig, allowance: Allowance, most: float, apply: Callable[[RunConfig], None]
    ) -> None:
        """`apply` stores a changed config and hands it to the trainer. `most` limits the samples."""
        super().__init__(config)
        self._allowance, self._most, self._apply = allowance, most, apply
        self._announced = config.train.samples

    def __call__(self, trainer: Training) -> None:
        speed = self._measure(trainer.time)
        if speed is None or trainer.finished:
            return
        batch, planned = self.config.train.batch, self.config.train.samples
        self.every = max(1, planned // _LOOKS // batch) * batch
        for_sweep = self._allowance.for_sweep(self.config)
        affordable = trainer.time + speed * (self._allowance.left() - for_sweep)
        wanted = max(math.ceil(min(affordable, self._most) / batch) * batch, trainer.time + batch)
        if abs(wanted - planned) <= _WORTH_A_CHANGE * planned:
            return
        config = self._nearest_to(wanted, trainer.time)
        if config.train.samples > max(wanted, affordable + speed * _SWEEP_GIVES_UP * for_sweep):
            config = _cut_short(config, wanted)
        samples = config.train.samples
        if samples == planned:
            return
        self.config = config
        self._apply(config)
        if abs(samples - self._announced) > _WORTH_A_WORD * self._announced:
            trainer.journal.message(f"At the speed so far, the time buys {format_count(samples)} samples.")
            self._announced = samples

    def _nearest_to(self, samples: int, time: int) -> RunConfig:
        """The config whose length is nearest to `samples`, of those that had the same rates until `time`."""
        batch, planned = self.config.train.batch, self.config.train.samples
        own = [network.schedule for network in self.config.networks.values() if network.schedule]
        for _ in range(_HALVINGS):
            if all(
                one.factor(time, samples) == one.factor(time, planned) for one in [self.config.schedule, *own]
            ):
                return with_values(self.config, {"train.samples": samples})
            samples = (samples + planned) // (2 * batch) * batch
        return self.config


def _cut_short(config: RunConfig, samples: int) -> RunConfig:
    """Stop at `samples`, before the rates have finished falling. The averages make up for most of that."""
    schedules = {f"networks.{name}.schedule": own.schedule for name, own in config.networks.items()}
    schedules["schedule"] = config.schedule
    lengths = {
        f"{key}.length": max(one.length, config.train.samples) for key, one in schedules.items() if one
    }
    return with_values(config, {"train.samples": samples, **lengths})
