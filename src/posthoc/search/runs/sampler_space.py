"""A run's space: its weights together with its sampler's settings and its guidance, within a cost."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from posthoc.config.sweep import SweepConfig
from posthoc.ema.point import Point
from posthoc.errors import PosthocError, warn
from posthoc.search.space import CALLS, LENGTH, TIME, Axis, Candidate, Space, Values, snap_times
from posthoc.tasks.model import Model
from posthoc.tasks.settings import USUAL_CALLS, Range, SearchSpace

KIND = "kind of guidance"
NONE, BY_ITSELF, AUTO, BY_MODEL = "none", "by itself", "autoguidance", "by a model"
"""A model guides itself by its prediction without the condition, or takes the weight as an input."""
_GUIDED = (BY_ITSELF, AUTO, BY_MODEL)
_WEIGHT, _GUIDE_WEIGHT = "guidance weight", "guide's weight"
_GUIDE_LENGTH, _GUIDE_TIME = "guide's length", "guide's time"
_ABOVE, _BELOW = "lowest guided noise level", "highest guided noise level"

# Around the published autoguidance settings (Karras et al. 2024b).
_GUIDE_WEIGHTS = Range(1.4, 3.0, log=True, limits=(1.1, 8.0))
_GUIDE_LENGTHS = Range(0.03, 0.25, log=True, limits=(0.01, 0.28))
_GUIDE_SHARES, _LATEST_GUIDE_SHARE = (1 / 24, 1 / 3), 3 / 4
_LOWER_ENDS = (0.0, 1.2, 3.0, 10.0)
"""Of the guidance interval, in units of the last noise level, for what counts is the steps left out."""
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

    def candidate(self, values: Values) -> Candidate | None:
        point, kind = self.point(values), values.get(KIND)
        guide = Point(values[_GUIDE_LENGTH], values[_GUIDE_TIME]) if kind == AUTO else None
        if point is None or (guide and guide.at >= point.at):
            return None
        settings = {name: value for name, value in values.items() if name.isidentifier()}
        if kind:
            weight = _WEIGHT if kind == BY_ITSELF else _GUIDE_WEIGHT
            settings["guidance"] = 1.0 if kind == NONE else values[weight]
        if kind in _GUIDED and _BELOW in values:
            last_level = settings.get("sigma_min", getattr(self.model.settings, "sigma_min", 0))
            settings["guidance_interval"] = (float(f"{values[_ABOVE] * last_level:.2g}"), values[_BELOW])
        try:
            found = self._fitted(self.costed(point, settings, guide), values.get(CALLS))
            found = found and self._simplified(found)
        except PosthocError:  # The sampler refuses this combination.
            return None
        return found if found and self._affordable(found) else None

    def costed(self, point: Point, settings: Mapping[str, Any], guide: Point | None = None) -> Candidate:
        """The candidate, with its calls counted."""
        guided = guide or (self.separate_guide and settings.get("guidance", 1) != 1)
        # Counting reads no weights, so the model can stand in for its guide.
        model = replace(self.model, guide=self.model if guided else None).with_settings(**settings)
        typed = tuple((name, getattr(model.settings, name)) for name in settings)
        return Candidate(point, typed, guide, model.calls)

    def _changed(self, candidate: Candidate, **settings: Any) -> Candidate:
        return self.costed(candidate.point, candidate.settings | settings, candidate.guide)

    def _fitted(self, candidate: Candidate, calls: int | None) -> Candidate | None:
        """With as many steps as `calls` pay for."""
        if self.steps is None or calls is None:
            return candidate
        # Steps cost at least a call each.
        steps = self.steps[: bisect_right(self.steps, calls)]
        fitting = bisect_right(steps, calls, key=lambda n: self._changed(candidate, steps=n).calls or 0)
        return self._changed(candidate, steps=steps[fitting - 1]) if fitting else None

    def _simplified(self, candidate: Candidate) -> Candidate | None:
        """Without the ends of an interval that cut off no step. None if it guides no step at all."""
        if not (interval := candidate.settings.get("guidance_interval")) or self.axis(_BELOW) is None:
            return candidate
        if self._changed(candidate, guidance=1).calls == candidate.calls:
            return None
        for wider in (None, (0.0, interval[1])):
            if (simpler := self._changed(candidate, guidance_interval=wider)).calls == candidate.calls:
                return simpler
        return candidate

    def _affordable(self, candidate: Candidate) -> bool:
        return self.most_calls is None or (candidate.calls or 0) <= self.most_calls

    def admits(self, candidate: Candidate) -> bool:
        own = dict(self.model.settings) | candidate.settings
        own |= {LENGTH: candidate.point.length, TIME: candidate.point.at}
        return self._affordable(candidate) and all(own[name] == value for name, value in self.fixed.items())

    def at_cost(self, baseline: Candidate, calls: int | None) -> Candidate | None:
        if (fitted := self._fitted(baseline, calls)) and fitted.calls == baseline.calls:
            return baseline
        return fitted

    def ends_reached(self, values: Values) -> list[str]:
        # An interval that reaches an end of its axis guides all the steps on that side.
        inner = tuple(axis for axis in self.axes if axis.name not in (_ABOVE, _BELOW))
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
        axes += _guidance_axes(config, model, offered, times, chosen)
    if steps and most_calls:
        fewest = max(1, int(most_calls * _CHEAPEST_SHARE))
        costs = Range(fewest, most_calls, log=True) if fewest < most_calls else (most_calls,)
        axes.append(Axis(CALLS, costs))

    own = dict(model.settings)
    unguided = own.get("guidance") in (1, None)
    usual = weights.usual | own | {KIND: NONE if unguided else BY_ITSELF, CALLS: most_calls}
    space = SamplerSpace(
        axes=tuple(axes),
        usual=usual | {_WEIGHT: None if unguided else own["guidance"]},
        plain_times=weights.plain_times,
        groups=weights.groups,
        most_calls=most_calls,
        model=model,
        steps=steps,
        separate_guide=bool(config.guide),
        fixed=fixed,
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


def _guidance_axes(
    config: SweepConfig, model: Model, offered: SearchSpace, times: Sequence[int], chosen: Collection[str]
) -> list[Axis]:
    task, has_setting = model.task, "guidance" in type(model.settings).model_fields
    given = offered.get("guidance") if config.guidance or config.options.get("guidance") else None
    if given is None and has_setting and _is_chosen("guidance", chosen):
        given = (getattr(model.settings, "guidance") or 1.0,)  # noqa: B009
    assert not isinstance(given, Range)
    strong = given and tuple(weight for weight in given if weight != 1)
    if config.guide and not task.takes_guide:
        raise PosthocError("sweep.guide is set, but this kind of model cannot be guided by another.")

    own = task.search_space().get("guidance")
    kinds = [NONE] if given is None or 1 in given else []
    axes = []
    may_guide = strong != ()  # Unless the user allows only the weight 1.
    guides_itself = own or (strong and not task.takes_guide)
    if may_guide and guides_itself and not config.guide:
        weights = strong or offered["guidance"]
        weights = weights if isinstance(weights, Range) else tuple(w for w in weights if w != 1)
        kinds.append(BY_ITSELF)
        axes.append(Axis(_WEIGHT, weights, needs=(KIND, (BY_ITSELF,))))
    auto = _guide_axes(config, times) if config.autoguidance and task.takes_guide and not config.guide else []
    if may_guide and has_setting and (config.guide or auto):
        kinds.append(BY_MODEL if config.guide else AUTO)
        axes += [Axis(_GUIDE_WEIGHT, strong or _GUIDE_WEIGHTS, needs=(KIND, (AUTO, BY_MODEL))), *auto]

    if strong and not axes:
        raise PosthocError(
            "sweep.guidance is set, but there is nothing to guide by. That takes a model trained with its "
            "condition dropped at times, sweep.guide=MODEL, or sweep.autoguidance with an early snapshot."
        )
    if not axes and given is None:
        if has_setting and not task.takes_guide and not isinstance(model.blueprint["task"], str):
            warn("no guidance is searched: the task has that setting, but its search_space() lacks it.")
        return []
    if axes and isinstance(levels := offered.get("guidance_interval"), Range):
        guided = (KIND, _GUIDED)
        axes += [Axis(_BELOW, levels, needs=guided), Axis(_ABOVE, _LOWER_ENDS, needs=guided)]
    return [Axis(KIND, tuple(kinds)), *axes]


def _guide_axes(config: SweepConfig, times: Sequence[int]) -> list[Axis]:
    """The weaker model of autoguidance is an earlier point of the run. Empty if there is none."""
    last, needs = times[-1], (KIND, (AUTO,))
    if config.guide_times:
        early = tuple(time for time in snap_times(config.guide_times, times) if time < last)
    else:
        early = tuple(time for time in times if time <= _LATEST_GUIDE_SHARE * last)
    if not early:
        return []
    low, high = (max(share * last, early[0]) for share in _GUIDE_SHARES)
    if config.guide_times or not low < high <= early[-1]:
        when = Axis(_GUIDE_TIME, early, needs=needs)
    else:
        span = Range(float(low), float(high), log=True, limits=(early[0], early[-1]))
        when = Axis(_GUIDE_TIME, span, among=early, needs=needs)
    lengths = tuple(sorted(set(config.guide_stds))) if config.guide_stds else _GUIDE_LENGTHS
    return [when, Axis(_GUIDE_LENGTH, lengths, needs=needs)]
