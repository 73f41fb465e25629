"""Diffusion over numbered steps (Ho et al. 2020), as diffusers' pipelines are trained and sampled."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from posthoc.methods.editing import Edit

PREDICTIONS = ("epsilon", "v_prediction", "sample")


def noised(clean: Tensor, noise: Tensor, alpha_bar: Tensor, prediction: str) -> tuple[Tensor, Tensor]:
    """The network's input and target. `alpha_bar` (N,) is the share of the variance that is signal."""
    signal, spread = alpha_bar.sqrt().view(-1, 1, 1, 1), (1 - alpha_bar).sqrt().view(-1, 1, 1, 1)
    noisy = signal * clean + spread * noise
    if prediction == "v_prediction":
        return noisy, signal * noise - spread * clean
    return noisy, noise if prediction == "epsilon" else clean


def min_snr_weight(alpha_bar: Tensor, gamma: float, prediction: str) -> Tensor:
    """Weighs the error of the clean image by min(SNR, gamma) (Hang et al. 2023)."""
    snr = alpha_bar / (1 - alpha_bar)
    if prediction == "epsilon":
        return (gamma / snr).clamp(max=1)
    return snr.clamp(max=gamma) / (snr + 1 if prediction == "v_prediction" else 1)


def pipeline_noise(seeds: Sequence[int], shape: Sequence[int]) -> tuple[Tensor, list[torch.Generator]]:
    """Seed s draws the noise that a pipeline draws from `torch.Generator().manual_seed(s)`."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return torch.stack([torch.randn(*shape, generator=generator) for generator in generators]), generators


def _at_step(scheduler: Any, clean: Tensor, noise: Tensor, step: Tensor) -> Tensor:
    if hasattr(scheduler, "scale_noise"):  # A flow's.
        return scheduler.scale_noise(clean, step[None], noise)
    return scheduler.add_noise(clean, noise, step[None])


def scheduler_sample(
    predict: Callable[[Tensor, Tensor], Tensor],
    scheduler: Any,
    timetable: Mapping[str, Any],
    seeds: Sequence[int],
    shape: Sequence[int],
    device: torch.device,
    noise: Tensor | None = None,
    edit: Edit | None = None,
) -> Tensor:
    """`timetable` has the arguments of `set_timesteps`. Schedulers for flows do not scale the input."""
    own_noise, generators = pipeline_noise(seeds, shape)
    noise = (own_noise if noise is None else noise).to(device)
    scheduler.set_timesteps(**timetable, device=device)
    x, steps = noise * getattr(scheduler, "init_noise_sigma", 1), scheduler.timesteps
    if edit:
        # A scheduler of order 2 lists most steps twice.
        first = edit.first_step(math.ceil(len(steps) / scheduler.order)) * scheduler.order
        steps = steps[first:]
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(first)
        x = x if edit.strength == 1 else _at_step(scheduler, edit.clean, noise, steps[0])
    scaled = getattr(scheduler, "scale_model_input", lambda x, step: x)
    random = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
    for step in steps:
        if edit and edit.redrawn is not None:
            x = edit.kept(x, _at_step(scheduler, edit.clean, noise, step))
        output = predict(scaled(x, step), step)
        x = scheduler.step(output, step, x, **random).prev_sample
    return edit.kept(x, edit.clean) if edit else x
