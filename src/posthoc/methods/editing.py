"""Steering a trained denoiser by a picture, and moving between two starting noises."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.seeding import Noise

Denoise = Callable[[Tensor, float], Tensor]
_HIGHEST_LEVEL, _LOWEST_LEVEL = 80.0, 0.03
_USUAL_EDGE = 32
_LEVELS = 16
_SPACING = 7
_REPEATS = 4


@dataclass(frozen=True)
class Edit:
    """Start part of the way down from a noised picture (SDEdit, Meng et al. 2022), or redraw only a part."""

    clean: Tensor
    """The picture as the denoiser would give it."""
    strength: float
    """Above 0 and up to 1. It stands for a noise level, whatever the model's own sampler is."""
    redrawn: Tensor | None = None
    """bool (N, 1, H, W). None is everywhere."""

    @property
    def level(self) -> float:
        """The noise at which a picture of 32 px is `strength` parts noise to 1 - `strength` parts itself.

        Neighbouring pixels share their content, so a larger picture takes more noise to lose as much
        (Hoogeboom et al. 2023).
        """
        if self.strength == 1:
            return _HIGHEST_LEVEL
        edge = math.sqrt(self.clean.shape[-2] * self.clean.shape[-1])
        noise_to_picture = self.strength / (1 - self.strength)
        return min(noise_to_picture * max(edge / _USUAL_EDGE, 0.5), _HIGHEST_LEVEL)

    def first_step(self, steps: int) -> int:
        """For diffusers' pipelines, where the strength is the share of the steps that are taken."""
        if steps == 1:
            raise PosthocError("a sampler of one step sees only noise, so starting from an image takes more.")
        # Rounding first keeps 0.28 * 25 from counting as more than 7.
        return steps - max(1, math.ceil(round(self.strength * steps, 6)))

    @property
    def signal(self) -> Tensor:
        """What lies under the first noise. At full strength, nothing of the part to redraw does."""
        return self.clean if self.strength < 1 else self.kept(torch.zeros_like(self.clean), self.clean)

    def kept(self, drawn: Tensor, known: Tensor) -> Tensor:
        return drawn if self.redrawn is None else torch.where(self.redrawn, drawn, known)


def edited(denoise: Denoise, start: Tensor, edit: Edit, noise: Noise) -> Tensor:
    """The sampler of edits, from unit noise `start`.

    A model's own sampler was chosen for whole pictures, and may skip the levels that an edit needs.
    """
    high = edit.level ** (1 / _SPACING)
    low = min(_LOWEST_LEVEL, edit.level / 4) ** (1 / _SPACING)
    levels = [(high + (low - high) * step / (_LEVELS - 1)) ** _SPACING for step in range(_LEVELS)]
    # The filling hears of its surroundings only through the network, so it takes each step several times
    # (RePaint, Lugmayr et al. 2022).
    repeats = 1 if edit.redrawn is None else _REPEATS
    x = edit.signal + start * levels[0]
    for step, (level, lower) in enumerate(pairwise(levels)):
        for repeat in range(repeats):
            if repeat:
                x = x + math.sqrt(level**2 - lower**2) * noise.normal(f"edit{step}.{repeat}", *x.shape[1:])
            estimate = edit.kept(denoise(x, level), edit.clean)
            x = torch.lerp(estimate, x, lower / level)
    return edit.kept(denoise(x, levels[-1]), edit.clean)


def on_levels(
    denoise: Denoise, start: Tensor, levels: Sequence[float], edit: Edit | None
) -> tuple[Denoise, Tensor, Sequence[float]]:
    """A solver's arguments for a student, which knows only these `levels`. The last is 0.

    An edit begins at the one nearest to its own.
    """
    if edit is None:
        return denoise, start * levels[0], levels
    if len(levels) == 2:
        raise PosthocError("a student of one step sees only noise, so starting from an image takes more.")
    places = range(0 if edit.strength == 1 else 1, len(levels) - 1)
    first = min(places, key=lambda place: abs(math.log(levels[place] / edit.level)))

    def denoise_the_rest(x: Tensor, level: float) -> Tensor:
        # With the known part as its estimate, a solver keeps that part at the picture plus noise.
        return edit.kept(denoise(x, level), edit.clean)

    return denoise_the_rest, edit.signal + start * levels[first], levels[first:]


def slerp(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    """Each item `share` of the way along the great circle. A straight line would lose variance halfway."""
    cosine = torch.cosine_similarity(first.flatten(1).double(), second.flatten(1).double())
    turns = cosine.clamp(-1, 1).acos() / math.pi
    # sin(s a) / sin(a), written with sinc so that equal noises do not divide by zero.
    weights = (part * (part * turns).sinc() / turns.sinc() for part in (1 - share.double(), share.double()))
    of_first, of_second = (weight.float().view(-1, *[1] * (first.ndim - 1)) for weight in weights)
    return of_first * first + of_second * second


def hide(images: Tensor, mask: Tensor) -> Tensor:
    """uint8 (N, C, H, W) with the surroundings grown into `mask` (N, H, W).

    An encoder sees past a token's own cell, so what lies under the mask must be gone before it looks.
    """
    known = (~mask[:, None]).float()
    pixels = images.float() * known
    for _ in range(max(mask.shape[1:])):
        neighbours = F.avg_pool2d(known, 3, 1, 1)
        edge = (neighbours > 0) & (known == 0)
        if not edge.any():
            break
        pixels = torch.where(edge, F.avg_pool2d(pixels, 3, 1, 1) / neighbours, pixels)
        known = known + edge
    return pixels.round().byte()
