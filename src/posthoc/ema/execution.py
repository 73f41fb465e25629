"""Carrying out a plan, into memory or into files."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from posthoc.ema.combine import Piece, Progress, Reader, Scratch, Sink, check_totals, combine, matrix_bytes
from posthoc.ema.lora import average_products
from posthoc.ema.plans import Plan
from posthoc.errors import PosthocError
from posthoc.storage.layout import DamagedFile, Entry, Files
from posthoc.storage.tensors import tensor_bytes


class Destination(Sink, Protocol):
    def put(self, output: int, name: str, tensor: Tensor) -> None:
        """Take one output's whole tensor."""


def converted(values: Tensor, dtype: torch.dtype, name: str, into: Tensor | None = None) -> Tensor:
    result = values.to(dtype) if into is None else into.copy_(values)
    # A sum is the quickest way to learn that there is no infinity.
    suspect = dtype == torch.float16 != values.dtype and not result.sum(-1).isfinite().all()
    if suspect and (result.isinf() & values.isfinite()).any():
        raise PosthocError(f"'{name}' has values too large for float16. Use --dtype float32.")
    return result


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


class InMemory:
    def __init__(self, plan: Plan, dtype: str | None) -> None:
        dtypes = {name: getattr(torch, kind) for name, kind in result_dtypes(plan, dtype).items()}
        shapes = plan.shapes()
        self.states = [
            {name: torch.empty(shape, dtype=dtypes[name], device="cpu") for name, shape in shapes.items()}
            for _ in plan.targets
        ]
        for state in self.states:
            state.update({alias: state[name] for alias, name in plan.targets[0].latest.aliases.items()})

    def write(self, pieces: Sequence[Piece], rows: Tensor) -> None:
        for name, start, count, column in pieces:
            values = converted(rows[:, column : column + count], self.states[0][name].dtype, name)
            with torch.inference_mode():  # The caller's tensors may have been made in it.
                for state, row in zip(self.states, values, strict=True):
                    state[name].view(-1)[start : start + count] = row

    def put(self, output: int, name: str, tensor: Tensor) -> None:
        self.states[output][name].copy_(converted(tensor, self.states[output][name].dtype, name))


class InFiles:
    """Each output has one or more places for each tensor, of the same type in all outputs."""

    def __init__(self, places: Sequence[Mapping[str, Sequence[Entry]]], files: Files) -> None:
        self._places, self._files, self._scratch = places, files, Scratch()

    def write(self, pieces: Sequence[Piece], rows: Tensor) -> None:
        for name, start, count, column in pieces:
            dtype = getattr(torch, self._places[0][name][0].dtype)
            values = self._scratch.matrix("output", len(rows), count, dtype)
            data, stride = matrix_bytes(converted(rows[:, column : column + count], dtype, name, values))
            for row, places in enumerate(self._places):
                for entry in places[name]:
                    self._files.write(
                        entry, start, data[row * stride : row * stride + count * dtype.itemsize]
                    )

    def put(self, output: int, name: str, tensor: Tensor) -> None:
        for entry in self._places[output][name]:
            values = converted(tensor, getattr(torch, entry.dtype), name).contiguous()
            self._files.write(entry, 0, tensor_bytes(values))


def _copy(plan: Plan, names: Sequence[str], reader: Reader, destination: Destination) -> None:
    for index, snapshot in enumerate(reader.snapshots):
        outputs = [output for output, target in enumerate(plan.targets) if target.latest is snapshot]
        for name in names if outputs or snapshot.checksum else ():
            tensor = reader.whole(index, name)
            for output in outputs:
                destination.put(output, name, tensor)


def _refactor(plan: Plan, reader: Reader, destination: Destination) -> None:
    indexes = range(len(reader.snapshots))
    latest = [reader.snapshots.index(target.latest) for target in plan.targets]
    coefficients = torch.from_numpy(plan.coefficients)
    squares = torch.zeros(len(plan.targets), 2, dtype=torch.float64)
    for pair in plan.pairs:
        downs, ups = ([reader.whole(index, name) for index in indexes] for name in (pair.down, pair.up))
        for snapshot, down, up in zip(reader.snapshots, downs, ups, strict=True):
            if not (down.isfinite().all() and up.isfinite().all()):
                raise DamagedFile(snapshot.path, f"'{pair.down}' or '{pair.up}' holds inf or NaN")
        rank, scaled = plan.rank or len(downs[0]), coefficients
        if pair.alpha:
            alphas = torch.stack([reader.whole(index, pair.alpha).double() for index in indexes])
            scaled = coefficients * (alphas.flatten() / alphas.flatten()[latest, None]).nan_to_num(1)
            for output, index in enumerate(latest):
                destination.put(output, pair.alpha, alphas[index] * rank / len(downs[0]))
        for output, factors in enumerate(average_products(downs, ups, scaled, rank)):
            if len(plan.targets[output].coefficients) == 1 and rank == len(downs[0]):
                factors = factors._replace(down=downs[latest[output]], up=ups[latest[output]], lost=0.0)
            destination.put(output, pair.down, factors.down)
            destination.put(output, pair.up, factors.up)
            squares[output] += torch.tensor([factors.kept, factors.lost], dtype=torch.float64)
    for target, (kept, lost) in zip(plan.targets, squares.tolist(), strict=True):
        target.truncation = math.sqrt(lost / (kept + lost)) if lost else 0.0


def execute(
    plan: Plan, destination: Destination, device: str = "cpu", progress: Progress | None = None
) -> None:
    """Fill `destination`. If this raises, what it holds must not be used."""
    if device != "cpu":
        from posthoc.distributed import choose_device

        device = str(choose_device(device))
    sources, latest = plan.sources, plan.targets[0].latest
    factors = {name for pair in plan.pairs for name in pair}
    names = [name for name in latest.entries if name not in factors]
    with Files() as files:
        reader = Reader(sources, files)
        _copy(plan, [name for name in names if not latest.is_averaged(name)], reader, destination)
        if plan.pairs:
            _refactor(plan, reader, destination)
        averaged = [name for name in names if latest.is_averaged(name)]
        readers = combine(
            sources, averaged, plan.coefficients, destination, files, torch.device(device), progress
        )
    check_totals([reader, *readers])
    if progress:
        progress(1.0)
