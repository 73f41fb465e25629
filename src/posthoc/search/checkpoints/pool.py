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

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.opening import open_checkpoint
from posthoc.ema.point import Point, Weights
from posthoc.ema.profiles import MixedProfile
from posthoc.ema.snapshots import Snapshot
from posthoc.ema.writing import output_suffix, write_average
from posthoc.errors import quietly
from posthoc.search.checkpoints.inputs import STATISTICS
from posthoc.search.checkpoints.names import Naming, shapes_only
from posthoc.search.scores.transformers.placing import Lazy
from posthoc.search.space import Candidate
from posthoc.weights.adapters import find_adapter
from posthoc.weights.layout import Entry
from posthoc.weights.tensors import read_entries

SOUP = -1
"""As a candidate's run: all runs together, with their checkpoints numbered from 1."""
_NARROW = ("float16", "bfloat16")


@dataclass(frozen=True)
class Average(Candidate):
    """A point of one of the pool's runs. It may be a single checkpoint."""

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
        snapshots = [snapshot for run in (*self.runs, self.form) if run for snapshot in run.snapshots]
        self._identities = {snapshot.path: snapshot.stamp() for snapshot in snapshots}

    def key(self, one: Average) -> list[Any]:
        """What its weights are made of. It stays the same when other checkpoints come or go."""
        parts = [[self._identities[path], share] for path, share in self.shares(one).items()]
        form = self._identities[self.like.path] if self._is_lent_a_form(one) else None
        return [parts, form, one.strength, one.recomputed]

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
        return self._together if one.run == SOUP else self.runs[one.run]

    def shares(self, one: Average) -> dict[Path, float]:
        """The weight of each checkpoint in it."""
        with quietly():
            (target,) = self._run(one).targets([one.point.length], one.point.at)
        return {snapshot.path: share for snapshot, share in target.coefficients.items()}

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
        """LoRA's B factors, which its effect is linear in."""
        return [pair.up for pair in find_adapter(self.like.entries).pairs]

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
    def base_identity(self) -> list[tuple[str, int]]:
        """Changes when the base's files do."""
        paths = [self.base, *sorted(self.base.glob("*"))] if self.base else []
        return [(str(path.resolve()), path.stat().st_mtime_ns) for path in paths if path.is_file()]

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
            for name in weights.keys() & self._ups:
                weights[name] = weights[name] * one.strength
            for name in weights.keys() & self._start:
                start = read_entries({name: self._start[name]})[name].to(weights[name].dtype)
                weights[name] = start.lerp(weights[name], one.strength)
        return weights | self.statistics.get(one, {})

    def loadable(self, weights: Weights) -> Weights:
        """Stored tensors, by the names that their model takes."""
        return self._naming.to_model(weights)

    def weights(self, one: Average) -> Weights:
        """In float32 or better, by the names that their model takes."""
        return self.loadable(self._stored(one))

    def weights_as_written(self, one: Average) -> Weights:
        """The same, after the rounding to the checkpoints' own precision that writing them brings."""
        latest = self.like if self._is_lent_a_form(one) else self._latest(one)
        weights = self._stored(one)
        for name, tensor in weights.items():
            entry = latest.entries.get(latest.aliases.get(name, name))
            if entry and latest.kind != "posthoc" and entry.dtype in _NARROW:
                weights[name] = tensor.to(getattr(torch, entry.dtype)).to(tensor.dtype)
        return self.loadable(weights)

    def tensors(self, one: Average) -> Mapping[str, torch.Tensor]:
        """By their stored names, as they would be written."""
        weights = self._stored(one)
        entries = {name: entry for name, entry in self.like.entries.items() if name in weights}
        rest = read_entries({name: entry for name, entry in self.like.entries.items() if name not in weights})
        return rest | {name: weights[name].to(getattr(torch, entry.dtype)) for name, entry in entries.items()}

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

    def _latest(self, one: Average) -> Snapshot:
        with quietly():
            return self._run(one).targets([one.point.length], one.point.at)[0].latest

    def write(self, one: Average, path: Path, durable: bool = True) -> None:
        is_lent = self._is_lent_a_form(one)
        changed = self._stored(one) if is_lent or one.strength != 1 else self.statistics.get(one)
        with quietly():
            if self.form and is_lent:
                write_average(self.form, None, path, replacements=changed, durable=durable)
            else:
                length, at = one.point.length, one.point.at
                write_average(self._run(one), length, path, at=at, replacements=changed, durable=durable)

    @contextmanager
    def written(self, one: Average, scratch: Path) -> Iterator[Path]:
        """On disk for the length of the block, exactly as it would be delivered."""
        # Each has a folder of its own: Windows keeps a file that is still mapped, and programs cache by path.
        for kept in scratch.glob(f"candidate-{os.getpid()}-*"):
            shutil.rmtree(kept, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=f"candidate-{os.getpid()}-", dir=scratch))
        try:
            self.write(one, path := folder / f"model{self.suffix}", durable=False)
            yield path
        finally:
            shutil.rmtree(folder, ignore_errors=True)
