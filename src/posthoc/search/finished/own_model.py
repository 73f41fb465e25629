"""`posthoc sweep MODEL`, for one of our denoising models or a pickle: a fitted sampler, with no data."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.families.diffusion.fitting import SamplerFitting, can_be_fitted
from posthoc.methods.fitting.stored import MOST_STEPS
from posthoc.methods.pixels import NotFinite
from posthoc.models.open import load
from posthoc.report.record import CHOICE, Record, Role, RoleKind
from posthoc.report.sections import Gallery, Sections
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.scorer import SEARCH_SEEDS
from posthoc.search.finished.budget import USUAL_MINUTES, Costs, affordable, seconds_of
from posthoc.search.finished.request import PipelineRequest, likeness_for
from posthoc.search.finished.studio import Sampler
from posthoc.search.sweep import Shortlist, Sweep, Verdict, Workplace
from posthoc.storage.hashing import digest
from posthoc.storage.text import config_in
from posthoc.tasks.model import Model
from posthoc.tasks.model_folder import is_model_folder
from posthoc.tasks.settings import USUAL_CALLS, Range
from posthoc.training.folder import RunFolder
from posthoc.units import format_calls, format_seconds

USUAL_FITTED_CALLS = 8
_SOLVERS_TRIED = 8
_SCREENING_SEEDS = 2 * SEARCH_SEEDS
_SHOWN, _TIMED = 10, 8
_FEW_STEP_LEVELS = {"sigma_max": 20.0, "sigma_min": 0.04}
"""A range of noise levels that suits 16 calls better than the whole does."""
_TERMS = {
    "teacher": "The model with its own sampler. Its pictures are what a cheaper sampler should give.",
}


def is_own_model(name: str) -> bool:
    """A pickle, or a model folder or a sweep's winner that is not a diffusers pipeline."""
    path = Path(name).expanduser()
    if path.suffix == ".pkl":
        return not path.is_dir()
    folder = RunFolder(path).best if is_model_folder(RunFolder(path).best) else path
    return is_model_folder(folder) and config_in(folder).get("task") != "pipeline"


def _sampler(model: Model, label: str) -> Sampler:
    settings: Any = model.settings
    return Sampler(digest(settings.model_dump_json()), settings, label, model.calls)


class ModelSweep(Sweep[Sampler]):
    rounding = 1e-2
    """In 16 bits a picture depends slightly on its batch."""

    def __init__(self, request: PipelineRequest) -> None:
        self.request, self.name = request, Path(request.pipeline).name
        named = (request.pipeline, request.ref, request.settings.get("guide"))
        self.inputs = [Path(name) for name in named if name and Path(name).exists()]

    def _open_teacher(self) -> Model:
        """The model with the sampler that it comes with, and the user's changes to that."""
        name, settings = self.request.pipeline, dict(self.request.settings)
        if self.request.prompts:
            raise PosthocError(f"{name} takes no text. Leave out --prompts.")
        guide = settings.pop("guide", None)
        model = load(name, guide=guide, device=self.request.device)
        if not can_be_fitted(model):
            raise PosthocError(
                f"{name} has no sampler to fit: that takes one denoising model whose steps can be chosen. "
                "Sweep its run to choose the weights, or sweep a fine-tune's export by --to diffusers."
            )
        if model.task.source_shape or model.task.spec.label_dim:
            raise PosthocError(f"{name} draws from pictures or labels that only its data has. Sweep its run.")
        teacher = model.with_settings(**settings | {"fitted": None, "churn": 0})
        if guide and dict(teacher.settings)["guidance"] == 1:
            raise PosthocError("a guide does nothing at weight 1. Add guidance=2, for instance.")
        return teacher

    def prepare(self, work: Workplace) -> None:
        request, teacher = self.request, self._open_teacher()
        self.calls = request.calls or min(USUAL_FITTED_CALLS, max(1, teacher.calls // 2))
        if self.calls >= teacher.calls or self.calls > MOST_STEPS:
            raise PosthocError(
                f"--calls is {self.calls}, and the model's own sampler, which is the teacher, takes "
                f"{teacher.calls}. Ask for fewer calls, and at most {MOST_STEPS}, or for more steps: steps=N."
            )
        self.teacher = teacher
        self.likeness = likeness_for(request, teacher, teacher.sample([0], steps=1))
        self.metric, self.figures = self.likeness.columns()
        is_known = isinstance(request.features, str) and ":" not in request.features
        identity = [teacher.fingerprint(), teacher.blueprint, self.likeness.extractor.record]
        self.store = work.store([*identity, teacher.task.device.type], is_known)
        self._features: dict[range, Tensor] = {}

        # The timing is stored, so that a sweep that resumes has the same sizes.
        self.seconds_a_call, looking = self.store.rows(["seconds"], 1, self._seconds)[0].tolist()
        if request.budget:
            self.allowed, looking = request.budget * self.calls, 0
        else:
            self.allowed = round(60 * (request.minutes or USUAL_MINUTES) / self.seconds_a_call)
        self.costs = Costs(self.calls, teacher.calls, looking / self.seconds_a_call, _SOLVERS_TRIED)
        self.sizes = affordable(self.allowed, self.costs)
        self.judged = self.sizes.judged

    def _seconds(self, _: range) -> Tensor:
        """Of one network call, and of judging one picture."""
        device = self.teacher.task.device
        seeds = range(_TIMED if device.type == "cpu" else self.teacher.usual_batch)
        quick = self.teacher.with_settings(solver="euler", steps=2, guidance=1)
        pictures = quick.sample(seeds)
        self.likeness.features(pictures)  # The first time chooses kernels.
        drawing = seconds_of(lambda: quick.sample(seeds), device) / 2
        looking = seconds_of(lambda: self.likeness.features(pictures), device)
        return torch.tensor([[drawing, looking]]).clamp(min=1e-6) / len(seeds)

    def cost(self) -> str:
        seconds = format_seconds(self.sizes.cost(self.costs) * self.seconds_a_call)
        return (
            f"Fitting a sampler of {format_calls(self.calls)} to a teacher of {self.teacher.calls} on "
            f"{self.sizes.searched} noises, and judging it on {self.judged} others: about {seconds}."
        )

    def _taught(self, seeds: range) -> tuple[Tensor, Tensor]:
        """The teacher's pictures, and their features."""
        pictures = self.store.rows(
            ["pictures", seeds.start],
            len(seeds),
            lambda part: self.teacher.sample(seeds[part.start : part.stop]),
        )
        if seeds not in self._features:
            self._features[seeds] = self.likeness.features(pictures)
        return pictures, self._features[seeds]

    def _with(self, sampler: Sampler) -> Model:
        """The guide is kept only where it is called."""
        settings: Any = sampler.settings
        return replace(
            self.teacher, settings=settings, guide=self.teacher.guide if settings.guidance != 1 else None
        )

    def _rows(self, sampler: Sampler, seeds: range) -> Tensor:
        teachers, features = self._taught(seeds)

        def compute(part: range) -> Tensor:
            places = slice(part.start, part.stop)
            with suppress(NotFinite):
                return self.likeness.rows(self._with(sampler).sample(seeds[places]), teachers[places])
            return torch.full((len(part), 1 + features.shape[1]), torch.nan)

        return self.store.rows([seeds.start, sampler.key], len(seeds), compute)

    def _best_of(self, samplers: Sequence[Sampler]) -> Sampler:
        seeds = range(_SCREENING_SEEDS, _SCREENING_SEEDS + self.sizes.searched)
        for sampler in samplers:
            self._screened[sampler] = self.likeness.by_teacher(
                self._rows(sampler, seeds), self._taught(seeds)[1]
            )
        return min(samplers, key=lambda sampler: self._screened[sampler].value)

    def _fitted(self) -> list[Sampler]:
        teacher, seeds = self.teacher, range(SEARCH_SEEDS, SEARCH_SEEDS + self.sizes.searched)
        with teacher.sampling():
            fitting = SamplerFitting(teacher, seeds, teacher.task.condition(seeds), teacher.usual_batch)
            teachers = fitting.pictures(fitting.teacher.final)
            features = self.likeness.features(teachers)

            def unlikeness(pictures: Tensor) -> float:
                return self.likeness.for_fitting(self.likeness.rows(pictures, teachers), features)

            fits = fitting.samplers(self.calls, self.sizes.trials, unlikeness)
        unguided = teacher.with_settings(guidance=1)
        return [
            _sampler((teacher if any(fit.guided) else unguided).with_settings(fitted=fit), str(fit))
            for fit in fits
        ]

    def _solver_within(self, calls: int, **changes: Any) -> Sampler | None:
        """The teacher with these changes, and the most steps that `calls` pay for."""
        for steps in range(calls, 0, -1):
            model = self.teacher.with_settings(**changes, steps=steps)
            if model.calls <= calls:
                used = dict(model.settings)
                names = ("solver", "steps", "sigma_max", "sigma_min", *["guidance"] * (used["guidance"] != 1))
                return _sampler(model, ", ".join(f"{name} {used[name]}" for name in names))
        return None

    def _best_solver(self, calls: int) -> Sampler:
        """What a skilled user would try in place of a fit."""
        space, guidance = self.teacher.task.search_space(), dict(self.teacher.settings)["guidance"]
        scale = cast(Any, self.teacher.task).objective.sigma_scale
        narrowed = {
            name: float(f"{level * scale * (calls / USUAL_CALLS) ** cast(Range, space[name]).with_calls:.2g}")
            for name, level in _FEW_STEP_LEVELS.items()
        }
        tried = (
            self._solver_within(calls, solver=solver, guidance=weight, **levels)
            for solver, weight, levels in product(("dpm++", "euler"), {guidance, 1.0}, (narrowed, {}))
        )
        return self._best_of([sampler for sampler in tried if sampler])

    def search(self) -> Shortlist[Sampler]:
        self._screened: dict[Sampler, Outcome] = {}
        roles = {
            CHOICE: self._best_of(self._fitted()),
            Role(RoleKind.BASELINE, "best solver"): self._best_solver(self.calls),
            Role(RoleKind.SHIPPED, "own sampler"): self._solver_within(self.calls),
            Role(RoleKind.OTHER, "best solver, twice the calls"): self._best_solver(2 * self.calls),
        }
        return Shortlist(
            {role: sampler for role, sampler in roles.items() if sampler},
            {self.sizes.searched: self._screened},
            spent=round(self.sizes.cost(self.costs) / self.calls),
            budget=self.allowed // self.calls,
            keeps_choice=True,
        )

    def judge(self, candidates: Sequence[Sampler]) -> Iterable[Outcome]:
        seeds = range(self.sizes.judged)
        return (self.likeness.outcome(self._rows(one, seeds), self._taught(seeds)[1]) for one in candidates)

    def write(self, winner: Sampler, path: Path) -> None:
        (outcome,) = self.judge([winner])
        scores = {"metric": self.metric.title, "score": outcome.value, "scored_on": self.judged}
        replace(self._with(winner), origin=self.teacher.origin | scores).save(path)

    def rescore(self, winner: Sampler, path: Path) -> Outcome:
        seeds = range(self.sizes.judged)
        pictures, (teachers, features) = (
            load(path, device=self.request.device).sample(seeds),
            self._taught(seeds),
        )
        return self.likeness.outcome(self.likeness.rows(pictures, teachers), features)

    def describe(self, verdict: Verdict[Sampler], record: Record) -> None:
        record.terms |= _TERMS
        record.facts["Model"] = self.request.pipeline
        record.facts["Data"] = self.request.ref or "none: the teacher's pictures are the reference"
        record.facts["Teacher"] = format_calls(self.teacher.calls)
        record.details["teacher"] = {"calls": self.teacher.calls}
        if self.likeness.real:
            score = self.likeness.against_real(self._taught(range(self.sizes.judged))[1]).value
            record.details["teacher"]["score"] = score
            record.notes.append(f"The teacher itself scores {score:.4g} on the same seeds.")
        if weakness := self.likeness.extractor.weakness:
            record.notes.append(weakness)

    def sections(self, verdict: Verdict[Sampler], record: Record) -> Sections:
        seeds, classes = range(min(_SHOWN, self.sizes.judged)), self.teacher.task.spec.classes
        rows = {
            f"teacher, {format_calls(self.teacher.calls)}": self._taught(range(self.sizes.judged))[0][
                : len(seeds)
            ]
        }
        for sampler in dict.fromkeys([verdict.winner, *verdict.roles.values()]):
            with suppress(NotFinite):
                rows[f"{sampler}; {format_calls(sampler.calls)}"] = self._with(sampler).sample(seeds)
        captions = [classes[seed % len(classes)] for seed in seeds] if classes else []
        return Sections(Gallery({"The same seeds by each sampler": rows}, captions))
