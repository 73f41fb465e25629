"""A fitted sampler as plain values, which models store among their settings."""

from math import prod
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from posthoc.schema import Section

MOST_STEPS = 64


class Row(Section):
    """How one state is made from the terms before it."""

    weights: tuple[tuple[float, ...], ...]
    """For each term, a weight for each cell: the bands of one group of channels after another."""
    constant: tuple[float, ...]
    constant_shape: tuple[PositiveInt, ...]


class Fitted(Section):
    levels: tuple[PositiveFloat, ...] = Field(min_length=1, max_length=MOST_STEPS)
    """The noise level that the network is told at each step."""
    guided: tuple[bool, ...]
    """Whether each step also calls the guide."""
    axes: tuple[tuple[float, ...], ...] = Field(min_length=1)
    """The principal axes of the channels, as rows."""
    edges: tuple[float, ...]
    """The frequencies between bands."""
    rows: tuple[Row, ...]
    """One for the state before each step, and a last one for the result."""
    clip: PositiveFloat | None = None
    """The result is kept within plus and minus this, as pixels are."""

    @model_validator(mode="after")
    def _whole(self) -> Self:
        channels, steps = len(self.axes), len(self.levels)
        cells = channels.bit_length() * (len(self.edges) + 1)
        sound = len(self.guided) == steps == len(self.rows) - 1
        sound &= all(len(axis) == channels for axis in self.axes)
        for step, row in enumerate(self.rows):
            sound &= [len(weights) for weights in row.weights] == [cells] * (
                1 + step + sum(self.guided[:step])
            )
            sound &= len(row.constant) == prod(row.constant_shape) and row.constant_shape[:1] == (channels,)
        if not sound:
            raise ValueError(
                "the fitted sampler is damaged: its parts differ in size. Sweep the model again."
            )
        return self

    @property
    def calls(self) -> int:
        return len(self.levels) + sum(self.guided)

    def __str__(self) -> str:
        steps = zip(self.levels, self.guided, strict=True)
        return "fitted at " + ", ".join(f"{level:.3g}{' (guided)' * guided}" for level, guided in steps)
