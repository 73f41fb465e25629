"""What `sweep.json` and the report say of a sweep of checkpoints."""

from posthoc.ema.finding.discovery import shown_name
from posthoc.ema.profiles import PLAIN
from posthoc.errors import first_few
from posthoc.report.record import CheckpointRow, Record, StoredFigure
from posthoc.report.tables import with_margin
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.checkpoints.search import BEST
from posthoc.search.sweep import Verdict

_MOST_NAMED = 5
_WHY_NO_GAIN = {
    True: " The logged learning rate had decayed, which does much of what averaging does.",
    False: " The logged learning rate had not fallen far, so the run may still have been improving quickly, "
    "or its checkpoints lie too far apart.",
    None: "",
}
_TERMS = {
    "mean": "The even mean of all checkpoints in that stretch of the run.",
    "tilted": "The later checkpoints weigh more and the earliest less, even below 0, which makes up for the "
    "lag of a mean. 0 is the even mean, and 1 follows the run's trend to the last of them.",
    "leaning early": "The earliest checkpoints weigh most, which suits a run that has begun to overfit.",
    "blend": "A weighted mean of the best averages, which the validation data could not tell apart.",
    "EMA": "A moving average that weighs later checkpoints more. std is its length as a share of the run.",
    "soup": "The even mean of chosen checkpoints, or of several runs.",
    "strength": "The distance from the base model: 0 is the base, and 1 the weights as they were trained. "
    "The winner's files have it built in.",
    "BatchNorm recomputed": "The running statistics were measured again, with the averaged weights.",
    "tracked": "A moving average that was kept during training.",
    "best checkpoint": "The best single checkpoint that the search found.",
}


def describe_checkpoints(pool: Pool, verdict: Verdict[Average], record: Record, recomputes: bool) -> None:
    record.notes[:0] = _notes(verdict, pool, recomputes)
    describe_left_out(pool, record)
    record.terms |= _TERMS
    record.unit = pool.runs[verdict.winner.run].unit
    record.checkpoints = _checkpoints(pool, verdict.winner)


def _checkpoints(pool: Pool, winner: Average) -> list[CheckpointRow]:
    """Those of the winner's run, or of all runs that a soup could draw on."""
    shares, titles = pool.shares(winner), pool.titles
    return [
        CheckpointRow(
            name=snapshot.name,
            run=number,
            title=titles[number],
            at=snapshot.time,
            stored=snapshot.figure and StoredFigure(name=snapshot.figure.name, value=snapshot.figure.value),
            weight=shares.get(snapshot.path, 0.0),
        )
        for number, run in enumerate(pool.runs)
        if winner.run == number or pool.form is None
        for snapshot in run.snapshots
    ]


def describe_left_out(pool: Pool, record: Record) -> None:
    """The record lists every weight file that is in no candidate, and the notes those that may be missed."""
    used = {baseline.snapshot.path for run in range(len(pool.runs)) for baseline in pool.baselines(run)}
    names: dict[str, list[str]] = {}
    record.details["left_out"] = []
    for run in pool.runs:
        for path, reason, is_expected in run.left_out:
            if path not in used:
                record.details["left_out"].append({"name": shown_name(path, run.folder), "reason": reason})
                if not is_expected:
                    names.setdefault(reason, []).append(shown_name(path, run.folder))
    record.notes += [
        f"Left out: {first_few(files, _MOST_NAMED)} ({reason})." for reason, files in names.items()
    ]


def _notes(verdict: Verdict[Average], pool: Pool, can_recompute: bool) -> list[str]:
    winner, single = verdict.winner, verdict.roles.get(BEST)
    if refusal := pool.runs[0].structure.refusal:
        return [f"Only single checkpoints were tried: {refusal}"]
    if sum(len(run.snapshots) for run in pool.runs) == 1 or winner.other:
        return []
    if winner.point.length == PLAIN:
        reason = _WHY_NO_GAIN[pool.runs[winner.run].rate_decayed]
        return [f"Averaging gained nothing, so the winner is a single checkpoint.{reason}"]
    notes = []
    if single is not None:
        gain = verdict.outcomes[single].score - verdict.outcomes[winner].score
        if gain.margin and gain.value <= gain.margin:
            notes.append(
                f"The gain on the best single checkpoint, {single}, is within the noise: "
                f"{with_margin(gain.value, gain.margin, 2)}. More validation data would tell."
            )
    if pool.has_statistics and not can_recompute:
        notes.append(
            "The winner's BatchNorm statistics are stale: they were averaged like its weights, and never "
            "measured with them. Add --recompute FILE.py:NAME, a function that takes a state dict and "
            "returns it after torch.optim.swa_utils.update_bn."
        )
    return notes
