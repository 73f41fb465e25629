"""A pipeline's three searches: a fitted sampler, the best stock one, and levels for a stock one."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.families.pipelines.settings import DrawSettings
from posthoc.families.pipelines.stock import WITH_LEVELS, stock_schedulers
from posthoc.methods.fitting.fit import Plan, PlannedStep, fit
from posthoc.methods.fitting.levels import descend, first_guess, search_fit
from posthoc.methods.fitting.polish import polish
from posthoc.methods.fitting.stored import MOST_STEPS, Fitted
from posthoc.scoring.outcome import Outcome
from posthoc.search.finished.budget import Sizes
from posthoc.search.finished.studio import Sampler, Studio
from posthoc.storage.hashing import digest


def stock_names(pipe: Any) -> list[str]:
    """DDPM draws new noise at each step, and so other pictures. It is tried only as a pipeline's own."""
    return [name for name in stock_schedulers(pipe) if name != "ddpm"]


def _sampler(settings: DrawSettings, label: str, calls: int) -> Sampler:
    return Sampler(digest(settings.model_dump_json()), settings, label, calls)


@dataclass
class Strategy:
    studio: Studio
    sizes: Sizes
    calls: int
    settings: DrawSettings
    """Without a sampler."""
    screen: dict[Sampler, Outcome] = field(default_factory=dict)
    """All that was drawn on the screening noises."""
    unusable: dict[str, str] = field(default_factory=dict)
    """The stock schedulers that the pipeline refused, and why."""

    @property
    def _passes(self) -> int:
        return self.studio.denoiser.wiring.passes

    def screened(self, sampler: Sampler) -> float:
        studio, sizes = self.studio, self.sizes
        rows = studio.rows(sampler, studio.searching, sizes.screened, sizes.fitted)
        features = studio.teachers_pictures(studio.searching, sizes.fitted)[1]
        self.screen[sampler] = studio.likeness.by_teacher(rows, features)
        return self.screen[sampler].value

    def _judge(self, final: Tensor) -> float:
        studio = self.studio
        teachers, features = studio.teachers_pictures(studio.searching, self.sizes.fitted)
        rows = studio.likeness.rows(studio.decode(final, studio.searching), teachers[: len(final)])
        return studio.likeness.for_fitting(rows, features)

    def _plan(self) -> Plan:
        """Levels are searched on half of the noises."""
        studio, sizes = self.studio, self.sizes
        guided: Any = self._passes > 1
        if guided and studio.denoiser.wiring.guidance == "fixed":
            guided = [(True,) * min(self.calls // self._passes, MOST_STEPS)]

        def search(_: range) -> Tensor:
            teacher = studio.teacher(sizes.fitted).first(sizes.searched)
            best = search_fit(studio.predict, teacher, self.calls, guided, sizes.trials, self._judge)[0]
            return torch.tensor([best.plan], dtype=torch.float64)

        (steps,) = studio.store.rows(["plan", self.calls, vars(sizes)], 1, search).tolist()
        return tuple(PlannedStep(level, bool(is_guided), lead) for level, is_guided, lead in steps)

    def _fit(self) -> Fitted:
        studio, likeness = self.studio, self.studio.likeness
        teacher = studio.teacher(self.sizes.fitted)
        made = fit(studio.predict, teacher, self._plan())
        if not self.sizes.polishes:
            return made.fitted

        def looks(final: Tensor) -> Tensor:
            return likeness.polisher(studio.decode(final, studio.searching))

        wanted = torch.tensor(likeness.real_look) if likeness.real_look else looks(teacher.final).mean(0)
        return polish(made, teacher, looks, wanted).fitted

    def fitted(self) -> Sampler:
        def as_row(_: range) -> Tensor:
            text = self._fit().model_dump_json().encode()
            return torch.frombuffer(bytearray(text), dtype=torch.uint8)[None]

        likeness = self.studio.likeness
        series = ["fitted", self.calls, vars(self.sizes), likeness.polisher.record, likeness.real_look]
        row = self.studio.store.rows(series, 1, as_row)[0]
        fitted = Fitted.model_validate_json(row.numpy().tobytes())
        settings = self.settings.replace(fitted=fitted, wiring=self.studio.denoiser.wiring)
        sampler = _sampler(settings, str(fitted), self.studio.drawer.calls(settings))
        self.screened(sampler)
        return sampler

    def stock(self, name: str, calls: int) -> Sampler | None:
        """That scheduler with the most steps within `calls`. None if the pipeline cannot use it so."""
        drawer = self.studio.drawer
        try:
            for steps in range(calls // self._passes, 0, -1):
                settings = self.settings.replace(scheduler=name, steps=steps)
                with self.studio.model.sampling():
                    cost = drawer.calls(settings)
                if cost <= calls:  # Some schedulers visit a step twice.
                    own = f" ({drawer.stock(settings).kind})" if name == "own" else ""
                    sampler = _sampler(settings, f"{name}{own}, {steps} step{'s' * (steps > 1)}", cost)
                    self.screened(sampler)
                    return sampler
        except PosthocError as error:
            self.unusable[name] = str(error)
        return None

    def best_stock(self, calls: int) -> Sampler | None:
        found = filter(None, (self.stock(name, calls) for name in stock_names(self.studio.drawer.pipe)))
        return min(found, key=self.screened, default=None)

    def with_levels(self) -> Sampler | None:
        """The best that needs no code of ours: a stock scheduler with a searched list of levels."""
        studio, steps = self.studio, min(self.calls // self._passes, MOST_STEPS)
        kind = studio.denoiser.noise_levels.kind
        if kind not in WITH_LEVELS or not steps:
            return None
        name, tried = WITH_LEVELS[kind][0], set[Sampler]()

        def sampler_of(plan: Plan) -> Sampler:
            levels = [step.level for step in plan]
            settings = self.settings.replace(scheduler=name, steps=steps, levels=levels)
            listed = ", ".join(f"{level:.3g}" for level in levels)
            return _sampler(settings, f"{name} at {listed}", steps * self._passes)

        def score(plan: Plan) -> float:
            tried.add(sampler_of(plan))
            return self.screened(sampler_of(plan))

        # A stock scheduler takes pure noise for its first state, which is true only at a high level.
        guess = first_guess(studio.teacher(self.sizes.fitted), [False] * steps)
        highest = studio.teacher_levels[0]
        with suppress(PosthocError):
            start = min(guess, (PlannedStep(highest), *guess[1:]), key=score)
            return sampler_of(descend(score, start, highest, lambda: len(tried) < self.sizes.stock_trials))
        return None
