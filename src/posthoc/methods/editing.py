"""Steering a trained denoiser by a picture, and moving between two starting noises."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.errors import PosthocError

Denoise = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class Edit:
    """Start part of the way down from a noised picture (SDEdit, Meng et al. 2022), or redraw only a part."""

    clean: Tensor
    """The picture as the denoiser would give it."""
    strength: float
    """The share of the sampler's steps that are taken: the last ones."""
    redrawn: Tensor | None = None
    """bool (N, 1, H, W). None is everywhere."""

    def first_step(self, steps: int) -> int:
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


def begin(
    denoise: Denoise, start: Tensor, sigmas: Sequence[float], edit: Edit | None
) -> tuple[Denoise, Tensor, Sequence[float]]:
    """A solver's arguments, for unit noise `start`."""
    if edit is None:
        return denoise, start * sigmas[0], sigmas
    sigmas = sigmas[edit.first_step(len(sigmas) - 1) :]
    # With the known part as its estimate, every solver keeps that part at the picture plus noise.
    return lambda x, sigma: edit.kept(denoise(x, sigma), edit.clean), edit.signal + start * sigmas[0], sigmas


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
