"""The snapshots of one run, and the averages that can be made from them."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from posthoc.ema.checkpoint import LeftOut
from posthoc.ema.finding.baselines import Baseline, find_baselines
from posthoc.ema.finding.catalogue import Catalogue
from posthoc.ema.finding.discovery import Beside, find_snapshots, leave_out, read_catalogue
from posthoc.ema.finding.foreign import ReadOptions
from posthoc.ema.finding.opening import open_checkpoint
from posthoc.ema.outputs import OutputForm
from posthoc.ema.plans import Plan, WeightedSum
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
from posthoc.ema.soundness import check_constants
from posthoc.ema.structure import Structure
from posthoc.ema.summing.blocks import Tally
from posthoc.ema.summing.combine import Progress
from posthoc.ema.summing.execution import Destination, InMemory, execute, result_dtypes
from posthoc.ema.summing.streaming import LazyAverage
from posthoc.errors import PosthocError, warn
from posthoc.weights.layout import DamagedFile

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = ["SnapshotSet"]

Length = float | Profile | Mapping[int, float] | None  # see `as_profile`
T = TypeVar("T")
_DECAYED = 0.5  # of the highest rate
_MAX_SOURCES = 2048  # The solve takes memory by the square of this.


def _without_negligible(row: np.ndarray, error: float) -> np.ndarray:
    """Zero the earliest coefficients while their sum is far below the error, so those files go unread."""
    row = np.where(np.abs(row).cumsum() < 0.005 * min(error, 0.01), 0, row)
    return row / row.sum()


class SnapshotSet:
    """Works alike on posthoc's snapshots, EDM2's pickles, ema-pytorch's files and plain checkpoints."""

    def __init__(
        self, folder: Path, snapshots: list[Snapshot], options: ReadOptions, beside: Beside | None = None
    ) -> None:
        self.folder, self.snapshots, self.options = folder, snapshots, options
        self._beside = beside or Beside()
        self.passes = self.bytes_read = 0  # that this process has spent on averages
        self._roundings: dict[tuple[Snapshot, ...], float] = {}
        self._dtypes = {snapshot: main_dtype(snapshot) for snapshot in snapshots}
        self.structure = Structure(snapshots, tensorwise=options.tensorwise)
        self.pairs = self.structure.pairs

    @classmethod
    def open(cls, folder: str | os.PathLike[str], prefix: str | None = None, **options: Any) -> "SnapshotSet":
        """`folder` may also be a run, or on the Hub. `options` are the fields of `ReadOptions`."""
        how = ReadOptions(prefix=prefix, **options)
        return cls.in_catalogue(read_catalogue(folder, how), how)

    @classmethod
    def in_catalogue(cls, catalogue: Catalogue, options: ReadOptions) -> "SnapshotSet":
        snapshots, beside = find_snapshots(catalogue, options)
        return cls(snapshots[0].path.parent, snapshots, options, beside)

    @classmethod
    def open_all(cls, folder: str | os.PathLike[str], **options: Any) -> list["SnapshotSet"]:
        """Every run of other trainers' checkpoints in a folder, or only the one that `prefix` names."""
        how = ReadOptions(**options)
        catalogue = read_catalogue(folder, how)
        return [
            cls.in_catalogue(catalogue, replace(how, prefix=name))
            for name, run in catalogue.runs.items()
            if how.prefix in (None, name) and any(isinstance(item, Snapshot) and item.origin for item in run)
        ]

    @classmethod
    def of_model(cls, path: str | os.PathLike[str], **options: Any) -> "SnapshotSet":
        """One file or folder as a run of its own. A trainer's output folder gives the model at its top."""
        path, how = Path(path), ReadOptions(**options)
        model = open_checkpoint(path, how.key)
        snapshot = Snapshot(path, "checkpoint", path.name, 1, PLAIN, model.entries, files=model.files)
        snapshot.origin = model
        return cls(path, [snapshot], how, Beside(list(model.left_out)))

    def alone(self, snapshot: Snapshot) -> "SnapshotSet":
        """A run of one snapshot, such as a baseline's."""
        return SnapshotSet(self.folder, [snapshot], self.options)

    @cached_property
    def baselines(self) -> list[Baseline]:
        """What its owner would ship anyway: the trainer's best, its EMA and its finished file."""
        return find_baselines(self.snapshots, self._beside.spares, self.options.key)

    @property
    def left_out(self) -> list[LeftOut]:
        """The weight files in its folder, and in its last checkpoint, that are in no average."""
        return self._beside.left_out

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the files that each checkpoint has side by side, such as Wan 2.2's two experts."""
        return tuple(self.snapshots[-1].parts)

    @property
    def paths(self) -> list[Path]:
        """What no output may overlap."""
        return [path for snapshot in self.snapshots for path in snapshot.paths]

    @property
    def rates(self) -> dict[int, float]:
        """The learning rate by time, as far as the trainer logged it or stored it with its checkpoints."""
        facts = {item.time: item.origin.facts for item in self.snapshots if item.origin}
        log = facts[max(facts)].log.get("learning_rate", np.empty((2, 0))) if facts else np.empty((2, 0))
        logged = {int(step): float(rate) for step, rate in log.T}
        return logged or {time: stored.rate for time, stored in facts.items() if stored.rate is not None}

    @property
    def rate_decayed(self) -> bool | None:
        """Whether the rate had fallen to under half of its highest by the end. None if that is not known."""
        rates, origin = self.rates, self.snapshots[-1].origin
        full = origin.facts.full_rate if origin else None
        if len(rates) < 2 and not (rates and full):
            return None
        last, highest = rates[max(rates)], max(rates.values())
        if len(rates) > 1 and last >= highest > min(rates.values()):  # It was still warming up.
            return False
        return last < _DECAYED * max(highest, full or 0)

    def how_to_load(self, output: Path) -> str | None:
        """A sentence on how to load an output in the inputs' form, where the trainer's usual way does not."""
        origin = self.snapshots[-1].origin
        if origin is None or origin.facts.loading is None:
            return None
        call = origin.facts.loading.format(path=str(output), folder=str(output.parent), name=output.name)
        return f"It holds no state to resume from. Load it with: {call}"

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
        key = tuple(sources)
        if key not in self._roundings:
            self._roundings[key] = measure_rounding(sources)
        return np.array([ridge(self._roundings[key], self._dtypes[snapshot]) for snapshot in sources])

    def targets(
        self, lengths: Sequence[Length], at: int | None = None, solver: str = "drift"
    ) -> list[WeightedSum]:
        """Several lengths that end at one time, by default the last. A mixture has its own end."""
        profiles = [as_profile(length) for length in lengths]
        unsolved = [profile for profile in profiles if not isinstance(profile, MixedProfile)]
        solved = iter(self._solve(unsolved, self.last_time if at is None else at, solver) if unsolved else ())
        return [self._mix(item) if isinstance(item, MixedProfile) else next(solved) for item in profiles]

    def _mix(self, profile: MixedProfile) -> WeightedSum:
        plain = {snapshot.time: snapshot for snapshot in self.snapshots if snapshot.profile == PLAIN}
        if missing := [time for time, _ in profile.coefficients if time not in plain]:
            raise PosthocError(f"{self.folder} holds no plain checkpoint at {missing[0]:,} {self.unit}.")
        coefficients = {plain[time]: share for time, share in profile.coefficients}
        latest = list(coefficients)[-1]
        return WeightedSum(latest.time, profile, "given", coefficients, 0.0, latest)

    def _solve(self, profiles: Sequence[Profile], at: int, solver: str) -> list[WeightedSum]:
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
            known = float(error) if math.isfinite(error) else None
            targets.append(WeightedSum(int(at), profile, solver, coefficients, known, latest))
        return targets

    def predicted_error(self, std: Length, at: int | None = None) -> float:
        """The expected distance from the true average, where the plain weights' distance is 1."""
        error = self.targets([std], at)[0].error
        return float("nan") if error is None else error

    def plan(self, targets: Sequence[WeightedSum], rank: int | None = None) -> Plan:
        self.structure.check(rank, mixed=any(len(target.coefficients) > 1 for target in targets))
        return Plan(list(targets), self.pairs, rank, self.structure.spectral_norms)

    def despite_damage(self, work: Callable[[], T]) -> T:
        """Run `work`. With `skip_bad`, drop each snapshot that turns out to be damaged and start again."""
        while True:
            try:
                return work()
            except DamagedFile as error:
                if not self._others_than(error):
                    raise
                leave_out(error, self.options)
                self.drop(error)

    def _others_than(self, error: DamagedFile) -> list[Snapshot]:
        """The snapshots that would stay without the damaged one. Empty if it is none of them."""
        damaged = Path(str(error.path))
        rest = [item for item in self.snapshots if not any(map(damaged.is_relative_to, item.paths))]
        return rest if len(rest) < len(self.snapshots) else []

    def drop(self, error: DamagedFile) -> bool:
        """Go on without the snapshot that is damaged or gone. False if it is another run's, or the last."""
        rest = self._others_than(error)
        if rest:
            dropped = [item for item in self.snapshots if item not in rest]
            self._beside.left_out += [LeftOut(item.path, error.reason) for item in dropped]
            self.snapshots = rest
            self.__dict__.pop("baselines", None)
        return bool(rest)

    def _account(self, plan: Plan, tally: Tally) -> None:
        self.bytes_read += tally.nbytes
        if tally.not_finite:
            check_constants(plan.sources[-1], tally.not_finite, self.snapshots)

    def make(
        self, plan: Plan, destination: Destination, device: str, progress: Progress | None = None
    ) -> None:
        """One pass over the snapshots."""
        self.passes += 1
        self._account(plan, execute(plan, destination, device, progress))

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
            memory = InMemory(plan, result_dtypes(plan.targets[0].latest, None))
            if shared and world_size() > 1:
                self.passes += 1
                self._account(plan, execute_together(plan, memory, str(device)))
            else:
                self.make(plan, memory, str(device))
            return memory.states

        return self.despite_damage(work) if wanted else []

    def weights(self, std: Length, at: int | None = None) -> dict[str, "Tensor"]:
        """One state dict, in float32 or better."""
        return self.many([(std, at)])[0]

    def tensors(self, length: Length, at: int | None = None) -> LazyAverage:
        """An average as `write_average` would store it, each tensor summed when it is asked for."""
        plan = self.plan(self.targets([length], at))
        self.passes += 1
        return LazyAverage(plan, OutputForm().dtypes(plan.targets[0].latest), self._account)
