"""`posthoc.sweep_checkpoints`: from anyone's checkpoints to their best model, in their own form."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from posthoc import distributed, progress
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.foreign import ReadOptions
from posthoc.ema.finding.survey import SNAPSHOTS
from posthoc.ema.output_files import identity_of, is_output
from posthoc.errors import PosthocError, suggestion, warn
from posthoc.families.pipelines.pipeline import Pipeline, is_pipeline
from posthoc.search import store
from posthoc.search.checkpoints.inputs import find_form, open_run, open_soup
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.checkpoints.steps import DEFAULT_PASSES, CheckpointSweep
from posthoc.search.record import Record
from posthoc.search.results import check_results_folder, write_results
from posthoc.search.scores.base import Score
from posthoc.search.scores.function import Function
from posthoc.search.scores.table import Request
from posthoc.search.verdict import Verdict
from posthoc.storage.lock import sole_writer
from posthoc.storage.remote import localise
from posthoc.storage.replacing import check_apart, check_output
from posthoc.weights.adapters import ADAPTER_CONFIG
from posthoc.weights.pretrained import MODEL_FILES

__all__ = ["sweep_checkpoints"]

Name = str | os.PathLike[str]
_FEWEST_PASSES = 5
_SCRATCH = ".sweep-scratch"


def sweep_checkpoints(
    checkpoints: Name | Sequence[Name],
    out: Name,
    *,
    text: Name | None = None,
    data: Name | None = None,
    score: str | Function | None = None,
    command: str | None = None,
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
    device: str = "auto",
    show: bool = True,
    **reading: Any,
) -> Record:
    """Write the best checkpoint or average into `out`, in the inputs' own form. Returns `sweep.json`.

    Give one of `text`, `data`, `score` and `command`. A stopped sweep resumes in `out`.

    Args:
        checkpoints: A trainer's folder, or a callback's snapshots. With `soup`, several runs from one start.
        text: Held-out text for a causal language model or its adapter, in pieces of `context` tokens.
        data: Held-out images. A classifier's `metric` is loss or accuracy. A diffusion model is scored by
            its loss; `caption` is for images that have none, and `examples` counts the draws of noise.
        score: A function of a state dict, or FILE.py:NAME. `examples` and `confirm` are as for `sweep`.
        command: A program whose last line of output is the score. `{}` stands for a candidate's path.
        maximize: Whether a higher value of `score` or `command` is better.
        base: The model that a fine-tune started from, or that an adapter goes on.
        passes: The budget, in passes over the validation data. By default 15 for each run.
        recompute: Takes a state dict, and returns it with BatchNorm's statistics measured again.
        reading: How to read the folder, as for `reconstruct`: `prefix`, `key`, `step_pattern` and so on.
    """
    request = Request(
        text, data, score, command, maximize, examples, confirm, recompute, context, metric, caption
    )
    if passes is not None and not _FEWEST_PASSES <= passes <= 10**6:
        raise PosthocError(f"{passes:g} passes cannot be used: the baselines alone need {_FEWEST_PASSES}.")
    folder, base_name = Path(out), None if base is None else os.fspath(base)
    with progress.shown(show):
        runs = _open_runs(checkpoints, soup, reading)
        _check_out(folder, runs)
        with _workplace(folder) as scratch:
            pool = _pool(runs, base_name, scratch)
            best = folder / f"best{pool.suffix}"
            check_output(best, lambda path: (folder / "sweep.json").exists() or is_output(path))
            scorer = request.open(pool.like.path, base_name, distributed.choose_device(device))
            files = [[identity_of(snapshot) for snapshot in run.snapshots] for run in pool.runs]
            identity = [files, reading, pool.base_identity, scorer.identity]
            rows = store.RowStore(folder / store.FOLDER, identity)
            sweep = CheckpointSweep(pool, scorer, rows, scratch)
            verdict, record = sweep.run(sweep.budget(passes or DEFAULT_PASSES * len(runs)), soup, splits=True)
            record |= {"best": best.name, "facts": _facts(pool, scorer, base_name, record)}
            _write(sweep, verdict, record, best)
            if not scorer.is_known:  # What the user's code reads may change unseen.
                rows.clear()
    return record


def _open_runs(checkpoints: Name | Sequence[Name], soup: bool, reading: dict[str, Any]) -> list[SnapshotSet]:
    known = [field.name for field in fields(ReadOptions)]
    if unknown := min(reading.keys() - known, default=None):
        raise PosthocError(f"sweep_checkpoints takes no '{unknown}'.{suggestion(unknown, known)}")
    names = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else list(checkpoints)
    if len(names) != 1 and not soup:
        raise PosthocError(
            f"{len(names)} paths were given. To average several runs from one start, add --soup."
        )
    paths, options = list(dict.fromkeys(map(localise, names))), ReadOptions(**reading)
    runs = open_soup(paths, options) if soup else [open_run(paths[0], options)]
    for run in runs:  # From here on a checkpoint's place is fixed, so none may drop out.
        run.options = replace(run.options, skip_bad=None) if run.snapshots[0].origin else run.options
    return runs


def _check_out(folder: Path, runs: Sequence[SnapshotSet]) -> None:
    check_results_folder(folder)
    inputs = [snapshot.path for run in runs for snapshot in run.snapshots]
    for path in dict.fromkeys([folder / "best", *folder.glob("best.*")]):
        check_apart(path, inputs)


@contextmanager
def _workplace(folder: Path) -> Iterator[Path]:
    """Holds the folder's lock, and gives a place for candidates on the disk that the result goes to."""
    scratch, is_new = folder / _SCRATCH, not folder.exists()
    try:
        with sole_writer(folder):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except PosthocError:
        with suppress(OSError):
            if is_new and [path.name for path in folder.iterdir()] in ([], [".lock"]):
                shutil.rmtree(folder)
        raise


def _pool(runs: list[SnapshotSet], base: str | None, scratch: Path) -> Pool:
    pool, start = Pool(runs), None
    if base and is_pipeline(base):
        pipeline = Pipeline(base)
        part = "transformer" if "transformer" in pipeline.parts else "unet"
        start = pipeline.fetch(part) / part
    elif base:
        start = localise(base, MODEL_FILES)
    if runs[0].snapshots[0].kind == "posthoc" and (form := find_form(runs[0], start, scratch)):
        # The checkpoints that the same trainer wrote compete with what its callback tracked.
        is_same_run = form.folder / SNAPSHOTS == runs[0].folder.resolve()
        pool = Pool([*runs, form] if is_same_run else runs, form)
    pool.base = start if start and start.exists() else None
    if base and not pool.has_strength and not (pool.like.path / ADAPTER_CONFIG).is_file():
        warn(f"{base} shares no tensor with the checkpoints, so the distance from it is not searched.")
    return pool


def _facts(pool: Pool, score: Score, base: str | None, record: Record) -> dict[str, str]:
    runs = [
        f"{len(run.snapshots):,} in {run.folder}, up to {run.times[-1]:,} {run.unit}" for run in pool.runs
    ]
    facts = {"Checkpoints": "; ".join(runs), "Base": base, "Scored on": score.data}
    facts["Cost"] = f"{record['passes']:.3g} passes over the validation data"
    return {title: fact for title, fact in facts.items() if fact}


def _write(sweep: CheckpointSweep, verdict: Verdict, record: Record, best: Path) -> None:
    winner = verdict.winner
    assert isinstance(winner, Average)

    def write(path: Path) -> None:
        sweep.trial(winner)  # A resumed sweep has not recomputed its statistics yet.
        sweep.pool.write(winner, path)
        sweep.score.complete(path)

    write_results(best, write, record, sweep.pool.runs[-1].folder, sweep.gallery(verdict))
