"""Choosing the snapshots worth keeping."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.profiles import PowerProfile
from posthoc.ema.snapshots import Snapshot
from posthoc.ema.solver import DriftSystem, covariance
from posthoc.errors import PosthocError
from posthoc.storage.atomic import atomic_path

STDS = tuple(round(0.02 + 0.005 * step, 3) for step in range(47))


def _system(
    snapshots: SnapshotSet, sources: list[Snapshot], stds: Sequence[float], times: Sequence[int]
) -> DriftSystem:
    """One system for the targets of all times, on the scale of the last."""
    averages, (end, _) = [source.average for source in sources], sources[-1].average
    profiles = [PowerProfile.from_std(std) for std in stds]
    system = DriftSystem.build(averages, end, profiles, snapshots.ridges(sources))
    if targets := [(time, profile) for time in times for profile in profiles]:
        system.cross = np.hstack([system.cross, covariance(averages, targets) / end])
        system.own = np.append(system.own, [covariance([one], [one])[0, 0] / end for one in targets])
    return system


def _drop_some(system: DriftSystem, alive: list[int], needed: set[int], count: int) -> list[int]:
    """Drop, one at a time, the source whose loss raises the mean log error least."""
    part = DriftSystem(system.sources[np.ix_(alive, alive)], system.cross[alive], system.own, system.baseline)
    matrix, right = part.bordered()
    inverse, x = np.linalg.inv(matrix), np.linalg.solve(matrix, right)
    errors = np.maximum(part.squared_errors(x[:-1]), 1e-18)
    free = [row for row, source in enumerate(alive) if source not in needed]
    dropped = set()
    for _ in range(count):
        # Holding one coefficient at zero costs its square over the inverse's diagonal entry.
        rises = x[free] ** 2 / np.abs(inverse.diagonal()[free, None]).clip(1e-300)
        best = int(np.log(errors + rises).mean(1).argmin())
        row = free.pop(best)
        dropped.add(row)
        errors = errors + rises[best]
        column = inverse[:, row] / inverse[row, row]
        x -= np.outer(column, x[row])
        inverse -= np.outer(column, inverse[row])
    return [source for row, source in enumerate(alive) if row not in dropped]


def choose(
    snapshots: SnapshotSet, keep: int, stds: Sequence[float] = STDS, times: Sequence[int] = ()
) -> list[Snapshot]:
    """The `keep` snapshots that best serve `stds` at the end of the run, and at the earlier `times`."""
    if keep >= len(snapshots.snapshots):
        return list(snapshots.snapshots)
    sources = snapshots.sources(snapshots.last_time)
    # One snapshot at each stopping point stays: it has that moment's buffers.
    needed = {
        sources.index(s)
        for time in (snapshots.last_time, *times)
        if (s := snapshots.sources(time)[-1]) in sources
    }
    if keep < len(needed):
        raise PosthocError(f"{len(needed)} stopping points need at least {len(needed)} files, not {keep}.")
    system, alive = _system(snapshots, sources, stds, times), list(range(len(sources)))
    while len(alive) > keep:
        # Updates of the inverse lose digits, so it is computed afresh every few drops.
        alive = _drop_some(system, alive, needed, min(len(alive) - keep, 1 + len(alive) // 16))
    return [sources[index] for index in alive]


def copy_snapshots(snapshots: Sequence[Snapshot], folder: Path) -> None:
    """Copy into a new folder, which appears only once it is whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PosthocError(f"{folder} is not an empty folder. Choose a new one.")
    with atomic_path(folder.resolve()) as partial:
        partial.mkdir()
        for snapshot in snapshots:
            if snapshot.path.is_dir():
                shutil.copytree(snapshot.path, partial / snapshot.path.name)
            else:
                shutil.copyfile(snapshot.path, partial / snapshot.path.name)
