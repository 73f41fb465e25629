"""Fitting a new run's network, length and precision to its data, and to the time that it is given."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import torch

from posthoc import distributed
from posthoc.config.run import RunConfig
from posthoc.config.targets import Importer
from posthoc.data.sources import Data
from posthoc.devices import quickest_precision
from posthoc.errors import PosthocError
from posthoc.families.diffusion.unet import levels_for
from posthoc.launch.keys import is_chosen, values_of, with_values
from posthoc.units import format_seconds

_DURATIONS = (".warmup", ".decay_start", ".every")
"""How the keys end that count samples."""
_LONGEST_WARMUP, _SHORTEST_WARMUP = 0.1, 0.04
"""Shares of a run. During the warm-up its length can still follow the measured speed, on any schedule."""
_ENOUGH_STEPS, _SMALLEST_BATCH, _FEWEST_STEPS = 300, 8, 4
"""The batch is halved until the time buys enough steps. With fewer than the fewest, a run is refused."""
_SAMPLES_A_SEARCHED, _LEAST_BUDGET = 25, 1500
_SAMPLES_A_FINAL, _FEWEST_FINAL = 400, 150
_CLEAR_GAIN = 0.9
_LONGEST_MINUTES = 10**6


@dataclass(frozen=True)
class Allowance:
    """The time that `--minutes` gives a command."""

    minutes: float
    began: float = field(default_factory=monotonic)

    def __post_init__(self) -> None:
        if not 0 < self.minutes < _LONGEST_MINUTES:
            raise PosthocError(f"--minutes is {self.minutes:g}, but it should be a time above 0, such as 8.")

    def left(self) -> float:
        """Seconds, by rank 0's clock. Every rank calls this."""
        return float(distributed.gather_objects(self.began + 60 * self.minutes - monotonic())[0])

    def for_sweep(self, config: RunConfig) -> float:
        """A sweep's needs grow more slowly than a run's: 110 s of 8 minutes, and a tenth of long runs."""
        seconds = 60 * self.minutes
        if not config.sweep.enabled:
            return 0.0
        return min(max(5 * math.sqrt(seconds), 0.1 * seconds), 0.45 * seconds)


def with_length(config: RunConfig, samples: float, chosen: Collection[str] = ()) -> RunConfig:
    """`config` for a run of about `samples`, with its other durations in proportion."""
    batch = config.train.batch
    samples = max(1, round(samples / batch)) * batch
    ratio = samples / config.train.samples
    changes: dict[str, Any] = {"train.samples": samples}
    for key, value in values_of(config).items():
        is_duration = key.endswith(_DURATIONS) and not key.startswith(("ema.", "model.", "loss.", "task."))
        if not value or not (is_duration or key in config.plan.in_proportion):
            continue
        if key.endswith(".warmup"):
            changes[key] = min(value, math.ceil(_LONGEST_WARMUP * samples))
        else:
            changes[key] = max(round(value * ratio), batch)
    return with_values(config, changes, chosen)


@dataclass
class Sizing:
    config: RunConfig
    chosen: Collection[str]
    """The keys that the user set, which stay as they are."""
    data: Data
    importer: Importer
    device: torch.device

    def to_data(self) -> RunConfig:
        """As the recipe's plan asks. It depends on the machine only in its precision."""
        config = self._quick(self.config) if self.config.plan.quickest_precision else self.config
        samples = config.train.samples
        if not is_chosen("train.samples", self.chosen):
            samples = round(min(samples, self._samples_in(config.plan.epochs)))
        for number in self._ladder():
            if number == 0 or config.plan.sizes[number].from_samples <= samples:
                config = self._at_size(config, number)
        if samples == config.train.samples:
            return config
        config = with_length(config, samples, self.chosen)
        # A short run gets a short sweep.
        budget = config.sweep.budget and min(
            config.sweep.budget, max(samples // _SAMPLES_A_SEARCHED, _LEAST_BUDGET)
        )
        final = min(config.sweep.final_images, max(samples // _SAMPLES_A_FINAL, _FEWEST_FINAL))
        return with_values(config, {"sweep.budget": budget, "sweep.final_images": final}, self.chosen)

    def to_time(self, allowance: Allowance, rehearse: Callable[[RunConfig], float]) -> RunConfig:
        """The largest network for which the time buys a long enough run. `rehearse` times a sample."""
        if is_chosen("train.samples", self.chosen):
            raise PosthocError("train.samples and --minutes both give the run's length. Leave one out.")

        def samples_at(seconds_each: float) -> float:
            seconds = allowance.left() - allowance.for_sweep(self.config)
            return min(seconds / seconds_each, self.most_samples)

        ladder = self._ladder()
        config, cost = self._quickest(self._at_size(self.config, 0) if ladder else self.config, rehearse)
        for number in ladder[1:]:
            needed = config.plan.sizes[number].from_samples
            # A larger batch may cost a GPU nothing, so a size that seems out of reach is tried all the same.
            hope = samples_at(cost if self.device.type == "cpu" else cost / 2)
            if hope < needed:
                break
            larger = self._at_size(config, number)
            try:
                larger_cost = rehearse(larger)
            except torch.OutOfMemoryError:
                break
            if samples_at(larger_cost) >= needed:
                config, cost = larger, larger_cost
        return self._of_length(config, samples_at(cost), cost, allowance)

    @property
    def most_samples(self) -> float:
        return self._samples_in(self.config.plan.most_epochs)

    def _samples_in(self, epochs: float | None) -> float:
        if epochs is None:
            return math.inf
        windows = sum(int(part.window_counts().sum()) for part in self.data.train.values())
        return max(epochs * windows, self.config.plan.fewest_samples)

    def _ladder(self) -> range:
        """The sizes are for the recipe's own kind of network, on pixels and from fresh weights."""
        config = self.config
        brought = any(network.target or network.weights for network in config.networks.values())
        on_latents = self.data.spec.kind != "pixels" or config.model.get("vae")
        is_other = brought or on_latents or is_chosen("model.architecture", self.chosen)
        return range(0 if is_other else len(config.plan.sizes))

    def _at_size(self, config: RunConfig, number: int) -> RunConfig:
        keys = config.plan.keys_of_size(number)
        config = with_values(config, keys, self.chosen).completed(self.importer)
        if "model.fold" not in keys:
            return config
        model, spec = config.model, self.data.spec
        may_change = not is_chosen("model.multipliers", self.chosen)
        fold, multipliers = levels_for(
            spec.height, spec.width, model.get("fold", 1), model["multipliers"], may_change
        )
        fitted = {"model.fold": fold, "model.multipliers": multipliers}
        return with_values(config, fitted, self.chosen).completed(self.importer)

    def _quick(self, config: RunConfig) -> RunConfig:
        precision = distributed.gather_objects(quickest_precision(self.device))[0]
        return with_values(config, {"train.precision": precision}, self.chosen)

    def _quickest(self, config: RunConfig, rehearse: Callable[[RunConfig], float]) -> tuple[RunConfig, float]:
        """In the precision that suits the machine, with the cost of a sample. Tiny networks gain nothing."""
        quick = self._quick(config)
        cost = rehearse(quick)
        is_settled = config.plan.quickest_precision or quick.train.precision == config.train.precision
        if is_settled or self.device.type != "cpu":
            return quick, cost
        usual_cost = rehearse(config)
        return (quick, cost) if cost < _CLEAR_GAIN * usual_cost else (config, usual_cost)

    def _of_length(self, config: RunConfig, samples: float, cost: float, allowance: Allowance) -> RunConfig:
        batch, ranks = config.train.batch, distributed.world_size()
        while samples < _ENOUGH_STEPS * batch and batch >= 2 * _SMALLEST_BATCH and batch % (2 * ranks) == 0:
            batch //= 2
        config = with_values(config, {"train.batch": batch}, self.chosen)
        if samples < _FEWEST_STEPS * config.train.batch:
            spent = format_seconds(60 * allowance.minutes - allowance.left())
            raise PosthocError(
                f"--minutes {allowance.minutes:g} leaves no time to train: starting took {spent}, and a step "
                f"takes {cost * config.train.batch:.2g} s on this machine. Give more minutes."
            )
        config = with_length(config, samples, self.chosen)
        if config.schedule.kind in ("linear", "cosine"):
            warmup = max(config.schedule.warmup, round(_SHORTEST_WARMUP * samples))
            config = with_values(config, {"schedule.warmup": warmup}, self.chosen)
        return config
