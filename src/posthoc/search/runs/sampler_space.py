"""A run's space: its weights together with its sampler's settings and its guidance, within a cost."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from posthoc.config.sweep import SweepConfig
from posthoc.ema.point import Point
from posthoc.errors import PosthocError
from posthoc.search.runs.guidance_kinds import (
    AUTO,
    BY_ITSELF,
    GUIDE_LENGTH,
    GUIDE_TIME,
    HIGHEST_GUIDED,
    KIND,
    KINDS,
    LOWEST_GUIDED,
    NONE,
    OWN_WEIGHT,
    Givens,
    guidance_axes,
)
from posthoc.search.runs.known_good import known_good
from posthoc.search.space import CALLS, LENGTH, TIME, Axis, Candidate, Space, Values
from posthoc.tasks.model import Model
from posthoc.tasks.settings import USUAL_CALLS, Range

_CHEAPEST_SHARE = 1 / 8
"""Of the most calls: how far down the curve of quality against calls goes."""


@dataclass(frozen=True, kw_only=True)
class SamplerSpace(Space):
    model: Model
    """With the run's own sampler."""
    steps: range | None = None
    """Where steps follow from the calls that a candidate is given: those that the sampler can take."""
    separate_guide: bool = False
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The one value that the user left to some axes and settings."""
    starts: Mapping[str, Values] = field(default_factory=dict)
    """Known good settings at 16 calls, for some of the axes."""

    def candidate(self, values: Values) -> Candidate | None:
        point, guide = self.point(values), None
        if values.get(KIND) == AUTO:
            guide = Point(values[GUIDE_LENGTH], values[GUIDE_TIME])
        if point is None or (guide and guide.at >= point.at):
            return None
        try:
            found = self._with_steps_for(self.costed(point, self._settings(values), guide), values.get(CALLS))
            found = found and self._simplified(found)
        except PosthocError:  # The sampler refuses this combination.
            return None
        return found if found and self._affordable(found) else None

    def _settings(self, values: Values) -> dict[str, Any]:
        settings = {name: value for name, value in values.items() if name.isidentifier()}
        if KIND not in values:
            return settings
        weight = KINDS[values[KIND]].weight
        settings["guidance"] = values[weight] if weight else 1.0
        if weight and HIGHEST_GUIDED in values:
            last_level = settings.get("sigma_min", getattr(self.model.settings, "sigma_min", 0))
            lowest = float(f"{values[LOWEST_GUIDED] * last_level:.2g}")
            settings["guidance_interval"] = (lowest, values[HIGHEST_GUIDED])
        return settings

    def costed(self, point: Point, settings: Mapping[str, Any], guide: Point | None = None) -> Candidate:
        """The candidate, with its calls counted."""
        guided = guide or (self.separate_guide and settings.get("guidance", 1) != 1)
        # Counting reads no weights, so the model can stand in for its guide.
        model = replace(self.model, guide=self.model if guided else None).with_settings(**settings)
        typed = tuple((name, getattr(model.settings, name)) for name in settings)
        return Candidate(point, typed, guide, model.calls)

    def changed(self, candidate: Candidate, **settings: Any) -> Candidate:
        return self.costed(candidate.point, candidate.settings | settings, candidate.guide)

    def _with_steps_for(self, candidate: Candidate, calls: int | None) -> Candidate | None:
        """With as many steps as `calls` pay for."""
        if self.steps is None or calls is None:
            return candidate
        # Steps cost at least a call each.
        steps = self.steps[: bisect_right(self.steps, calls)]
        affordable = bisect_right(steps, calls, key=lambda n: self.changed(candidate, steps=n).calls or 0)
        return self.changed(candidate, steps=steps[affordable - 1]) if affordable else None

    def _simplified(self, candidate: Candidate) -> Candidate | None:
        """Without the ends of an interval that cut off no step. None if it guides no step at all."""
        interval = candidate.settings.get("guidance_interval")
        if not interval or self.axis(HIGHEST_GUIDED) is None:
            return candidate
        if self.changed(candidate, guidance=1).calls == candidate.calls:
            return None
        for wider in (None, (0.0, interval[1])):
            simpler = self.changed(candidate, guidance_interval=wider)
            if simpler.calls == candidate.calls:
                return simpler
        return candidate

    def costing(self, calls: int) -> Self:
        """The space of the settings that spend so many calls."""
        axes = tuple(Axis(CALLS, (calls,)) if axis.name == CALLS else axis for axis in self.axes)
        return replace(self, axes=axes, usual=self.usual | {CALLS: calls}, most_calls=calls).with_known_good()

    def with_known_good(self) -> Self:
        """With those of `starts` that it has, at its most calls and its usual weights."""
        completed = {title: self._completed(values) for title, values in self.starts.items()}
        return replace(self, known_good={title: values for title, values in completed.items() if values})

    def _completed(self, known: Values) -> Values | None:
        """A value for every axis, as near to `known` as each allows. None if that is no candidate."""
        kinds = self.axis(KIND)
        if known[KIND] not in (kinds.values if kinds else (NONE,)):  # type: ignore[operator]
            return None
        values = {}
        for axis in self.axes:
            wanted = known.get(axis.name, self.usual.get(axis.name))
            values[axis.name] = axis.value(0.5) if wanted is None else axis.nearest(wanted)
            if axis.name in known and isinstance(axis.values, Range) and axis.values.with_calls:
                shift = axis.values.shift_at(self.most_calls or USUAL_CALLS)
                values[axis.name] = axis.value(axis.place(values[axis.name]) + shift)
        return values if self.candidate(values) else None

    def known_candidates(self) -> dict[str, Candidate]:
        made = {title: self.candidate(values) for title, values in self.known_good.items()}
        return {title: candidate for title, candidate in made.items() if candidate}

    def rivals_at(self, choice: Candidate, calls: int) -> list[Candidate]:
        """Known good samplers of so many calls on the weights of `choice`: an unguided and a guided one."""
        known = list(self.costing(calls).known_candidates().values())
        ends = [replace(one, point=choice.point) for one in (*known[-1:], *known[:1])]
        return [one for one in ends if one.guide is None or one.guide.at < one.point.at]

    def _affordable(self, candidate: Candidate) -> bool:
        return self.most_calls is None or (candidate.calls or 0) <= self.most_calls

    def admits(self, candidate: Candidate) -> bool:
        own = dict(self.model.settings) | candidate.settings
        own |= {LENGTH: candidate.point.length, TIME: candidate.point.at}
        return self._affordable(candidate) and all(own[name] == value for name, value in self.fixed.items())

    def at_cost(self, baseline: Candidate, calls: int | None) -> Candidate | None:
        changed = self._with_steps_for(baseline, calls)
        return baseline if changed and changed.calls == baseline.calls else changed

    def ends_reached(self, values: Values) -> list[str]:
        # An interval that reaches an end of its axis guides all the steps on that side.
        inner = tuple(
            axis for axis in self.axes if axis.name not in (LOWEST_GUIDED, HIGHEST_GUIDED, "contrast")
        )
        return Space.ends_reached(replace(self, axes=inner), values)


def sampler_space(
    weights: Space,
    config: SweepConfig,
    model: Model,
    times: Sequence[int],
    chosen: Collection[str],
    by_loss: bool,
) -> SamplerSpace:
    """Add the sampler's axes to those of `weights`, unless the metric is a loss, which cannot see them.

    `chosen` has the config keys that the user set.
    """
    offered = {} if by_loss else _offered(config, model, chosen)
    fixed = {name: Axis(name, values).value(0) for name, values in offered.items() if _is_single(values)}
    fixed |= {axis.name: axis.value(0) for axis in weights.axes if not axis.is_free}
    steps = _steps_that_cost(model, offered.get("steps"))
    most_calls = config.calls or (max(USUAL_CALLS, model.calls) if steps else None)

    axes = list(weights.axes)
    special = {"guidance", "guidance_interval", *(["steps"] if steps else [])}
    axes += [Axis(name, values) for name, values in offered.items() if name not in special]
    if not by_loss:
        axes += guidance_axes(
            Givens(config, model, offered, times, _user_weights(config, model, offered, chosen))
        )
    if steps and most_calls:
        fewest = max(1, int(most_calls * _CHEAPEST_SHARE))
        costs = Range(fewest, most_calls, log=True) if fewest < most_calls else (most_calls,)
        axes.append(Axis(CALLS, costs))

    own = dict(model.settings)
    unguided = own.get("guidance") in (1, None)
    usual = weights.usual | own | {KIND: NONE if unguided else BY_ITSELF, CALLS: most_calls}
    space = SamplerSpace(
        axes=tuple(axes),
        usual=usual | {OWN_WEIGHT: None if unguided else own["guidance"]},
        plain_times=weights.plain_times,
        groups=weights.groups,
        most_calls=most_calls,
        model=model,
        steps=steps,
        separate_guide=bool(config.guide),
        fixed=fixed,
        starts={} if by_loss else known_good(model.task, times[-1]),
    )
    defaults = {"guidance": own["guidance"]} if space.axis(KIND) and "guidance" in own else {}
    baselines = {role: space.costed(one.point, defaults) for role, one in weights.baselines.items()}
    return replace(space, baselines=baselines)


def _is_single(values: Range | tuple[Any, ...]) -> bool:
    return isinstance(values, tuple) and len(values) == 1


def _is_chosen(name: str, chosen: Collection[str]) -> bool:
    return any(key == f"sample.{name}" or key.startswith(f"sample.{name}.") for key in chosen)


def _offered(
    config: SweepConfig, model: Model, chosen: Collection[str]
) -> dict[str, Range | tuple[Any, ...]]:
    """The task's own settings, less those that the user fixed, and the user's lists in place of its."""
    offered = {
        name: values if isinstance(values, Range) else tuple(values)
        for name, values in model.task.search_space().items()
        if not _is_chosen(name, chosen)
    }
    listed = config.options | ({"guidance": config.guidance} if config.guidance else {})
    for name, values in listed.items():
        # Going through the model checks each value, and gives it the setting's own type.
        checked = (model.with_settings(**{name: value}).settings for value in values)
        typed = dict.fromkeys(getattr(settings, name) for settings in checked)
        numbers = all(isinstance(value, int | float) for value in typed)
        offered[name] = tuple(sorted(typed) if numbers else typed)
    return {name: values for name, values in offered.items() if values}


def _steps_that_cost(model: Model, steps: Range | tuple[Any, ...] | None) -> range | None:
    if not isinstance(steps, Range):
        return None
    fewest, most = map(int, steps.bounds)
    costs = {model.with_settings(steps=count).calls for count in (fewest, fewest + 1)}
    return range(fewest, most + 1) if len(costs) > 1 else None


def _user_weights(
    config: SweepConfig, model: Model, offered: Mapping[str, Any], chosen: Collection[str]
) -> tuple[float, ...] | None:
    """The guidance weights that the user listed or fixed."""
    if config.guidance or config.options.get("guidance"):
        return tuple(offered["guidance"])
    own = dict(model.settings)
    if "guidance" in own and _is_chosen("guidance", chosen):
        return (own["guidance"] or 1.0,)
    return None
