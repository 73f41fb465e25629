"""Fitting samplers of few calls to one of our denoising models, as its own sampler draws."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from posthoc.data.types import Batch
from posthoc.families.diffusion.sampling import Predictions
from posthoc.families.diffusion.task import Diffusion
from posthoc.methods.fitting.fit import Fit, Plan, fit
from posthoc.methods.fitting.levels import search_fit
from posthoc.methods.fitting.stored import Fitted
from posthoc.methods.fitting.teacher import Teacher
from posthoc.methods.fitting.tone import band_powers, gains_toward, toned
from posthoc.methods.pixels import check_finite, from_pixels, to_pixels
from posthoc.methods.solvers import solve
from posthoc.metrics.looks import fine_detail
from posthoc.tasks.model import Model

_SHARPER = (0.6, 0.35)
"""Factors on the last level. The plan nearest to the teacher ends early, which a judge may find blurred."""
_MOST_STRETCH = 1.15
_FEWEST_SATURATED = 0.02
"""The share of pure black and white pixels below which they are highlights, and no background."""
_PLAIN_BACKGROUND = 0.1
"""The same share in real pictures, above which a change of tone would ring on the background."""
_TONES, _MOST_DETAIL = (0.5, 0.75, 1.0), 1.15
"""How far toward real pictures' tone a fit goes: the first of these that leaves at most so much detail."""


def can_be_fitted(model: Model) -> bool:
    """Whether it draws by the diffusion task's own sampling, with steps that may be chosen."""
    task = model.task
    if not isinstance(task, Diffusion) or model.then or "steps" not in task.search_space():
        return False
    kind = type(task)
    return kind.sample is Diffusion.sample and kind.generate is Diffusion.generate


class SamplerFitting:
    """The model's paths from some seeds, and samplers that follow them. Use it within `model.sampling()`."""

    def __init__(
        self, model: Model, seeds: Sequence[int], condition: Batch, batch: int, real: Tensor | None = None
    ) -> None:
        """`real` has some uint8 pictures, whose tone the samplers may take."""
        assert isinstance(model.task, Diffusion)
        task = self._task = model.task
        self.settings = _plain_settings(model)
        self._batches: list[tuple[slice, Predictions]] = []
        for start in range(0, len(seeds), batch):
            part = slice(start, start + batch)
            own = {key: value[part] for key, value in condition.items()}
            self._batches.append((part, task.predictions(own, len(seeds[part]), self.settings)))
        self.teacher = self._followed(task.noise(seeds).normal("start", *task.shape))
        self._real = real if real is not None and self._can_take_tone_of(real) else None

    def _can_take_tone_of(self, real: Tensor) -> bool:
        saturated = float(((real == 0) | (real == 255)).float().mean())
        is_comparable = not self._task.latents and real.shape[1:] == self.teacher.noise.shape[1:]
        return is_comparable and saturated < _PLAIN_BACKGROUND

    def predict(self, x: Tensor, sigma: float, guided: bool) -> tuple[Tensor, Tensor | None]:
        """For all the seeds, a batch at a time."""
        pairs = [predictions.needed(x[part], sigma, guided) for part, predictions in self._batches]
        mains, weakers = zip(*pairs, strict=True)
        return torch.cat(mains), torch.cat(weakers) if guided else None

    def _followed(self, noise: Tensor) -> Teacher:
        visited: list[tuple[float, Tensor]] = []

        def denoise(x: Tensor, sigma: float) -> Tensor:
            visited.append((sigma, x.cpu()))
            weight = self.settings.guidance_at(sigma)
            return torch.cat([one.guided(x[part], sigma, weight) for part, one in self._batches])

        final = solve(denoise, noise, self.settings)
        check_finite(final)
        # It is not clipped: what goes past black is what keeps a background clean.
        return Teacher.of(noise, visited, final.cpu())

    def pictures(self, final: Tensor) -> Tensor:
        """uint8, as a sampler with these results would deliver them."""
        factor = self._stretch(final) * self.settings.contrast
        return self._task.decode(final * factor, self.settings.vae).cpu()

    def samplers(
        self, calls: int, trials: float, judge: Callable[[Tensor], float] | None = None
    ) -> list[Fitted]:
        """A few of at most `calls` calls to choose among.

        The first is the nearest to the teacher, or the one whose pictures `judge` scores lowest.
        """
        by_results = (lambda final: judge(self.pictures(final))) if judge else None
        found = search_fit(self.predict, self.teacher, calls, self.settings.guidance != 1, trials, by_results)
        nearest = fit(self.predict, self.teacher, found[0].plan)
        plans = [_sharper(nearest.plan, factor) for factor in _SHARPER]
        # More guidance keeps to the class better, which the distance hardly shows.
        more_guided = [trial.plan for trial in found if sum(trial.fitted.guided) > sum(nearest.fitted.guided)]
        plans += [_sharper(plan, _SHARPER[0]) for plan in more_guided[:1]]
        fits = [nearest, *(fit(self.predict, self.teacher, plan, nearest) for plan in plans)]
        plain = [_stretched(one.fitted, self._stretch(one.final)) for one in fits]
        if self._real is None:
            return plain
        in_tone = [self._toned(one, self._real) for one in fits]
        if _has_grain(self.pictures(nearest.final), self._real):
            return in_tone
        return [*in_tone[:2], plain[0], *in_tone[2:]]

    def _toned(self, made: Fit, real: Tensor) -> Fitted:
        spectrum = self.teacher.spectrum
        contrast, coefficients = self.settings.contrast, spectrum.of(made.final)
        whole = gains_toward(
            self.teacher, made.final * contrast, band_powers(self.teacher, from_pixels(real))
        )
        for tone in _TONES:
            gains = whole**tone
            final = spectrum.back(coefficients * gains.to(spectrum.device)[spectrum.cells])
            if not _has_grain(to_pixels(final * contrast), real):
                break
        return toned(made.fitted, gains)

    def _stretch(self, final: Tensor) -> float:
        """The factor that gives `final` as much pure black and white as the teacher's pictures have.

        Any error of the fit would otherwise show as grain on a plain background.
        """
        if self._task.latents:
            return 1.0
        contrast = self.settings.contrast
        share = float((self.teacher.final.abs() * contrast >= 1).float().mean())
        if share < _FEWEST_SATURATED:
            return 1.0
        sizes = final.abs().flatten().cpu()
        edge = float(sizes.kthvalue(max(1, round((1 - share) * len(sizes)))).values)
        needed = 1 / max(edge * contrast, 1e-6)
        return min(max(needed, 1.0), _MOST_STRETCH)


def _has_grain(pictures: Tensor, real: Tensor) -> bool:
    return bool(fine_detail(pictures).mean() > _MOST_DETAIL * fine_detail(real).mean())


def _plain_settings(model: Model) -> Any:
    """Without an earlier fit, and without churn, so that a picture follows from its first noise."""
    return model.settings.replace(fitted=None, churn=0)


def _sharper(plan: Plan, factor: float) -> Plan:
    """With a lower last level. The level before it moves half as far."""
    moves = {len(plan) - 1: factor}
    if len(plan) > 2:  # The first level stays.
        moves[len(plan) - 2] = factor**0.5
    levels = [float(f"{step.level * moves.get(place, 1):.4g}") for place, step in enumerate(plan)]
    return tuple(step._replace(level=level) for step, level in zip(plan, levels, strict=True))


def _stretched(fitted: Fitted, factor: float) -> Fitted:
    if factor == 1:
        return fitted

    def scaled(values: Sequence[float]) -> tuple[float, ...]:
        return tuple(float(f"{value * factor:.7g}") for value in values)

    last = fitted.rows[-1]
    last = last.model_copy(
        update={"weights": tuple(map(scaled, last.weights)), "constant": scaled(last.constant)}
    )
    return fitted.model_copy(update={"rows": (*fitted.rows[:-1], last)})
