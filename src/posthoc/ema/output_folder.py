"""Which file of a folder an average goes to, and whether it is there already."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.outputs import OutputForm
from posthoc.ema.plans import Plan, WeightedSum
from posthoc.ema.profiles import format_number
from posthoc.ema.summing.combine import Progress
from posthoc.ema.writing import is_intact, is_output, stored_record, write_outputs
from posthoc.errors import PosthocError
from posthoc.storage.atomic import recover
from posthoc.storage.hashing import digest
from posthoc.storage.replacing import check_apart, check_output
from posthoc.weights.layout import DamagedFile

_FLAG = "output folder or prefix"


def _warmup(profile_record: object) -> object:
    return profile_record.get("warmup") if isinstance(profile_record, dict) else None


@dataclass
class OutputFolder:
    snapshots: SnapshotSet
    folder: Path
    prefix: str
    form: OutputForm
    rank: int | None

    def __post_init__(self) -> None:
        recover(self.folder)  # A killed writer may have left finished outputs in its stage.
        self._paths: dict[object, Path] = {}
        self._stamps = {snapshot: digest(snapshot.stamp()) for snapshot in self.snapshots.snapshots}

    def _named(self, target: WeightedSum, detail: str = "") -> Path:
        """Like EDM2's: the time in thousands of samples (or in steps), then the length."""
        time = target.time // 1000 if target.latest.unit == "samples" else target.time
        ending = f"{target.profile.tag}{detail}{self.form.suffix(target.latest)}"
        return self.folder / f"{self.prefix}-{time:07d}-{ending}"

    def _record(self, path: Path) -> dict[str, object] | None:
        return stored_record(path, self.snapshots.options.key) if path.exists() else None

    def _may_go(self, path: Path) -> bool:
        """An unreadable file may be an output that was cut short. It will be set aside."""
        return is_output(path, self.snapshots.options.key) or (path.is_file() and self._record(path) is None)

    def path(self, target: WeightedSum) -> Path:
        """The usual name, or one that also has the exact time and warm-up if another average has that."""
        key = target.time, target.profile
        if key not in self._paths:
            warmup = getattr(target.profile, "warmup", None)
            detail = f"-at{target.time}" + (f"-warmup{format_number(warmup)}" if warmup else "")
            usual, exact = self._named(target), self._named(target, detail)
            record = self._record(usual)
            is_another = record and (record.get("time"), _warmup(record.get("profile"))) != (key[0], warmup)
            taken = is_another or exact.exists() or usual in self._paths.values()
            self._paths[key] = exact if taken else usual
        return self._paths[key]

    def check(self, targets: Sequence[WeightedSum]) -> None:
        """Refuse, before any work, what may not be written."""
        paths, inputs = [self.path(target) for target in targets], self.snapshots.snapshots
        beside = self.folder.exists() and self.folder.samefile(self.snapshots.folder)
        if beside and self.prefix == inputs[0].prefix:
            raise PosthocError(
                f"{paths[0]} would be named like the snapshots beside it. "
                "Use another --outprefix, or outprefix= in Python."
            )
        # One path stands for all: they share a folder, and an input that has another's name is not ours.
        check_apart(paths[0], self.snapshots.paths, "output folder")
        for path in paths:
            check_output(path, self._may_go, flag=_FLAG)

    def _fingerprint(self, target: WeightedSum) -> str:
        sources = [(item.average, self._stamps[item]) for item in (*target.coefficients, target.latest)]
        options = self.snapshots.options
        request = target.time, target.profile, target.solver, self.form, self.rank, list(target.given)
        return digest(sources, request, options.key, options.tensorwise)

    def is_done(self, target: WeightedSum) -> bool:
        """Whether a whole output is there that the same request made from the same files."""
        record = self._record(self.path(target)) or {}
        with suppress(DamagedFile):
            return record.get("fingerprint") == self._fingerprint(target) and is_intact(self.path(target))
        return False

    def write(self, plan: Plan, device: str, progress: Progress) -> None:
        paths = [self.path(target) for target in plan.targets]
        for target in plan.targets:
            target.fingerprint = self._fingerprint(target)
        # An output can be made again, so it does not wait for the disk.
        write_outputs(
            self.snapshots, plan, paths, self.form, flag=None, durable=False, device=device, progress=progress
        )
