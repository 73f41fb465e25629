"""Weighted sums of snapshots: each byte is read once, and all outputs of a block are one matrix product."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from threadpoolctl import ThreadpoolController

from posthoc.ema.snapshots import Snapshot
from posthoc.ema.summing import floats
from posthoc.ema.summing.blocks import Block, Group, SnapshotReader, Tally, cut
from posthoc.ema.summing.checksums import CHUNK
from posthoc.ema.summing.sums import CpuSums, Sums
from posthoc.weights.layout import Files, NotFiniteTensor

Progress = Callable[[float], None]  # is told the share of the work that is done
Write = Callable[[int, str, int, np.ndarray], None]  # takes an output, a tensor, a first element and bits
_MAX_THREADS = 8
# A product takes at most so many snapshots. More are added on, so memory does not grow with their number.
# For a few outputs the time goes to reading, which is quickest while all of a group stays in a core's cache.
_FEW_OUTPUTS, _SMALL_GROUP, _LARGE_GROUP = 2, 16, 64
Engine = AbstractContextManager[tuple[int, Callable[[np.ndarray], Sums]]]


class _Worker:
    def __init__(self, reader: SnapshotReader, coefficients: np.ndarray, sums: Sums, write: Write) -> None:
        self._reader, self._coefficients, self._sums, self._write = reader, coefficients, sums, write
        # An output that is one of the snapshots gets its very bits.
        single = np.flatnonzero(np.count_nonzero(coefficients, 1) == 1)
        self._copies = {int(output): int(coefficients[output].argmax()) for output in single}

    def _read(self, block: Block, reader: SnapshotReader) -> Iterator[tuple[Group, np.ndarray]]:
        for group in block.groups:
            stored = self._sums.stored(group, block.width)
            reader.fill(stored, group.members, block.pieces)
            yield group, stored

    def make(self, block: Block) -> None:
        copies = {}

        def noting_copies(groups: Iterable[tuple[Group, np.ndarray]]) -> Iterator[tuple[Group, np.ndarray]]:
            for group, stored in groups:
                for output, index in self._copies.items():
                    if index in group.members:
                        copies[output] = group.dtype, stored[group.members.index(index)].copy()
                yield group, stored

        rows = self._sums.outputs(block, noting_copies(self._read(block, self._reader)))
        if rows is None:
            rows = self._with_infinities(block)
        for name, start, size, column in block.pieces:
            for output, bits in enumerate(rows[:, column : column + size]):
                if output in copies:
                    dtype, stored = copies[output]
                    bits = floats.convert(stored[column : column + size], dtype, block.dtype, name)
                self._write(output, name, start, bits)

    @np.errstate(all="ignore")
    def _with_infinities(self, block: Block) -> np.ndarray:
        """Keep infinities that never change, as in a mask. Any other means a diverged or damaged snapshot."""
        reader = SnapshotReader(
            self._reader.snapshots, self._reader.files
        )  # The checksums have seen this block.
        totals = CpuSums(self._coefficients).totals(block, self._read(block, reader))
        sums = np.concatenate([total.copy() for _, total in totals], 1)
        columns = np.flatnonzero(~np.isfinite(sums).all(0))
        values = np.empty((len(reader.snapshots), len(columns)), sums.dtype)
        for group, stored in self._read(block, reader):
            values[list(group.members)] = floats.decode(stored[:, columns], group.dtype)
        changing = np.flatnonzero(~np.isclose(values, values[0], rtol=0, atol=0, equal_nan=True).all(0))
        if changing.size:
            worst = int(np.abs(values[:, changing[0]]).argmax())  # NaN counts as the largest.
            name = [piece.name for piece in block.pieces if piece.column <= columns[changing[0]]][-1]
            raise NotFiniteTensor.named(reader.snapshots[worst].path, name)
        sums[:, columns] = values[0]
        for name, _, size, at in block.pieces:
            if ((at <= columns) & (columns < at + size)).any():
                self._reader.tally.not_finite.add(name)
        parts = [
            floats.encode(sums[:, at : at + size], block.dtype, name) for name, _, size, at in block.pieces
        ]
        return np.concatenate(parts, 1)


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _cpu_threads() -> Iterator[tuple[int, Callable[[np.ndarray], Sums]]]:
    """As many threads as numpy's own products would take, which follows OMP_NUM_THREADS."""
    threads = min((library["num_threads"] for library in _blas().info()), default=os.cpu_count() or 1)
    with _blas().limit(limits=1):
        yield threads, CpuSums


def _engine(device: str) -> Engine:
    if device == "cpu":
        return _cpu_threads()
    from posthoc.distributed import choose_device
    from posthoc.ema.summing.device_sums import device_threads

    chosen = choose_device(device)
    return _cpu_threads() if chosen.type == "cpu" else device_threads(chosen)


def combine(
    snapshots: Sequence[Snapshot],
    dtypes: Mapping[str, str],
    coefficients: np.ndarray,
    write: Write,
    files: Files,
    share: slice,
    device: str = "cpu",
    progress: Progress | None = None,
) -> list[Tally]:
    """`write` each output's tensors, named and typed by `dtypes`. `coefficients` is (outputs, snapshots)."""
    is_small = device == "cpu" and len(coefficients) <= _FEW_OUTPUTS
    blocks = cut(snapshots, dtypes, _SMALL_GROUP if is_small else _LARGE_GROUP, CHUNK)[share]
    waiting, lock, stop = enumerate(blocks), threading.Lock(), threading.Event()

    def work(make_sums: Callable[[np.ndarray], Sums]) -> Tally:
        reader = SnapshotReader(snapshots, files)
        try:
            worker = _Worker(reader, coefficients, make_sums(coefficients), write)
            while not stop.is_set():
                with lock:
                    done, block = next(waiting, (0, None))
                    if progress and block:
                        progress(done / len(blocks))
                if block is None:
                    break
                worker.make(block)
        finally:
            stop.set()
        return reader.tally

    # Whole blocks go to threads, not only the product: reading and writing take the larger share of the time.
    with _engine(device) as (threads, make_sums), ThreadPoolExecutor(_MAX_THREADS) as pool:
        try:
            return list(pool.map(work, [make_sums] * min(threads, _MAX_THREADS, len(blocks))))
        finally:
            stop.set()
