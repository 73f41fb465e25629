"""The arithmetic on one block, on the CPU. It does without torch, whose import takes as long as most sums."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from posthoc.ema.summing import floats
from posthoc.ema.summing.blocks import Block, Group, Scratch

Groups = Iterable[tuple[Group, np.ndarray]]  # each with its bits, which the next one may overwrite
# So many values are widened, multiplied and narrowed while they are in a core's own cache. With a power of
# two, all rows would compete for the same cache lines.
_TILE_VALUES = 7 * 2**14
_STRIP = 256  # columns; OpenBLAS multiplies matrices this small without first copying them


class Sums(Protocol):
    """Serves one thread."""

    def stored(self, group: Group, width: int) -> np.ndarray:
        """Memory to read a group's bits into."""

    def outputs(self, block: Block, groups: Groups) -> np.ndarray | None:
        """The bits of each output, in a row of its own; None if a value is not finite."""


def _multiply(coefficients: np.ndarray, values: np.ndarray, into: np.ndarray) -> None:
    if len(coefficients) > 1 and values.shape[1] % _STRIP == 0:
        values, into = (matrix.reshape(len(matrix), -1, _STRIP).swapaxes(0, 1) for matrix in (values, into))
    np.matmul(coefficients, values, out=into)


class CpuSums:
    def __init__(self, coefficients: np.ndarray) -> None:
        self._coefficients, self._scratch = coefficients, Scratch()
        self._columns: dict[tuple[Group, np.dtype], np.ndarray] = {}

    def stored(self, group: Group, width: int) -> np.ndarray:
        bits = floats.bits_type(group.dtype)
        return self._scratch.matrix("stored", len(group.members), width, bits, padded=True)

    def _coefficients_of(self, group: Group, dtype: np.dtype) -> np.ndarray:
        if (group, dtype) not in self._columns:
            self._columns[group, dtype] = np.ascontiguousarray(self._coefficients[:, group.members], dtype)
        return self._columns[group, dtype]

    def totals(self, block: Block, groups: Groups) -> Iterator[tuple[slice, np.ndarray]]:
        """The sums, a tile of columns at a time. Each may overwrite the one before."""
        sum_dtype, outputs, last = block.sum_dtype, len(self._coefficients), len(block.groups) - 1
        dtype, scratch = np.dtype(sum_dtype), self._scratch
        rows = max(outputs, *(len(group.members) for group in block.groups))
        width = _STRIP * max(1, _TILE_VALUES // rows // _STRIP)
        tiles = [slice(start, start + width) for start in range(0, block.width, width)]
        origin = None
        for number, (group, stored) in enumerate(groups):
            coefficients = self._coefficients_of(group, dtype)
            if number == 0 and group.dtype == sum_dtype:
                # The coefficients sum to 1, so differences from any one snapshot give the same sum.
                # That keeps the last digits of small changes, and frozen weights exactly.
                origin = np.nan_to_num(stored[-1].view(dtype), nan=0, posinf=0, neginf=0)
            for index, tile in enumerate(tiles):
                bits = stored[:, tile]
                columns = bits.shape[1]
                values = scratch.matrix("values", len(bits), columns, dtype)
                if origin is None:
                    floats.widen(bits, group.dtype, values)
                else:
                    np.subtract(floats.decode(bits, group.dtype), origin[tile], out=values)
                total = scratch.matrix(f"total {index if last else 0}", outputs, columns, dtype)
                if number == 0:
                    _multiply(coefficients, values, total)
                else:
                    term = scratch.matrix("term", outputs, columns, dtype)
                    _multiply(coefficients, values, term)
                    total += term
                if number == last:
                    if origin is not None:
                        total += origin[tile]
                    yield tile, total

    @np.errstate(all="ignore")
    def outputs(self, block: Block, groups: Groups) -> np.ndarray | None:
        bits = floats.bits_type(block.dtype)
        rows = self._scratch.matrix("outputs", len(self._coefficients), block.width, bits, padded=True)
        for tile, total in self.totals(block, groups):
            narrowed = floats.narrow(total, block.dtype)
            if not floats.all_finite(narrowed, block.dtype):
                return None
            rows[:, tile] = narrowed
        return rows
