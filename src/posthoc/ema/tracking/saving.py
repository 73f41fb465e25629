"""Writing snapshots."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posthoc.ema.profiles import Profile, to_record
from posthoc.ema.snapshots import SNAPSHOT_FORMAT, VERSION, record_of, snapshot_name
from posthoc.ema.summing import checksums
from posthoc.ema.tracking.history import History, snapshot_times
from posthoc.errors import PosthocError, warn
from posthoc.storage.atomic import set_aside
from posthoc.weights.entries import tensor_bytes
from posthoc.weights.layout import FLOATS, DamagedFile
from posthoc.weights.safetensors_file import open_safetensors
from posthoc.weights.tensors import dtype_name, write_tensors


def float_dtype(dtype: torch.dtype | str) -> torch.dtype:
    if dtype_name(dtype) not in FLOATS:
        raise PosthocError(f"weights cannot be stored as {dtype}. Choose from: {', '.join(FLOATS)}.")
    return getattr(torch, dtype_name(dtype))


def stored_copy(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A contiguous copy on the CPU, in `dtype` unless a value would overflow it."""
    if dtype is None or not tensor.is_floating_point():
        dtype = tensor.dtype
    copy = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype == torch.float16 != tensor.dtype and copy.numel() and not copy.abs().max().isfinite():
        return stored_copy(tensor, torch.float32)
    return copy


def _record(path: Path) -> dict[str, Any]:
    try:
        return record_of(open_safetensors(path)) or {}
    except DamagedFile:
        return {}


@dataclass
class PendingSnapshots:
    """Copies of the averages at one moment. Writing them needs no other rank and suits any thread."""

    prefix: str
    samples: int
    history: History
    record: dict[str, Any]
    averages: list[tuple[Profile, dict[str, Tensor]]]  # empty off rank 0

    def write(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write one file for each average, and return their paths."""
        folder, files = Path(folder), {}
        for profile, tensors in self.averages:
            total = sum(
                checksums.tensor_hash(name, tensor_bytes(tensor), tensor.element_size())
                for name, tensor in tensors.items()
            )
            record = {
                "format": SNAPSHOT_FORMAT,
                "version": VERSION,
                "prefix": self.prefix,
                "samples": self.samples,
                "profile": to_record(profile),
                "checksum": checksums.as_text(total),
                "run": self.history.run,
                **self.record,
            }
            files[folder / snapshot_name(self.prefix, self.samples, profile.tag)] = record, tensors
        if files:
            self._make_way(folder, {path: record for path, (record, _) in files.items()})
        for path, (record, tensors) in files.items():
            write_tensors(path, tensors, {"format": "pt", "posthoc": json.dumps(record)})
        return list(files)

    def _make_way(self, folder: Path, records: dict[Path, dict[str, Any]]) -> None:
        """Refuse another run's folder, and set aside what this run wrote before it went back in time."""
        history, now = self.history, self.samples
        times = snapshot_times(folder, self.prefix)
        if not times:
            return
        run = next((found for path in sorted(times) if (found := _record(path).get("run"))), history.run)
        if run != history.run and not history.continues(str(run)):
            raise PosthocError(
                f"{folder} holds the '{self.prefix}' snapshots of another run. Use another folder or prefix; "
                "to continue that run, restore the Averager with load_state_dict first."
            )
        stale = {
            p for p, time in times.items() if run != history.run or time > now or not history.has_passed(time)
        }
        if stale or any(path in times and _record(path) != record for path, record in records.items()):
            stale |= {path for path, time in times.items() if time == now}
            aside = set_aside(stale, folder)
            since = min(times[path] for path in stale)
            warn(f"{len(stale)} snapshots from {since:,} samples on were moved to {aside}.")
