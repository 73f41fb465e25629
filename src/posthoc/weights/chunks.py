"""A tensor that is stored as rectangular chunks, as ranks save their shards."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]


@dataclass(eq=False)
class Chunk:
    corner: Shape  # its first element's index in the whole
    shape: Shape
    stored: Any  # its `Entry`, or a function that finds it

    @property
    def entry(self) -> Any:
        stored = self.stored
        if callable(stored):
            stored = self.stored = stored()
        return stored

    def elements_before(self, whole: Shape, position: int) -> int:
        """How many of its elements come before a row-major position of the whole."""
        before = 0
        for axis, (corner, length) in enumerate(zip(self.corner, self.shape, strict=True)):
            index, position = divmod(position, math.prod(whole[axis + 1 :]))
            before += min(max(index - corner, 0), length) * math.prod(self.shape[axis + 1 :])
            if not corner <= index < corner + length:
                break
        return before

    def positions(self, whole: Shape, elements: Any) -> Any:
        """The row-major positions in the whole of some of its own."""
        index = np.unravel_index(elements, self.shape)
        return np.ravel_multi_index([own + at for own, at in zip(index, self.corner, strict=True)], whole)


class Chunks:
    def __init__(self, shape: Shape, chunks: list[Chunk]) -> None:
        if not shape:  # A scalar is a vector of one.
            shape, chunks = (1,), [Chunk((0,), (1,), chunk.stored) for chunk in chunks]
        self.shape, self.chunks = shape, chunks
        bounds = (bound for chunk in chunks for bound in zip(chunk.corner, chunk.shape, shape, strict=True))
        inside = all(0 <= corner <= corner + length <= whole for corner, length, whole in bounds)
        if not inside or sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
            raise ValueError("a tensor's chunks do not fill it")

    def moved(self, move: Callable[[Any], Any]) -> "Chunks":
        return Chunks(self.shape, [Chunk(item.corner, item.shape, move(item.entry)) for item in self.chunks])

    def parts(self, start: int, count: int) -> Iterator[tuple[Any, int, int, slice | np.ndarray]]:
        """The chunks that hold `count` elements from `start`.

        Both orders are row-major, so each holds them in one run. Yields its entry, the run's start and
        length, and where its elements lie among those asked for.
        """
        for chunk in self.chunks:
            first, end = (chunk.elements_before(self.shape, at) for at in (start, start + count))
            if first == end:
                continue
            low, high = (chunk.positions(self.shape, [first, end - 1]) - start).tolist()
            where: slice | np.ndarray = slice(low, high + 1)
            if high - low != end - 1 - first:  # Other chunks' elements lie between its own.
                where = chunk.positions(self.shape, np.arange(first, end)) - start
            yield chunk.entry, first, end - first, where
