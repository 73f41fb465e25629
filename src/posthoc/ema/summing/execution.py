"""Carrying out a plan, into memory or into files. Torch is imported only where it is needed."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from posthoc.ema.plans import Plan
from posthoc.ema.summing import checksums, floats
from posthoc.ema.summing.blocks import Reader, Tally
from posthoc.ema.summing.combine import Progress, combine
from posthoc.ema.summing.joint import JointAverages
from posthoc.weights.layout import Entry, Files

if TYPE_CHECKING:
    from torch import Tensor


class Destination(ABC):
    dtypes: Mapping[str, str]  # of each tensor, the same in all outputs

    @abstractmethod
    def write(self, output: int, name: str, start: int, bits: np.ndarray) -> None:
        """Take a run of one output's tensor, from element `start`. Called from several threads."""

    def put(self, output: int, name: str, tensor: "Tensor") -> None:
        """Take one output's whole tensor, of any type."""
        from posthoc.weights.tensors import dtype_name, tensor_bytes

        stored = dtype_name(tensor.dtype)
        bits = np.frombuffer(tensor_bytes(tensor.contiguous()), floats.bits_type(stored))
        self.write(output, name, 0, floats.convert(bits, stored, self.dtypes[name], name))


def result_dtypes(plan: Plan, dtype: str | None) -> dict[str, str]:
    """`dtype` for what is averaged, float32 or better by default. What is copied keeps a wider type."""
    latest, dtypes = plan.targets[0].latest, {}
    for name, entry in latest.entries.items():
        narrow = entry.dtype in ("float16", "bfloat16")
        if latest.is_averaged(name) and entry.dtype != "complex64":
            dtypes[name] = dtype or ("float32" if narrow else entry.dtype)
        else:
            dtypes[name] = (dtype or "float32") if narrow and dtype != "float16" else entry.dtype
    return dtypes


class InMemory(Destination):
    def __init__(self, plan: Plan, dtype: str | None) -> None:
        import torch

        self.dtypes, shapes = result_dtypes(plan, dtype), plan.shapes()
        types = {name: getattr(torch, kind) for name, kind in self.dtypes.items()}
        self.states = [
            {name: torch.empty(shape, dtype=types[name], device="cpu") for name, shape in shapes.items()}
            for _ in plan.targets
        ]
        self.data = [  # each tensor's bytes
            {name: tensor.view(-1).view(torch.uint8).numpy() for name, tensor in state.items()}
            for state in self.states
        ]
        for state in self.states:
            state.update({alias: state[name] for alias, name in plan.targets[0].latest.aliases.items()})

    def write(self, output: int, name: str, start: int, bits: np.ndarray) -> None:
        self.data[output][name].view(bits.dtype)[start : start + len(bits)] = bits


class InFiles(Destination):
    """Each output has one or more places for each tensor."""

    def __init__(self, places: Sequence[Mapping[str, Sequence[Entry]]], files: Files) -> None:
        self._places, self._files = places, files
        self.dtypes = {name: entries[0].dtype for name, entries in places[0].items()}
        self.hashes: dict[Path | bytes, list[int]] = defaultdict(list)
        """Each file's shares of its checksum. Lists, since several threads add to them."""

    def write(self, output: int, name: str, start: int, bits: np.ndarray) -> None:
        data = bits.data.cast("B")
        share = checksums.tensor_hash("", data, bits.itemsize, start)
        for entry in self._places[output][name]:
            self._files.write(entry, start, data)
            self.hashes[entry.source].append(share)


def _read_tensor(reader: Reader, index: int, name: str) -> "Tensor":
    """One snapshot's tensor, counted toward its checksum."""
    import torch

    entry = reader.snapshots[index].entries[name]
    tensor = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = reader.bits(index, name).view(np.uint8)
    return tensor


def _copy(plan: Plan, names: Sequence[str], reader: Reader, destination: Destination) -> None:
    for index, snapshot in enumerate(reader.snapshots):
        outputs = [output for output, target in enumerate(plan.targets) if target.latest is snapshot]
        if not outputs and not snapshot.checksum:
            continue
        for name in names:
            start = 0
            for part in reader.parts(index, name):
                bits = floats.convert(part, snapshot.entries[name].dtype, destination.dtypes[name], name)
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
    joint = {name for group in (*plan.pairs, *plan.spectral_norms) for name in group}
    names = [name for name in latest.entries if name not in joint]
    copied = [name for name in names if not latest.is_averaged(name)]
    averaged = {name: destination.dtypes[name] for name in names if latest.is_averaged(name)}
    with Files() as files:
        reader = Reader(sources, files)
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
    if progress:
        progress(1.0)
    return tally
