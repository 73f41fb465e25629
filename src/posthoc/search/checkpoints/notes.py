"""What `sweep.json` and the report say of a sweep of checkpoints."""

from posthoc.ema.profiles import PLAIN
from posthoc.report.record import CheckpointRow, Record, StoredFigure
from posthoc.report.tables import with_margin
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.checkpoints.search import BEST
from posthoc.search.sweep import Verdict
from posthoc.search.verdict import NEGLIGIBLE_GAIN

_TERMS = {
    "mean": "The even mean of all checkpoints in that stretch of the run.",
    "tilted": "The later checkpoints weigh more and the earliest less, even below 0, which makes up for the "
    "lag of a mean. 0 is the even mean, and 1 follows the run's trend to the last of them.",
    "EMA": "A moving average that weighs later checkpoints more. std is its length as a share of the run.",
    "soup": "The even mean of chosen checkpoints, or of several runs.",
    "strength": "The distance from the base model: 0 is the base, and 1 the weights as they were trained. "
    "The winner's files have it built in.",
    "BatchNorm recomputed": "The running statistics were measured again, with the averaged weights.",
    "tracked": "A moving average that was kept during training.",
    "best checkpoint": "The best single checkpoint that the search found.",
    "base": "The model that the fine-tune started from.",
    "std": "",
    "tie": "The difference from the winner lies within its 95% interval.",
}


def describe_checkpoints(pool: Pool, verdict: Verdict[Average], record: Record, recomputes: bool) -> None:
    record.notes[:0] = _notes(verdict, pool, recomputes)
    record.terms |= _TERMS
    record.unit = pool.runs[verdict.winner.run].unit
    record.checkpoints = _checkpoints(pool, verdict.winner)


def _checkpoints(pool: Pool, winner: Average) -> list[CheckpointRow]:
    """Those of the winner's run, or of all runs that a soup could draw on."""
    shares, titles = pool.shares(winner), pool.titles
    return [
        CheckpointRow(
            name=snapshot.path.name,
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


def _notes(verdict: Verdict[Average], pool: Pool, can_recompute: bool) -> list[str]:
    winner, single = verdict.winner, verdict.roles.get(BEST)
    if refusal := pool.runs[0].structure.refusal:
        return [f"Only single checkpoints were tried: {refusal}"]
    notes = []
    is_single = winner.point.length == PLAIN
    if single is not None and sum(len(run.snapshots) for run in pool.runs) > 1:
        theirs = verdict.outcomes[single].score
        gain = theirs - verdict.outcomes[winner].score
        if is_single:
            notes.append(
                f"Averaging gained nothing, or under {NEGLIGIBLE_GAIN:.1%}, on the best single checkpoint, "
                f"{single}. That is usual after a learning rate that decayed to 0."
            )
        elif gain.value <= (gain.margin or 0):
            notes.append(
                f"Averaging gained nothing beyond the noise: {with_margin(gain.value, gain.margin, 2)} on "
                f"the best single checkpoint, {single}. More validation data would tell."
            )
    if pool.has_statistics and not can_recompute and not is_single:
        notes.append(
            "The winner's BatchNorm statistics are averaged like its weights. Recomputed ones are often "
            "better: see --recompute."
        )
    return notes
