"""Averages of any length, made after training."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posthoc.ema.collection import Length, SnapshotSet
from posthoc.ema.outputs import FORMATS, Output, output_name, stored_record
from posthoc.ema.plans import Plan, Target
from posthoc.ema.profiles import ExponentialProfile, Profile, UniformProfile, as_profile
from posthoc.ema.snapshots import RESULT_PREFIX, check_prefix
from posthoc.errors import PosthocError, warn
from posthoc.storage.atomic import atomic_path
from posthoc.storage.layout import FLOATS, Files

if TYPE_CHECKING:
    import torch

__all__ = ["Reconstruction", "reconstruct", "reconstruct_each"]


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


def _result(target: Target, **where: Any) -> Reconstruction:
    return Reconstruction(target.time, target.profile, target.error, target.truncation, **where)


@dataclass
class _Job:
    snapshots: SnapshotSet
    at: int | None
    solver: str
    rank: int | None
    dtype: str | None
    device: str
    outdir: Path | None
    prefix: str
    form: str

    def solve(self, profiles: Sequence[Profile]) -> list[Target]:
        return self.snapshots.targets(profiles, self.at, self.solver)

    def path(self, target: Target) -> Path:
        assert self.outdir is not None
        return self.outdir / output_name(self.prefix, target, self.form)

    def is_done(self, target: Target) -> bool:
        record = stored_record(self.path(target), self.snapshots.options.key)
        return record is not None and record.get("time", target.time) == target.time

    def run(self, profiles: Sequence[Profile], progress: Callable[[float], None]) -> list[Reconstruction]:
        from posthoc.ema.execution import InMemory, execute

        plan = self.snapshots.plan(self.solve(profiles), self.rank)
        if self.outdir is not None:
            return self._write(plan, progress)
        execute(plan, memory := InMemory(plan, self.dtype), self.device, progress)
        return [
            _result(target, weights=state) for target, state in zip(plan.targets, memory.states, strict=True)
        ]

    def _write(self, plan: Plan, progress: Callable[[float], None]) -> list[Reconstruction]:
        from posthoc.ema.execution import InFiles, execute

        paths = [self.path(target) for target in plan.targets]
        with ExitStack() as stack:
            # An output can be made again, so it does not wait for the disk.
            drafts = [stack.enter_context(atomic_path(path, durable=False)) for path in paths]
            outputs = [
                Output(draft, plan, target, self.form, self.dtype)
                for draft, target in zip(drafts, plan.targets, strict=True)
            ]
            with Files(writable=True) as files:
                execute(plan, InFiles([output.places for output in outputs], files), self.device, progress)
            for output in outputs:
                output.finish()
        return [_result(target, path=path) for target, path in zip(plan.targets, paths, strict=True)]

    def protect_inputs(self, targets: Sequence[Target]) -> None:
        for path in map(self.path, targets):
            beside = path.parent.exists() and path.parent.samefile(self.snapshots.folder)
            if beside and self.prefix == self.snapshots.snapshots[0].prefix:
                raise PosthocError(
                    f"{path} would be named like the snapshots beside it. Use another --outprefix."
                )


def _warn_of_doubts(targets: Sequence[Target], snapshots: SnapshotSet) -> None:
    doubts = [doubt for target in targets if (doubt := target.doubt(snapshots.snapshots))]
    if doubts:
        warn(doubts[0] + (f" So do {len(doubts) - 1} more of the lengths." if doubts[1:] else ""))


def reconstruct_each(
    snapshots: str | os.PathLike[str] | SnapshotSet,
    lengths: Sequence[Length],
    *,
    at: int | None = None,
    solver: str = "drift",
    dtype: "torch.dtype | str | None" = None,
    rank: int | None = None,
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

    `batch` of them, by default all, are made in each pass over the snapshots. `progress` is told the share
    of the work that is done. `options` go to `SnapshotSet.open`.
    """
    profiles = list(dict.fromkeys(as_profile(length) for length in lengths))
    kind = None if dtype is None else str(dtype).removeprefix("torch.")
    for value, choices in ((kind or FLOATS[0], FLOATS), (format, FORMATS)):
        if value not in choices:
            raise PosthocError(f"'{value}' is not one of: {', '.join(choices)}.")
    if not profiles or (batch is not None and batch < 1):
        raise PosthocError("ask for at least one length, in batches of at least 1.")
    if not isinstance(snapshots, SnapshotSet):
        snapshots = SnapshotSet.open(snapshots, **options)
    folder = None if outdir is None else Path(outdir)
    job = _Job(snapshots, at, solver, rank, kind, str(device), folder, check_prefix(outprefix), format)
    targets = snapshots.despite_damage(lambda: job.solve(profiles))
    if folder:
        job.protect_inputs(targets)
    _warn_of_doubts(targets, snapshots)
    return _results(job, targets, batch or len(targets), skip and folder is not None, progress)


def _results(
    job: _Job, targets: list[Target], batch: int, skip: bool, progress: Callable[[float], None] | None
) -> Iterator[Reconstruction]:
    profiles = []
    for target in targets:
        if skip and job.is_done(target):
            yield _result(target, path=job.path(target), skipped=True)
        else:
            profiles.append(target.profile)
    for start in range(0, len(profiles), batch):
        part = profiles[start : start + batch]

        def report(share: float, start: int = start, size: int = len(part)) -> None:
            if progress:
                progress((start + share * size) / len(profiles))

        yield from job.snapshots.despite_damage(partial(job.run, part, report))


def reconstruct(
    folder: str | os.PathLike[str],
    std: Length = None,
    *,
    decay: float | None = None,
    half_life: float | None = None,
    window: float | None = None,
    warmup: float | None = None,
    at: int | None = None,
    solver: str = "drift",
    dtype: "torch.dtype | str | None" = None,
    rank: int | None = None,
    device: "torch.device | str" = "cpu",
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> "dict[str, torch.Tensor]":
    """The state dict of one average, from the snapshots or checkpoints in `folder`.

    Give its length as a power profile's `std`, a `decay` per step, a `half_life` or a uniform `window`.
    It ends `at` a time, by default the last. `options`, such as `prefix`, go to `SnapshotSet.open`.
    """
    if [std, decay, half_life, window].count(None) != 3:
        raise PosthocError("give exactly one of std, decay, half_life and window.")
    length = None if std is None else as_profile(std)
    snapshots = SnapshotSet.open(folder, **options)
    if decay is not None:
        length = snapshots.decay_profile(decay, warmup)
    elif half_life is not None:
        length = ExponentialProfile(half_life, warmup)
    elif window is not None:
        length = UniformProfile(window)
    (result,) = reconstruct_each(
        snapshots, [length], at=at, solver=solver, dtype=dtype, rank=rank, device=device, progress=progress
    )
    assert result.weights is not None
    return result.weights
