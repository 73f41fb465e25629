"""Averages of any length, made after training."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from posthoc.ema.advice import doubt, is_doubtful
from posthoc.ema.batchnorm import (
    STALE_STATISTICS,
    STATISTICS,
    Recompute,
    has_stale_statistics,
    recomputed_statistics,
)
from posthoc.ema.collection import Length, SnapshotSet
from posthoc.ema.output_folder import OutputFolder
from posthoc.ema.outputs import FORMATS, OutputForm
from posthoc.ema.plans import Plan, WeightedSum
from posthoc.ema.point import Weights
from posthoc.ema.profiles import ExponentialProfile, Profile, UniformProfile, as_profile
from posthoc.ema.snapshots import RESULT_PREFIX, check_prefix
from posthoc.ema.summing.combine import Progress
from posthoc.ema.summing.execution import InMemory, result_dtypes
from posthoc.errors import PosthocError, warn
from posthoc.progress import bar
from posthoc.weights.layout import FLOATS

if TYPE_CHECKING:
    import torch

__all__ = ["Reconstruction", "reconstruct", "reconstruct_each"]

Source = str | os.PathLike[str] | SnapshotSet
Request = Callable[[], Profile]
"""Asked again after a damaged snapshot is dropped, since the last five are then others."""
T = TypeVar("T")


@dataclass(frozen=True)
class Reconstruction:
    """One result: in memory as `weights`, or on disk at `path`."""

    time: int
    profile: Profile
    predicted_error: float | None
    truncation_error: float | None = None  # the share of a LoRA's change, by norm, that its rank cut off
    weights: "dict[str, torch.Tensor] | None" = None
    path: Path | None = None
    skipped: bool = False


def _result(target: WeightedSum, **where: Any) -> Reconstruction:
    return Reconstruction(target.time, target.profile, target.error, target.truncation, **where)


@dataclass
class _Job:
    snapshots: SnapshotSet
    at: int | None
    solver: str
    rank: int | None
    dtype: str | None
    device: str
    recompute: Recompute | None
    files: OutputFolder | None

    def solve(self, requests: Sequence[Request]) -> list[WeightedSum]:
        profiles = dict.fromkeys(request() for request in requests)
        return self.snapshots.targets(list(profiles), self.at, self.solver)

    def _in_memory(self, plan: Plan, dtype: str | None, progress: Progress | None = None) -> list[Weights]:
        memory = InMemory(plan, result_dtypes(plan.targets[0].latest, dtype))
        self.snapshots.make(plan, memory, self.device, progress)
        return memory.states

    def run(self, requests: Sequence[Request], progress: Progress) -> list[Reconstruction]:
        """One pass over the snapshots, and with `recompute` one more for each average."""
        plan = self.snapshots.plan(self.solve(requests), self.rank)
        for target in plan.targets:
            if self.recompute:
                (weights,) = self._in_memory(replace(plan, targets=[target]), None)
                plan.give(target, recomputed_statistics(self.recompute, weights))
        if self.files:
            self.files.write(plan, self.device, progress)
            return [_result(target, path=self.files.path(target)) for target in plan.targets]
        states = self._in_memory(plan, self.dtype, progress)
        return [_result(target, weights=state) for target, state in zip(plan.targets, states, strict=True)]


def _listed(value: T | Sequence[T] | None) -> Sequence[T]:
    if value is None:
        return ()
    return value if isinstance(value, Sequence) else (value,)


def _dtype_name(dtype: "torch.dtype | str | None", form: str) -> str | None:
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    for value, choices in ((name or FLOATS[0], FLOATS), (form, FORMATS)):
        if value not in choices:
            raise PosthocError(f"'{value}' is not one of: {', '.join(choices)}.")
    return name


def _opened(snapshots: Source, options: dict[str, Any]) -> SnapshotSet:
    if not isinstance(snapshots, SnapshotSet):
        return SnapshotSet.open(snapshots, **options)
    if options:
        warn(f"{', '.join(options)} is ignored: these snapshots are open. Give it to SnapshotSet.open.")
    return snapshots


def reconstruct_each(
    snapshots: Source,
    lengths: Sequence[Length] = (),
    *,
    decay: float | Sequence[float] | None = None,
    half_life: float | Sequence[float] | None = None,
    window: float | Sequence[float] | None = None,
    last: int | Sequence[int] | None = None,
    best: int | Sequence[int] | None = None,
    maximize: bool | None = None,
    warmup: float | None = None,
    at: int | None = None,
    kimg: int | None = None,
    solver: str = "drift",
    dtype: "torch.dtype | str | None" = None,
    rank: int | None = None,
    recompute: Recompute | None = None,
    device: "torch.device | str" = "cpu",
    batch: int | None = None,
    progress: Callable[[float], None] | None = None,
    outdir: str | os.PathLike[str] | None = None,
    outprefix: str = RESULT_PREFIX,
    format: str = "same",
    skip: bool = False,
    **options: Any,
) -> Iterator[Reconstruction]:
    """Yield an average for each of `lengths`, which are stds or profiles; with `outdir`, as files.

    `decay` to `best` add more, as in `reconstruct`, and may be lists. `batch` averages, by default all, are
    made in each pass over the snapshots. `progress` is told the share of the work that is done.
    """
    profiles, kind = [as_profile(length) for length in lengths], _dtype_name(dtype, format)
    if at is not None and kimg is not None:
        raise PosthocError("give the time exactly (--at) or in thousands (--outkimg), not both.")
    if warmup is not None and not (_listed(decay) or _listed(half_life)):
        warn("warmup is ignored: it applies only to decay and half_life.")
    if maximize is not None and not _listed(best):
        raise PosthocError("--maximize and --minimize apply only to --best.")
    snapshots = _opened(snapshots, options)
    at = at if kimg is None else snapshots.time_in_thousand(kimg)
    profiles += [snapshots.decay_profile(value, warmup) for value in _listed(decay)]
    profiles += [ExponentialProfile(value, warmup) for value in _listed(half_life)]
    profiles += [UniformProfile(value) for value in _listed(window)]
    requests: list[Request] = [partial(as_profile, profile) for profile in profiles]
    requests += [partial(snapshots.even_mean, count, at=at) for count in _listed(last)]
    choose_best = partial(snapshots.even_mean, at=at, best=True, maximize=maximize)
    requests += [partial(choose_best, count) for count in _listed(best)]
    if not requests or (batch is not None and batch < 1):
        raise PosthocError("ask for at least one length, in batches of at least 1.")
    check_prefix(outprefix)
    form = OutputForm(format, kind)
    files = None if outdir is None else OutputFolder(snapshots, Path(outdir), outprefix, form, rank)
    job = _Job(snapshots, at, solver, rank, kind, str(device), recompute, files)
    by_profile: dict[Profile, Request] = {}
    for request in requests:
        by_profile.setdefault(request(), request)
    requests = list(by_profile.values())
    targets = snapshots.despite_damage(partial(job.solve, requests))
    if files:
        files.check(targets)
    if doubtful := [target for target in targets if is_doubtful(target)]:
        more = f" {len(doubtful) - 1} more of the lengths are in doubt too." if doubtful[1:] else ""
        warn(doubt(doubtful[0], snapshots) + more)
    if recompute is None and any(map(has_stale_statistics, targets)):
        warn(STALE_STATISTICS)
    elif recompute and not any(name.endswith(STATISTICS) for name in targets[0].latest.entries):
        raise PosthocError(f"recompute measures BatchNorm's statistics, and {snapshots.folder} holds none.")
    return _results(job, requests, batch or len(targets), skip and not recompute, progress)


def _results(
    job: _Job, asked: list[Request], batch: int, skip: bool, progress: Progress | None
) -> Iterator[Reconstruction]:
    requests = asked
    if skip and job.files:
        solved = {target.profile: target for target in job.solve(asked)}
        done = {profile: target for profile, target in solved.items() if job.files.is_done(target)}
        requests = [request for request in asked if request() not in done]
        yield from (_result(target, path=job.files.path(target), skipped=True) for target in done.values())
    with bar("averaging, percent", 100) as shown:

        def report(start: int, size: int, share_of_pass: float) -> None:
            share = (start + share_of_pass * size) / len(requests)
            shown.advance(int(100 * share) - shown.done)
            if progress:
                progress(share)

        for start in range(0, len(requests), batch):
            part = requests[start : start + batch]
            yield from job.snapshots.despite_damage(partial(job.run, part, partial(report, start, len(part))))


def reconstruct(
    folder: Source,
    std: Length = None,
    *,
    decay: float | None = None,
    half_life: float | None = None,
    window: float | None = None,
    last: int | None = None,
    best: int | None = None,
    maximize: bool | None = None,
    warmup: float | None = None,
    at: int | None = None,
    kimg: int | None = None,
    solver: str = "drift",
    dtype: "torch.dtype | str | None" = None,
    rank: int | None = None,
    recompute: Recompute | None = None,
    device: "torch.device | str" = "cpu",
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> "dict[str, torch.Tensor]":
    """The state dict of one average, from the snapshots or checkpoints in `folder`.

    Give its length as a power profile's `std`, a `decay` per step, a `half_life` or a uniform `window`, or
    ask for the even mean of the `last` or the `best` so many checkpoints. It ends `at` a time, by default the
    last. `recompute` takes the average and returns it with BatchNorm's statistics measured again. `options`,
    such as `prefix`, go to `SnapshotSet.open`.
    """
    if sum(length is not None for length in (std, decay, half_life, window, last, best)) != 1:
        raise PosthocError("give exactly one of std, decay, half_life, window, last and best.")
    (result,) = reconstruct_each(
        _opened(folder, options),
        [] if std is None else [std],
        decay=decay,
        half_life=half_life,
        window=window,
        last=last,
        best=best,
        maximize=maximize,
        warmup=warmup,
        at=at,
        kimg=kimg,
        solver=solver,
        dtype=dtype,
        rank=rank,
        recompute=recompute,
        device=device,
        progress=progress,
    )
    assert result.weights is not None
    return result.weights
