"""Which file an average goes to, whether it is there already, and how it replaces an earlier one."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.outputs import Output, is_intact, output_name, stored_record
from posthoc.ema.plans import Plan, Target
from posthoc.ema.profiles import format_number
from posthoc.ema.snapshots import FOLDER_RECORD, RESULT_FORMAT, Snapshot
from posthoc.ema.summing.combine import Progress
from posthoc.ema.summing.execution import InFiles
from posthoc.errors import PosthocError
from posthoc.storage.atomic import recover
from posthoc.storage.hashing import digest
from posthoc.storage.replacing import check_apart, check_output, replacing_together
from posthoc.storage.text import read_json
from posthoc.weights.layout import DamagedFile, Files

if TYPE_CHECKING:
    from torch import Tensor

_FLAG = "output folder or prefix"
_HEAD = 2**16  # bytes in which a safetensors output names its format, even if the rest is cut off


def identity_of(snapshot: Snapshot) -> object:
    """A checksum or, where a file has none, what changes when the file does."""
    if snapshot.checksum:
        return snapshot.checksum
    beside = sorted(filter(Path.is_file, snapshot.path.rglob("*")))  # An output copies a folder's config too.
    stats = [path.stat() for path in (*(file.path for _, file in snapshot.files), *beside)]
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in stats]


def _warmup(profile_record: object) -> object:
    return profile_record.get("warmup") if isinstance(profile_record, dict) else None


def is_output(path: Path, key: str | None = None) -> bool:
    """Whether posthoc wrote this file or folder as an average. It may raise for one that it did not."""
    if path.is_dir():
        return bool(read_json(path / FOLDER_RECORD)["format"] == RESULT_FORMAT)
    if (record := stored_record(path, key)) is not None:
        return record.get("format") == RESULT_FORMAT
    with path.open("rb") as file:
        return RESULT_FORMAT.encode() in file.read(_HEAD)


def fill_outputs(
    snapshots: SnapshotSet,
    plan: Plan,
    outputs: Sequence[Output],
    device: str,
    progress: Progress | None = None,
    replacements: Mapping[str, "Tensor"] | None = None,
) -> None:
    """One pass, into an output for each of the plan's targets."""
    with Files(writable=True) as files:
        destination = InFiles([output.places for output in outputs], files)
        snapshots.make(plan, destination, device, progress)
        for index, (name, tensor) in itertools.product(range(len(outputs)), (replacements or {}).items()):
            destination.put(index, name, tensor.detach().cpu())
    for output in outputs:
        output.finish(destination.hashes)


@dataclass
class OutputFiles:
    snapshots: SnapshotSet
    folder: Path
    prefix: str
    form: str
    dtype: str | None
    rank: int | None

    def __post_init__(self) -> None:
        recover(self.folder)  # A killed writer may have left finished outputs in its stage.
        self._paths: dict[object, Path] = {}
        self._identities = {snapshot: identity_of(snapshot) for snapshot in self.snapshots.snapshots}

    def _record(self, path: Path) -> dict[str, object] | None:
        return stored_record(path, self.snapshots.options.key) if path.exists() else None

    def _may_go(self, path: Path) -> bool:
        """An unreadable file may be an output that was cut short. It will be set aside."""
        return is_output(path, self.snapshots.options.key) or (path.is_file() and self._record(path) is None)

    def path(self, target: Target) -> Path:
        """The usual name, or one that also has the exact time and warm-up if another average has that."""
        key = target.time, target.profile
        if key not in self._paths:
            warmup = getattr(target.profile, "warmup", None)
            detail = f"-at{target.time}" + (f"-warmup{format_number(warmup)}" if warmup else "")
            usual = self.folder / output_name(self.prefix, target, self.form)
            exact = self.folder / output_name(self.prefix, target, self.form, detail)
            record = self._record(usual)
            is_another = record and (record.get("time"), _warmup(record.get("profile"))) != (key[0], warmup)
            taken = is_another or exact.exists() or usual in self._paths.values()
            self._paths[key] = exact if taken else usual
        return self._paths[key]

    def check(self, targets: Sequence[Target]) -> None:
        """Refuse, before any work, what may not be written."""
        paths, inputs = [self.path(target) for target in targets], self.snapshots.snapshots
        beside = self.folder.exists() and self.folder.samefile(self.snapshots.folder)
        if beside and self.prefix == inputs[0].prefix:
            raise PosthocError(
                f"{paths[0]} would be named like the snapshots beside it. "
                "Use another --outprefix, or outprefix= in Python."
            )
        # One path stands for all: they share a folder, and an input that has another's name is not ours.
        check_apart(paths[0], [snapshot.path for snapshot in inputs], "output folder")
        for path in paths:
            check_output(path, self._may_go, flag=_FLAG)

    def _fingerprint(self, target: Target) -> str:
        sources = [(item.average, self._identities[item]) for item in (*target.coefficients, target.latest)]
        options = self.snapshots.options
        request = target.time, target.profile, target.solver, self.form, self.dtype, self.rank
        return digest(sources, request, options.key, options.tensorwise)

    def is_done(self, target: Target) -> bool:
        """Whether a whole output is there that the same request made from the same files."""
        record = self._record(self.path(target)) or {}
        with suppress(DamagedFile):
            return record.get("fingerprint") == self._fingerprint(target) and is_intact(self.path(target))
        return False

    def write(self, plan: Plan, device: str, progress: Progress) -> None:
        paths = [self.path(target) for target in plan.targets]
        ours = partial(is_output, key=self.snapshots.options.key)
        # An output can be made again, so it does not wait for the disk.
        with replacing_together(paths, ours, flag=None, durable=False) as drafts:
            outputs = []
            for draft, target in zip(drafts, plan.targets, strict=True):
                target.fingerprint = self._fingerprint(target)
                outputs.append(Output(draft, plan, target, self.form, self.dtype))
            fill_outputs(self.snapshots, plan, outputs, device, progress)
