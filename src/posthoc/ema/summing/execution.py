"""Carrying out a plan, into memory or into files. Torch is imported only where it is needed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from posthoc.ema.plans import Plan
from posthoc.ema.snapshots import Snapshot
from posthoc.ema.summing import checksums, floats
from posthoc.ema.summing.blocks import SnapshotReader, Tally
from posthoc.ema.summing.combine import Progress, combine
from posthoc.ema.summing.joint import JointAverages
from posthoc.weights.layout import ITEM_SIZES, Entry, Files

if TYPE_CHECKING:
    from torch import Tensor


class Destination(ABC):
    dtypes: Mapping[str, str]  # of each tensor, the same in all outputs

    @abstractmethod
    def write(self, output: int, name: str, start: int, bits: np.ndarray) -> None:
        """Take a run of one output's tensor, from element `start`. Called from several threads."""

    def put(self, output: int, name: str, tensor: "Tensor") -> None:
        """Take one output's whole tensor, of any type."""
        from posthoc.weights.entries import tensor_bytes
        from posthoc.weights.tensors import dtype_name

        stored = dtype_name(tensor.dtype)
        bits = np.frombuffer(tensor_bytes(tensor.contiguous()), floats.bits_type(stored))
        self.write(output, name, 0, floats.convert(bits, stored, self.dtypes[name], name))


def result_dtypes(latest: Snapshot, dtype: str | None) -> dict[str, str]:
    """`dtype` for what is averaged, float32 or better by default. What is copied keeps a wider type."""
    dtypes = {}
    for name, entry in latest.entries.items():
        narrow = entry.dtype in ("float16", "bfloat16")
        if latest.is_averaged(name) and entry.dtype != "complex64":
            dtypes[name] = dtype or ("float32" if narrow else entry.dtype)
        else:
            dtypes[name] = (dtype or "float32") if narrow and dtype != "float16" else entry.dtype
    return dtypes


class InMemory(Destination):
    def __init__(self, plan: Plan, dtypes: Mapping[str, str]) -> None:
        import torch

        self.dtypes, shapes = dtypes, plan.shapes()
        types = {name: getattr(torch, dtypes[name]) for name in shapes}
        self.states = [
            {name: torch.empty(shape, dtype=types[name], device="cpu") for name, shape in shapes.items()}
            for _ in plan.targets
        ]
        self.data = [  # each tensor's bytes
            {name: tensor.view(-1).view(torch.uint8).numpy() for name, tensor in state.items()}
            for state in self.states
        ]
        aliases = plan.targets[0].latest.aliases
        for state in self.states:
            state.update({alias: state[name] for alias, name in aliases.items() if name in state})

    def write(self, output: int, name: str, start: int, bits: np.ndarray) -> None:
        self.data[output][name].view(bits.dtype)[start : start + len(bits)] = bits


class InFiles(Destination):
    """Each output has one or more places for each tensor."""

    def __init__(self, places: Sequence[Mapping[str, Sequence[Entry]]], files: Files) -> None:
        self._places, self._files = places, files
        self.dtypes = {name: entries[0].dtype for name, entries in places[0].items()}
        self._hashes: dict[Path | bytes, dict[int, list[int]]] = {
            entry.source: {} for output in places for entries in output.values() for entry in entries
        }
        """The shares of each file's checksum, by their tensor's offset. Several threads add to the lists."""

    def write(self, output: int, name: str, start: int, bits: np.ndarray) -> None:
        for entry in self._places[output][name]:
            data = floats.convert(bits, self.dtypes[name], entry.dtype, name).data.cast("B")
            self._files.write(entry, start, data)
            share = checksums.tensor_hash("", data, ITEM_SIZES[entry.dtype], start)
            self._hashes[entry.source].setdefault(entry.offset, []).append(share)

    def put(self, output: int, name: str, tensor: "Tensor") -> None:
        for entry in self._places[output][name] if tensor.numel() else ():
            self._hashes[entry.source].pop(entry.offset, None)  # It may take the place of an average.
        super().put(output, name, tensor)

    def checksum(self, path: Path) -> str:
        """Of all that was written to one file."""
        return checksums.as_text(sum(map(sum, self._hashes.get(path, {}).values())))


def _read_tensor(reader: SnapshotReader, index: int, name: str) -> "Tensor":
    """One snapshot's tensor, counted toward its checksum."""
    import torch

    entry = reader.snapshots[index].entries[name]
    tensor = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = reader.bits(index, name).view(np.uint8)
    return tensor


def _copy(plan: Plan, names: Sequence[str], reader: SnapshotReader, destination: Destination) -> None:
    for index, snapshot in enumerate(reader.snapshots):
        outputs = [output for output, target in enumerate(plan.targets) if target.latest is snapshot]
        if not outputs and not snapshot.checksum:
            continue
        for name in names:
            start, dtype = 0, snapshot.entries[name].dtype
            for part in reader.parts(index, name):
                if snapshot.is_averaged(name) and not floats.all_finite(part, dtype):
                    reader.tally.not_finite.add(name)
                bits = floats.convert(part, dtype, destination.dtypes[name], name)
                for output in outputs:
                    destination.write(output, name, start, bits)
                start += len(part)


def _write_average(destination: Destination, output: int, name: str, start: int, bits: np.ndarray) -> None:
    if name.endswith("running_var"):
        # Negative coefficients can take a vanishing variance below 0, which BatchNorm turns into NaN.
        is_negative = bits >> (8 * bits.itemsize - 1)
        bits = np.where(is_negative, 0, bits)
    destination.write(output, name, start, bits)


def execute_share(
    plan: Plan, destination: Destination, share: slice, device: str, progress: Progress | None = None
) -> Tally:
    """Do a `share` of the tensors and blocks. Checksums can be checked only once all shares are joined."""
    sources, latest = plan.sources, plan.targets[0].latest
    # One snapshot as it is needs no arithmetic.
    is_copy = len(sources) == 1 and not plan.rank
    joint = {name for group in (*plan.pairs, *plan.spectral_norms) for name in group if not is_copy}
    names = [name for name in plan.names if name not in joint]
    copied = [name for name in names if is_copy or not latest.is_averaged(name)]
    averaged = {name: destination.dtypes[name] for name in names if not is_copy and latest.is_averaged(name)}
    for target in plan.targets if plan.pairs else ():
        target.truncation = 0.0
    with Files() as files:
        reader = SnapshotReader(sources, files)
        _copy(plan, copied[share], reader, destination)
        if joint:
            JointAverages(plan, partial(_read_tensor, reader), destination.put).make(share)
        write = partial(_write_average, destination)
        tallies = combine(sources, averaged, plan.coefficients, write, files, share, device, progress)
    return Tally.joined([reader.tally, *tallies])


def execute(
    plan: Plan, destination: Destination, device: str = "cpu", progress: Progress | None = None
) -> Tally:
    """Fill `destination`. If this raises, what it holds must not be used."""
    tally = execute_share(plan, destination, slice(None), device, progress)
    tally.check(plan.sources)
    for output, target in enumerate(plan.targets):
        for name, tensor in target.given.items():
            destination.put(output, name, tensor.detach().cpu())
    if progress:
        progress(1.0)
    return tally
