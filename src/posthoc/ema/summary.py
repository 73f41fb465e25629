"""What a folder of snapshots or one weight file holds, as plain values."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.foreign import EDM2_NAME, ReadOptions, edm2_snapshot
from posthoc.ema.finding.opening import folder_checkpoint, open_checkpoint
from posthoc.ema.profiles import to_record
from posthoc.ema.rounding import main_dtype
from posthoc.ema.snapshots import FOLDER_RECORD, record_of
from posthoc.storage.text import config_in
from posthoc.weights.files import INDEX, open_shards, open_weight_file, read_contents
from posthoc.weights.layout import Entry

GOOD_ERROR = 0.1
SHOWN_STDS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
_GRID = [round(0.005 * step, 3) for step in range(1, 58)]


def _tensor_facts(entries: Mapping[str, Entry]) -> dict[str, Any]:
    return {
        "tensors": len(entries),
        "parameters": sum(entry.numel for entry in entries.values()),
        "dtypes": dict(Counter(entry.dtype for entry in entries.values())),
    }


def errors_by_std(snapshots: SnapshotSet, stds: Any, at: int | None = None) -> dict[float, float]:
    return {std: target.error or 0.0 for std, target in zip(stds, snapshots.targets(stds, at), strict=True)}


def describe_snapshots(snapshots: SnapshotSet) -> dict[str, Any]:
    errors = errors_by_std(snapshots, _GRID)
    spans = [list(stds) for good, stds in groupby(_GRID, lambda std: errors[std] <= GOOD_ERROR) if good]
    last = snapshots.snapshots[-1]
    return {
        "prefix": last.prefix,
        "kind": last.kind,
        "layout": (last.origin.facts.trainer or "plain") if last.origin else last.kind,
        "unit": snapshots.unit,
        **_tensor_facts(last.entries),
        "lora_layers": len(snapshots.pairs),
        "bytes": sum(snapshot.nbytes for snapshot in snapshots.snapshots),
        "times": snapshots.times,
        "parts": list(snapshots.parts),
        "baselines": [{"role": role, "name": name} for role, name, _ in snapshots.baselines],
        "rate_decayed": snapshots.rate_decayed,
        "tracked_stds": snapshots.stds,
        "supported_stds": [[span[0], span[-1]] for span in spans],
        "predicted_errors": [{"std": std, "error": errors[std]} for std in SHOWN_STDS],
        "snapshots": [
            {
                "name": snapshot.name,
                "time": snapshot.time,
                "length": str(snapshot.profile),
                "profile": to_record(snapshot.profile),
                "dtype": main_dtype(snapshot),
                "dated_by": snapshot.dated_by,
                "marks": sorted(snapshot.marks),
                "figure": snapshot.figure and snapshot.figure._asdict(),
            }
            for snapshot in snapshots.snapshots
        ],
    }


def describe_model(path: Path, options: ReadOptions) -> dict[str, Any]:
    """One file, a sharded model's index, or a model's folder."""
    if path.is_dir():
        model = folder_checkpoint(path, options.key)
        record = config_in(path, FOLDER_RECORD) or None
        return {"kind": "model folder", **_tensor_facts(model.entries), "posthoc": record}
    if path.name.endswith(INDEX):
        files = open_shards(path)
    elif path.suffix == ".pkl" and "ema" in read_contents(path).sets:
        files = [open_weight_file(path, options.key)]
    else:
        files = [file for _, file in open_checkpoint(path, options.key).files]
    facts = {
        "kind": files[0].kind,
        **_tensor_facts({name: entry for file in files for name, entry in file.entries.items()}),
        "posthoc": record_of(files[0]),
    }
    if files[0].kind == "edm2" and EDM2_NAME.fullmatch(path.name) and not facts["posthoc"]:
        snapshot = edm2_snapshot(files[0], options)
        facts |= {"samples": snapshot.time, "length": str(snapshot.profile)}
    return facts
