"""Any pipeline as a function from a noisy state to its estimate of clean data, by its own code."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.families.pipelines.drawing import Drawer, FirstStep, Stop
from posthoc.families.pipelines.scheduler import FittedScheduler, NoiseLevels, aspect_of
from posthoc.families.pipelines.settings import DrawSettings, Wiring
from posthoc.families.pipelines.stock import has_decoder
from posthoc.methods.fitting.teacher import Teacher
from posthoc.methods.pixels import check_finite, to_pixels
from posthoc.methods.solvers import SolverConfig, dpm_solver_2m, euler

TEACHER_STEPS = 32
_FEW_STEPS = 8
"""A model that takes no more than this was distilled to its steps, and more would not make it better."""
_A_PROMPT = ["a photo of a cat"]
_MOST_ON_DEVICE = 2**30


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
        both, difference = np.linalg.lstsq(np.stack([first + second, first - second], 1), guided.numpy())[0]
        return wiring.replace(
            compares=True, guidance="first half" if both * difference > 0 else "second half"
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
        level: float,
        guided: bool,
        begin: Callable[[Tensor], _OneStep],
    ) -> Tensor | None:
        scheduler = FittedScheduler(
            self.drawer.pipe, self.wiring.model_dump(), [level], [guided], begin, self._aspect
        )
        with scheduler.installed(), suppress(Stop):
            return self.drawer.call(seeds, prompts, self.settings.replace(steps=1))
        return None

    def _batches(
        self, x: Tensor, prompts: Sequence[str] | None
    ) -> Iterator[tuple[Tensor, Sequence[str] | None]]:
        for start in range(0, len(x), self.batch):
            yield x[start : start + self.batch], prompts and prompts[start : start + self.batch]

    def noise(self, seeds: Sequence[int]) -> Tensor:
        """What the pipeline starts from for these seeds."""
        drawn = []

        def keep(noise: Tensor) -> _OneStep:
            drawn.append(noise)
            raise Stop

        for start in range(0, len(seeds), self.batch):
            self._run(seeds[start : start + self.batch], None, 1.0, True, keep)
        return torch.cat(drawn)

    def predict(
        self, x: Tensor, level: float, guided: bool, prompts: Sequence[str] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The estimate, with the pipeline's guidance if `guided`; and then also one with another weight."""
        steps = []
        for part, texts in self._batches(x, prompts):
            steps.append(step := _OneStep(part))
            self._run(range(len(part)), texts, level, guided, lambda _, step=step: step)  # type: ignore[misc]
        weaker = [step.weaker for step in steps if step.weaker is not None]
        return torch.cat([step.main for step in steps]), torch.cat(weaker) if weaker else None

    def decode(self, x: Tensor, prompts: Sequence[str] | None = None) -> Tensor:
        """uint8 pictures of clean states. A pipeline decodes only after a step, so each costs a call."""
        if not has_decoder(self.drawer.pipe):
            return to_pixels(x).cpu()
        pictures = []
        for part, texts in self._batches(x, prompts):
            step = _OneStep(part, then=part)
            pictures.append(self._run(range(len(part)), texts, 1.0, False, lambda _, step=step: step))  # type: ignore[misc]
        return torch.cat([picture for picture in pictures if picture is not None])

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

    def teach(self, seeds: Sequence[int], prompts: Sequence[str] | None, levels: Sequence[float]) -> Teacher:
        """The paths of DPM-Solver++ through `levels`, with the pipeline's guidance at each."""
        noise, visited = self.noise(seeds), []
        place = noise.device if noise.nbytes * len(levels) < _MOST_ON_DEVICE else torch.device("cpu")
        predict = partial(self.predict, guided=self.wiring.passes > 1, prompts=prompts)

        def denoise(x: Tensor, level: float) -> Tensor:
            visited.append((level, x.to(place)))
            return predict(x, level)[0]

        solver = euler if len(levels) - 1 <= _FEW_STEPS else dpm_solver_2m
        final = solver(denoise, noise / self.noise_levels.scale(levels[0]), levels)
        check_finite(final)
        return Teacher.of(noise, visited, final.to(place), None if has_decoder(self.drawer.pipe) else 1.0)
