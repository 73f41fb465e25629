"""The sweep of a run: the search over its models, and `best/`, `sweep.json` and `report.html`."""

import json
import os
import shlex
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from posthoc import distributed, progress
from posthoc.config.run import RunConfig
from posthoc.config.scoring import find_features, find_metric
from posthoc.config.sweep import SweepConfig
from posthoc.config.targets import Importer
from posthoc.data.sources import Data, open_data
from posthoc.ema.point import BASE
from posthoc.errors import PosthocError, warn
from posthoc.metrics.metric import Metric
from posthoc.metrics.reference import is_statistics
from posthoc.models.open import open_base
from posthoc.models.run import StoredRun, placed
from posthoc.report.gallery import facts_of, gallery_of
from posthoc.scoring.colours import colours_of_model
from posthoc.scoring.evaluation import reading_options
from posthoc.scoring.panel import Panel, scoring_importer
from posthoc.scoring.scorer import Scorer, check_scorable
from posthoc.search import store
from posthoc.search.engine import Budget, Outcome, Search
from posthoc.search.record import Record, Recorder
from posthoc.search.results import check_results_folder, write_results
from posthoc.search.runs.sampler_space import SamplerSpace, sampler_space
from posthoc.search.runs.stopping import Screen, screened, weights_space
from posthoc.search.runs.trials import Trials
from posthoc.search.space import Candidate, Space, snap_times
from posthoc.search.verdict import Verdict, decide
from posthoc.storage.lock import sole_writer
from posthoc.tasks.model import Model

DEFAULT_BUDGET, DEFAULT_CLIP_BUDGET = 8000, 3000
FEWEST_IMAGES = 16
_FEW_REAL_IMAGES = 1000
_COLOUR_CLIPS = 256


def sweep_run(
    run: StoredRun,
    out: Path | None = None,
    ref: str | None = None,
    metric: Metric | None = None,
    features: Any = None,
) -> Record:
    """Write the results into `out`, by default the run, and return `sweep.json`. Every rank calls this.

    `ref` is the real data, in place of the run's. `metric` and `features` stand in for the config's names.
    """
    folder, began = out or run.folder.path, monotonic()
    _check_out(run, folder)
    # A run that cannot be written to cannot change under the sweep either.
    home = run.folder.path if os.access(run.folder.path, os.W_OK) else folder
    with ExitStack() as stack:
        sweep = RunSweep.prepare(run, ref, metric, features)
        for path in dict.fromkeys([home.resolve(), folder.resolve()]):
            distributed.on_rank0(partial(stack.enter_context, sole_writer(path)))
        trials = sweep.trials(home / store.FOLDER)
        search, screen = sweep.search(trials)
        verdict = sweep.verdict(search, trials)
        record = sweep.record(search, screen, verdict, folder)
        gallery = gallery_of(trials, search.space, verdict)
        winner, metrics = _with_scores(trials.model(verdict.winner), record), run.folder.read_metrics()
        record |= sweep.colours(winner)
        record["seconds"] = round(monotonic() - began, 1)

        distributed.on_rank0(
            lambda: write_results(folder / "best", winner.save, record, run.folder.path, gallery, metrics)
        )
    return record


def check_sweep(
    config: RunConfig, model: Model, data: Data, importer: Importer, chosen: Collection[str]
) -> None:
    """Refuse, before any training, a sweep that could not be run after it."""
    sweep = config.sweep.without_old_defaults(chosen)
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


def _check_out(run: StoredRun, out: Path) -> None:
    own = (run.folder.snapshots, run.folder.checkpoints, run.folder.frozen, run.folder.best)
    if any(out.resolve().is_relative_to(path.resolve()) for path in own):
        raise PosthocError(f"{out} lies inside a part of the run. Choose another --out.")
    check_results_folder(out, run.folder.path)


def _with_scores(model: Model, record: Record) -> Model:
    row = record["winner"]
    scores = {"metric": record["metric"]["title"], "score": row["score"], "scored_on": row["samples"]}
    return replace(model, origin=model.origin | scores | {"groups": row["groups"]})


@dataclass
class RunSweep:
    """The steps of `sweep_run`."""

    run: StoredRun
    config: SweepConfig
    data: Data | None
    """None where `config.reference` stands in for it."""
    panel: Panel
    space: SamplerSpace
    budget: Budget
    guide: Model | None
    others: dict[str, Model]

    @classmethod
    def prepare(
        cls, run: StoredRun, ref: str | None = None, metric: Metric | None = None, features: Any = None
    ) -> "RunSweep":
        """Check all that can be checked without sampling."""
        config, data = _config_and_data(run, ref)
        model = run.template.with_settings(precision=config.precision or run.template.precision)
        check_scorable(config, data, model.task)
        budget = _budget_of(config, run.template)
        guide = placed(open_base(config.guide), run.device) if config.guide else None
        scorer = Scorer(model, data, config.batch)
        panel = Panel(config, scorer, model, scoring_importer(run, config), metric, features)
        # A cost that this command names outranks the steps that were set for training.
        freed = {"sample.steps"} - run.overridden if "sweep.calls" in run.overridden else set()
        weights, chosen = weights_space(run, config), run.chosen - freed
        space = sampler_space(weights, config, model, run.snapshots.times, chosen, panel.by_loss)
        panel.check()
        offered = model.task.other_models()
        others = {role: placed(other, run.device) for role, other in offered.items()}
        compared = {role: Candidate(BASE, calls=other.calls, other=role) for role, other in others.items()}
        space = replace(space, baselines=space.baselines | compared)
        return cls(run, config, data, panel, space, budget, guide, others)

    def trials(self, cache: Path | None) -> Trials:
        self.run.keep_weights(self.config.memory)
        identity = distributed.on_rank0(self.run.fingerprint)
        return Trials(self.run, self.panel, store.RowStore(cache, identity), self.guide, self.others)

    def search(self, trials: Trials) -> tuple[Search, Screen]:
        """The search, ready to run, and the held-out losses that narrowed it."""
        config, space, panel = self.config, self.space, self.panel
        screen: Screen = {}
        if not panel.by_loss and config.screen_images > 1 and panel.scorer.held_out is not None:
            space, screen = screened(space, lambda some: trials.screen(some, config.screen_images))  # type: ignore[assignment]
        # On the search's few samples, a limit as tight as the final one would only add noise.
        self._set_limits(trials, list(space.baselines.values())[:1])
        return Search(space, trials.measure, self._fitted_budget(trials)), screen

    def verdict(self, search: Search, trials: Trials) -> Verdict:
        def judge(finalists: Any) -> list[Outcome]:
            return list(progress.each(trials.final(finalists), "finalists", len(finalists)))

        finalists = search.run()
        self._set_limits(trials, search.space.baselines.values())
        return decide(search.space, finalists, judge)

    def _set_limits(self, trials: Trials, baselines: Iterable[Candidate]) -> None:
        if self.panel.guards:
            own = [one for one in baselines if one.point != BASE]
            self.panel.set_limits(progress.each(trials.final(own), "baselines", len(own)))

    def _fitted_budget(self, trials: Trials) -> Budget:
        """In whole rounds of the classes or the held-out items, and within the time limit."""
        config, panel, space = self.config, self.panel, self.space
        unit = len(panel.scorer.held_out or ()) if panel.by_loss else len(panel.model.task.spec.classes)
        budget = replace(self.budget, unit=unit or 1)
        if (limit := config.time_limit) is None:
            return budget
        usual = space.costed(self.run.point(), {})
        speed, began = trials.speed(space.at_cost(usual, space.most_calls) or usual), monotonic()
        affordable = max(int(limit * speed), 2 * FEWEST_IMAGES)
        return replace(
            budget,
            total=min(affordable, config.budget or affordable),
            expired=lambda: distributed.gather_objects(monotonic() - began > limit)[0],
        )

    def record(self, search: Search, screen: Screen, verdict: Verdict, folder: Path) -> Record:
        panel, recorder = self.panel, Recorder(self.run.snapshots, self.panel.sign)
        record = recorder.record(search, verdict, panel.describe(), self.config.final_images, fresh=True)
        by_label = {row["label"]: row for row in record["final"]}
        return record | {
            "notes": record["notes"] + self._cautions(),
            "screen": list(Recorder(self.run.snapshots).rows(screen, None).values()),
            "figures": panel.describe_figures(),
            "meanings": panel.model.task.meanings(),
            "most_calls": self.space.most_calls,
            "curve": [by_label[str(candidate)] for candidate in verdict.curve],
            "run": os.path.relpath(self.run.folder.path.resolve(), folder.resolve()),
            "sample": panel.model.settings.model_dump(mode="json") | {"precision": panel.model.precision},
            "guide_model": self.config.guide,
            "facts": facts_of(self.run, self.data),
            "command": self._command(verdict.winner, folder),
        }

    def colours(self, winner: Model) -> Record:
        """For a model of clips, the record's colour similarity."""
        count = min(self.config.final_images, _COLOUR_CLIPS)
        try:
            colours = colours_of_model(winner, self.panel.scorer, count, _COLOUR_CLIPS)
        except PosthocError as error:  # Such as an overflow in longer clips, which must not cost the search.
            warn(f"the report lacks colour similarity: {error}")
            return {}
        return {"colour_similarity": colours} if colours else {}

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

    def _command(self, winner: Candidate, folder: Path) -> str:
        point, end = winner.point, ["--seeds", "0-63", "--out", "samples"]
        if point.groups:  # They have no flag, but `best/` carries them.
            return shlex.join(["posthoc", "sample", str(folder), *end])
        words = ["posthoc", "sample", str(self.run.folder.path)]
        words += ["--std", str(point.std or "plain"), "--at", str(point.at)]
        own = self.panel.model.settings.model_dump(mode="json")
        overridden = {name: value for name, value in own.items() if f"sample.{name}" in self.run.overridden}
        for name, value in (overridden | winner.settings).items():
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            words += ["--guidance", text] if name == "guidance" and value else ["--set", f"{name}={text}"]
        if winner.guide:
            words += ["--guide-std", str(winner.guide.std), "--guide-at", str(winner.guide.at)]
        elif self.config.guide and winner.settings.get("guidance", 1) != 1:
            words += ["--guide", self.config.guide]
        if self.config.precision:
            words += ["--precision", self.config.precision]
        return shlex.join([*words, *end])


def _config_and_data(run: StoredRun, ref: str | None) -> tuple[SweepConfig, Data | None]:
    """The sweep's section and its data, which statistics alone can stand in for."""
    config, source = run.config.sweep.without_old_defaults(run.chosen), run.config.data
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
