"""`posthoc.sweep_checkpoints`: from anyone's checkpoints to their best model, in their own form."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from posthoc import distributed, invocation, progress
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.catalogue import SNAPSHOTS
from posthoc.ema.finding.foreign import ReadOptions
from posthoc.ema.snapshots import Snapshot
from posthoc.errors import PosthocError, suggestion, warn
from posthoc.families.pipelines.files import is_pipeline
from posthoc.families.pipelines.opening import opens_as_pipeline
from posthoc.families.pipelines.pipeline import Pipeline
from posthoc.report.record import CHOICE, Record
from posthoc.report.sections import Sections
from posthoc.search.checkpoints.baselines import contradiction, shipped_anyway
from posthoc.search.checkpoints.inputs import STATISTICS, find_form, open_run, open_soup
from posthoc.search.checkpoints.notes import describe_checkpoints
from posthoc.search.checkpoints.pool import SOUP, Average, Pool
from posthoc.search.checkpoints.search import CheckpointSearch
from posthoc.search.checkpoints.timeline import timelines_of
from posthoc.search.driver import drive
from posthoc.search.engine import Budget, Measure
from posthoc.search.scored import ScoredSweep, budget_for
from posthoc.search.scores.base import Score, Trial
from posthoc.search.scores.function import Function
from posthoc.search.scores.table import ScoreRequest
from posthoc.search.sweep import Shortlist, Verdict, Workplace
from posthoc.storage.remote import localise
from posthoc.storage.text import config_in
from posthoc.units import format_count
from posthoc.weights.adapters import ADAPTER_CONFIG, find_adapter
from posthoc.weights.pretrained import MODEL_FILES

__all__ = ["sweep_checkpoints"]

Name = str | os.PathLike[str]
DEFAULT_PASSES, _FEWEST_PASSES = 15, 5
_SHORT_RUN_PASSES = 8
_JUDGED = 6
"""The search's choice, the baselines and the written winner, which the budget keeps room for."""
_PICTURED_SHARES = (0, 1 / 4, 1 / 2, 3 / 4)


@invocation.noted
def sweep_checkpoints(
    checkpoints: Name | Sequence[Name],
    out: Name,
    *,
    text: Name | None = None,
    data: Name | None = None,
    score: str | Function | None = None,
    command: str | None = None,
    trainer: Any = None,
    lm_eval: str | Sequence[str] | None = None,
    maximize: bool | None = None,
    base: Name | None = None,
    soup: bool = False,
    passes: float | None = None,
    examples: int | None = None,
    confirm: str | Function | None = None,
    recompute: str | Function | None = None,
    context: int | None = None,
    metric: str | None = None,
    caption: str | None = None,
    takes: str | None = None,
    timeout: float | str | None = None,
    device: str = "auto",
    show: bool = True,
    **reading: Any,
) -> dict[str, Any]:
    """Write the best checkpoint or average into `out`, in the inputs' own form. Returns `sweep.json`.

    Give one of `text`, `data`, `score`, `command`, `trainer` and `lm_eval`. A stopped sweep resumes in `out`.

    Args:
        checkpoints: A trainer's folder, or a callback's snapshots. With `soup`, several runs from one start.
        text: Held-out prose, chats, pairs or labelled texts for a transformers model or its adapter. An
            example has at most `context` tokens; by default, all that the model reads.
        data: Held-out images. A classifier's `metric` is loss, accuracy or f1. A diffusion model is scored
            by its loss; `caption` is for images that have none, and `examples` counts the draws of noise.
        score: A function of a state dict, or FILE.py:NAME. `examples` and `confirm` are as for `sweep`.
        takes: What `score` is given in place of the state dict: a "path", or a loaded transformers "model".
        command: A program that prints last the score, a list with one for each example, or JSON in which
            `metric` names either. `{}` stands for a candidate's path. `timeout` limits each run.
        trainer: A transformers `Trainer`. It scores by its own data and loss, or by its `metric`.
        lm_eval: Tasks of lm-evaluation-harness, by their names or their YAML files.
        maximize: Whether a higher value of `score` or `command` is better.
        base: The model that a fine-tune started from, or that an adapter goes on.
        passes: The budget, in passes over the validation data. By default 8 to 15 for each run.
        recompute: Takes a state dict, and returns it with BatchNorm's statistics measured again.
        reading: How to read the folder, as for `reconstruct`: `prefix`, `key`, `step_pattern` and so on.
    """
    request = ScoreRequest(
        text,
        data,
        score,
        command,
        maximize,
        examples,
        confirm,
        recompute,
        context,
        metric,
        caption,
        takes,
        timeout,
        trainer,
        lm_eval,
    )
    if passes is not None and not _FEWEST_PASSES <= passes <= 10**6:
        raise PosthocError(f"{passes:g} passes cannot be used: the baselines alone need {_FEWEST_PASSES}.")
    if distributed.world_size() > 1:
        raise PosthocError("checkpoints are swept by one process. Start it without torchrun.")
    base_name = None if base is None else os.fspath(base)

    def open_score(like: Path) -> Score:
        return request.open(like, base_name, distributed.choose_device(device))

    with progress.shown(show):
        runs = open_runs(checkpoints, soup, reading)
        return drive(CheckpointSweep(runs, open_score, base_name, soup, passes), Path(out)).dump()


class CheckpointSweep(ScoredSweep[Average]):
    """Its candidates are checkpoints, their averages and their strengths, in the checkpoints' own form."""

    splits = True

    def __init__(
        self,
        runs: list[SnapshotSet],
        open_score: Callable[[Path], Score],
        base: str | None = None,
        soup: bool = False,
        passes: float | None = None,
    ) -> None:
        """`open_score` is given one of the checkpoints."""
        self.runs, self.base, self.soup, self._open_score = runs, base, soup, open_score
        self._passes = passes
        self.name = runs[-1].folder.resolve().name
        self.inputs = [path for run in runs for path in run.paths]
        self.inputs += [path for run in runs for one in run.baselines for path in one.snapshot.paths]

    def prepare(self, work: Workplace) -> None:
        self.out, self.scratch, self.pool = work.out, work.scratch, self.open_pool()
        self.best = f"best{self.pool.suffix}"
        score = self._open_score(self.pool.like.path)
        reading = [self.runs[0].options.key, self.runs[0].options.tensorwise]
        self.use(score, work.store([reading, self.pool.base_identity, score.identity], score.is_known))

    def open_pool(self) -> Pool:
        return _pool(self.runs, self.base)

    @property
    def recomputes(self) -> bool:
        return self.score.statistics_cost is not None and self.pool.has_statistics

    @property
    def _most_passes(self) -> float:
        """By default a quarter of what it takes by hand to try each checkpoint, each last k and a soup."""
        if self._passes or self.score.examples is None:
            return self._passes or DEFAULT_PASSES * len(self.runs)
        by_hand = [3 * (len(run.times) - 1) for run in self.runs]
        return sum(min(max(passes // 4, _SHORT_RUN_PASSES), DEFAULT_PASSES) for passes in by_hand)

    def cost(self) -> str:
        count = sum(len(run.snapshots) for run in self.pool.runs)
        check = ", and one more to check the written winner" if self.scratch and not self.judged else ""
        room = f" The winner takes {format_count(self.pool.like.nbytes)}B of disk." if self.scratch else ""
        return (
            f"The sweep of {count:,} checkpoints takes up to {self._most_passes:g} passes over the "
            f"validation data{check}.{room}\nScored on: {self.score.data}"
        )

    def budget(self) -> Budget:
        """What the passes leave for the search."""
        score = self.score
        if score.examples is None:
            return budget_for(score, int(self._most_passes))
        judging = _JUDGED * (score.examples - score.searched)
        left = int(self._most_passes * score.examples) - judging
        if self.recomputes:  # Each mean then reads examples for its statistics too, as may two baselines.
            statistics = score.statistics_cost or 0
            left = (left - 2 * statistics) * score.searched // (score.searched + statistics)
        return budget_for(score, max(left, 3 * score.searched))

    def search(self) -> Shortlist[Average]:
        strategy = CheckpointSearch(
            self.pool, cast(Measure, self.measure), self.budget(), soup=self.soup, recompute=self.recomputes
        )
        shortlist = cast(Shortlist[Average], strategy.run())
        shortlist.roles |= shipped_anyway(self.pool, self.soup)
        return shortlist

    def trial(self, candidate: Average) -> Trial:
        self._recompute(candidate)
        written = partial(self.pool.written, candidate, self.scratch) if self.scratch else None
        weights = partial(self.pool.weights_as_written, candidate)
        return Trial(candidate, weights, written, stored=partial(self.pool.tensors, candidate))

    def _recompute(self, one: Average) -> None:
        """Measure its BatchNorm statistics, if it has new ones and they are not there yet."""
        if one.recomputed and one not in self.pool.statistics:
            state = self.score.statistics(self.trial(replace(one, recomputed=False)))
            stored = self.pool.by_stored_names(state)
            kept = {name: stored[name].detach().cpu().clone() for name in stored if name.endswith(STATISTICS)}
            if not kept:
                raise PosthocError("recompute returned none of the checkpoints' BatchNorm statistics.")
            self.pool.statistics[one] = kept

    def key(self, candidate: Average) -> Any:
        return self.pool.key(candidate)

    def check_sources(self, candidate: Average) -> None:
        self.pool.check_unchanged(candidate)

    def recover(self, error: Exception) -> bool:
        like = self.pool.like
        if not self.pool.recover(error):
            return False
        if self.pool.like is not like:  # The score took its config and its tokenizer from that one.
            self.score.close()
            self.score = self._open_score(self.pool.like.path)
        return True

    def write(self, winner: Average, path: Path) -> None:
        self._recompute(winner)  # A resumed sweep has not done that yet.
        self.score.close()  # The winner's tensors may need the memory that its model has.
        self.pool.write(winner, path)
        self.pool.check_unchanged(winner)
        self.score.complete(path)

    def delivered(self, winner: Average, path: Path) -> Trial:
        weights = partial(self.pool.weights_in, winner, path)
        stored = partial(self.pool.tensors_in, path)
        return Trial(path, weights, lambda: nullcontext(path), is_delivered=True, stored=stored)

    def row(self, candidate: Average) -> dict[str, Any]:
        row = candidate.record()
        if candidate.run == SOUP:  # Its checkpoints go by numbers that mean nothing outside the pool.
            del row["coefficients"]
        if candidate.run == SOUP or candidate.other:
            row["at"] = None
        return row

    def describe(self, verdict: Verdict[Average], record: Record) -> None:
        pool, score = self.pool, self.score
        describe_checkpoints(pool, verdict, record, score.statistics_cost is not None)
        record.warning = contradiction(pool, self.soup, verdict, self.metric)
        if self.out and self.best == f"best{pool.suffix}":
            record.notes += filter(None, [(pool.form or pool.runs[0]).how_to_load(self.out / self.best)])
        recomputed = (score.statistics_cost or 0) * len(pool.statistics)
        record.passes = self.passes + recomputed / (score.examples or 1)
        runs = [
            f"{len(run.snapshots):,} in {run.folder}, up to {run.times[-1]:,} {run.unit}" for run in pool.runs
        ]
        facts = {"Model": _model_in(pool.like), "Base": self.base, "Checkpoints": "; ".join(runs)}
        facts["Scored on"] = score.data
        facts["Cost"] = f"{record.passes:.3g} passes over the validation data"
        record.facts |= {title: fact for title, fact in facts.items() if fact}

    def sections(self, verdict: Verdict[Average], record: Record) -> Sections:
        sound = {role: one for role, one in verdict.roles.items() if verdict.outcomes[one].value < math.inf}
        others = {role.title: one for role, one in sound.items() if role != CHOICE}
        line = timelines_of(self.pool, self.soup)[0]
        along = [line.single(int(share * line.last)) for share in _PICTURED_SHARES]
        shown = {
            "The winner and the baselines, on the same seeds": {"winner": verdict.winner, **others},
            "Along the run": {str(one): one for one in along},
        }
        trials = {one: self.trial(one) for row in shown.values() for one in row.values()}
        rows = {title: {caption: trials[one] for caption, one in row.items()} for title, row in shown.items()}
        left_out = [[item["name"], item["reason"]] for item in record.details["left_out"]]
        tables = {"Files that were left out": (["file", "reason"], left_out)} if left_out else {}
        return Sections(self.score.gallery(rows), tables)


def _model_in(checkpoint: Snapshot) -> str:
    """What its config calls it, and its size."""
    adapter, config = config_in(checkpoint.path, ADAPTER_CONFIG), config_in(checkpoint.path)
    name = config.get("_class_name") or config.get("model_type") or "a state dict"
    if adapter:
        name = f"a {adapter.get('peft_type')} adapter on {adapter.get('base_model_name_or_path')}"
    elif find_adapter(checkpoint.entries).pairs:
        name = "an adapter"
    return f"{name}, {format_count(sum(entry.numel for entry in checkpoint.entries.values()))} numbers"


def open_runs(checkpoints: Name | Sequence[Name], soup: bool, reading: dict[str, Any]) -> list[SnapshotSet]:
    known = [field.name for field in fields(ReadOptions)]
    if unknown := min(reading.keys() - known, default=None):
        raise PosthocError(f"sweep_checkpoints takes no '{unknown}'.{suggestion(unknown, known)}")
    names = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else list(checkpoints)
    if len(names) != 1 and not soup:
        raise PosthocError(
            f"{len(names)} paths were given. To average several runs from one start, add --soup."
        )
    # The newest checkpoint may be half written. The result names whatever is left out.
    reading = {"skip_bad": True, **reading}
    options = ReadOptions(**reading)
    if soup:
        return open_soup(list(dict.fromkeys(map(localise, names))), options)
    return [open_run(names[0], options)]


def _pool(runs: list[SnapshotSet], base: str | None) -> Pool:
    pool, start = Pool(runs), None
    if base and is_pipeline(base):
        pipeline = Pipeline(base)
        part = "transformer" if "transformer" in pipeline.parts else "unet"
        start = pipeline.fetch(part) / part
    elif base and not opens_as_pipeline(base):  # A single file has other names than any checkpoint.
        start = localise(base, MODEL_FILES)
    if runs[0].snapshots[0].kind == "posthoc" and (form := find_form(runs[0], start)):
        # The checkpoints that the same trainer wrote compete with what its callback tracked.
        is_same_run = form.folder / SNAPSHOTS == runs[0].folder.resolve()
        pool = Pool([*runs, form] if is_same_run else runs, form)
    # The pipeline that a trainer leaves beside its checkpoints is their end, and not their start.
    is_their_end = base is not None and Path(base).resolve() == runs[0].folder.resolve()
    pool.base = start if start and start.exists() and not is_their_end else None
    if (
        base
        and not is_their_end
        and not pool.has_strength
        and not (pool.like.path / ADAPTER_CONFIG).is_file()
    ):
        warn(f"{base} shares no tensor with the checkpoints, so the distance from it is not searched.")
    return pool
