"""`posthoc sweep PIPELINE`, as a kind of sweep for the driver."""

import gc
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from markupsafe import Markup
from torch import Tensor

from posthoc import distributed, invocation, progress
from posthoc.data.prompts import read_prompts
from posthoc.errors import PosthocError
from posthoc.families.pipelines.denoiser import PipelineDenoiser
from posthoc.families.pipelines.settings import DrawSettings
from posthoc.families.pipelines.task import PipelineTask
from posthoc.methods.pixels import NotFinite
from posthoc.metrics.features.table import names_code
from posthoc.models.open import load
from posthoc.report.record import CHOICE, Record, Role, RoleKind
from posthoc.report.sections import Gallery, Sections
from posthoc.scoring.outcome import Outcome
from posthoc.search.driver import drive
from posthoc.search.finished.budget import USUAL_MINUTES, Costs, affordable, seconds_of
from posthoc.search.finished.own_model import ModelSweep, is_own_model
from posthoc.search.finished.prompts import BUILT_IN, Prompts
from posthoc.search.finished.request import Name, PipelineRequest, likeness_for
from posthoc.search.finished.stock_recipe import in_words, recipe_of
from posthoc.search.finished.strategy import Strategy, stock_names
from posthoc.search.finished.studio import Sampler, Studio
from posthoc.search.sweep import Shortlist, Sweep, Verdict, Workplace
from posthoc.tasks.model import Model
from posthoc.units import format_calls, format_seconds, parse_count

USUAL_STEPS = 8
_SHOWN, _TIMED = 8, 16
_NO_SAMPLER = {"fitted": None, "wiring": None, "levels": None, "scheduler": None, "steps": None}
_LEVELS = Role(RoleKind.BASELINE, "stock scheduler, searched levels")
_TERMS = {
    "teacher": "The pipeline itself at many calls. Its pictures are what a cheaper sampler should give.",
    "fitted": "A sampler whose weights were fitted to this model. The numbers are its steps' noise levels.",
    "own": "The scheduler that the pipeline comes with.",
}


class PipelineSweep(Sweep[Sampler]):
    rounding = 1e-2
    """In 16 bits a picture depends slightly on its batch, which a resumed sweep may change."""

    def __init__(self, request: PipelineRequest) -> None:
        self.request, self.name = request, Path(request.pipeline).name
        named = [request.pipeline, request.ref, request.prompts]
        self.inputs = [
            Path(name) for name in named if isinstance(name, str | os.PathLike) and Path(name).exists()
        ]

    def _prompts(self, takes_prompts: bool, given: Sequence[str] | None) -> Prompts:
        if given and not takes_prompts:
            raise PosthocError(f"{self.request.pipeline} takes no text. Leave out --prompts.")
        return Prompts.split(given or BUILT_IN) if takes_prompts else Prompts()

    def _open(self) -> tuple[Model, int | None]:
        """The model without a sampler, and the teacher's steps if the user gave them."""
        request, given = self.request, self.request.prompts
        texts = read_prompts(given) if isinstance(given, str | os.PathLike) else given
        if fixed := request.settings.keys() & _NO_SAMPLER.keys() - {"steps"}:
            raise PosthocError(f"the sweep chooses the sampler, so {min(fixed)} cannot be set.")
        model = load(request.pipeline, device=request.device)
        if not isinstance(model.task, PipelineTask):
            raise PosthocError(f"{request.pipeline} is not a diffusers pipeline.")
        model = model.with_settings(**_NO_SAMPLER | request.settings)
        settings = cast(DrawSettings, model.settings)
        self.prompts = self._prompts(model.task.takes_prompts, texts)
        return model.with_settings(steps=None, prompts=self.prompts.confirming), settings.steps

    def prepare(self, work: Workplace) -> None:
        model, teacher_steps = self._open()
        task, self.settings = cast(PipelineTask, model.task), cast(DrawSettings, model.settings)
        task.fit_to(self.settings)
        with model.sampling():
            denoiser = PipelineDenoiser(task.drawer, self.settings, model.usual_batch)
            levels = denoiser.teacher_levels(teacher_steps)
            picture = denoiser.decode(denoiser.noise([0]))
        self.calls = self._calls(denoiser, len(levels) - 1)
        likeness = likeness_for(self.request, model, picture)
        self.metric, self.figures = likeness.columns()
        identity = [task.opened.identity, self.settings.model_dump(), vars(self.prompts), levels]
        identity += [model.precision, task.device.type, likeness.extractor.record, model.blueprint["model"]]
        features = self.request.features
        store = work.store(identity, is_known=isinstance(features, str) and not names_code(features))
        self.studio = Studio(model, denoiser, levels, likeness, self.prompts, store)
        self._plan()

    def _calls(self, denoiser: PipelineDenoiser, teacher_steps: int) -> int:
        wiring = denoiser.wiring
        calls = self.request.calls or min(USUAL_STEPS, max(1, teacher_steps // 2)) * wiring.passes
        if wiring.guidance == "fixed" and calls < wiring.passes:
            raise PosthocError(f"--calls is {calls}, but one step of this pipeline costs {wiring.passes}.")
        if calls >= teacher_steps * wiring.passes:
            raise PosthocError(
                f"--calls is {calls}, and the teacher that the sampler is fitted to takes "
                f"{teacher_steps * wiring.passes}. Ask for fewer calls, or for a longer teacher: steps=N."
            )
        return calls

    def _seconds(self, _: range) -> Tensor:
        """Of one network call, and of decoding and judging one picture."""
        studio, device = self.studio, self.studio.model.task.device
        count = min(studio.denoiser.batch, _TIMED) if device.type == "cpu" else studio.denoiser.batch
        x = studio.denoiser.noise(range(count))

        def call() -> object:
            return studio.predict(x, 1.0, True)[0].cpu()

        def look() -> object:
            return studio.likeness.features(studio.decode(x, studio.searching))

        # The first time chooses kernels and encodes the prompts.
        call()
        look()
        seconds = [seconds_of(call, device) / studio.denoiser.wiring.passes, seconds_of(look, device)]
        return x.new_tensor([seconds]).cpu().clamp(min=1e-6) / count

    def _plan(self) -> None:
        request, studio = self.request, self.studio
        # The timing is stored, so that a sweep that resumes has the same sizes.
        self.seconds_a_call, looking = studio.store.rows(["seconds"], 1, self._seconds)[0].tolist()
        stock = len(stock_names(studio.drawer.pipe))
        self.costs = Costs(self.calls, studio.teacher_calls, looking / self.seconds_a_call, stock)
        if request.budget:  # It counts calls alone, which are the same on any machine.
            self.allowed = request.budget * self.calls
            self.sizes = affordable(self.allowed, replace(self.costs, looking=0))
        else:
            self.allowed = round(60 * (request.minutes or USUAL_MINUTES) / self.seconds_a_call)
            self.sizes = affordable(self.allowed, self.costs)
        self.judged = self.sizes.judged

    def cost(self) -> str:
        seconds = format_seconds(self.sizes.cost(self.costs) * self.seconds_a_call)
        return (
            f"Fitting a sampler of {format_calls(self.calls)} to a teacher of {self.studio.teacher_calls} on "
            f"{self.sizes.fitted} noises, and judging it on {self.judged} others: about {seconds}."
        )

    def search(self) -> Shortlist[Sampler]:
        studio, calls = self.studio, self.calls
        strategy = Strategy(studio, self.sizes, calls, self.settings)
        with progress.bar("network calls") as studio.bar:
            roles = {
                CHOICE: strategy.fitted(),
                _LEVELS: strategy.with_levels(),
                Role(RoleKind.SHIPPED, "best stock scheduler"): strategy.best_stock(calls),
                Role(RoleKind.SHIPPED, "own scheduler"): strategy.stock("own", calls),
                Role(RoleKind.OTHER, "best stock scheduler, twice the calls"): strategy.best_stock(2 * calls),
                Role(RoleKind.OTHER, "own scheduler, twice the calls"): strategy.stock("own", 2 * calls),
            }
        return Shortlist(
            {role: sampler for role, sampler in roles.items() if sampler},
            {self.sizes.screened: strategy.screen},
            spent=round(self.sizes.cost(replace(self.costs, looking=0)) / calls),
            budget=self.allowed // calls,
            notes=[f"The scheduler {name} was left out: {why}" for name, why in strategy.unusable.items()],
            keeps_choice=True,
        )

    def _outcome(self, rows: Tensor) -> Outcome:
        features = self.studio.teachers_pictures(self.studio.confirming, self.sizes.judged)[1]
        return self.studio.likeness.outcome(rows, features)

    def judge(self, candidates: Sequence[Sampler]) -> Iterable[Outcome]:
        count = self.sizes.judged
        return (
            self._outcome(self.studio.rows(one, self.studio.confirming, count, count)) for one in candidates
        )

    def write(self, winner: Sampler, path: Path) -> None:
        studio, count = self.studio, self.sizes.judged
        (outcome,) = self.judge([winner])
        origin = {"metric": self.metric.title, "score": outcome.value, "scored_on": count}
        blueprint = studio.model.blueprint | {"data": studio.model.task.spec.model_dump(mode="json")}
        replace(studio.with_sampler(winner), origin=origin, blueprint=blueprint).save(path)

    def rescore(self, winner: Sampler, path: Path) -> Outcome:
        studio, count = self.studio, self.sizes.judged
        device = studio.drawer.device
        studio.drawer.to("cpu")  # The device may not hold the pipeline twice.
        try:
            pictures = studio.draw(load(path, device=str(device)), studio.confirming, range(count))
        finally:
            gc.collect()
            studio.drawer.to(device)
        teachers = studio.teachers_pictures(studio.confirming, count)[0]
        return self._outcome(studio.likeness.rows(pictures, teachers))

    def _without_our_code(self, verdict: Verdict[Sampler]) -> dict[str, Any] | None:
        """The best finalist that diffusers and ComfyUI run as they are."""
        stock = verdict.of_kind(RoleKind.BASELINE, RoleKind.SHIPPED).values()
        best = min(stock, key=lambda one: verdict.outcomes[one].value, default=None)
        return recipe_of(self.studio.drawer, best) if best else None

    def describe(self, verdict: Verdict[Sampler], record: Record) -> None:
        studio, prompts = self.studio, self.prompts
        record.terms |= _TERMS
        record.facts["Model"] = f"{self.request.pipeline}, a {type(studio.drawer.pipe).__name__}"
        record.facts["Data"] = self.request.ref or "none: the teacher's pictures are the reference"
        record.facts["Teacher"] = format_calls(studio.teacher_calls)
        record.details["teacher"] = {"calls": studio.teacher_calls, "levels": list(studio.teacher_levels)}
        record.details["prompts"] = {name: list(texts) for name, texts in vars(prompts).items()}
        record.details["without_our_code"] = plain = self._without_our_code(verdict)
        record.notes += self._on_twice_the_calls(verdict)
        if studio.likeness.real:
            features = studio.teachers_pictures(studio.confirming, self.sizes.judged)[1]
            record.details["teacher"]["score"] = score = studio.likeness.against_real(features).value
            record.notes.append(f"The teacher itself scores {score:.4g} on the same seeds.")
        if plain:
            record.notes.append(f"The best with no code of ours is {in_words(plain)}.")
        if prompts.fitting and not prompts.are_apart:
            record.notes.append("There is one prompt, so the winner is confirmed only on new seeds of that.")
        if weakness := studio.likeness.extractor.weakness:
            record.notes.append(weakness)

    def _on_twice_the_calls(self, verdict: Verdict[Sampler]) -> list[str]:
        dearer = verdict.of_kind(RoleKind.OTHER).values()
        rival = min(dearer, key=lambda one: verdict.outcomes[one].value, default=None)
        if rival is None:
            return []
        ours, theirs = (verdict.outcomes[one].score for one in (verdict.winner, rival))
        standing = "ahead of" if ours.beats(theirs) else "behind" if theirs.beats(ours) else "level with"
        return [
            f"At {format_calls(verdict.winner.calls)} the winner is {standing} the best stock scheduler at "
            f"{rival.calls} ({rival})."
        ]

    def sections(self, verdict: Verdict[Sampler], record: Record) -> Sections:
        studio, shown = self.studio, range(min(_SHOWN, self.sizes.judged))
        teachers = studio.teachers_pictures(studio.confirming, self.sizes.judged)[0]
        rows = {f"teacher, {format_calls(studio.teacher_calls)}": teachers[: len(shown)]}
        for sampler in dict.fromkeys([verdict.winner, *verdict.roles.values()]):
            with suppress(NotFinite):
                pictures = studio.draw(studio.with_sampler(sampler), studio.confirming, shown)
                rows[f"{sampler}; {format_calls(sampler.calls)}"] = pictures
        gallery = Gallery(
            {"The same seeds by each sampler": rows}, studio.confirming.prompts(shown) or [], studio.model.fps
        )
        html = {}
        if plain := record.details["without_our_code"]:
            page = Markup("<p>Use {}.</p><pre>{}</pre>")
            html["With no code of ours"] = page.format(in_words(plain), plain["python"])
        return Sections(gallery, html=html)


@invocation.noted
def sweep_pipeline(
    pipeline: Name,
    out: Name,
    *,
    calls: int | None = None,
    prompts: Name | Sequence[str] | None = None,
    ref: Name | None = None,
    minutes: float | None = None,
    budget: int | str | None = None,
    features: Any = "auto",
    feature_size: int | None = None,
    device: str = "auto",
    show: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Fit a sampler of `calls` network calls to a diffusers pipeline, and compare it with the stock ones.

    `pipeline` is a folder, a name on the Hub or a single file. `prompts` is a file or a list, and `ref` real
    pictures to score against. The sweep sizes itself to `minutes`, or to a `budget` of pictures. `settings`
    are those of sampling, such as `guidance` and `height`; `steps` is the teacher's.
    One of posthoc's own model folders, or a pickle of EDM or EDM2, may take the pipeline's place.
    Writes best/, sweep.json and report.html into `out`, and returns the content of sweep.json.
    """
    if distributed.world_size() > 1:
        raise PosthocError("a finished model is swept by one process. Start it without torchrun.")
    if minutes is not None and budget is not None:
        raise PosthocError("give --minutes or --budget, not both.")
    pictures = None if budget is None else parse_count(budget)
    for flag, value in (("calls", calls), ("minutes", minutes), ("budget", pictures)):
        if value is not None and not 0 < value < math.inf:
            raise PosthocError(f"--{flag} is {value}, but it should be a number above 0.")
    real = None if ref is None else os.fspath(ref)
    request = PipelineRequest(
        os.fspath(pipeline), calls, prompts, real, minutes, pictures, features, feature_size, device, settings
    )
    with progress.shown(show):
        kind = ModelSweep if is_own_model(request.pipeline) else PipelineSweep
        return drive(kind(request), Path(out)).dump()
