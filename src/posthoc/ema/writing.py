"""Writing averages in the form of their inputs, and recognising those that were written."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posthoc.ema.collection import Length, SnapshotSet
from posthoc.ema.finding.opening import folder_checkpoint
from posthoc.ema.outputs import OUTPUT_CHECKSUM, Output, OutputForm
from posthoc.ema.plans import Plan, WeightedSum
from posthoc.ema.snapshots import FOLDER_RECORD, RESULT_FORMAT, record_of
from posthoc.ema.summing import checksums
from posthoc.ema.summing.combine import Progress
from posthoc.ema.summing.execution import InFiles
from posthoc.errors import PosthocError
from posthoc.storage.replacing import check_apart, replacing_together
from posthoc.storage.text import read_json
from posthoc.weights.files import SUFFIXES, read_contents
from posthoc.weights.layout import ITEM_SIZES, Entry, Files, TensorFile, reading
from posthoc.weights.safetensors_file import open_safetensors

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["output_suffix", "write_average"]

_HEAD = 2**16  # bytes in which a safetensors output names its format, even if the rest is cut off


def output_suffix(snapshots: SnapshotSet) -> str:
    """How the name of an average ends: as the inputs' names do, so with nothing for folders."""
    return OutputForm().suffix(snapshots.snapshots[-1])


def write_outputs(
    snapshots: SnapshotSet,
    plan: Plan,
    paths: Sequence[Path],
    form: OutputForm,
    *,
    flag: str | None,
    durable: bool,
    device: str = "cpu",
    progress: Progress | None = None,
) -> None:
    """One pass over the snapshots, into a path for each of the plan's targets. All appear, or none.

    `flag` and `durable` are those of `replacing`.
    """
    ours = partial(is_output, key=snapshots.options.key)
    check_apart(paths[0], snapshots.paths, flag or "place")  # The paths share a folder.
    with replacing_together(paths, ours, flag=flag, durable=durable) as drafts:
        outputs = [Output(*place, plan, form) for place in zip(drafts, plan.targets, strict=True)]
        with Files(writable=True) as files:
            destination = InFiles([output.places for output in outputs], files)
            snapshots.make(plan, destination, device, progress)
        for output in outputs:
            output.finish(destination.checksum)


def write_average(
    snapshots: SnapshotSet,
    length: Length,
    path: str | os.PathLike[str],
    *,
    at: int | None = None,
    replacements: Mapping[str, "Tensor"] | None = None,
    metadata: Mapping[str, str] | None = None,
    durable: bool = True,
) -> WeightedSum:
    """Write a std, a profile or a {time: coefficient} mixture to `path`, which should end in `output_suffix`.

    `replacements`, such as recomputed BatchNorm statistics, go by the names that `SnapshotSet.weights` gives.
    `metadata` is added to safetensors files. Only an earlier average at `path` is replaced.
    """
    place = Path(path).resolve() if Path(path).is_dir() else Path(path)  # A link to a folder stays.

    def write() -> WeightedSum:
        (target,) = snapshots.targets([length], at)
        plan = snapshots.plan([target])
        plan.give(target, replacements or {})
        write_outputs(
            snapshots, plan, [place], OutputForm(metadata=metadata or {}), flag="path", durable=durable
        )
        return target

    return snapshots.despite_damage(write)


def stored_record(path: Path, key: str | None = None) -> dict[str, Any] | None:
    """What a whole output says about itself, which may be nothing; None if it is missing or damaged."""
    try:
        if path.is_dir():
            folder_checkpoint(path, key)
            return dict(read_json(path / FOLDER_RECORD))
        contents = read_contents(path)
        return record_of(TensorFile(path, contents.kind, {}, contents.metadata)) or {}
    except PosthocError:
        return None


def is_output(path: Path, key: str | None = None) -> bool:
    """Whether posthoc wrote this file or folder as an average. It may raise for one that it did not."""
    if path.is_dir():
        return bool(read_json(path / FOLDER_RECORD)["format"] == RESULT_FORMAT)
    record = stored_record(path, key)
    if record is not None:
        return record.get("format") == RESULT_FORMAT
    with path.open("rb") as file:
        return RESULT_FORMAT.encode() in file.read(_HEAD)


def is_intact(path: Path) -> bool:
    """Whether a whole output's weights match their checksums. Pickles and sharded files have none here."""
    if path.is_dir():
        return all(is_intact(file) for file in path.rglob("*") if file.suffix in SUFFIXES and file.is_file())
    if path.suffix == ".safetensors":
        file = open_safetensors(path)
        stored = (record_of(file) or {}).get(OUTPUT_CHECKSUM)
        hashes = (_hash_of(path, entry) for entry in file.entries.values())
        return stored is None or bool(stored == checksums.as_text(sum(hashes)))
    if zipfile.is_zipfile(path):
        with reading(path), zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    return True


def _hash_of(path: Path, entry: Entry) -> int:
    item_size, total = ITEM_SIZES[entry.dtype], 0
    with path.open("rb") as file:
        file.seek(entry.offset)
        for start in range(0, entry.numel, checksums.CHUNK):
            data = file.read(min(checksums.CHUNK, entry.numel - start) * item_size)
            total += checksums.tensor_hash("", memoryview(data), item_size, start)
    return total
