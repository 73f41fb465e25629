"""Any pipeline as a function from a noisy state to its estimate of clean data, by its own code."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from posthoc import progress
from posthoc.errors import PosthocError
from posthoc.families.pipelines.drawing import Drawer, FirstStep, Stop
from posthoc.families.pipelines.scheduler import FittedScheduler, NoiseLevels, aspect_of
from posthoc.families.pipelines.settings import DrawSettings, Wiring
from posthoc.families.pipelines.stock import has_decoder
from posthoc.methods.fitting.fit import PlannedStep
from posthoc.methods.fitting.teacher import Teacher
from posthoc.methods.pixels import check_finite, to_pixels
from posthoc.methods.solvers import SolverConfig, dpm_solver_2m, euler
from posthoc.tasks.batches import in_batches

T = TypeVar("T")
TEACHER_STEPS = 32
_FEW_STEPS = 8
"""A model that takes no more than this was distilled to its steps, and more would not make it better."""
_A_PROMPT = ["a photo of a cat"]


class _OneStep:
    """A path that gives the network `x`, keeps its answer, and then ends the call or hands on `then`."""

    def __init__(self, x: Tensor, then: Tensor | None = None) -> None:
        self.x, self._then = x, then

    def advance(self, main: Tensor, weaker: Tensor | None) -> None:
        self.main, self.weaker = main, weaker
        if self._then is None:
            raise Stop
        self.x = self._then


class PipelineDenoiser:
    """States are data + sigma * noise, channels first. Each has a prompt, unless the pipeline takes none."""

    learns = False
    """Whether `predict` keeps gradients."""

    def __init__(self, drawer: Drawer, settings: DrawSettings, batch: int = 1) -> None:
        self.drawer, self.batch = drawer, batch
        self.settings = drawer.completed(settings.replace(fitted=None, levels=None, scheduler="own", steps=2))
        self._aspect = aspect_of(drawer.arguments(self.settings))
        kind, scheduler = type(drawer.pipe).__name__, type(drawer.pipe.scheduler).__name__
        if scheduler in ("LCMScheduler", "TCDScheduler"):
            raise PosthocError(
                f"this model was distilled to the few steps of its {scheduler}: none can be fitted."
            )
        try:
            self.noise_levels = NoiseLevels(drawer.pipe.scheduler)
        except ValueError as error:
            raise PosthocError(f"this {kind} cannot take a fitted sampler: {error}.") from None
        seen = drawer.watch(self.settings, _A_PROMPT)
        self.wiring = self._wiring_of(seen)
        self._check_start()
        if self.wiring.guidance != "fixed" and not self._guide_can_rest():
            self.wiring = self.wiring.replace(guidance="fixed")

    def _wiring_of(self, seen: FirstStep) -> Wiring:
        shape, drawer = seen.latents.shape, self.drawer
        time_first = len(shape) == 5 and shape[1] != shape[2] == drawer.main.config.get("in_channels")
        is_picture = len(shape) == 3 and not drawer.frames(self.settings)
        rows = max(1, round(math.sqrt(shape[1] * self._aspect)))
        wiring = Wiring.model_validate(
            {
                "networks": list(drawer.networks),
                "channel_axis": 2 if len(shape) == 3 or time_first else 1,
                "tokens_in_rows": is_picture and math.isclose(rows**2, shape[1] * self._aspect),
                "passes": seen.passes,
            }
        )
        wanted = tuple(map(slice, shape))
        outputs = [one[None] for batch in seen.network_outputs for one in batch]
        if len(outputs) < 2 or outputs[0].ndim != len(shape) or outputs[0][wanted].shape != shape:
            return wiring
        if len(outputs) > 2:
            return wiring.replace(compares=True)
        if len(seen.network_outputs) == 2:
            return wiring.replace(compares=True, guidance="second call")
        # Guidance gives the half with the prompt more weight than the other.
        first, second, guided = (x[wanted].flatten().cpu().double() for x in (*outputs, seen.output))
        terms = np.stack([first + second, first - second], 1)
        both, difference = np.linalg.lstsq(terms, guided.numpy(), rcond=None)[0]
        return wiring.replace(
            compares=True, guidance="first half" if both * difference > 0 else "second half"
        )

    def _check_start(self) -> None:
        """A fitted sampler gives the first state, and so must be handed the noise that the loop then uses."""
        with suppress(PosthocError):
            noise = self.noise([0])
            if self.predict(noise, 1.0, True, _A_PROMPT)[0].shape == noise.shape:
                return
        kind = type(self.drawer.pipe).__name__
        raise PosthocError(
            f"a {kind} cannot take a fitted sampler: its loop does not start from plain noise."
        )

    def _guide_can_rest(self) -> bool:
        """Whether a step without guidance does cost one pass."""
        seen = FirstStep()
        with self.drawer.main.register_forward_hook(seen.note), suppress(PosthocError):
            self.predict(self.noise([0]), self.noise_levels.highest, False, _A_PROMPT)
        return seen.passes == 1

    def _run(
        self,
        seeds: Sequence[int],
        prompts: Sequence[str] | None,
        step: PlannedStep,
        begin: Callable[[Tensor], Any],
    ) -> Tensor:
        wiring = self.wiring.model_dump()
        scheduler = FittedScheduler(
            self.drawer.pipe, wiring, [step.level], [step.guided], begin, self._aspect
        )
        with scheduler.installed():
            return self.drawer.call(seeds, prompts, self.settings.replace(steps=1))

    def _in_batches(self, count: int, work: Callable[[slice], T]) -> list[T]:
        return list(in_batches(cast(Any, self.drawer), count, self.batch, work))

    def noise(self, seeds: Sequence[int]) -> Tensor:
        """What the pipeline starts from for these seeds."""
        drawn = []

        def keep(noise: Tensor) -> None:
            drawn.append(noise)
            raise Stop

        def draw(part: slice) -> None:
            with suppress(Stop):
                self._run(seeds[part], None, PlannedStep(1.0, guided=True), keep)

        self._in_batches(len(seeds), draw)
        return torch.cat(drawn)

    def predict(
        self, x: Tensor, level: float, guided: bool, prompts: Sequence[str] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The estimate, with the pipeline's guidance if `guided`; and then also one with another weight."""

        def ask(part: slice) -> _OneStep:
            path = _OneStep(x[part])
            with suppress(Stop):
                begin = partial(self._entered, path)
                self._run(range(len(path.x)), prompts and prompts[part], PlannedStep(level, guided), begin)
            return path

        answers = self._in_batches(len(x), ask)
        weaker = [answer.weaker for answer in answers if answer.weaker is not None]
        return torch.cat([answer.main for answer in answers]), torch.cat(weaker) if weaker else None

    def _entered(self, step: _OneStep, noise: Tensor) -> _OneStep:
        if self.learns:  # Within the pipeline's own no_grad, which puts the mode back when it ends.
            torch.set_grad_enabled(True)
        return step

    def decode(self, x: Tensor, prompts: Sequence[str] | None = None) -> Tensor:
        """uint8 pictures of clean states. A pipeline decodes only after a step, so each costs a call."""
        if not has_decoder(self.drawer.pipe):
            return to_pixels(x).cpu()

        def decoded(part: slice) -> Tensor:
            path = _OneStep(x[part], then=x[part])
            return self._run(range(len(path.x)), prompts and prompts[part], PlannedStep(1.0), lambda _: path)

        return torch.cat(self._in_batches(len(x), decoded))

    def teacher_levels(self, steps: int | None = None) -> list[float]:
        """Those of a sampler whose pictures more steps would hardly change, and then 0."""
        own = self.drawer.own_steps
        steps = steps or (own if own <= _FEW_STEPS else TEACHER_STEPS)
        levels = self.noise_levels
        if levels.kind == "flow" or steps <= _FEW_STEPS:
            timesteps = self.drawer.watch(self.settings.replace(steps=steps), _A_PROMPT).timesteps
            return [*sorted({levels.level(timestep) for timestep in timesteps}, reverse=True), 0.0]
        return SolverConfig(
            steps=steps, sigma_min=max(levels.lowest, 0.01), sigma_max=levels.highest
        ).sigmas()

    def path(self, seeds: Sequence[int], prompts: Sequence[str] | None, levels: Sequence[float]) -> Tensor:
        """(N, levels, ...) on the CPU: the states of DPM-Solver++, with the pipeline's own guidance."""
        states = []

        def denoise(x: Tensor, level: float) -> Tensor:
            states.append(x.cpu())
            steps.advance()
            return self.predict(x, level, self.wiring.passes > 1, prompts)[0]

        solver = euler if len(levels) - 1 <= _FEW_STEPS else dpm_solver_2m
        with progress.bar("the teacher's steps", len(levels) - 1) as steps:
            final = solver(denoise, self.noise(seeds) / self.noise_levels.scale(levels[0]), levels)
        check_finite(final)
        return torch.stack([*states, final.cpu()], 1)

    def teacher(self, paths: Tensor, levels: Sequence[float]) -> Teacher:
        """From what `path` gave."""
        *states, final = paths.unbind(1)
        noise = (states[0] * self.noise_levels.scale(levels[0])).to(self.drawer.device)
        clip = None if has_decoder(self.drawer.pipe) else 1.0
        return Teacher.of(noise, zip(levels, states, strict=False), final, clip)
