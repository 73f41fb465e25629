"""The one way that a sweep runs. It locks, keeps scores, decides, writes, and checks what it wrote."""

import gc
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import posthoc
from posthoc import distributed, invocation, progress
from posthoc.ema.readers import reading_from
from posthoc.errors import PosthocError
from posthoc.models.choice import SWEEP_FORMAT
from posthoc.models.run import is_run
from posthoc.report.record import Record
from posthoc.report.sections import Sections
from posthoc.search.recording import finite, record_of
from posthoc.search.store import FOLDER, StaleScores
from posthoc.search.sweep import C, Shortlist, Sweep, Verdict, Workplace
from posthoc.search.verdict import decide
from posthoc.storage.atomic import partial_name, set_aside, write_json, write_text
from posthoc.storage.hashing import digest
from posthoc.storage.lock import LOCK, sole_writer
from posthoc.storage.replacing import check_apart, replacing_together
from posthoc.storage.stamps import checksum
from posthoc.storage.text import config_in
from posthoc.tasks.model_folder import is_model_folder
from posthoc.training.folder import RunFolder

_SCRATCH = "sweep"
_ROUNDING_OF_MARGIN = 0.01
"""A score near 0, as a distance may be, is known no better than this share of its interval."""
_REPEATS, _NOISE_ALLOWED = 3, 20
"""A score that differs from call to call may differ from the report by so many times its own spread."""


def drive(sweep: Sweep[C], out: Path | None) -> Record:
    """Run a sweep, and write the winner, `sweep.json` and `report.html` into `out`. Every rank calls this.

    The same call again resumes. Without `out` nothing is locked, kept or written.
    """
    began = monotonic()
    folders = {place.parent for path in sweep.inputs for place in (path.absolute(), path.resolve())}
    with _workplace(sweep, out) as work, reading_from(folders), closing(sweep):
        sweep.prepare(work)
        if out:
            _check_best(sweep, out)
        progress.message(sweep.cost())
        record, sections = _despite_changes(sweep, work)
        record.details["subject"] = _subject(sweep)
        record.details["seconds"] = round(monotonic() - began, 1)
        if out:
            written = _winner_in(work, sweep).parent
            distributed.on_rank0(lambda: publish(out, record, written, sections, sweep.name))
        for store in work.stores:
            if not store.is_known:  # What the user's code reads may change unseen.
                store.clear()
    return record


def _subject(sweep: Sweep[C]) -> str:
    """What tells a sweep of other models from the same sweep again, which may have more checkpoints."""
    place = sweep.home or next((path.resolve().parent for path in sweep.inputs), None)
    return digest([type(sweep).__name__, sweep.name, place and str(place.resolve())])[:16]


def _despite_changes(sweep: Sweep[C], work: Workplace) -> tuple[Record, Sections]:
    """Begin again whenever stored scores prove stale, or the sweep has left out an input that changed."""
    while True:
        try:
            return _attempt(sweep, work)
        except StaleScores:
            progress.message("The stored scores no longer hold, so all are made again.")
            for store in work.stores:
                store.clear()
        except Exception as error:
            if not sweep.recover(error):
                raise
            progress.message("An input is gone, changed or damaged. The sweep goes on without it.")
            for store in work.stores:  # Its scores so far are now an earlier sweep's.
                store.has_reused = True


def _attempt(sweep: Sweep[C], work: Workplace) -> tuple[Record, Sections]:
    shortlist = sweep.search()
    verdict = decide(shortlist, lambda some: progress.each(sweep.judge(some), "finalists", len(some)))
    _check_scores_differ(sweep, shortlist, verdict, work)
    record = record_of(sweep, shortlist, verdict)
    if work.scratch:
        path = _winner_in(work, sweep)
        distributed.on_rank0(partial(_empty, path.parent))
        sweep.write(verdict.winner, path)
        _check_delivered(sweep, verdict, path, record, work)
        record.beside = distributed.on_rank0(lambda: sorted({*_names_in(path.parent)} - {path.name}))
    sweep.describe(verdict, record)
    if record.warning:
        record.notes.insert(0, record.warning)
    if command := invocation.current():
        record.facts["Command"] = command
    record.facts["Version"] = f"posthoc {posthoc.__version__}"
    return record, sweep.sections(verdict, record) if work.scratch else Sections()


def _check_scores_differ(
    sweep: Sweep[C], shortlist: Shortlist[C], verdict: Verdict[C], work: Workplace
) -> None:
    """A user's own score or program may ignore the weights that it is given."""
    if all(store.is_known for store in work.stores):
        return
    rounds = [*shortlist.rounds.values(), verdict.outcomes]
    are_alike = all(len({outcome.value for outcome in scored.values()}) == 1 for scored in rounds)
    if are_alike and shortlist.rounds and len(rounds[0]) > 1:
        _distrust_scores(work)
        raise PosthocError(
            f"every candidate scored {_sign(sweep) * verdict.outcomes[verdict.winner].value:g}, so the score "
            "does not depend on its weights. Check that it loads them: load_state_dict with strict=False "
            "skips names that do not match."
        )


def _distrust_scores(work: Workplace) -> None:
    """Before giving up: an earlier sweep's scores may be to blame, and the next must not inherit these."""
    if any(store.has_reused for store in work.stores):
        raise StaleScores
    for store in work.stores:
        store.clear()


def _sign(sweep: Sweep[C]) -> int:
    return 1 if sweep.metric.lower_is_better else -1


def _winner_in(work: Workplace, sweep: Sweep[C]) -> Path:
    assert work.scratch
    return work.scratch / "winner" / sweep.best


def _names_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)


def _check_delivered(
    sweep: Sweep[C], verdict: Verdict[C], path: Path, record: Record, work: Workplace
) -> None:
    """Score the written winner, and fail unless that gives the reported figure."""
    sign, reported = _sign(sweep), verdict.outcomes[verdict.winner].score
    allowed = sweep.rounding * abs(reported.value) + _ROUNDING_OF_MARGIN * (reported.margin or 0) + 1e-12
    found = [sweep.rescore(verdict.winner, path).value]
    record.delivered = finite(sign * found[0])
    gap = abs(found[0] - reported.value)
    if gap <= allowed:
        return
    found += [sweep.rescore(verdict.winner, path).value for _ in range(_REPEATS - 1)]
    spread = max(found) - min(found)
    if record.delivered is not None and gap <= _NOISE_ALLOWED * spread:
        values = ", ".join(f"{sign * value:.4g}" for value in found)
        record.notes.append(
            f"The score differs from call to call: the written winner scored {values}. Smaller differences "
            "between candidates mean nothing. Fix the score's seeds, and put the model in eval mode."
        )
    else:
        _distrust_scores(work)
        raise PosthocError(
            f"the winner, {verdict.winner}, scored {sign * reported.value:.6g}, but once it was written and "
            f"opened again it scored {sign * found[0]:.6g}. So it was not delivered. Check that the data did "
            "not change meanwhile, and that the score keeps nothing from one candidate to the next."
        )


def _check_out(sweep: Sweep[C], out: Path) -> None:
    """It may be the sweep's own run, or lie in it, but not be another run or a model."""
    if out.exists() and not out.is_dir():
        raise PosthocError(f"{out} is a file, and --out takes a folder.")
    is_own = sweep.home is not None and out.resolve() == sweep.home.resolve()
    if not is_own and is_run(out):
        raise PosthocError(f"{out} holds another run. Choose another --out.")
    if is_model_folder(out):
        raise PosthocError(f"{out} holds a model. Choose another --out.")
    for folder in filter(lambda path: RunFolder(path).blueprint.exists(), out.resolve().parents):
        run = RunFolder(folder)
        if any(map(out.resolve().is_relative_to, (run.snapshots, run.checkpoints, run.frozen, run.best))):
            raise PosthocError(f"{out} lies inside a part of the run {folder}. Choose another --out.")
    for path in dict.fromkeys([out / "best", *out.glob("best.*")]):
        check_apart(path, sweep.inputs)


def _check_best(sweep: Sweep[C], out: Path) -> None:
    """Among a trainer's checkpoints, a `best` that is not ours is the trainer's, and stays where it is."""
    best = out / sweep.best
    is_trainers = sweep.home is None and out.resolve() in {path.resolve().parent for path in sweep.inputs}
    if is_trainers and best.exists() and not _is_ours(best):
        raise PosthocError(f"{best} is there already, and posthoc did not write it. Choose another --out.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's one writer. If it was made for this and stays empty, it goes again."""
    is_new = not folder.exists()
    with ExitStack() as stack:
        if is_new and distributed.rank() == 0:
            stack.callback(_remove_if_empty, folder)
        distributed.on_rank0(partial(stack.enter_context, sole_writer(folder)))
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError, PosthocError):
        if _names_in(folder) in ([], [LOCK]):
            with sole_writer(folder):  # Another sweep may have been quicker.
                pass
            shutil.rmtree(folder)


@contextmanager
def _workplace(sweep: Sweep[C], out: Path | None) -> Iterator[Workplace]:
    if out is None:
        yield Workplace(None, None)
        return
    _check_out(sweep, out)
    # A run that cannot be written to cannot change under the sweep either.
    home = sweep.home if sweep.home and os.access(sweep.home, os.W_OK) else out
    with ExitStack() as stack:
        for folder in {path.resolve(): path for path in (home, out)}.values():
            stack.enter_context(locked(folder))
        scratch = distributed.on_rank0(partial(_new_scratch, out))
        if distributed.rank() == 0:
            stack.callback(_remove_scratch, scratch)
        yield Workplace(scratch, home / FOLDER, out)


def _new_scratch(out: Path) -> Path:
    for abandoned in out.glob(f".partial-{'[0-9a-f]' * 8}-{_SCRATCH}"):
        _remove_scratch(abandoned)
    scratch = partial_name(out / _SCRATCH)
    scratch.mkdir()
    return scratch


def _remove_scratch(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    if scratch.exists():  # Windows keeps a file for as long as a tensor is mapped from it.
        gc.collect()
        shutil.rmtree(scratch, ignore_errors=True)


def _earlier_record(out: Path) -> dict[str, Any]:
    with suppress(PosthocError):
        record = config_in(out, RunFolder(out).sweep.name)
        if record.get("format") == SWEEP_FORMAT:
            return record
    return {}


def _is_ours(path: Path) -> bool:
    """The record vouches for what lies beside it."""
    return bool(_earlier_record(path.parent))


def publish(out: Path, record: Record, written: Path, sections: Sections, name: str) -> None:
    """Replace the result in `out` as one: the record, its report, and all that is in the folder `written`.

    The caller holds the lock. Whatever has these names is set aside, unless it is from the same sweep.
    """
    from posthoc.report.page import render_report  # matplotlib takes half a second to import

    folder = RunFolder(written)
    write_text(folder.report, render_report(name, record, sections))
    write_json(folder.sweep, record.dump())
    new = _names_in(written)
    # An earlier winner of another form must not stay beside the new record.
    earlier = _earlier_record(out)
    old = [earlier.get("best", "best"), *earlier.get("beside", ())] if earlier else []
    outdated = [name for name in _names_in(out) if name in old and name not in (*new, *record.beside)]
    paths = [out / name for name in (*new, *outdated)]
    subject = record.details.get("subject")
    is_repeated = bool(earlier) and earlier.get("subject", subject) == subject
    with replacing_together(paths, lambda _: is_repeated, flag=None) as drafts:
        for draft in drafts[: len(new)]:
            (written / draft.name).rename(draft)
        if out / "best" in paths:
            _keep_for_dependants(out / "best", drafts[0].with_name("best"))


def _keep_for_dependants(earlier: Path, new: Path) -> None:
    """A student or a style may have been trained on one of our own winners, and finds it in `set-aside/`."""
    with suppress(PosthocError):
        if is_model_folder(earlier) and not (new.is_dir() and checksum(earlier) == checksum(new)):
            aside = set_aside([earlier], earlier.parent)
            progress.message(f"The earlier winner is kept as {aside / earlier.name}.")
