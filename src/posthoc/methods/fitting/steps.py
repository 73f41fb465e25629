"""Running a fitted sampler. Exports carry a copy of this file, so it imports nothing of posthoc.

States are x = data + sigma * noise, of shape (N, C, *space). Each is a weighted sum of the starting noise and
the network's outputs so far, with other weights for each band of frequencies and each group of channels.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Predict = Callable[[Tensor, float, bool], tuple[Tensor, Tensor | None]]
"""From x, its noise level and whether to guide, to the estimate of clean data and the guide's weaker one."""


def frequencies(space: Sequence[int]) -> np.ndarray:
    """Of each cosine coefficient. 1 is the finest that one axis holds, at any size."""
    squares = np.zeros(space)
    for along in np.meshgrid(*(np.arange(size) / size for size in space), indexing="ij"):
        squares = squares + along**2
    return np.sqrt(squares)


def _cosines(size: int) -> np.ndarray:
    """The DCT-II's waves as rows, each of mean square 1."""
    waves = np.cos(np.pi * np.outer(np.arange(size), np.arange(size) + 0.5) / size)
    waves[1:] *= np.sqrt(2)
    return waves


class Spectrum:
    """Between states and their coefficients: principal axes across channels, and cosines across space."""

    def __init__(self, axes: Sequence[Sequence[float]], edges: Sequence[float], like: Tensor) -> None:
        self.device, space = like.device, [int(size) for size in like.shape[2:]]
        waves = [_cosines(size) for size in space]
        self._forward = [
            self.tensor(matrix) for matrix in (np.transpose(axes), *(w.T / len(w) for w in waves))
        ]
        self._back = [self.tensor(matrix) for matrix in (axes, *waves)]
        # The groups hold 1, 2, 4, ... axes. For pixels that is brightness, then the two of colour.
        groups = np.log2(np.arange(len(axes)) + 1).astype(np.int64)
        bands = np.searchsorted(edges, frequencies(space))
        self.cells = torch.tensor(np.add.outer(groups * (len(edges) + 1), bands), device=self.device)
        """(C, *space): which of a term's weights each coefficient takes."""

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.array(values, dtype=np.float32), device=self.device)

    def _through(self, matrices: Sequence[Tensor], x: Tensor) -> Tensor:
        # The weights cancel each other's large parts, which 16 bits would not survive.
        kind = self.device.type
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            for axis, matrix in enumerate(matrices, 1):
                x = (x.float().transpose(axis, -1) @ matrix).transpose(axis, -1)
        return x

    def of(self, x: Tensor) -> Tensor:
        return self._through(self._forward, x)

    def back(self, coefficients: Tensor) -> Tensor:
        return self._through(self._back, coefficients)

    def state(self, row: Mapping[str, Any], terms: Sequence[Tensor]) -> Tensor:
        """The weighted sum of `terms`, which are coefficients, plus the row's constant."""
        total = self.tensor(row["constant"]).reshape(row["constant_shape"])
        # The constant has only the coarsest coefficients.
        for axis, (size, stored) in enumerate(zip(self.cells.shape[::-1], total.shape[::-1], strict=True)):
            total = F.pad(total, [0, 0] * axis + [0, size - stored])
        for weights, term in zip(row["weights"], terms, strict=True):
            total = total + self.tensor(weights)[self.cells] * term
        return self.back(total)


def terms_of(main: Tensor, weaker: Tensor | None) -> list[Tensor]:
    """What one step adds to the sum."""
    return [main] if weaker is None else [main, main.float() - weaker.float()]


class Path:
    """A batch's way from unit noise to data. `x` is the state to denoise at `levels[step]`, or the result."""

    def __init__(self, fitted: Mapping[str, Any], noise: Tensor) -> None:
        self._rows, self._clip = fitted["rows"], fitted["clip"]
        self._spectrum = Spectrum(fitted["axes"], fitted["edges"], noise)
        self._terms = [self._spectrum.of(noise)]
        self.step = 0
        self.x = self._spectrum.state(self._rows[0], self._terms)

    def advance(self, main: Tensor, weaker: Tensor | None) -> None:
        self._terms += [self._spectrum.of(term) for term in terms_of(main, weaker)]
        self.step += 1
        self.x = self._spectrum.state(self._rows[self.step], self._terms)
        if self._clip and self.step == len(self._rows) - 1:
            self.x = self.x.clamp(-self._clip, self._clip)


def sample(fitted: Mapping[str, Any], predict: Predict, noise: Tensor) -> Tensor:
    """From unit noise to data. `fitted` is a `Fitted` as plain values."""
    path = Path(fitted, noise)
    for level, guided in zip(fitted["levels"], fitted["guided"], strict=True):
        main, weaker = predict(path.x, level, guided)
        path.advance(main, weaker if guided else None)
    return path.x
