"""Snapshots cut into blocks: a row for each snapshot, a column for each weight."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from posthoc.ema.snapshots import Snapshot
from posthoc.ema.summing import checksums, floats
from posthoc.weights.layout import DamagedFile, Files

_PADDING = 96  # Rows a power of two apart would all fall on the same cache lines.
_CACHE_LINE = 64


class Piece(NamedTuple):
    """`size` elements from `start` of a tensor, which lie at `column` of a block."""

    name: str
    start: int
    size: int
    column: int


class Group(NamedTuple):
    """Snapshots, by their indexes, that store a block in the same type and enter one product."""

    dtype: str
    members: tuple[int, ...]


@dataclass
class Block:
    groups: list[Group]
    dtype: str  # of the outputs
    pieces: list[Piece] = field(default_factory=list)
    width: int = 0

    @property
    def sum_dtype(self) -> str:
        stored = {group.dtype for group in self.groups}
        return next((dtype for dtype in ("complex64", "float64") if dtype in stored), "float32")


def _groups(stored: Sequence[str], height: int) -> list[Group]:
    groups = []
    for dtype in sorted(set(stored)):
        members = tuple(index for index, own in enumerate(stored) if own == dtype)
        groups += [Group(dtype, members[at : at + height]) for at in range(0, len(members), height)]
    return groups


def cut(snapshots: Sequence[Snapshot], dtypes: Mapping[str, str], height: int, width: int) -> list[Block]:
    """Blocks that cover the tensors which `dtypes` gives output types. Small ones and remainders share."""
    alike = defaultdict(list)
    for name, dtype in dtypes.items():
        alike[dtype, *(snapshot.entries[name].dtype for snapshot in snapshots)].append(name)
    blocks = []
    for (dtype, *stored), names in alike.items():
        groups = _groups(stored, height)
        shared = Block(groups, dtype)
        for name in names:
            numel = snapshots[0].entries[name].numel
            for start in range(0, numel, width):
                size = min(width, numel - start)
                if size == width:
                    blocks.append(Block(groups, dtype, [Piece(name, start, size, 0)], size))
                    continue
                if shared.width + size > width:
                    blocks.append(shared)
                    shared = Block(groups, dtype)
                shared.pieces.append(Piece(name, start, size, shared.width))
                shared.width += size
        blocks += [shared] if shared.pieces else []
    return blocks


class Scratch:
    """A thread's matrices, reused between blocks: fresh memory costs more in page faults than the sums do."""

    def __init__(self) -> None:
        self._memory: dict[str, np.ndarray] = {}
        self._latest: dict[str, tuple[object, np.ndarray]] = {}

    def allocate(self, size: int) -> np.ndarray:
        memory = np.zeros(size + _CACHE_LINE, np.uint8)
        return memory[-memory.ctypes.data % _CACHE_LINE :][:size]

    def matrix(
        self, role: str, rows: int, width: int, dtype: np.dtype, *, padded: bool = False
    ) -> np.ndarray:
        request = rows, width, dtype, padded
        latest = self._latest.get(role)
        if latest and latest[0] == request:
            return latest[1]
        stride = 256 * math.ceil(width / 256) + _PADDING if padded else width
        size = rows * stride * dtype.itemsize
        if role not in self._memory or len(self._memory[role]) < size:
            self._memory[role] = self.allocate(size)
        matrix = self._memory[role][:size].view(dtype).reshape(rows, stride)[:, :width]
        self._latest[role] = request, matrix
        return matrix


@dataclass
class Tally:
    """What has been read: how much, and each snapshot's checksum of it."""

    checksums: list[int]
    nbytes: int = 0
    not_finite: set[str] = field(default_factory=set)  # tensors with the same inf or NaN in all snapshots

    @classmethod
    def joined(cls, tallies: Sequence["Tally"]) -> "Tally":
        parts = zip(*(tally.checksums for tally in tallies), strict=True)
        not_finite = {name for tally in tallies for name in tally.not_finite}
        return cls([sum(part) for part in parts], sum(tally.nbytes for tally in tallies), not_finite)

    def check(self, snapshots: Sequence[Snapshot]) -> None:
        """To be called once every tensor of every snapshot has been read exactly once."""
        for snapshot, total in zip(snapshots, self.checksums, strict=True):
            if snapshot.checksum not in (None, checksums.as_text(total)):
                raise DamagedFile(snapshot.path, "its weights do not match its checksum")


class SnapshotReader:
    """Reads snapshots for one thread."""

    def __init__(self, snapshots: Sequence[Snapshot], files: Files) -> None:
        self.snapshots, self.files = snapshots, files
        self.tally = Tally([0] * len(snapshots))

    def fill(self, matrix: np.ndarray, members: Sequence[int], pieces: Sequence[Piece]) -> None:
        item_size = matrix.itemsize
        self.tally.nbytes += matrix.nbytes
        for row, index in zip(matrix.view(np.uint8), members, strict=True):
            snapshot, memory = self.snapshots[index], row.data
            for name, start, size, column in pieces:
                data = memory[column * item_size : (column + size) * item_size]
                self.files.read(snapshot.entries[name], start, data)
                if snapshot.checksum:
                    self.tally.checksums[index] += checksums.tensor_hash(name, data, item_size, start)

    def bits(self, index: int, name: str) -> np.ndarray:
        """One snapshot's whole tensor, flat."""
        return np.concatenate([np.empty(0, self._bits_type(index, name)), *self.parts(index, name)])

    def parts(self, index: int, name: str) -> Iterator[np.ndarray]:
        """One snapshot's tensor in consecutive runs, so that memory does not grow with its size."""
        numel, longest = self.snapshots[index].entries[name].numel, 16 * checksums.CHUNK
        for start in range(0, numel, longest):
            row = np.empty((1, min(longest, numel - start)), self._bits_type(index, name))
            self.fill(row, [index], [Piece(name, start, row.size, 0)])
            yield row[0]

    def _bits_type(self, index: int, name: str) -> np.dtype:
        return floats.bits_type(self.snapshots[index].entries[name].dtype)
