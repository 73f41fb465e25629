"""The sweep of a run: the search over its models, and `best/`, `sweep.json` and `report.html`."""

import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, cast

from posthoc import distributed, progress
from posthoc.config.run import RunConfig
from posthoc.config.scoring import find_features, find_metric
from posthoc.config.sweep import SweepConfig
from posthoc.config.targets import Importer
from posthoc.data.sources import Data, open_data
from posthoc.data.types import Dataset
from posthoc.ema.point import BASE
from posthoc.errors import PosthocError, warn
from posthoc.families.diffusion.fitting import can_be_fitted
from posthoc.methods.solvers import SolverConfig
from posthoc.metrics.metric import Metric
from posthoc.metrics.reference import is_statistics
from posthoc.models.open import load, open_base
from posthoc.models.run import StoredRun, placed
from posthoc.report.record import CHOICE, Column, Record, Role, RoleKind
from posthoc.report.sections import Plot, Sections
from posthoc.report.tables import with_margin
from posthoc.scoring.colours import colours_of_model
from posthoc.scoring.evaluation import reading_options
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.panel import Panel, scoring_importer
from posthoc.scoring.realism import copying_warning, score_of_real
from posthoc.scoring.scorer import Scorer, check_scorable
from posthoc.search.driver import drive
from posthoc.search.engine import Budget, Search
from posthoc.search.lengths import describe_search, row_with_error
from posthoc.search.loras.own_run import check_finetune_sweep, finetune_sweep
from posthoc.search.recording import rows_of
from posthoc.search.runs.cheaper import CheaperSamplers, costs_within
from posthoc.search.runs.evaluator import Evaluator
from posthoc.search.runs.gallery import facts_of, gallery_of
from posthoc.search.runs.sampler_space import SamplerSpace, sampler_space
from posthoc.search.runs.stopping import HeldOutLosses, screened, weights_space
from posthoc.search.runs.timetable import Timetable
from posthoc.search.runs.yardstick import GRAIN, by_both_judges, held_to, held_to_both_judges, without_grain
from posthoc.search.space import Candidate, Space, snap_times
from posthoc.search.sweep import Shortlist, Sweep, Verdict, Workplace
from posthoc.tasks.model import Model
from posthoc.tasks.settings import USUAL_CALLS
from posthoc.units import format_calls, format_seconds

DEFAULT_BUDGET, DEFAULT_CLIP_BUDGET = 8000, 3000
FEWEST_IMAGES = 16
_FEW_REAL_IMAGES = 1000
_COLOUR_CLIPS = 256
_SEARCH_SHARE = 0.65
"""Of the budget, where the rest chooses among fitted samplers."""
_ROUNDING_IN_16_BITS = 0.02


def sweep_run(
    run: StoredRun,
    out: Path | None = None,
    ref: str | None = None,
    metric: Metric | None = None,
    features: Any = None,
) -> dict[str, Any]:
    """Write the results into `out`, by default the run, and return `sweep.json`. Every rank calls this.

    `ref` is the real data, in place of the run's. `metric` and `features` stand in for the config's names.
    """
    folder = out or run.folder.path
    if metric is None and ref is None and run.config.sweep.is_by_pictures(run.chosen):
        return drive(finetune_sweep(run, features), folder).dump()
    return drive(RunSweep(run, folder, ref, metric, features), folder).dump()


def check_sweep(
    config: RunConfig, model: Model, data: Data, importer: Importer, chosen: Collection[str]
) -> None:
    """Refuse, before any training, a sweep that could not be run after it."""
    if config.sweep.is_by_pictures(chosen):
        check_finetune_sweep(config, model, data, chosen)
        find_features(config.sweep.features, importer)
        return
    sweep = config.sweep.without_old_defaults(chosen).for_a_panel()
    check_scorable(sweep, data, model.task)
    _budget_of(sweep, model)
    find_features(sweep.features, importer)
    by_loss = sweep.metric != "auto" and find_metric(sweep.metric, importer).rows == "losses"
    times = [config.train.samples // 2, config.train.samples]
    snap_times(sweep.times or (), times)
    sampler_space(Space((), {}), sweep, model, times, chosen, by_loss)


def _budget_of(config: SweepConfig, model: Model) -> Budget:
    """It refuses one that is too small."""
    usual = DEFAULT_CLIP_BUDGET if model.task.spec.frames else DEFAULT_BUDGET
    return Budget(config.budget or usual, FEWEST_IMAGES)


class RunSweep(Sweep[Candidate]):
    """Its candidates are a run's lengths, stopping points, samplers and guides."""

    def __init__(
        self,
        run: StoredRun,
        folder: Path | None = None,
        ref: str | None = None,
        metric: Metric | None = None,
        features: Any = None,
    ) -> None:
        """Check all that can be checked without sampling. `folder` is where the results will go."""
        self._began = monotonic()
        config, data = _config_and_data(run, ref)
        model = run.template.with_settings(precision=config.precision or run.template.precision)
        check_scorable(config, data, model.task)
        budget = _budget_of(config, run.template)
        guide = placed(open_base(config.guide), run.device) if config.guide else None
        scorer = Scorer(model, data, config.batch, trained_on=_training_pictures(run) if ref else None)
        panel = Panel(config, scorer, model, scoring_importer(run, config), metric, features)
        # A cost that this command names outranks the steps that were set for training.
        freed = {"sample.steps"} - run.overridden if "sweep.calls" in run.overridden else set()
        weights, chosen = weights_space(run, config), run.chosen - freed
        space = sampler_space(weights, config, model, run.snapshots.times, chosen, panel.by_loss)
        panel.check()
        offered = model.task.other_models()
        others = {role: placed(other, run.device) for role, other in offered.items()}
        compared = {
            Role(RoleKind.OTHER, role): Candidate(BASE, calls=other.calls, other=role)
            for role, other in others.items()
        }
        self.run, self.config, self.data, self.panel, self.budget = run, config, data, panel, budget
        self.space = replace(space, baselines=space.baselines | compared)
        self.guide, self.others = guide, others
        self._timetable: Timetable | None = None
        self.fits = _is_fitted(config, space, chosen)
        self._yardstick: Candidate | None = None
        """A known good setting, which the winner must keep up with in every way."""
        self.folder, self.home = folder or run.folder.path, run.folder.path
        self.name, self.judged = run.folder.path.resolve().name, config.final_images
        self.metric = Column(**panel.describe(), lower_is_better=panel.sign == 1)
        if model.precision != "fp32":  # 16-bit arithmetic differs with the size of a batch.
            self.rounding = _ROUNDING_IN_16_BITS

    def prepare(self, work: Workplace) -> None:
        self.run.keep_weights(self.config.memory)
        store = work.store(distributed.on_rank0(self.run.fingerprint))
        self.evaluator = Evaluator(self.run, self.panel, store, self.guide, self.others)
        if self.config.within:
            self._timetable = Timetable(self._began + self.config.within, self._speed(), self.run.chosen)
            self._configure(self._timetable.shared_out(self.config.replace(fit=self.fits)))
            self.fits = self.config.fit

    def _configure(self, config: SweepConfig) -> None:
        self.config = self.panel.config = config
        self.judged = config.final_images

    def _speed(self) -> float:
        """Samples a second, at the most calls."""
        usual = self.space.costed(self.run.point(), {})
        return self.evaluator.speed(self.space.at_cost(usual, self.space.most_calls) or usual)

    def cost(self) -> str:
        config = self.config
        if config.within:
            return f"The sweep takes about {format_seconds(config.within)}."
        limit = format_seconds(config.time_limit) if config.time_limit else f"{self.budget.total:,} samples"
        calls = f" of up to {format_calls(self.space.most_calls)}" if self.space.most_calls else ""
        return (
            f"The search takes up to {limit}. Then {len(self.space.baselines)} baselines and a few finalists "
            f"get {config.final_images:,} fresh samples each{calls}."
        )

    def plan(self) -> Search:
        """The search, ready to run. Held-out losses may have narrowed it."""
        config, panel, evaluator = self.config, self.panel, self.evaluator
        space, budget = self.space, self._sized_budget()
        self._screen: HeldOutLosses = {}
        if not panel.by_loss and config.screen_images > 1 and panel.scorer.held_out is not None:
            space, self._screen = screened(space, lambda some: evaluator.screen(some, config.screen_images))
        self._budget = budget
        if self.fits:
            space = space.costing(max(space.most_calls or 0, USUAL_CALLS))
            budget = replace(budget, total=max(int(_SEARCH_SHARE * budget.total), 2 * budget.least))
        self._hold_to(space, list(space.baselines.values())[:1], in_search=True)
        fresh = None if panel.by_loss else evaluator.measure_afresh
        return Search(space.with_known_good(), evaluator.measure, budget, fresh=fresh)

    def search(self) -> Shortlist[Candidate]:
        self._search = self.plan()
        shortlist = self._search.run()
        if self.fits:
            shortlist = self._with_cheaper_samplers(shortlist)
        else:
            self._hold_to(self.space, self.space.baselines.values())
        if self._timetable:
            self._spend_the_rest(self._timetable, set(shortlist.roles.values()))
        described = self.panel.describe_figures()
        self.figures = {name: Column.model_validate(about) for name, about in described.items()}
        return shortlist

    def _spend_the_rest(self, timetable: Timetable, finalists: Collection[Candidate]) -> None:
        most = self.space.most_calls
        shares = [(one.calls or most) / most if most else 1.0 for one in finalists]
        # The guards' limits were set by the baselines, and a fit by its teacher and a known good setting.
        scored = len(self.space.baselines) + 2 * self.fits if self.panel.guards else 0
        self._configure(timetable.for_finalists(self.config, shares, scored))
        # A limit from fewer samples than the finalists get is luck, which may fail the baselines themselves.
        self._set_limits(self.space.baselines.values())

    def _with_cheaper_samplers(self, found: Shortlist[Candidate]) -> Shortlist[Candidate]:
        """The search's best setting teaches a sampler at each cost, unless a baseline proves better."""
        searched, limit = cast(SamplerSpace, self._search.space), self.space.most_calls or USUAL_CALLS
        self._hold_to(searched, self.space.baselines.values())
        choice = found.roles[CHOICE]
        rivals = list(dict.fromkeys([choice, self._yardstick or choice, *self._own_baselines()]))
        outcomes = dict(zip(rivals, self.judge(rivals), strict=True))
        best = min(rivals, key=lambda one: by_both_judges(without_grain(outcomes[one]), self.panel.sign).rank)

        within = searched.costing(limit)
        self._hold_to(within, self.space.baselines.values(), in_search=True)
        size = self._budget.size(2 * min(found.rounds))
        cheaper = CheaperSamplers(self.evaluator, within, self._budget.total - found.spent, size)
        chosen = cheaper.best_at_each(best, costs_within(limit), GRAIN in outcomes[best].failed)
        self._hold_to(within, self.space.baselines.values())

        roles = dict(found.roles)
        if (choice.calls or 0) > limit:
            roles[CHOICE] = chosen.pop(limit, best)
            roles[Role(RoleKind.OTHER, f"best at {format_calls(best.calls)}")] = best
        roles |= {
            Role(RoleKind.FINALIST, f"best at {format_calls(calls)}"): one for calls, one in chosen.items()
        }
        if self._yardstick:
            roles[Role(RoleKind.BASELINE, next(iter(within.known_good)))] = self._yardstick
        rounds = {**found.rounds, size: {**found.rounds.get(size, {}), **cheaper.scored}}
        return replace(
            found,
            roles=roles,
            rounds={size: scored for size, scored in rounds.items() if scored},
            spent=found.spent + cheaper.spent,
            budget=self._budget.total,
            barred=found.barred | {one for one in roles.values() if (one.calls or 0) > limit},
        )

    def _hold_to(self, space: SamplerSpace, baselines: Iterable[Candidate], in_search: bool = False) -> None:
        """Set the guards' limits by these baselines, and the yardstick: the first known good setting.

        The search is held to its agreement by a limit. The finalists are compared with it in `judge`.
        """
        self._yardstick = next(iter(space.known_candidates().values()), None) if self.fits else None
        if in_search and self._yardstick:
            baselines = [*baselines, self._yardstick]
        self._set_limits(baselines)

    def _set_limits(self, baselines: Iterable[Candidate]) -> None:
        own = [one for one in baselines if one.point != BASE]
        if self.panel.guards:
            self.panel.set_limits(progress.each(self.evaluator.final(own), "baselines", len(own)))

    def judge(self, candidates: Sequence[Candidate]) -> Iterator[Outcome]:
        outcomes = self.evaluator.final(candidates)
        if self._yardstick is None:
            return outcomes
        (yardstick,) = self.evaluator.final([self._yardstick])
        sign = self.panel.sign
        baselines = [yardstick, *self.evaluator.final(self._own_baselines())]
        best = min(baselines, key=lambda outcome: by_both_judges(outcome, sign).rank)
        return (held_to_both_judges(best, held_to(yardstick, outcome, sign), sign) for outcome in outcomes)

    def _own_baselines(self) -> list[Candidate]:
        """The run's plain weights and tracked averages, where they may win."""
        return [one for one in self.space.baselines.values() if one.point != BASE and self.space.admits(one)]

    def write(self, winner: Candidate, path: Path) -> None:
        (outcome,) = self.judge([winner])
        model, score = self.evaluator.model(winner), self.panel.sign * outcome.value
        scores = {"metric": self.metric.title, "score": score, "scored_on": self.judged}
        model = replace(model, origin=model.origin | scores | {"groups": dict(winner.point.groups)})
        distributed.on_rank0(lambda: model.save(path))

    def rescore(self, winner: Candidate, path: Path) -> Outcome:
        return self.evaluator.final_of(load(path, device=str(self.run.device)))

    def row(self, candidate: Candidate) -> dict[str, Any]:
        row = row_with_error(self.run.snapshots, candidate)
        if "fitted" in row["settings"]:  # Its thousands of numbers are kept only for the curve.
            row["settings"]["fitted"] = str(candidate.settings["fitted"])
        return row

    def _sized_budget(self) -> Budget:
        """In whole rounds of the classes or the held-out items, and within the time limit."""
        config, panel = self.config, self.panel
        unit = len(panel.scorer.held_out or ()) if panel.by_loss else len(panel.model.task.spec.classes)
        budget = replace(self.budget, unit=unit or 1)
        limit = config.time_limit
        if limit is None:
            return budget
        speed, began = self._speed(), monotonic()
        affordable = max(int(limit * speed), 2 * FEWEST_IMAGES)
        share = _SEARCH_SHARE if self.fits else 1
        return replace(
            budget,
            total=min(affordable, config.budget or affordable),
            expired=lambda: distributed.gather_objects(monotonic() - began > limit * share)[0],
        )

    def describe(self, verdict: Verdict[Candidate], record: Record) -> None:
        model = self.panel.model
        describe_search(self._search, verdict.winner, record)
        outcomes = verdict.outcomes
        record.warning = copying_warning(self.panel, outcomes[verdict.winner], [*outcomes.values()])
        if real := score_of_real(self.panel):
            count, score = real
            record.metric.of_real = score.value
            record.notes.append(
                f"{count:,} other real pictures score {with_margin(score.value, score.margin)}."
            )
        record.notes += self._cautions()
        record.facts |= facts_of(self.run, self.data)
        record.terms = dict(model.task.meanings())
        record.screen = list(rows_of(self, self._screen, None, sign=1).values())
        record.command = shlex.join(
            ["posthoc", "sample", str(self.folder), "--seeds", "0-63", "--out", "samples"]
        )
        record.details.update(
            meanings=record.terms,
            most_calls=self.space.most_calls,
            run=os.path.relpath(self.run.folder.path.resolve(), self.folder.resolve()),
            sample=model.settings.model_dump(mode="json") | {"precision": model.precision},
            guide_model=self.config.guide,
        )
        curve = {str(one.calls): one.record()["settings"] for one in verdict.curve}
        if fitted := {calls: settings["fitted"] for calls, settings in curve.items() if "fitted" in settings}:
            record.details["fitted"] = fitted
        if colours := self._colours(self.evaluator.model(verdict.winner)):
            record.colour_similarity = colours

    def sections(self, verdict: Verdict[Candidate], record: Record) -> Sections:
        return Sections(
            gallery_of(self.config, self.evaluator, self._search.space, verdict), plots=[self._training_plots]
        )

    def _training_plots(self) -> Iterator[Plot]:
        from posthoc.report.plots import training_plots  # matplotlib takes half a second to import

        return training_plots(self.run.folder.read_metrics())

    def _colours(self, winner: Model) -> dict[str, Any] | None:
        """For a model of clips, its colour similarity."""
        count = min(self.config.final_images, _COLOUR_CLIPS)
        try:
            return colours_of_model(winner, self.panel.scorer, count, _COLOUR_CLIPS)
        except PosthocError as error:  # Such as an overflow in longer clips, which must not cost the search.
            warn(f"the report lacks colour similarity: {error}")
            return None

    def _cautions(self) -> list[str]:
        panel = self.panel
        if not panel.by_loss:
            return panel.cautions()
        notes = [
            f"Fresh samples are new noise on the same {len(panel.scorer.held_out or ())} held-out items."
        ]
        if self.data and len(self.data.reference) < _FEW_REAL_IMAGES:
            notes.append(
                "Candidates are ranked by held-out loss at fixed noise, which cannot see the sampler. "
                "`--metric mmd` scores samples, and searches the sampler and the guidance too."
            )
        return notes


def _is_fitted(config: SweepConfig, space: SamplerSpace, chosen: Collection[str]) -> bool:
    """Whether the sweep ends with fitted samplers. They would overrule a sampler that the user chose."""
    if not (config.fit and space.steps and can_be_fitted(space.model)):
        return False
    named = {key.split(".")[1] for key in chosen if key.startswith("sample.")} | config.options.keys()
    return not named & {*SolverConfig.model_fields, "guidance_interval", "fitted"}


def _training_pictures(run: StoredRun) -> Dataset | None:
    """For the copy check, where the reference is other data. The run's own may no longer be there."""
    try:
        return run.data().reference
    except PosthocError:
        return None


def _config_and_data(run: StoredRun, ref: str | None) -> tuple[SweepConfig, Data | None]:
    """The sweep's section and its data, which statistics alone can stand in for."""
    config, source = run.config.sweep.without_old_defaults(run.chosen).for_a_panel(), run.config.data
    if ref and is_statistics(ref):
        config, ref = config.replace(reference=ref), None
    if ref:
        spec = run.template.task.spec
        if source.source and source.source.path and "data.source.path" not in run.overridden:
            raise PosthocError(f"the pictures in {ref} need their own sources. Add data.source.path=FOLDER.")
        size = reading_options(run.template.task, spec)
        # Items of other data were not held out of training.
        other = source.replace(path=ref, sets={}, target=None, params={}, holdout=0, subset=None)
        return config, open_data(other.replace(**size) if spec.kind == "pixels" else other, adjustable=False)
    if source.path or source.sets or source.target:
        data = run.data()
        own = not any(key.startswith("data.") for key in run.overridden)
        if own and run.record and run.record["data_fingerprint"] != data.fingerprint():
            warn(f"the data has changed since {run.folder.path} was trained. It is scored as it is now.")
        return config, data
    if not config.reference:
        raise PosthocError(
            f"{run.folder.path} does not say what it was trained on. Give --ref IMAGES or STATS."
        )
    return config, None
