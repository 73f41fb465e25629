"""A fitted sampler in the place of a pipeline's scheduler.

Exports carry this file after methods/fitting/steps.py, so of posthoc it imports only what they carry.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posthoc.devices import quickest_precision
from posthoc.methods.fitting.steps import Path

_LAST_FLOW_TIME = 0.999
_ABSENT = object()


class NoiseLevels:
    """How a scheduler's timesteps, latents and outputs stand to x = data + sigma * noise."""

    def __init__(self, scheduler: Any) -> None:
        config, name = scheduler.config, type(scheduler).__name__
        self.prediction = config.get("prediction_type", "epsilon")
        self.timesteps = config.get("num_train_timesteps", 1000)
        self.backwards = bool(config.get("invert_sigmas"))
        if name.startswith("FlowMatch") or config.get("use_flow_sigmas"):
            self.kind, self.lowest, self.highest = "flow", 0.001, _LAST_FLOW_TIME / (1 - _LAST_FLOW_TIME)
        elif name.startswith("EDM"):
            self.kind, self.lowest, self.highest = "edm", config.sigma_min, config.sigma_max
            self._sigma_data = config.sigma_data
        elif hasattr(scheduler, "alphas_cumprod") and self.prediction in (
            "epsilon",
            "v_prediction",
            "sample",
        ):
            signal = scheduler.alphas_cumprod.double().clamp(min=2.0**-24).cpu().numpy()
            self._logs = np.log((1 - signal) / signal) / 2
            self.kind, self.lowest, self.highest = "betas", math.exp(self._logs[0]), math.exp(self._logs[-1])
        else:
            raise ValueError(f"its {name} has no noise levels that a sampler could be fitted to")

    def timestep(self, sigma: float) -> float:
        if self.kind == "flow":
            return self.timesteps * (1 if self.backwards else sigma) / (1 + sigma)
        if self.kind == "edm":
            return math.log(sigma) / 4
        return float(np.interp(math.log(sigma), self._logs, np.arange(len(self._logs))))

    def level(self, timestep: float) -> float:
        if self.kind == "flow":
            time = timestep / self.timesteps
            time = min(1 - time if self.backwards else time, _LAST_FLOW_TIME)
            return time / (1 - time)
        if self.kind == "edm":
            return math.exp(4 * timestep)
        return math.exp(np.interp(timestep, np.arange(len(self._logs)), self._logs))

    def scale(self, sigma: float) -> float:
        """What x is multiplied by to give the pipeline's latents."""
        if self.kind == "flow" or sigma == 0:
            return 1 / (1 + sigma)
        return 1 / math.hypot(sigma, self._sigma_data if self.kind == "edm" else 1)

    def shares(self, sigma: float) -> tuple[float, float]:
        """The estimate of clean data is the first times the latents, plus the second times the output."""
        scale = self.scale(sigma)
        if self.kind == "flow":
            return 1.0, sigma * scale * (1 if self.backwards else -1)
        if self.kind == "edm":
            sign = 1 if self.prediction == "epsilon" else -1
            return self._sigma_data**2 * scale, sign * sigma * self._sigma_data * scale
        if self.prediction == "epsilon":
            return 1 / scale, -sigma
        return (scale, -sigma * scale) if self.prediction == "v_prediction" else (0.0, 1.0)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute with another value for the block, of which a pipeline's config learns nothing."""
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner)[name] = before
        if before is _ABSENT:
            del vars(owner)[name]


def first_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else value[0]


@contextmanager
def at_start(pipe: Any, network: Any, change: Callable[[Tensor], None]) -> Iterator[None]:
    """Hands `change` the pipeline's starting noise before the network sees it, to be changed in place."""
    if hasattr(pipe, "prepare_latents"):
        own = pipe.prepare_latents

        def prepare(*arguments: Any, **options: Any) -> Any:
            prepared = own(*arguments, **options)
            change(first_tensor(prepared))
            return prepared

        with replaced(pipe, "prepare_latents", prepare):
            yield
        return

    def first_call(_: Any, arguments: Any) -> None:
        hook.remove()
        change(arguments[0])

    with network.register_forward_pre_hook(first_call, prepend=True) as hook:
        yield


def _each_tensor(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        changed = {key: _each_tensor(item, change) for key, item in value.items()}
        return changed if type(value) is dict else type(value)(**changed)
    if type(value) in (list, tuple):
        return type(value)(_each_tensor(item, change) for item in value)
    return value


class FittedScheduler:
    """Takes a pipeline through `levels`, to the states that a path gives.

    `begin` makes the path from the starting noise. `wiring` says how the pipeline lays out its latents and
    how it guides; `families.pipelines.settings.Wiring` describes it.
    """

    order = 1
    init_noise_sigma = 1.0

    def __init__(
        self,
        pipe: Any,
        wiring: Mapping[str, Any],
        levels: Sequence[float],
        guided: Sequence[bool],
        begin: Callable[[Tensor], Any],
        aspect: float = 1.0,
    ) -> None:
        self.config, self._noise_levels = pipe.scheduler.config, NoiseLevels(pipe.scheduler)
        self._pipe, self._wiring, self._begin, self._aspect = pipe, wiring, begin, aspect
        self._levels, self._guided = [*levels, 0.0], [*guided, True]
        self._outputs: list[Tensor] = []
        self.step_index = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        networks = [getattr(self._pipe, name) for name in self._wiring["networks"]]
        with ExitStack() as stack:
            stack.enter_context(replaced(self._pipe, "scheduler", self))
            stack.enter_context(at_start(self._pipe, networks[0], self._start))
            for network in networks:
                stack.enter_context(
                    network.register_forward_pre_hook(self._halve, prepend=True, with_kwargs=True)
                )
                stack.enter_context(network.register_forward_hook(self._note))
            yield

    def set_timesteps(
        self, steps: Any = None, device: Any = None, sigmas: Any = None, timesteps: Any = None, **others: Any
    ) -> None:
        """The levels are part of the fit, so the pipeline's wishes change nothing."""
        levels, noise_levels = self._levels, self._noise_levels
        self.timesteps = torch.tensor([noise_levels.timestep(level) for level in levels[:-1]], device=device)
        self.sigmas = torch.tensor([level / (1 + level * (noise_levels.kind == "flow")) for level in levels])
        self.num_inference_steps = len(self.timesteps)

    def set_begin_index(self, index: int = 0) -> None:
        if index:
            raise ValueError("a fitted sampler starts from noise, and cannot begin part of the way.")

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample

    def _channels_first(self, latents: Tensor) -> Tensor:
        x = latents.float().movedim(self._wiring["channel_axis"], 1)
        if not self._wiring["tokens_in_rows"]:
            return x
        rows = round(math.sqrt(x.shape[2] * self._aspect))
        return x.unflatten(2, (rows, -1))

    def _latents(self, like: Tensor) -> Tensor:
        """The path's state as the pipeline holds it. The next step's guidance is switched too."""
        if self._wiring["guidance"] == "second call":
            # This is how diffusers' own callbacks change the guidance between steps.
            self._pipe._guidance_scale = self._scale if self._guided[self.step_index] else 1.0
        x = self._path.x * self._noise_levels.scale(self._levels[self.step_index])
        x = x.flatten(2) if self._wiring["tokens_in_rows"] else x
        return x.movedim(1, self._wiring["channel_axis"]).to(like).contiguous()

    def _start(self, noise: Tensor) -> None:
        self._batch, self._scale = len(noise), getattr(self._pipe, "_guidance_scale", None)
        self._path = self._begin(self._channels_first(noise).clone())
        noise.copy_(self._latents(noise))

    def _halve(self, network: Any, arguments: Any, options: Any) -> Any:
        """At a step without guidance, the network gets only the half of its batch that has the prompt."""
        self._halved = False
        half = {"first half": 0, "second half": 1}.get(self._wiring["guidance"])
        if half is None or self._guided[self.step_index]:
            return None

        def kept(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (2 * self._batch,):
                return tensor
            self._halved = True
            return tensor.chunk(2)[half]

        return _each_tensor((arguments, options), kept)

    def _note(self, network: Any, arguments: Any, output: Any) -> Any:
        if self._halved:
            # With both halves alike, the pipeline's own formula for guidance gives that half.
            return _each_tensor(output, lambda tensor: torch.cat([tensor, tensor]))
        first = first_tensor(output)
        if isinstance(first, Tensor):
            self._outputs += first.split(self._batch)
        return None

    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, return_dict: bool = True, **others: Any
    ) -> Any:
        of_latents, of_output = self._noise_levels.shares(self._levels[self.step_index])
        # A learned variance follows the channels that matter here.
        wanted = tuple(map(slice, sample.shape))
        main = weaker = of_latents * sample.float() + of_output * model_output[wanted].float()
        if self._wiring["compares"] and len(self._outputs) > 1:
            weaker = main - of_output * (self._outputs[0][wanted].float() - self._outputs[1][wanted].float())
        guided = self._guided[self.step_index]
        self._path.advance(self._channels_first(main), self._channels_first(weaker) if guided else None)
        self.step_index, self._outputs = self.step_index + 1, []
        latents = self._latents(sample)
        return (latents,) if not return_dict else SimpleNamespace(prev_sample=latents)


def aspect_of(arguments: Mapping[str, Any]) -> float:
    return (arguments.get("height") or 1) / (arguments.get("width") or 1)


def fitted_scheduler(
    pipe: Any, fitted: Mapping[str, Any], wiring: Mapping[str, Any], arguments: Mapping[str, Any]
) -> FittedScheduler:
    """For one call of the pipeline with these arguments."""
    begin = functools.partial(Path, fitted)
    return FittedScheduler(pipe, wiring, fitted["levels"], fitted["guided"], begin, aspect_of(arguments))


def fitted_call(own: Callable[..., Any], stored: Mapping[str, Any]) -> Callable[..., Any]:
    """A pipeline's `__call__` with the fitted sampler, and with the arguments of its fit as defaults."""

    @functools.wraps(own)
    def call(pipe: Any, *arguments: Any, **options: Any) -> Any:
        given = inspect.signature(own).bind_partial(pipe, *arguments, **options).arguments
        options |= {key: value for key, value in stored["arguments"].items() if key not in given}
        steps = stored["arguments"]["num_inference_steps"]
        if given.get("num_inference_steps", steps) != steps:
            raise ValueError(
                f"this pipeline's sampler is fitted to {steps} steps. Leave out num_inference_steps."
            )
        scheduler = fitted_scheduler(pipe, stored["fitted"], stored["wiring"], {**given, **options})
        network = getattr(pipe, stored["wiring"]["networks"][0])
        device = pipe._execution_device  # Unlike `device`, it is right while parts wait on the host.
        is_quicker = network.dtype == torch.float32 and quickest_precision(device) == "bf16"
        with ExitStack() as stack:
            if stored["in_16_bits"] and is_quicker:
                stack.enter_context(torch.autocast(device.type, torch.bfloat16))
            stack.enter_context(scheduler.installed())
            return own(pipe, *arguments, **options)

    return call
