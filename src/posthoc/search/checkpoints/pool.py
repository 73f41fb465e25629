"""The candidates of a sweep of checkpoints, and their weights, in memory or in the inputs' own form."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from posthoc.ema.checkpoint import LeftOut
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.baselines import Baseline
from posthoc.ema.finding.opening import open_checkpoint
from posthoc.ema.plans import WeightedSum
from posthoc.ema.point import Point, Weights
from posthoc.ema.profiles import PLAIN, MixedProfile
from posthoc.ema.snapshots import Snapshot
from posthoc.ema.writing import output_suffix, write_average
from posthoc.errors import PosthocError, quietly
from posthoc.search.checkpoints.inputs import STATISTICS
from posthoc.search.checkpoints.names import Naming, shapes_only
from posthoc.search.scores.transformers.placing import Lazy
from posthoc.search.space import Candidate
from posthoc.storage.stamps import stamp
from posthoc.weights.adapters import find_adapter
from posthoc.weights.entries import read_entries
from posthoc.weights.layout import DamagedFile, Entry

SOUP = -1
"""As a candidate's run: all runs together, with their checkpoints numbered from 1."""
_CHANGED = "it was deleted or overwritten during the sweep"
_NARROW = ("float16", "bfloat16")


@dataclass(frozen=True)
class Average(Candidate):
    """A point of one of the pool's runs. It may be a single checkpoint, or an `other` model beside them."""

    run: int = 0
    strength: float = 1.0
    """The distance from the base: 0 is the base, and 1 the weights as they were trained."""
    recomputed: bool = False
    """Whether its BatchNorm statistics are measured again."""
    name: str = field(default="", compare=False)

    def record(self) -> dict[str, Any]:
        return super().record() | {"run": self.run, "strength": self.strength, "recomputed": self.recomputed}

    def __str__(self) -> str:
        if self.strength == 0:
            return "the base"
        strength = "" if self.strength == 1 else f", strength {self.strength:g}"
        return self.name + strength + (", BatchNorm recomputed" if self.recomputed else "")


@dataclass
class Pool:
    """It keeps no weights: a candidate is made when it is asked for, in one pass over its checkpoints."""

    runs: list[SnapshotSet]
    form: SnapshotSet | None = None
    """For a callback's snapshots: a trainer's checkpoints, whose last lends its form."""
    base: Path | None = None
    """The weights that a full fine-tune started from."""
    statistics: dict[Average, Weights] = field(default_factory=dict)
    """Of the recomputed candidates, by stored names."""

    def __post_init__(self) -> None:
        self._apart: dict[tuple[int, str], SnapshotSet] = {}
        self._stamps: dict[tuple[Path, str], object] = {}
        """As each file was when the sweep began."""
        for run in self._all_runs:
            # From here on a checkpoint's place is fixed, so none may drop out but through `recover`.
            run.options = replace(run.options, skip_bad=None)
            for snapshot in (*run.snapshots, *(baseline.snapshot for baseline in run.baselines)):
                self._stamps[snapshot.path, snapshot.label] = snapshot.stamp()

    @property
    def _all_runs(self) -> list[SnapshotSet]:
        return list(dict.fromkeys(filter(None, [*self.runs, self.form])))

    def _stamp(self, snapshot: Snapshot) -> object:
        return self._stamps[snapshot.path, snapshot.label]

    def _has_changed(self, snapshot: Snapshot) -> bool:
        return snapshot.stamp() != self._stamp(snapshot)

    def _identity(self, snapshot: Snapshot) -> object:
        """A stamp alone would not do: files of one size that are copied in one instant share theirs."""
        return snapshot.checksum or [os.path.realpath(snapshot.path), self._stamp(snapshot)]

    def key(self, one: Average) -> list[Any]:
        """What its weights are made of. It stays the same when other checkpoints come or go."""
        parts = [[self._identity(item), share] for item, share in self._target(one).coefficients.items()]
        form = self._identity(self.like) if self._is_lent_a_form(one) else None
        return [parts, form, one.strength, one.recomputed]

    def check_unchanged(self, one: Average) -> None:
        """Call this once its weights were used. A trainer may have overwritten what they were read from."""
        for snapshot in filter(self._has_changed, self._target(one).coefficients):
            raise DamagedFile(snapshot.path, _CHANGED)

    def recover(self, error: BaseException) -> bool:
        """Leave out the checkpoints that have changed, or that `error` calls damaged. True if there were any.

        Candidates and timelines must then be made anew.
        """
        cause = error if isinstance(error, DamagedFile) else error.__cause__
        left_before = sum(len(run.left_out) for run in self._all_runs)
        for run in self._all_runs:
            changed = list(filter(self._has_changed, run.snapshots))
            if len(changed) == len(run.snapshots):
                raise PosthocError(
                    f"every checkpoint in {run.folder} was deleted or overwritten during the sweep. Have the "
                    "trainer keep more of them, or sweep a copy."
                ) from error
            for snapshot in changed:
                run.drop(DamagedFile(snapshot.paths[0], _CHANGED))
            if isinstance(cause, DamagedFile):
                run.drop(cause)
            for baseline in run.baselines:
                gone = LeftOut(baseline.snapshot.path, _CHANGED)
                if self._is_lost(baseline, cause) and gone not in run.left_out:
                    run.left_out.append(gone)
        self.statistics.clear()
        vars(self).pop("_together", None)
        return sum(len(run.left_out) for run in self._all_runs) > left_before

    def _is_lost(self, baseline: Baseline, cause: BaseException | None) -> bool:
        snapshot = baseline.snapshot
        # One that took a lost baseline's place may be an EMA that no stamp was taken of.
        self._stamps.setdefault((snapshot.path, snapshot.label), snapshot.stamp())
        is_damaged = isinstance(cause, DamagedFile) and Path(str(cause.path)).is_relative_to(snapshot.path)
        return is_damaged or self._has_changed(snapshot)

    def baselines(self, run: int) -> list[Baseline]:
        """What that run's owner would ship anyway, as far as it is still there."""
        lost = {item.path for item in self.runs[run].left_out if item.reason == _CHANGED}
        return [baseline for baseline in self.runs[run].baselines if baseline.snapshot.path not in lost]

    def apart(self, run: int, baseline: Baseline, title: str = "") -> Average:
        """The candidate for a baseline that is none of its run's checkpoints."""
        self._apart[run, baseline.name] = self.runs[run].alone(baseline.snapshot)
        point = Point(PLAIN, baseline.snapshot.time)
        return Average(point, other=baseline.name, run=run, name=title + baseline.name)

    @property
    def like(self) -> Snapshot:
        """What the output is like."""
        return (self.form or self.runs[0]).snapshots[-1]

    @property
    def suffix(self) -> str:
        return output_suffix(self.form or self.runs[0])

    @property
    def titles(self) -> list[str]:
        """The folders' names or, where those do not tell the runs apart, their paths and prefixes."""
        names = [run.folder.resolve().name for run in self.runs]
        if len(set(names)) == len(names):
            return names
        return [str(run.folder / run.snapshots[0].prefix) for run in self.runs]

    @property
    def has_statistics(self) -> bool:
        return any(name.endswith(STATISTICS) for name in self.like.entries)

    @cached_property
    def _together(self) -> SnapshotSet:
        everything = [snapshot for run in self.runs for snapshot in run.snapshots]
        numbered = [replace(snapshot, time=number) for number, snapshot in enumerate(everything, 1)]
        return SnapshotSet(self.runs[0].folder, numbered, self.runs[0].options)

    def _run(self, one: Average) -> SnapshotSet:
        if one.other:
            return self._apart[one.run, one.other]
        return self._together if one.run == SOUP else self.runs[one.run]

    def _target(self, one: Average) -> WeightedSum:
        with quietly():
            return self._run(one).targets([one.point.length], one.point.at)[0]

    def shares(self, one: Average) -> dict[Path, float]:
        """The weight of each of the runs' checkpoints in it."""
        coefficients = {} if one.other else self._target(one).coefficients
        return {snapshot.path: share for snapshot, share in coefficients.items()}

    def soup_of(self, members: Sequence[Average]) -> Average:
        """The even mean of several runs' candidates."""
        numbers = {snapshot.path: snapshot.time for snapshot in self._together.snapshots}
        shares = [
            (numbers[path], x / len(members)) for one in members for path, x in self.shares(one).items()
        ]
        profile = MixedProfile(tuple(shares), "soup")
        name = f"soup of {' and '.join(one.name for one in members)}"
        return Average(Point(profile, profile.coefficients[-1][0]), run=SOUP, name=name)

    @cached_property
    def _naming(self) -> Naming:
        return Naming(self.like)

    def _is_lent_a_form(self, one: Average) -> bool:
        return self.form is not None and self._run(one).snapshots[-1].kind != "checkpoint"

    def by_stored_names(self, weights: Weights) -> Weights:
        """Those of a model's tensors that the output has a place for."""
        return self._naming.to_stored(weights)

    @cached_property
    def _ups(self) -> list[str]:
        """The factors of an adapter that its effect is linear in, such as a LoRA's B."""
        adapter = find_adapter(self.like.entries)
        return adapter.scaled or [pair.up for pair in adapter.pairs]

    @cached_property
    def _start(self) -> dict[str, Entry]:
        """The base's tensors by our names. A base may lack a new head, and the prefix that came with it."""
        if self.base is None or self._ups:
            return {}
        theirs, start = open_checkpoint(self.base).entries, {}
        for name, entry in self.like.entries.items():
            spellings = (name, name.partition(".")[2], name.rpartition(":")[2])
            twin = next((theirs[spelling] for spelling in spellings if spelling in theirs), None)
            if twin and twin.shape == entry.shape and self.like.is_averaged(name):
                start[name] = twin
        return {name: entry for name, entry in start.items() if not name.endswith(STATISTICS)}

    @property
    def base_identity(self) -> list[str]:
        """Changes when the base's files do."""
        paths = [self.base, *sorted(self.base.glob("*"))] if self.base else []
        return [stamp(path) for path in paths if path.is_file()]

    @property
    def has_strength(self) -> bool:
        return bool(self._ups or self._start)

    @property
    def reaches_base(self) -> bool:
        """Whether strength 0 is the base itself, with no trained head or magnitudes left over."""
        like = self.like
        paired = {name for pair in find_adapter(like.entries).pairs for name in pair}
        return self.has_strength and all(name in paired or name in self._start for name in like.entries)

    def _stored(self, one: Average) -> Weights:
        with quietly():
            (weights,) = self._run(one).many([(one.point.length, one.point.at)], shared=True)
        weights = self.by_stored_names(weights) if self._is_lent_a_form(one) else weights
        if one.strength != 1:
            for name, tensor in weights.items():
                weights[name] = self._at_strength(name, tensor, one.strength)
        return weights | self.statistics.get(one, {})

    def _at_strength(self, name: str, tensor: torch.Tensor, strength: float) -> torch.Tensor:
        """It starts from the average as that would be written, so the precision of `tensor` is no matter."""
        if strength == 1 or (name not in self._ups and name not in self._start):
            return tensor
        stored = getattr(torch, self.like.entries[name].dtype)
        average = tensor.to(stored).to(torch.promote_types(stored, torch.float32))
        if name in self._ups:
            return (average * strength).to(tensor.dtype)
        start = read_entries({name: self._start[name]})[name].to(average.dtype)
        return start.lerp(average, strength).to(tensor.dtype)

    def loadable(self, weights: Weights) -> Weights:
        """Stored tensors, by the names that their model takes."""
        return self._naming.to_model(weights)

    def weights(self, one: Average) -> Weights:
        """In float32 or better, by the names that their model takes."""
        return self.loadable(self._stored(one))

    def weights_as_written(self, one: Average) -> Weights:
        """The same, after the rounding to the checkpoints' own precision that writing them brings."""
        latest = self.like if self._is_lent_a_form(one) else self._target(one).latest
        weights = self._stored(one)
        for name, tensor in weights.items():
            entry = latest.entries.get(latest.aliases.get(name, name))
            if entry and latest.kind != "posthoc" and entry.dtype in _NARROW:
                weights[name] = tensor.to(getattr(torch, entry.dtype)).to(tensor.dtype)
        return self.loadable(weights)

    def tensors(self, one: Average) -> Mapping[str, torch.Tensor]:
        """By their stored names, as they would be written. Each is summed when it is asked for."""
        with quietly():
            if self.form and self._is_lent_a_form(one):
                summed = self.form.tensors(None)
                given = self._stored(one)
            else:
                summed = self._run(one).tensors(one.point.length, one.point.at)
                given = self.statistics.get(one, {})

        def make(name: str) -> torch.Tensor:
            if name in given:
                return given[name].to(getattr(torch, summed.dtypes[name]))
            return self._at_strength(name, summed[name], one.strength)

        return Lazy(summed, make)

    def tensors_in(self, path: Path) -> Mapping[str, torch.Tensor]:
        """The same, from the file or folder that a candidate was written to."""
        entries = open_checkpoint(path, (self.form or self.runs[0]).options.key).entries
        return Lazy(entries, lambda name: read_entries({name: entries[name]})[name])

    def weights_in(self, one: Average, path: Path) -> Weights:
        """What `weights_as_written` should be, from the file or folder that `one` was written to."""
        run = self.form if self.form and self._is_lent_a_form(one) else self._run(one)
        kind = run.snapshots[-1].kind
        key = None if kind == "posthoc" else run.options.key
        entries = open_checkpoint(path, key).entries
        if self._is_lent_a_form(one):  # Only the tracked tensors were scored.
            tracked = self._run(one).snapshots[-1]
            aliased = {alias: tracked.entries[name] for alias, name in tracked.aliases.items()}
            names = self.by_stored_names(shapes_only(tracked.entries | aliased))
            entries = {name: entries[name] for name in names}
        weights = read_entries(entries)
        narrow = [name for name, entry in entries.items() if entry.dtype in _NARROW]
        return self.loadable(weights | {name: weights[name].float() for name in narrow})

    def write(
        self, one: Average, path: Path, durable: bool = True, metadata: dict[str, str] | None = None
    ) -> None:
        is_lent = self._is_lent_a_form(one)
        changed = self._stored(one) if is_lent else self.statistics.get(one)
        if one.strength != 1 and not is_lent:
            changed = dict(self.tensors(one))
        with quietly():
            if self.form and is_lent:
                write_average(self.form, None, path, replacements=changed, durable=durable)
            else:
                length, at = one.point.length, one.point.at
                write_average(
                    self._run(one),
                    length,
                    path,
                    at=at,
                    replacements=changed,
                    durable=durable,
                    metadata=metadata,
                )

    @contextmanager
    def written(self, one: Average, scratch: Path, metadata: dict[str, str] | None = None) -> Iterator[Path]:
        """On disk for the length of the block, exactly as it would be delivered."""
        # Each has a folder of its own: Windows keeps a file that is still mapped, and programs cache by path.
        for kept in scratch.glob(f"candidate-{os.getpid()}-*"):
            shutil.rmtree(kept, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=f"candidate-{os.getpid()}-", dir=scratch))
        try:
            path = folder / f"model{self.suffix}"
            self.write(one, path, durable=False, metadata=metadata)
            yield path
        finally:
            shutil.rmtree(folder, ignore_errors=True)
