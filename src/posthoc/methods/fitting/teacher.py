"""What a sampler is fitted to: the paths that a sampler with many calls took from some noises."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from posthoc.methods.fitting.steps import Spectrum, frequencies

BANDS_AN_OCTAVE = 3


@dataclass(frozen=True, eq=False)
class Teacher:
    noise: Tensor
    """Unit noise, (N, C, *space)."""
    levels: tuple[float, ...]
    """Rising from 0."""
    states: tuple[Tensor, ...]
    """At each level. They may lie on another device than the noise."""
    clip: float | None = None

    @classmethod
    def of(
        cls, noise: Tensor, visited: Iterable[tuple[float, Tensor]], final: Tensor, clip: float | None = None
    ) -> Self:
        """`visited` has the level and the state of each call. Of two at one level the later counts."""
        states = {**dict(visited), 0.0: final.clamp(-clip, clip) if clip else final}
        levels = sorted(states)
        return cls(noise.float(), tuple(levels), tuple(states[level].float() for level in levels), clip)

    def first(self, count: int) -> Self:
        """With only so many of the noises."""
        return replace(self, noise=self.noise[:count], states=tuple(x[:count] for x in self.states))

    @property
    def final(self) -> Tensor:
        return self.states[0].to(self.noise.device)

    def state(self, level: float) -> Tensor:
        """On the straight line between the two nearest states."""
        above = min(max(bisect_left(self.levels, level), 1), len(self.levels) - 1)
        low, high = self.levels[above - 1 : above + 1]
        between = torch.lerp(self.states[above - 1], self.states[above], (level - low) / (high - low))
        return between.to(self.noise.device)

    def clipped(self, final: Tensor) -> Tensor:
        return final.clamp(-self.clip, self.clip) if self.clip else final

    def distance(self, final: Tensor) -> float:
        """The root mean square distance of other results for the same noises."""
        return float((final - self.final).square().mean().sqrt())

    @cached_property
    def undecided(self) -> tuple[np.ndarray, np.ndarray]:
        """Rising levels, and how far the estimate of the result at each still is from the result."""
        distances = []
        for (low, after), (high, before) in pairwise(zip(self.levels, self.states, strict=True)):
            estimate = (high * after - low * before) / (high - low)  # Where the step was heading.
            distances.append(self.distance(estimate.to(self.noise.device)))
        return np.array(self.levels[1:]), np.maximum.accumulate(distances)

    @cached_property
    def axes(self) -> list[list[float]]:
        """The principal axes of the results' channels, the strongest first."""
        channels = self.final.transpose(0, 1).flatten(1).cpu().double()
        channels = channels - channels.mean(1, keepdim=True)
        return torch.linalg.eigh(channels @ channels.T).eigenvectors.T.flip(0).float().tolist()

    @cached_property
    def edges(self) -> list[float]:
        """Between bands of equal width in octaves, none of them empty. The first band is the mean alone."""
        present = np.unique(frequencies(self.noise.shape[2:]).round(9))
        bands = np.floor(BANDS_AN_OCTAVE * np.log2(present.clip(min=1e-9)))
        return [float(present[at : at + 2].mean()) for at in np.flatnonzero(np.diff(bands))]

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.axes, self.edges, self.noise)

    @cached_property
    def members(self) -> list[Tensor]:
        """For each cell, the places of its coefficients among all."""
        cells = self.spectrum.cells.flatten()
        return list(cells.argsort(stable=True).split(cells.bincount().tolist()))
