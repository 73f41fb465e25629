"""Weighted sums of snapshots: each byte is read once, and all outputs of a block are one matrix product."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from posthoc.ema import checksums
from posthoc.ema.checksums import CHUNK
from posthoc.ema.snapshots import Snapshot
from posthoc.storage.layout import DamagedFile, Files
from posthoc.storage.tensors import tensor_bytes

Progress = Callable[[float], None]  # is told the share of the work that is done
_PADDING = 80  # Rows a power of two apart would all fall on the same cache lines.
_MAX_THREADS = 8
_TILE_VALUES = 2**19


class Piece(NamedTuple):
    """`count` elements from `start` of a tensor, which lie at `column` of a block."""

    name: str
    start: int
    count: int  # type: ignore[assignment]
    column: int


class Sink(Protocol):
    def write(self, pieces: Sequence[Piece], rows: Tensor) -> None:
        """Take a block of results, a row for each output. Called from several threads."""


@dataclass
class _Block:
    groups: list[tuple[torch.dtype, list[int]]]  # snapshots that store these tensors in the same type
    pieces: list[Piece]
    width: int = 0


def _block_shape(outputs: int) -> tuple[int, int]:
    """Snapshots in one product, and its width. More are added on, so memory does not grow with their number.

    With few outputs the time goes to reading, which is quickest in long runs that stay in the cache.
    """
    return (4, 4 * CHUNK) if outputs <= 2 else (64, CHUNK)


def _blocks(snapshots: Sequence[Snapshot], names: Sequence[str], group: int, width: int) -> list[_Block]:
    alike = defaultdict(list)
    for name in names:
        alike[tuple(snapshot.entries[name].dtype for snapshot in snapshots)].append(name)
    blocks = []
    for dtypes, tensors in alike.items():
        groups = []
        for dtype in sorted(set(dtypes)):
            members = [index for index, own in enumerate(dtypes) if own == dtype]
            groups += [
                (getattr(torch, dtype), members[at : at + group]) for at in range(0, len(members), group)
            ]
        small = _Block(groups, [])
        for name in tensors:
            numel = snapshots[0].entries[name].numel
            for start in range(0, numel, width):
                count = min(width, numel - start)
                if count == width:
                    blocks.append(_Block(groups, [Piece(name, start, count, 0)], count))
                    continue
                if small.width + count > width:
                    blocks.append(small)
                    small = _Block(groups, [])
                small.pieces.append(Piece(name, start, count, small.width))
                small.width += count
        blocks += [small] if small.pieces else []
    return blocks


class Scratch(threading.local):
    """A thread's matrices, reused between blocks: fresh memory costs more in page faults than the sums do."""

    def __init__(self) -> None:
        self._memory: dict[str, Tensor] = {}

    def matrix(self, role: str, rows: int, width: int, dtype: torch.dtype, device: object = "cpu") -> Tensor:
        stride = -(-width // 256) * 256 + _PADDING
        size = rows * stride * dtype.itemsize
        if role not in self._memory or len(self._memory[role]) < size:
            self._memory[role] = torch.empty(size, dtype=torch.uint8, device=str(device))
        return self._memory[role][:size].view(dtype).view(rows, stride)[:, :width]


def matrix_bytes(matrix: Tensor) -> tuple[memoryview, int]:
    """The memory of a `Scratch` matrix, and the bytes from one row to the next."""
    stride = matrix.stride(0)
    return tensor_bytes(matrix.as_strided((len(matrix) * stride,), (1,))), stride * matrix.element_size()


class Reader:
    """Reads snapshots for one thread, and keeps each one's checksum of what it has read."""

    def __init__(self, snapshots: Sequence[Snapshot], files: Files) -> None:
        self.snapshots, self.files = snapshots, files
        self.totals = [0] * len(snapshots)

    def fill(self, matrix: Tensor, members: Sequence[int], pieces: Sequence[Piece]) -> None:
        size, (memory, stride) = matrix.element_size(), matrix_bytes(matrix)
        for row, index in enumerate(members):
            snapshot = self.snapshots[index]
            for name, start, count, column in pieces:
                at = row * stride + column * size
                self.files.read(snapshot.entries[name], start, data := memory[at : at + count * size])
                if snapshot.checksum:
                    self.totals[index] += checksums.tensor_hash(name, data, size, start)

    def whole(self, index: int, name: str) -> Tensor:
        entry = self.snapshots[index].entries[name]
        tensor = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device="cpu")
        self.files.read(entry, 0, data := tensor_bytes(tensor))
        if self.snapshots[index].checksum:
            self.totals[index] += checksums.tensor_hash(name, data, tensor.element_size())
        return tensor


def check_totals(readers: Sequence[Reader]) -> None:
    """To be called once every tensor of every snapshot has been read exactly once."""
    for index, snapshot in enumerate(readers[0].snapshots):
        total = checksums.as_text(sum(reader.totals[index] for reader in readers))
        if snapshot.checksum not in (None, total):
            raise DamagedFile(snapshot.path, "its weights do not match its checksum")


class _Worker:
    def __init__(self, reader: Reader, coefficients: Tensor) -> None:
        self.reader, self.coefficients = reader, coefficients
        self._scratch = Scratch()
        self._columns: dict[tuple[object, ...], Tensor] = {}
        # An output that is one of the snapshots gets its very bits.
        single = coefficients.count_nonzero(1).eq(1).nonzero().flatten().tolist()
        self._copies = {output: int(coefficients[output].argmax()) for output in single}
        # Zero times inf is NaN, so any one sum shows a value that is not finite in any snapshot.
        self._witness = int(coefficients.count_nonzero(1).argmax())

    def _coefficients(self, members: list[int], dtype: torch.dtype) -> Tensor:
        if (key := (dtype, *members)) not in self._columns:
            self._columns[key] = self.coefficients[:, members].to(dtype)
        return self._columns[key]

    def _groups(self, block: _Block, reader: Reader) -> Iterator[tuple[list[int], Tensor]]:
        for dtype, members in block.groups:
            stored = self._scratch.matrix("stored", len(members), block.width, dtype, "cpu")
            reader.fill(stored, members, block.pieces)
            yield members, stored

    def combine(self, block: _Block) -> Tensor:
        device = self.coefficients.device
        dtype = reduce(torch.promote_types, [dtype for dtype, _ in block.groups], torch.float32)
        result = self._scratch.matrix("result", len(self.coefficients), block.width, dtype, device)
        origin, copies = None, {}
        for number, (members, stored) in enumerate(self._groups(block, self.reader)):
            for output, index in self._copies.items():
                if index in members:
                    copies[output] = stored[members.index(index)].clone()
            values = stored.to(device)
            if stored.dtype == dtype and number == 0:
                # The coefficients sum to 1, so differences from any one snapshot give the same sum.
                # That keeps the last digits of small changes, and frozen weights exactly.
                origin = values[-1].nan_to_num(0, 0, 0)
            self._add_product(result, self._coefficients(members, dtype), values, origin, first=number == 0)
        if origin is not None:
            result += origin
        for output, values in copies.items():
            result[output] = values
        if not result[self._witness].sum().isfinite():
            self._mend(block, result)
        return result.cpu()

    def _add_product(
        self, result: Tensor, coefficients: Tensor, values: Tensor, origin: Tensor | None, first: bool
    ) -> None:
        """On a CPU it goes tile by tile, so that widened values are still in the cache when they are used."""
        step = _TILE_VALUES // len(values) if result.is_cpu else values.shape[1]
        widened = self._scratch.matrix("widened", len(values), step, result.dtype, result.device)
        for start in range(0, values.shape[1], step):
            columns = slice(start, start + step)
            tile = values[:, columns]
            if tile.dtype != result.dtype:
                tile = widened[:, : tile.shape[1]].copy_(tile)
            if origin is not None:
                tile -= origin[columns]
            result[:, columns].addmm_(coefficients, tile, beta=0 if first else 1)

    def _mend(self, block: _Block, result: Tensor) -> None:
        """Keep infinities that never change, as in a mask. Any other means a diverged or damaged snapshot."""
        spoilt = (~result.isfinite()).any(0).nonzero().flatten().cpu()
        reader = Reader(self.reader.snapshots, self.reader.files)
        values = torch.empty(len(reader.snapshots), len(spoilt), dtype=result.dtype)
        for members, stored in self._groups(block, reader):
            values[members] = stored[:, spoilt].to(result.dtype)
        constant = values.isclose(values[0], rtol=0, atol=0, equal_nan=True).all(0)
        if constant.all():
            result[:, spoilt] = values[0].to(result.device)
            return
        first = (~constant).nonzero()[0, 0]
        index, column = int(values[:, first].abs().nan_to_num(torch.inf).argmax()), spoilt[first]
        name = [piece.name for piece in block.pieces if piece.column <= column][-1]
        raise DamagedFile(reader.snapshots[index].path, f"its tensor '{name}' holds inf or NaN")


def combine(
    snapshots: Sequence[Snapshot],
    names: Sequence[str],
    coefficients: np.ndarray,
    sink: Sink,
    files: Files,
    device: torch.device,
    progress: Progress | None = None,
) -> list[Reader]:
    """Give `sink` the named tensors of each output. `coefficients` is (outputs, snapshots)."""
    blocks = _blocks(snapshots, names, *_block_shape(len(coefficients)))
    matrix = torch.from_numpy(coefficients).to(device, torch.float32 if device.type == "mps" else None)
    waiting, lock, stop = enumerate(blocks, 1), threading.Lock(), threading.Event()

    def work(reader: Reader) -> None:
        worker = _Worker(reader, matrix)
        try:
            while not stop.is_set():
                with lock:
                    number, block = next(waiting, (0, None))
                    if progress and block:
                        progress((number - 1) / len(blocks))
                if block is None:
                    return
                sink.write(block.pieces, worker.combine(block))
        finally:
            stop.set()

    # Whole blocks go to threads, not only the product: reading and writing take the larger share of the time.
    threads = torch.get_num_threads()
    readers = [Reader(snapshots, files) for _ in range(max(1, min(threads, _MAX_THREADS, len(blocks))))]
    with ThreadPoolExecutor(len(readers), initializer=_use_one_thread) as pool:
        try:
            list(pool.map(work, readers))
        finally:
            stop.set()
            pool.shutdown()
            torch.set_num_threads(threads)
    return readers


def _use_one_thread() -> None:
    torch.get_num_threads()  # Torch sets a new thread up on first use, which would undo the next line.
    torch.set_num_threads(1)


def verify(snapshot: Snapshot) -> None:
    """Check one snapshot's bytes against its checksum, if it has one."""
    with Files() as files:
        reader = Reader([snapshot], files)
        for name in snapshot.entries if snapshot.checksum else ():
            reader.whole(0, name)
        check_totals([reader])
