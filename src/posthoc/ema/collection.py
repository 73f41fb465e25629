"""The snapshots of one run, and the averages that can be made from them."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from posthoc.ema.finding.discovery import find_snapshots, leave_out
from posthoc.ema.finding.foreign import ReadOptions
from posthoc.ema.finding.survey import snapshot_folder
from posthoc.ema.plans import Plan, Target, finite
from posthoc.ema.profiles import (
    PLAIN,
    ExponentialProfile,
    MixedProfile,
    PowerProfile,
    Profile,
    as_profile,
    same,
)
from posthoc.ema.ranking import worst_first
from posthoc.ema.rounding import main_dtype, measure_rounding, ridge
from posthoc.ema.snapshots import Snapshot
from posthoc.ema.solver import solve
from posthoc.ema.structure import Structure
from posthoc.ema.summing.blocks import Tally
from posthoc.ema.summing.combine import Progress
from posthoc.ema.summing.execution import Destination, InMemory, execute
from posthoc.errors import PosthocError, warn
from posthoc.storage.remote import localise
from posthoc.weights.layout import DamagedFile

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = ["SnapshotSet"]

Length = float | Profile | Mapping[int, float] | None  # see `as_profile`
T = TypeVar("T")
_MAX_SOURCES = 2048  # The solve takes memory by the square of this.


def _without_negligible(row: np.ndarray, error: float) -> np.ndarray:
    """Zero the earliest coefficients while their sum is far below the error, so those files go unread."""
    row = np.where(np.abs(row).cumsum() < 0.005 * min(error, 0.01), 0, row)
    return row / row.sum()


class SnapshotSet:
    """Works alike on posthoc's snapshots, EDM2's pickles, ema-pytorch's files and plain checkpoints."""

    def __init__(self, folder: Path, snapshots: list[Snapshot], options: ReadOptions) -> None:
        self.folder, self.snapshots, self.options = folder, snapshots, options
        self.passes = self.bytes_read = 0  # that this process has spent on averages
        self._roundings: dict[tuple[Snapshot, ...], float] = {}
        self._dtypes = {snapshot: main_dtype(snapshot) for snapshot in snapshots}
        self.structure = Structure(snapshots, tensorwise=options.tensorwise)
        self.pairs = self.structure.pairs

    @classmethod
    def open(cls, folder: str | os.PathLike[str], prefix: str | None = None, **options: Any) -> "SnapshotSet":
        """`folder` may also be a run, or on the Hub. `options` are the fields of `ReadOptions`."""
        how = ReadOptions(prefix=prefix, **options)
        snapshots = find_snapshots(snapshot_folder(localise(folder)), how)
        return cls(snapshots[0].path.parent, snapshots, how)

    @property
    def unit(self) -> str:
        return self.snapshots[0].unit

    @property
    def times(self) -> list[int]:
        return sorted({snapshot.time for snapshot in self.snapshots})

    @property
    def plain_times(self) -> list[int]:
        return sorted({snapshot.time for snapshot in self.snapshots if snapshot.profile == PLAIN})

    @property
    def last_time(self) -> int:
        """The latest time at which an average can end."""
        return (self.plain_times if self.pairs else self.times)[-1]

    @property
    def stds(self) -> list[float]:
        """The tracked power profiles."""
        return sorted({item.profile.std for item in self.snapshots if isinstance(item.profile, PowerProfile)})

    def time_in_thousand(self, kimg: int) -> int:
        """The time that EDM2's `kimg` names: a snapshot's exact time, if one lies in that thousand."""
        if self.unit != "samples":
            raise PosthocError(
                f"kimg counts samples, but these checkpoints count {self.unit}. Use --at, or at= in Python."
            )
        return max((time for time in self.times if time // 1000 == kimg), default=kimg * 1000)

    def decay_profile(self, decay: float, warmup: float | None = None) -> ExponentialProfile:
        """The classic EMA that keeps `decay` at each optimizer step."""
        last, batch = self.snapshots[-1], float(self.options.training_batch or 0)
        if self.unit != "samples":
            batch = 1
            if self.unit != "steps":
                warn(f"these checkpoints count {self.unit}, so the decay is applied once for each of those.")
        elif not batch and last.steps:
            batch = last.time / last.steps
        elif not batch:
            raise PosthocError(
                "a decay is per step, and these snapshots count samples. "
                "Give the run's batch size: --training_batch, or training_batch= in Python."
            )
        return ExponentialProfile.from_decay(decay, batch, warmup)

    def even_mean(
        self, count: int, *, best: bool = False, at: int | None = None, maximize: bool | None = None
    ) -> MixedProfile:
        """The mean of the last `count` plain checkpoints up to `at`, or of the best by their stored figures.

        `maximize` gives the figure's direction, in place of the one that the trainer or its name tells.
        """
        name = f"{'best' if best else 'last'} {count}"
        usable = [
            item for item in self.snapshots if item.profile == PLAIN and (at is None or item.time <= at)
        ]
        if best and usable:
            usable = worst_first(usable, maximize)
        if type(count) is not int or not 1 <= count <= len(usable):
            until = "" if at is None else f" up to {at:,} {self.unit}"
            raise PosthocError(
                f"cannot average the {name}: {self.folder} holds {len(usable)} plain checkpoints{until}"
                f"{' with a validation figure' if best else ''}."
            )
        return MixedProfile.even([snapshot.time for snapshot in usable[-count:]], name)

    def sources(self, at: int, solver: str = "drift") -> list[Snapshot]:
        """What an average that ends at `at` is made from: all up to the first snapshot that covers it."""
        usable = self.snapshots
        if self.pairs:
            usable = [snapshot for snapshot in usable if snapshot.profile == PLAIN]
        elif solver == "paper":
            usable = [item for item in usable if isinstance(item.profile, PowerProfile)] or usable
        if not 0 < at <= usable[-1].time:
            raise PosthocError(
                f"{at:,} {self.unit} is outside the run: "
                f"the snapshots in {self.folder} end at {usable[-1].time:,}."
            )
        until = min(snapshot.time for snapshot in usable if snapshot.time >= at)
        usable = [snapshot for snapshot in usable if snapshot.time <= until]
        if len(usable) > _MAX_SOURCES:
            half = _MAX_SOURCES // 2
            spread = np.random.default_rng(0).choice(len(usable) - half, half, replace=False)
            usable = [usable[index] for index in sorted(spread)] + usable[-half:]
        return usable

    def ridges(self, sources: Sequence[Snapshot]) -> np.ndarray:
        if (key := tuple(sources)) not in self._roundings:
            self._roundings[key] = measure_rounding(sources)
        return np.array([ridge(self._roundings[key], self._dtypes[snapshot]) for snapshot in sources])

    def targets(
        self, lengths: Sequence[Length], at: int | None = None, solver: str = "drift"
    ) -> list[Target]:
        """Several lengths that end at one time, by default the last. A mixture has its own end."""
        profiles = [as_profile(length) for length in lengths]
        unsolved = [profile for profile in profiles if not isinstance(profile, MixedProfile)]
        solved = iter(self._solve(unsolved, self.last_time if at is None else at, solver) if unsolved else ())
        return [self._mix(item) if isinstance(item, MixedProfile) else next(solved) for item in profiles]

    def _mix(self, profile: MixedProfile) -> Target:
        plain = {snapshot.time: snapshot for snapshot in self.snapshots if snapshot.profile == PLAIN}
        if missing := [time for time, _ in profile.coefficients if time not in plain]:
            raise PosthocError(f"{self.folder} holds no plain checkpoint at {missing[0]:,} {self.unit}.")
        coefficients = {plain[time]: share for time, share in profile.coefficients}
        latest = list(coefficients)[-1]
        return Target(latest.time, profile, "given", coefficients, 0.0, latest)

    def _solve(self, profiles: Sequence[Profile], at: int, solver: str) -> list[Target]:
        sources = self.sources(at, solver)
        last = sources[-1]
        end = at + last.lead if at == last.time else min(at, last.time + last.lead)
        averages = [snapshot.average for snapshot in sources]
        solution = solve(averages, end, profiles, ridge=self.ridges(sources), solver=solver)
        targets = []
        for profile, row, error in zip(profiles, solution.coefficients, solution.errors, strict=True):
            if solver == "drift" and not last.checksum:  # Files with a checksum are all read, to be checked.
                row = _without_negligible(row, error)
            coefficients = {snapshot: float(x) for snapshot, x in zip(sources, row, strict=True) if x}
            latest = next((item for item in sources if item.time == at and same(item.profile, profile)), last)
            targets.append(Target(int(at), profile, solver, coefficients, finite(error), latest))
        return targets

    def predicted_error(self, std: Length, at: int | None = None) -> float:
        """The expected distance from the true average, where the plain weights' distance is 1."""
        error = self.targets([std], at)[0].error
        return float("nan") if error is None else error

    def plan(self, targets: Sequence[Target], rank: int | None = None) -> Plan:
        self.structure.check(rank, mixed=any(len(target.coefficients) > 1 for target in targets))
        return Plan(list(targets), self.pairs, rank, self.structure.spectral_norms)

    def despite_damage(self, work: Callable[[], T]) -> T:
        """Run `work`. With `skip_bad`, drop each snapshot that turns out to be damaged and start again."""
        while True:
            try:
                return work()
            except DamagedFile as error:
                damaged = Path(str(error.path))
                rest = [item for item in self.snapshots if item.path not in (damaged, *damaged.parents)]
                if len(rest) in (0, len(self.snapshots)):
                    raise
                leave_out(error, self.options)
                self.snapshots = rest

    def _count(self, tally: Tally) -> None:
        self.passes += 1
        self.bytes_read += tally.nbytes

    def make(
        self, plan: Plan, destination: Destination, device: str, progress: Progress | None = None
    ) -> None:
        """One pass over the snapshots."""
        self._count(execute(plan, destination, device, progress))

    def hold(self, most_bytes: int) -> int:
        """Read the snapshots into memory, once, if they fit. Returns the bytes that they take there."""
        entries = [entry for snapshot in self.snapshots for entry in snapshot.entries.values()]
        paths = {entry.source for entry in entries if isinstance(entry.source, Path)}
        size = sum(path.stat().st_size for path in paths)
        if size > most_bytes or any(entry.chunks for entry in entries):
            return 0
        contents: dict[Path | bytes, bytes] = {path: path.read_bytes() for path in paths}
        for snapshot in self.snapshots:
            snapshot.entries = {
                name: entry._replace(source=contents.get(entry.source, entry.source))
                for name, entry in snapshot.entries.items()
            }
        return size

    def many(
        self,
        wanted: Sequence[tuple[Length, int | None]],
        device: "torch.device | str" = "cpu",
        *,
        shared: bool = False,
    ) -> list[dict[str, "Tensor"]]:
        """State dicts on the CPU for several `(length, at)`, in one pass. The sums run on `device`.

        With `shared`, every rank must make the same call: each reads a part, and all get the whole.
        """
        from posthoc.distributed import world_size
        from posthoc.ema.summing.sharing import execute_together

        def work() -> list[dict[str, "Tensor"]]:
            solved = {
                at: iter(self.targets([length for length, own in wanted if own == at], at))
                for at in {at for _, at in wanted}
            }
            plan = self.plan([next(solved[at]) for _, at in wanted])
            memory = InMemory(plan, None)
            if shared and world_size() > 1:
                self._count(execute_together(plan, memory, str(device)))
            else:
                self.make(plan, memory, str(device))
            return memory.states

        return self.despite_damage(work) if wanted else []

    def weights(self, std: Length, at: int | None = None) -> dict[str, "Tensor"]:
        """One state dict, in float32 or better."""
        return self.many([(std, at)])[0]
