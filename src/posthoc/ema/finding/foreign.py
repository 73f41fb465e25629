"""Other tools' snapshots and plain checkpoints, as `Snapshot`s. A fact that no file holds is asked for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from posthoc.ema.finding.found import Found
from posthoc.ema.profiles import PLAIN, PowerProfile
from posthoc.ema.snapshots import Snapshot
from posthoc.errors import PosthocError
from posthoc.weights.layout import TensorFile

EDM2_NAME = re.compile(r"(.*)-(\d+)-(\d+\.\d+)\.pkl")
EMA_PYTORCH_NAME = re.compile(r"(\d+)\.(\d+)\.pt")


@dataclass(frozen=True)
class ReadOptions:
    prefix: str | None = None
    stds: Sequence[float] | None = None
    training_batch: int | None = None
    sigma_rels: Sequence[float] | None = None
    update_every: int | None = None
    key: str | None = None
    step_pattern: str | None = None
    skip_bad: bool | None = None  # None if the caller is no command with these flags
    tensorwise: bool = False


def edm2_time(path: Path, kimg: int, batch: int | None) -> tuple[int, bool]:
    """The samples that a file name's thousands stand for, and whether that is certain."""
    latest = (kimg * 1000 + 999) // (batch or 1024) * (batch or 1024)
    if latest // 1000 == kimg:
        return latest, batch is None or latest - batch < kimg * 1000
    if batch:
        raise PosthocError(f"{path}: no multiple of --training_batch {batch} lies in thousand {kimg:,}.")
    return kimg * 1000, False


def edm2_snapshot(file: TensorFile, options: ReadOptions) -> Snapshot:
    named = EDM2_NAME.fullmatch(file.path.name)
    if named is None:
        raise PosthocError(f"{file.path} is not named like PREFIX-KIMG-STD.pkl, so its length is unknown.")
    time, certain = file.metadata["nimg"], True
    if time is None:
        time, certain = edm2_time(file.path, int(named[2]), options.training_batch)
    try:
        profile = PowerProfile.from_std(float(named[3]))
    except PosthocError as error:
        raise PosthocError(f"{file.path}: {error}") from None
    copied = frozenset(file.metadata["buffers"])
    snapshot = Snapshot(file.path, "edm2", named[1], time, profile, file.entries, copied, files=[("", file)])
    snapshot.certain, snapshot.dated_by = certain, "name" if file.metadata["nimg"] is None else "stored"
    return snapshot


def ema_pytorch_snapshot(file: TensorFile, index: int, calls: int, options: ReadOptions) -> Snapshot:
    widths, every = options.sigma_rels, options.update_every
    if not widths or not every:
        raise PosthocError(
            f"{file.path.parent} holds ema-pytorch snapshots, which do not record how they were made. Give "
            "--sigma_rels, in their original order, and --update_every (100 if the training left it unset)."
        )
    if index >= len(widths):
        raise PosthocError(
            f"{file.path} is of average number {index + 1}, but --sigma_rels has {len(widths)}."
        )
    # ema-pytorch skips updates without adjusting its decay, so it tracks a longer average than was asked.
    exponent = (PowerProfile.from_std(widths[index]).exponent + 1) / every - 1
    if exponent <= -0.5:
        raise PosthocError(
            f"with update_every {every}, ema-pytorch's sigma_rel {widths[index]} tracked the exponent "
            f"{exponent:.2f}, which is mostly the first steps. Nothing can be reconstructed at -0.5 or below."
        )
    entries = {
        name.removeprefix("ema_model."): entry
        for name, entry in file.entries.items()
        if name.startswith("ema_model.")
    }
    # Updates fall on calls 1, every + 1, ..., and call n blends as if it were at time n + 1.
    end = (calls - 1) // every * every + 2
    profile = PowerProfile(exponent)
    files = [("", replace(file, entries=entries))]
    snapshot = Snapshot(file.path, "ema-pytorch", "ema", calls, profile, entries, files=files)
    snapshot.lead, snapshot.dated_by = end - calls, "name"
    return snapshot


def checkpoint_snapshot(found: Found, run: str, counts: str) -> Snapshot:
    checkpoint = found.checkpoint
    assert checkpoint is not None and found.time is not None
    return Snapshot(
        found.path,
        "checkpoint",
        run,
        found.time,
        PLAIN,
        checkpoint.entries,
        files=checkpoint.files,
        marks=found.marks,
        figure=found.figure,
        counts=counts,
        dated_by=found.dated_by,
        origin=checkpoint,
        label=found.label,
    )
