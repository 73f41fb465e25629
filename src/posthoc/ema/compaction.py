"""Choosing the snapshots worth keeping, and keeping only those."""

import filecmp
import itertools
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from posthoc import progress
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.catalogue import SNAPSHOTS
from posthoc.ema.profiles import PowerProfile
from posthoc.ema.readers import deleting_from
from posthoc.ema.snapshots import Snapshot
from posthoc.ema.solver import DriftSystem, covariance, paper_coefficients
from posthoc.ema.soundness import check_sound
from posthoc.ema.summary import SHOWN_STDS, errors_by_std
from posthoc.errors import PosthocError
from posthoc.storage.atomic import discard, recover
from posthoc.storage.copying import copy_inside
from posthoc.storage.lock import sole_writer
from posthoc.storage.replacing import check_apart, replacing

__all__ = ["Compaction", "compact"]

STDS = tuple(round(0.02 + 0.005 * step, 3) for step in range(47))
_EXCHANGE_ROUNDS, _MAX_EXCHANGED = 4, 128
_SHOWN_TIMES = 16
_OUT = "output folder"


class _Selection:
    """Judges a subset of the sources by its squared errors, in units of those it is meant to match.

    Those are the paper's solver's with all the files, or where that does not apply, the drift solver's.
    """

    def __init__(
        self, snapshots: SnapshotSet, sources: list[Snapshot], stds: Sequence[float], times: Sequence[int]
    ) -> None:
        averages, (end, _) = [source.average for source in sources], sources[-1].average
        profiles = [PowerProfile.from_std(std) for std in stds]
        targets = [(time, profile) for time in (end, *times) for profile in profiles]
        self.system = system = DriftSystem.build(averages, end, profiles, snapshots.ridges(sources))
        system.cross = covariance(averages, targets) / end
        system.own = np.array([covariance([one], [one])[0, 0] / end for one in targets])
        power = all(isinstance(source.profile, PowerProfile) for source in sources)
        reference = paper_coefficients(averages, targets) if power else system.best()
        self.units = system.squared_errors(reference).clip(1e-18)

    def drop(self, alive: list[int], needed: set[int], count: int) -> list[int]:
        """Drop, one at a time, the source that is missed least."""
        whole = self.system
        system = replace(whole, sources=whole.sources[np.ix_(alive, alive)], cross=whole.cross[alive])
        matrix, right = system.bordered()
        inverse, x = np.linalg.inv(matrix), np.linalg.solve(matrix, right)
        free = [row for row, source in enumerate(alive) if source not in needed]
        for _ in range(count):
            # Holding one coefficient at zero costs its square over the inverse's diagonal entry.
            rises = (x[free] ** 2 / self.units).sum(1) / np.abs(inverse.diagonal()[free]).clip(1e-300)
            row = free.pop(int(rises.argmin()))
            column = inverse[:, row] / inverse[row, row]
            x -= np.outer(column, x[row])
            inverse -= np.outer(column, inverse[row])
        return sorted([*needed, *(alive[row] for row in free)])


def choose(
    snapshots: SnapshotSet, keep: int, stds: Sequence[float] = STDS, times: Sequence[int] = ()
) -> list[Snapshot]:
    """The `keep` snapshots that best serve `stds` at the end of the run, and at the earlier `times`."""
    if keep >= len(snapshots.snapshots):
        return list(snapshots.snapshots)
    sources = snapshots.sources(snapshots.last_time)
    # One snapshot at each stopping point stays: it has that moment's buffers.
    ends = {snapshots.sources(time)[-1] for time in (snapshots.last_time, *times)}
    needed = {index for index, source in enumerate(sources) if source in ends}
    if keep < len(needed):
        raise PosthocError(f"{len(needed)} stopping points need at least {len(needed)} files, not {keep}.")
    selection, alive = _Selection(snapshots, sources, stds, times), list(range(len(sources)))
    while len(alive) > keep:
        # Updates of the inverse lose digits, so it is computed afresh every few drops.
        alive = selection.drop(alive, needed, min(len(alive) - keep, 1 + len(alive) // 16))
    # Early drops were decided among files that have since gone, so each gets further chances.
    rounds = _EXCHANGE_ROUNDS if keep <= _MAX_EXCHANGED else 0
    for _, candidate in itertools.product(range(rounds), range(len(sources))):
        if candidate not in alive:
            alive = selection.drop([*alive, candidate], needed, 1)
    return [sources[index] for index in alive]


def _files(path: Path) -> list[Path]:
    return sorted(item for item in (path, *path.rglob("*")) if item.is_file())


def _copies(snapshots: Sequence[Snapshot], folder: Path) -> dict[Path, Path]:
    """Each of the snapshots' files and folders, by its copy in `folder`."""
    return {
        folder / (path.name if snapshot.parts else snapshot.name): path
        for snapshot in snapshots
        for path in snapshot.paths
    }


def _holds_copies(folder: Path, snapshots: Sequence[Snapshot]) -> bool:
    """Whether `folder` holds these snapshots and nothing else, as an earlier call leaves it."""
    copies = _copies(snapshots, folder).items()
    originals = {copy / file.relative_to(path): file for copy, path in copies for file in _files(path)}
    if set(_files(folder)) != set(originals):
        return False
    return all(filecmp.cmp(copy, original, shallow=False) for copy, original in originals.items())


def _copy(snapshots: Sequence[Snapshot], source: Path, folder: Path) -> None:
    recover(folder.parent)
    recover(folder)
    if folder.is_file() or any(folder.glob("*")):
        if _holds_copies(folder, snapshots):
            return
        raise PosthocError(f"{folder} is not an empty folder. Choose a new one.")
    with replacing(folder, ours=lambda _: False, flag=_OUT) as draft:
        draft.mkdir()
        for snapshot in progress.each(snapshots, "copying", len(snapshots)):
            for copy, path in _copies([snapshot], draft).items():
                if path.is_file():
                    shutil.copyfile(path, copy)
                    continue
                # Weights that are links to elsewhere are what was averaged, so they go along.
                linked = [file.path for _, file in snapshot.files if file.path.is_symlink()]
                ignore = partial(_named_in, linked)
                copy_inside(path, copy, path if path.is_symlink() or snapshot.label else source, ignore)
                for file in linked:
                    shutil.copyfile(file, copy / file.relative_to(path))


def _named_in(paths: Sequence[Path], folder: str, _: list[str]) -> list[str]:
    return [path.name for path in paths if path.parent == Path(folder)]


def _delete(snapshots: Sequence[Snapshot]) -> None:
    for count, snapshot in enumerate(snapshots):
        try:
            for path in snapshot.paths:
                discard(path)
        except PosthocError as error:
            gone = ", ".join(item.name for item in snapshots[:count])
            raise PosthocError(f"{error} Deleted before it: {gone or 'nothing'}.") from error


def _protected(snapshots: SnapshotSet) -> dict[Snapshot, str]:
    """What stays whatever the choice, and why."""
    inside = [file for item in snapshots.snapshots for file in item.path.glob("*")]
    nearby = [*snapshots.folder.iterdir(), *inside]
    links = {path: path.resolve() for path in nearby if path.is_symlink()}
    reasons = {}
    for snapshot in snapshots.snapshots:
        real = [path.resolve() for path in snapshot.paths]
        if snapshot.marks:
            reasons[snapshot] = f"its trainer's {' and '.join(sorted(snapshot.marks))}"
            continue
        for link, target in links.items():
            if any(map(target.is_relative_to, real)) and not link.is_relative_to(snapshot.path):
                reasons[snapshot] = f"{link.relative_to(snapshots.folder)} links to it"
    return reasons


@dataclass(frozen=True)
class Compaction:
    """What stays and what it costs, in plain values. Snapshots go by their names."""

    unit: str
    kept: list[str]
    dropped: list[str]
    protected: dict[str, str]  # those kept for another reason than their use to averages, and the reason
    bytes_before: int
    bytes_after: int
    errors: list[dict[str, float]]  # predicted for each std, before and after, at the end of the run
    lost_times: list[int]
    earlier: list[dict[str, Any]]  # such errors at earlier times
    out: str | None
    deleted: bool


def _errors(
    before: SnapshotSet, after: SnapshotSet, stds: Sequence[float], at: int
) -> list[dict[str, float]]:
    old, new = errors_by_std(before, stds, at), errors_by_std(after, stds, at)
    return [{"std": std, "before": old[std], "after": new[std]} for std in stds]


def _earlier_times(snapshots: SnapshotSet) -> list[int]:
    times = [time for time in snapshots.times if time < snapshots.last_time]
    stride = 1 + len(times) // _SHOWN_TIMES
    return times[::-stride]


def _run_folder(folder: Path) -> Path | None:
    """The run whose lock covers `folder`, if there is one."""
    places = (folder.resolve(), folder.resolve().parent)
    return next((run for run in places if (run / "run.json").is_file() and (run / SNAPSHOTS).is_dir()), None)


def compact(
    folder: str | os.PathLike[str],
    keep: int,
    *,
    lengths: Sequence[float] | None = None,
    at: Sequence[int] = (),
    out: str | os.PathLike[str] | None = None,
    delete: bool = False,
    **options: Any,
) -> Compaction:
    """Choose the `keep` snapshots that best serve `lengths`; copy them to `out`, or `delete` the rest.

    Nothing is copied or deleted until every kept file has been read and found sound. What a trainer marks as
    its best or last stays too, beyond `keep`. `options` go to `SnapshotSet.open`.
    """
    with ExitStack() as stack:
        if delete:
            # Only a local path may be deleted from, never the Hub's cache.
            folder = Path(folder).expanduser()
            if run := _run_folder(folder):
                stack.enter_context(sole_writer(run))
        before = SnapshotSet.open(folder, **options)
        if delete:
            stack.enter_context(deleting_from(before.folder))
        if out is not None:
            if Path(out).is_dir() and Path(out).samefile(before.folder):
                raise PosthocError(
                    f"{out} is not an empty folder: the snapshots are in it. Choose a new one."
                )
            check_apart(Path(out), before.paths, _OUT)
        checked: set[Snapshot] = set()

        def choose_sound() -> list[Snapshot]:
            chosen = choose(before, keep, lengths or STDS, at)
            if out is not None or delete:
                staying = {*chosen, *_protected(before)} - checked
                unread = [snapshot for snapshot in before.snapshots if snapshot in staying]
                for snapshot in progress.each(unread, "checking", len(unread)):
                    check_sound(snapshot, before.snapshots)
                    checked.add(snapshot)
            return chosen

        chosen = before.despite_damage(choose_sound)
        protected = {item: why for item, why in _protected(before).items() if item not in chosen}
        kept = [snapshot for snapshot in before.snapshots if snapshot in chosen or snapshot in protected]
        dropped = [snapshot for snapshot in before.snapshots if snapshot not in kept]
        after, shown = SnapshotSet(before.folder, kept, before.options), lengths or SHOWN_STDS
        times = sorted({*_earlier_times(before), *at})
        result = Compaction(
            unit=before.unit,
            kept=[snapshot.name for snapshot in kept],
            dropped=[snapshot.name for snapshot in dropped],
            protected={snapshot.name: reason for snapshot, reason in protected.items()},
            bytes_before=sum(snapshot.nbytes for snapshot in before.snapshots),
            bytes_after=sum(snapshot.nbytes for snapshot in kept),
            errors=_errors(before, after, shown, before.last_time),
            lost_times=sorted(set(before.times) - set(after.times)),
            earlier=[{"time": time, "errors": _errors(before, after, shown, time)} for time in times],
            out=None if out is None else str(out),
            deleted=delete,
        )
        if out is not None:
            _copy(kept, before.folder, Path(out))
        if delete:
            recover(before.folder)
            _delete(dropped)
    return result
