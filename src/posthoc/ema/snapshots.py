"""The one type that every stored average or checkpoint becomes, and our own file format."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from posthoc.ema.checkpoint import Checkpoint, Figure, Prefixed
from posthoc.ema.profiles import Profile, from_record
from posthoc.errors import PosthocError
from posthoc.storage.stamps import stamp
from posthoc.storage.text import check_format
from posthoc.weights.layout import DamagedFile, Entry, TensorFile, reading
from posthoc.weights.safetensors_file import open_safetensors

SNAPSHOT_FORMAT, RESULT_FORMAT, VERSION = "posthoc-snapshot", "posthoc-reconstruction", 1
DEFAULT_PREFIX, RESULT_PREFIX = "snapshot", "phema"
FOLDER_RECORD = "posthoc.json"
_NAME = re.compile(r"(.+)-(\d{12,})-[^-]+\.safetensors")
_AVERAGEABLE = ("float16", "bfloat16", "float32", "float64", "complex64")


@dataclass(eq=False)
class Snapshot:
    """A time, a profile and named tensors that stay on disk until they are needed."""

    path: Path  # a file, or a model's folder
    kind: str  # posthoc, edm2, ema-pytorch or checkpoint
    prefix: str
    time: int
    profile: Profile
    entries: dict[str, Entry]
    copied: frozenset[str] = frozenset()  # floating-point tensors that were not averaged
    aliases: dict[str, str] = field(default_factory=dict)  # further names of tied tensors
    checksum: str | None = None
    run: str | None = None
    steps: int | None = None
    files: Prefixed = field(default_factory=list)  # whose form an output takes
    lead: int = 0  # how far the profile's own clock is ahead of `time`
    certain: bool = True  # False if `time` is only known to the thousand
    marks: frozenset[str] = frozenset()  # 'best' or 'last', where its trainer calls it so
    figure: Figure | None = None  # its stored validation figure
    counts: str = "steps"  # or epochs or saves, for checkpoints that tell no step
    dated_by: str = "stored"  # where its time comes from
    origin: Checkpoint | None = None  # what was read of another trainer's checkpoint
    label: str = ""  # what people call it, if not by the last part of its path

    @property
    def name(self) -> str:
        return self.label or self.path.name

    @property
    def parts(self) -> dict[str, Path]:
        """By name, the files of a model that its trainer saves side by side. Most have none."""
        return self.origin.parts if self.origin else {}

    @property
    def paths(self) -> list[Path]:
        """The files and folders that are wholly its own."""
        if self.origin and self.origin.is_shared:
            return list(self.origin.places)
        return [self.path]

    def stamp(self) -> object:
        """A checksum or, where it has none, what changes when any file does that an output is made from."""
        if self.checksum:
            return self.checksum
        sources = {entry.source for entry in self.entries.values() if isinstance(entry.source, Path)}
        sources |= {file.path for _, file in self.files}
        sources |= set(self.origin.places if self.origin else ())
        return [self.label, *map(stamp, sorted(sources))]  # The label tells a checkpoint from its EMA.

    @property
    def average(self) -> tuple[int, Profile]:
        return self.time + self.lead, self.profile

    @property
    def unit(self) -> str:
        return "samples" if self.kind in ("posthoc", "edm2") else self.counts

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def is_averaged(self, name: str) -> bool:
        return self.entries[name].dtype in _AVERAGEABLE and name not in self.copied


def check_prefix(prefix: str) -> str:
    if not prefix or prefix.startswith(".") or re.search(r"[/\\\0]", prefix):
        raise PosthocError(f"{prefix!r} cannot start a file name. Use letters, digits, '-' and '_'.")
    return prefix


def snapshot_name(prefix: str, time: int, tag: str) -> str:
    return f"{prefix}-{time:012d}-{tag}.safetensors"


def parse_snapshot_name(name: str) -> tuple[str, int] | None:
    match = _NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def record_of(file: TensorFile) -> dict[str, Any] | None:
    """What posthoc noted in a file that it wrote."""
    with reading(file.path):
        record = file.metadata.get("posthoc")
        record = json.loads(record) if isinstance(record, str) else record
    ours = isinstance(record, dict) and record.get("format") in (SNAPSHOT_FORMAT, RESULT_FORMAT)
    return record if ours else None


def own_snapshot(file: TensorFile) -> Snapshot:
    record: Any = record_of(file)
    check_format(record, SNAPSHOT_FORMAT, VERSION, file.path)
    try:
        snapshot = Snapshot(
            path=file.path,
            kind="posthoc",
            prefix=str(record["prefix"]),
            time=int(record["samples"]),
            profile=from_record(record["profile"]),
            entries=file.entries,
            copied=frozenset(record["copied"]),
            aliases=dict(record["aliases"]),
            checksum=str(record["checksum"]),
            run=str(record["run"]),
            steps=int(record["steps"]),
        )
        if missing := set(snapshot.aliases.values()) - set(file.entries):
            raise KeyError(missing.pop())
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise DamagedFile(file.path, f"its metadata is damaged ({error})") from error
    return snapshot


def snapshot_time(path: str | os.PathLike[str]) -> int:
    """The samples seen when one of our snapshots was taken. A damaged file still has its name."""
    try:
        return own_snapshot(open_safetensors(Path(path))).time
    except DamagedFile:
        if named := parse_snapshot_name(Path(path).name):
            return named[1]
        raise


def check_alike(first: Snapshot, other: Snapshot) -> None:
    """Refuse two snapshots that are not of the same model, naming the first difference."""
    for name, entry in first.entries.items():
        twin = other.entries.get(name)
        if twin is None:
            raise PosthocError(f"{first.path} has the tensor '{name}', but {other.path} does not.")
        if twin.shape != entry.shape:
            raise PosthocError(
                f"the tensor '{name}' has the shape {entry.shape} in {first.path}, "
                f"but {twin.shape} in {other.path}."
            )
        if twin.dtype != entry.dtype and not {twin.dtype, entry.dtype} <= set(_AVERAGEABLE):
            raise PosthocError(
                f"the tensor '{name}' is {entry.dtype} in {first.path}, but {twin.dtype} in {other.path}."
            )
    if len(other.entries) > len(first.entries):
        check_alike(other, first)
