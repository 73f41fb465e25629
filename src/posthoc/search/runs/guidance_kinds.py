"""The kinds of guidance that a run's sweep may try: when each is available, and what it adds to search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from posthoc.config.sweep import SweepConfig
from posthoc.errors import PosthocError, warn
from posthoc.search.space import Axis, snap_times
from posthoc.tasks.model import Model
from posthoc.tasks.settings import Range, SearchSpace

KIND = "kind of guidance"
NONE, BY_ITSELF, AUTO, BY_MODEL = "none", "by itself", "autoguidance", "by a model"
"""A model guides itself by its prediction without the condition, or takes the weight as an input."""
OWN_WEIGHT, GUIDE_WEIGHT = "guidance weight", "guide's weight"
GUIDE_LENGTH, GUIDE_TIME = "guide's length", "guide's time"
LOWEST_GUIDED, HIGHEST_GUIDED = "lowest guided noise level", "highest guided noise level"

# Around the published autoguidance settings (Karras et al. 2024b).
_GUIDE_WEIGHTS = Range(1.4, 3.0, log=True, limits=(1.1, 8.0))
_GUIDE_LENGTHS = Range(0.03, 0.25, log=True, limits=(0.01, 0.28))
_GUIDE_SHARES, _LATEST_GUIDE_SHARE = (1 / 24, 1 / 3), 3 / 4
_LOWER_ENDS = (0.0, 1.2, 3.0, 10.0)
"""Of the guidance interval, in units of the last noise level, for what counts is the steps left out."""


@dataclass(frozen=True)
class Givens:
    """What decides which guidance is searched."""

    config: SweepConfig
    model: Model
    offered: SearchSpace
    """The task's settings, less those that the user fixed."""
    times: Sequence[int]
    """Of the run's snapshots."""
    user_weights: tuple[float, ...] | None
    """The weights that the user listed or fixed, if any."""

    @property
    def strong_weights(self) -> tuple[float, ...]:
        """Those of the user's that switch guidance on."""
        return tuple(weight for weight in self.user_weights or () if weight != 1)

    @property
    def may_be_off(self) -> bool:
        return self.user_weights is None or 1 in self.user_weights

    @property
    def may_be_on(self) -> bool:
        return self.user_weights is None or bool(self.strong_weights)

    @property
    def has_setting(self) -> bool:
        return "guidance" in type(self.model.settings).model_fields

    @property
    def early_times(self) -> tuple[int, ...]:
        """The times of the run that may guide its later ones."""
        last = self.times[-1]
        if self.config.guide_times:
            return tuple(time for time in snap_times(self.config.guide_times, self.times) if time < last)
        return tuple(time for time in self.times if time <= _LATEST_GUIDE_SHARE * last)


def _can_guide_itself(givens: Givens) -> bool:
    task = givens.model.task
    is_offered = "guidance" in task.search_space()
    # A task that takes no guide can mean nothing else by a weight.
    is_implied = bool(givens.strong_weights) and not task.takes_guide
    return givens.may_be_on and not givens.config.guide and (is_offered or is_implied)


def _can_take_a_guide(givens: Givens) -> bool:
    return givens.may_be_on and givens.has_setting and givens.model.task.takes_guide


def _can_autoguide(givens: Givens) -> bool:
    is_wanted = givens.config.autoguidance and not givens.config.guide
    return is_wanted and _can_take_a_guide(givens) and bool(givens.early_times)


def _has_separate_guide(givens: Givens) -> bool:
    return bool(givens.config.guide) and _can_take_a_guide(givens)


def _own_weight(givens: Givens) -> Axis:
    weights = givens.strong_weights or givens.offered["guidance"]
    if not isinstance(weights, Range):
        weights = tuple(weight for weight in weights if weight != 1)
    return Axis(OWN_WEIGHT, weights, needs=(KIND, (BY_ITSELF,)))


def _guide_weight(givens: Givens) -> Axis:
    return Axis(GUIDE_WEIGHT, givens.strong_weights or _GUIDE_WEIGHTS, needs=(KIND, (AUTO, BY_MODEL)))


def _guide_time(givens: Givens) -> Axis:
    early, needs = givens.early_times, (KIND, (AUTO,))
    low, high = (max(share * givens.times[-1], early[0]) for share in _GUIDE_SHARES)
    if givens.config.guide_times or not low < high <= early[-1]:
        return Axis(GUIDE_TIME, early, needs=needs)
    span = Range(float(low), float(high), log=True, limits=(early[0], early[-1]))
    return Axis(GUIDE_TIME, span, among=early, needs=needs)


def _guide_length(givens: Givens) -> Axis:
    listed = tuple(sorted(set(givens.config.guide_stds or ())))
    return Axis(GUIDE_LENGTH, listed or _GUIDE_LENGTHS, needs=(KIND, (AUTO,)))


@dataclass(frozen=True)
class GuidanceKind:
    is_available: Callable[[Givens], bool]
    axes: tuple[Callable[[Givens], Axis], ...] = ()
    weight: str | None = None
    """The name of the axis that holds its weight."""


KINDS = {
    NONE: GuidanceKind(lambda givens: givens.may_be_off),
    BY_ITSELF: GuidanceKind(_can_guide_itself, (_own_weight,), OWN_WEIGHT),
    AUTO: GuidanceKind(_can_autoguide, (_guide_weight, _guide_time, _guide_length), GUIDE_WEIGHT),
    BY_MODEL: GuidanceKind(_has_separate_guide, (_guide_weight,), GUIDE_WEIGHT),
}


def guidance_axes(givens: Givens) -> list[Axis]:
    """The choice of kind, each available kind's own axes, and the interval. Empty if there is no choice."""
    model = givens.model
    if givens.config.guide and not model.task.takes_guide:
        raise PosthocError("sweep.guide is set, but this kind of model cannot be guided by another.")
    available = {name: kind for name, kind in KINDS.items() if kind.is_available(givens)}
    guided = tuple(name for name, kind in available.items() if kind.weight)
    if givens.strong_weights and not guided:
        raise PosthocError(
            "sweep.guidance is set, but there is nothing to guide by. That takes a model trained with its "
            "condition dropped at times, sweep.guide=MODEL, or sweep.autoguidance with an early snapshot."
        )
    if not guided and givens.user_weights is None:
        is_own_task = not isinstance(model.blueprint["task"], str)
        if is_own_task and givens.has_setting and not model.task.takes_guide:
            warn("no guidance is searched: the task has that setting, but its search_space() lacks it.")
        return []

    axes = [
        Axis(KIND, tuple(available)),
        *(axis(givens) for kind in available.values() for axis in kind.axes),
    ]
    levels = givens.offered.get("guidance_interval")
    if guided and isinstance(levels, Range):
        axes.append(Axis(HIGHEST_GUIDED, levels, needs=(KIND, guided)))
        axes.append(Axis(LOWEST_GUIDED, _LOWER_ENDS, needs=(KIND, guided)))
    return axes
