"""Starting a pipeline's own loop from a given noise or picture."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.methods.editing import Edit


def pipeline_noise(seeds: Sequence[int], shape: Sequence[int]) -> Tensor:
    """What a pipeline draws from `torch.Generator().manual_seed(seed)`."""
    return torch.stack([torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])


def unpacked(latents: Tensor, shape: Sequence[int]) -> Tensor:
    """A pipeline's latents, each of `shape` (C, H, W)."""
    if latents.ndim == 4:
        return latents
    return F.pixel_shuffle(latents.transpose(1, 2).unflatten(2, (shape[1] // 2, -1)), 2)


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    """(N, C, H, W) as the pipeline holds its latents. Flux packs each 2x2 of them into a token."""
    if like.ndim == 3:
        x = F.pixel_unshuffle(x, 2).flatten(2).transpose(1, 2)
    return x.to(like)


class PartWay:
    """A scheduler that takes only its last steps, from a noised picture, and keeps what a mask leaves out."""

    def __init__(self, scheduler: Any, noise: Tensor | None, edit: Edit | None) -> None:
        self._scheduler, self._noise, self._edit = scheduler, noise, edit
        self._latents: Tensor | None = None
        self._first: int | None = None
        self._taken = 0
        # Pipelines read these two signatures to decide what they pass.
        self.set_timesteps = functools.wraps(scheduler.set_timesteps)(functools.partial(self._set_timesteps))
        self.step = functools.wraps(scheduler.step)(functools.partial(self._step))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)

    @property
    def timesteps(self) -> Tensor:
        return self._scheduler.timesteps[self._first :]

    def set_begin_index(self, index: int = 0) -> None:
        if hasattr(self._scheduler, "set_begin_index"):
            self._scheduler.set_begin_index((self._first or 0) + index)

    def _set_timesteps(self, *arguments: Any, **options: Any) -> None:
        scheduler = self._scheduler
        scheduler.set_timesteps(*arguments, **options)
        self._first = 0
        if self._edit:
            # A scheduler of order 2 lists most steps twice.
            steps = math.ceil(len(scheduler.timesteps) / scheduler.order)
            self._first = self._edit.first_step(steps) * scheduler.order
            self.set_begin_index()
        self._begin()

    def start(self, latents: Tensor) -> None:
        self._latents = latents
        self._begin()

    def _begin(self) -> None:
        """Some pipelines draw their noise before they set their timesteps, and some after."""
        latents = self._latents
        if latents is None or self._first is None:
            return
        spread = getattr(self._scheduler, "init_noise_sigma", 1)
        self._unit = latents / spread if self._noise is None else _laid_out(self._noise, latents)
        x = self._unit * spread
        if self._edit:
            self._clean = _laid_out(self._edit.clean, latents)
            x = self._kept(x if self._edit.strength == 1 else self._noised())
        latents.copy_(x)

    def _noised(self) -> Tensor:
        """The picture with as much noise as the next step expects."""
        if self._taken == len(self.timesteps):
            return self._clean
        step = self.timesteps[self._taken][None]
        if hasattr(self._scheduler, "scale_noise"):  # A flow's.
            return self._scheduler.scale_noise(self._clean, step, self._unit)
        return self._scheduler.add_noise(self._clean, self._unit, step)

    def _kept(self, x: Tensor) -> Tensor:
        if self._edit is None or self._edit.redrawn is None:
            return x
        redrawn = _laid_out(self._edit.redrawn.expand_as(self._edit.clean).float(), x)
        return torch.where(redrawn > 0, x, self._noised())

    def _step(self, *arguments: Any, **options: Any) -> Any:
        stepped = self._scheduler.step(*arguments, **options)
        self._taken += 1
        x = self._kept(stepped[0])
        return (x,) if isinstance(stepped, tuple) else type(stepped)(prev_sample=x)
