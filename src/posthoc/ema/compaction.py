"""Choosing the snapshots worth keeping."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.profiles import PowerProfile
from posthoc.ema.snapshots import Snapshot
from posthoc.ema.solver import DriftSystem, covariance, paper_coefficients
from posthoc.errors import PosthocError
from posthoc.storage.atomic import atomic_path

STDS = tuple(round(0.02 + 0.005 * step, 3) for step in range(47))
_EXCHANGE_ROUNDS, _MAX_EXCHANGED = 4, 128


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
        matrix, right = replace(
            whole, sources=whole.sources[np.ix_(alive, alive)], cross=whole.cross[alive]
        ).bordered()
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
    for candidate in [*range(len(sources))] * _EXCHANGE_ROUNDS if keep <= _MAX_EXCHANGED else ():
        if candidate not in alive:
            alive = selection.drop([*alive, candidate], needed, 1)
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
