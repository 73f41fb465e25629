"""Drawing with a pipeline's own code, so that picture i depends only on seed i and prompt i."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from posthoc.devices import Precision, quickest_precision
from posthoc.errors import PosthocError, first_line, suggestion
from posthoc.families.pipelines.files import library
from posthoc.families.pipelines.opening import DENOISERS
from posthoc.families.pipelines.part_way import PartWay
from posthoc.families.pipelines.scheduler import at_start, first_tensor, fitted_scheduler, replaced
from posthoc.families.pipelines.settings import DrawSettings
from posthoc.families.pipelines.stock import Stock, noise_kind, stock_named
from posthoc.methods.editing import Edit
from posthoc.methods.pixels import check_finite
from posthoc.weights.pretrained import quiet

USUAL_STEPS, DISTILLED_STEPS = 25, 4
_WORTH_16_BITS = 5 * 10**6
"""The weights of a network below which casting costs more than it saves."""
_SHARE_OF_DEVICE = 0.8
_REMEMBERED_BYTES = 2**30
Prompts = Sequence[str] | dict[str, Tensor] | None
"""One for each seed, or else the pipeline's arguments that hold them encoded."""


class Stop(Exception):
    """Ends a pipeline's call early, once it has given what was wanted."""


class Drawer:
    """A diffusers pipeline on its device, with the defaults of its call."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.device = torch.device("cpu")
        self.networks: dict[str, nn.Module] = {
            name: getattr(pipe, name) for name in DENOISERS if getattr(pipe, name, None) is not None
        }
        self.main: Any = next(iter(self.networks.values()))
        self.parameters = inspect.signature(type(pipe).__call__).parameters
        self._encoded: dict[str, Any] = {}
        self.offloads = False
        self.gives_latents = False
        """Whether the caller decodes."""
        pipe.set_progress_bar_config(disable=True)

    @property
    def takes_prompts(self) -> bool:
        return "prompt" in self.parameters

    def _modules(self) -> list[nn.Module]:
        return [part for part in self.pipe.components.values() if isinstance(part, nn.Module)]

    def to(self, device: torch.device | str) -> None:
        """Where the parts do not fit the device together, each goes there when it is called."""
        self.device = torch.device(device)
        if self.offloads:
            self.pipe.remove_all_hooks()
        size = sum(tensor.nbytes for module in self._modules() for tensor in module.parameters())
        on_cuda = self.device.type == "cuda"
        self.offloads = on_cuda and size > _SHARE_OF_DEVICE * torch.cuda.mem_get_info(self.device)[1]
        with quiet(library("diffusers")):
            if self.offloads:
                self.pipe.enable_model_cpu_offload(device=self.device)
            else:
                self.pipe.to(self.device)
        self.forget_prompts()

    def widen(self) -> None:
        """Processors compute float16 many times slower than float32, which holds it exactly."""
        is_slow = self.device.type == "cpu" and self.main.dtype == torch.float16
        # Pipelines of pixels hand their result to numpy, which has no bfloat16.
        if is_slow or (self.main.dtype == torch.bfloat16 and not self.takes_prompts):
            for module in self._modules():
                nn.Module.float(module)

    def usual_precision(self) -> Precision:
        """What to compute in. Weights stored in 16 bits compute in those, for which this is "fp32"."""
        self.widen()
        is_large = sum(tensor.numel() for tensor in self.main.parameters()) > _WORTH_16_BITS
        has_bf16 = quickest_precision(self.device) == "bf16"
        return "bf16" if is_large and has_bf16 and self.main.dtype == torch.float32 else "fp32"

    def forget_prompts(self) -> None:
        """Call this after changing a text encoder."""
        self._encoded.clear()

    def _encoding_once(self) -> AbstractContextManager[None]:
        if not hasattr(self.pipe, "encode_prompt"):
            return nullcontext()
        own = self.pipe.encode_prompt

        def encode(*arguments: Any, **options: Any) -> Any:
            if any(isinstance(value, Tensor) for value in (*arguments, *options.values())):
                return own(*arguments, **options)
            key = repr((arguments, options, torch.is_autocast_enabled(self.device.type)))
            if key not in self._encoded:
                if sum(map(_bytes_of, self._encoded.values())) > _REMEMBERED_BYTES:
                    self.forget_prompts()
                self._encoded[key] = own(*arguments, **options)
            return self._encoded[key]

        return replaced(self.pipe, "encode_prompt", encode)

    def default(self, argument: str) -> Any:
        return self.parameters[argument].default if argument in self.parameters else None

    @property
    def own_steps(self) -> int:
        """Those of the pipeline's call, unless it was distilled to take few."""
        is_schnell = type(self.pipe).__name__ == "FluxPipeline" and not self.main.config.guidance_embeds
        is_consistent = type(self.pipe.scheduler).__name__ in ("LCMScheduler", "TCDScheduler")
        steps = DISTILLED_STEPS if is_schnell or is_consistent else self.default("num_inference_steps")
        return min(steps or USUAL_STEPS, self.pipe.scheduler.config.get("num_train_timesteps", 1000))

    def size(self, settings: DrawSettings) -> tuple[int, int]:
        """The height and width that are drawn."""
        side = getattr(self.pipe, "default_sample_size", None) or self.main.config.get("sample_size") or 64
        factor = getattr(self.pipe, "vae_scale_factor", None) or getattr(
            self.pipe, "vae_scale_factor_spatial", 1
        )
        height, width = (side, side) if isinstance(side, int) else side[-2:]
        return (
            settings.height or self.default("height") or height * factor,
            settings.width or self.default("width") or width * factor,
        )

    def frames(self, settings: DrawSettings) -> int | None:
        if "num_frames" not in self.parameters:
            return None
        return settings.frames or self.default("num_frames") or self.main.config.get("sample_frames", 16)

    def completed(self, settings: DrawSettings) -> Any:
        """With the defaults that depend on the pipeline."""
        guidance = self.default("guidance_scale") if settings.guidance is None else settings.guidance
        if settings.fitted:
            return settings.replace(guidance=guidance)
        is_classic = "unet" in self.networks and noise_kind(self.pipe.scheduler) == "betas"
        usual = "ddim" if is_classic and self.own_steps > DISTILLED_STEPS else "own"
        steps = len(settings.levels or ()) or settings.steps or min(USUAL_STEPS, self.own_steps)
        return settings.replace(scheduler=settings.scheduler or usual, steps=steps, guidance=guidance)

    def arguments(self, settings: DrawSettings) -> dict[str, Any]:
        """Those of the pipeline's call that the settings decide."""
        settings, kind = self.completed(settings), type(self.pipe).__name__
        steps = len(settings.fitted.levels) if settings.fitted else settings.steps
        arguments: dict[str, Any] = {"num_inference_steps": steps, **settings.options}
        if settings.guidance not in (None, 1) or "guidance_scale" in self.parameters:
            arguments["guidance_scale"] = settings.guidance
        if settings.negative_prompt:
            arguments["negative_prompt"] = settings.negative_prompt
        if "height" in self.parameters:
            arguments["height"], arguments["width"] = self.size(settings)
        if frames := self.frames(settings) or settings.frames:
            arguments["num_frames"] = frames
        if unknown := arguments.keys() - self.parameters.keys():
            raise PosthocError(
                f"a {kind} takes no {min(unknown)}.{suggestion(min(unknown), self.parameters)}"
            )
        return arguments

    def stock(self, settings: DrawSettings) -> Stock:
        return stock_named(self.pipe, self.completed(settings).scheduler, settings.levels)

    @contextmanager
    def _sized(self, settings: DrawSettings) -> Iterator[None]:
        """A pipeline of pixels draws at the size in its network's config."""
        if "height" in self.parameters or not (settings.height or settings.width):
            yield
            return
        before = self.main.config.sample_size
        self.main.register_to_config(sample_size=self.size(settings))
        try:
            yield
        finally:
            self.main.register_to_config(sample_size=before)

    def call(self, seeds: Sequence[int], prompts: Prompts, settings: DrawSettings) -> Tensor:
        """One call of the pipeline with the scheduler that is in it, as uint8 (N, C, H, W) or clips."""
        self.widen()
        arguments = self.arguments(settings)
        if isinstance(prompts, dict):
            arguments = {key: value for key, value in arguments.items() if key != "negative_prompt"} | prompts
        elif self.takes_prompts:
            arguments["prompt"] = list(prompts or [""] * len(seeds))
            if settings.negative_prompt:
                arguments["negative_prompt"] = [settings.negative_prompt] * len(seeds)
        else:
            arguments["batch_size"] = len(seeds)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        arguments |= {"generator": generators, "output_type": "latent" if self.gives_latents else "np"}
        with _explained(self.pipe), self._encoding_once(), self._sized(settings), _quietly():
            drawn = self.pipe(**arguments, return_dict=False)[0]
        if self.gives_latents:
            return drawn
        pixels = torch.as_tensor(drawn).movedim(-1, 1)
        check_finite(pixels)
        return (pixels.float() * 255).round().to(torch.uint8).contiguous()

    def must_drop_generator(self, scheduler: Any) -> bool:
        """DDPMPipeline passes one to each step, without asking whether the scheduler takes it."""
        is_passed = type(self.pipe).__name__ == "DDPMPipeline"
        return is_passed and "generator" not in inspect.signature(scheduler.step).parameters

    def _scheduler(self, settings: DrawSettings) -> Any:
        stock = self.stock(settings)
        scheduler = stock.build(self.pipe.scheduler)
        check_terminal_noise(scheduler)
        _check_steps(settings, scheduler)
        if self.must_drop_generator(scheduler):
            step = scheduler.step
            scheduler.step = lambda *given, generator: step(*given)
        if stock.timetable:
            own = scheduler.set_timesteps
            scheduler.set_timesteps = functools.wraps(own)(
                lambda *_, device=None, **__: own(device=device, **stock.timetable)
            )
        return scheduler

    def draw(
        self,
        seeds: Sequence[int],
        prompts: Prompts,
        settings: DrawSettings,
        noise: Tensor | None = None,
        edit: Edit | None = None,
    ) -> Tensor:
        """uint8 (N, C, H, W) or (N, C, T, H, W). Seed s is `torch.Generator().manual_seed(s)`."""
        if settings.fitted and (edit or noise is not None):
            settings = settings.replace(fitted=None, steps=None)  # It takes no part of the way.
        with ExitStack() as stack:
            if settings.fitted and settings.wiring:
                arguments = self.arguments(settings)
                fitted, wiring = settings.fitted.model_dump(), settings.wiring.model_dump()
                stack.enter_context(fitted_scheduler(self.pipe, fitted, wiring, arguments).installed())
                return self.call(seeds, prompts, settings)
            settings = self.completed(settings)
            scheduler = self._scheduler(settings)
            if edit or noise is not None:
                scheduler = PartWay(scheduler, noise, edit)
                stack.enter_context(at_start(self.pipe, self.main, scheduler.start))
            stack.enter_context(replaced(self.pipe, "scheduler", scheduler))
            return self.call(seeds, prompts, settings)

    def watch(self, settings: DrawSettings, prompts: Prompts = None) -> "FirstStep":
        """Run one step for one picture."""
        settings = self.completed(settings)
        scheduler, seen = self._scheduler(settings), FirstStep()

        def step(output: Tensor, timestep: Any, sample: Tensor, *_: Any, **__: Any) -> None:
            seen.timesteps, seen.output, seen.latents = scheduler.timesteps.tolist(), output, sample
            raise Stop

        scheduler.step = functools.wraps(scheduler.step)(step)
        with ExitStack() as stack, suppress(Stop):
            stack.enter_context(replaced(self.pipe, "scheduler", scheduler))
            for network in self.networks.values():
                stack.enter_context(network.register_forward_hook(seen.note))
            self.call([0], prompts, settings)
        return seen

    def calls(self, settings: DrawSettings) -> int:
        """The network passes that one picture costs."""
        if settings.fitted and settings.wiring:
            # The guidance may have been changed since the fit.
            passes = self.watch(settings.replace(fitted=None, scheduler="own", steps=2)).passes
            can_rest = settings.wiring.guidance != "fixed"
            return sum(1 if can_rest and not guided else passes for guided in settings.fitted.guided)
        seen = self.watch(settings)
        return len(seen.timesteps) * seen.passes


class FirstStep:
    """What a pipeline's first step showed."""

    timesteps: list[float]
    latents: Tensor
    output: Tensor
    """What the scheduler was given, after guidance."""

    def __init__(self) -> None:
        self.network_outputs: list[Any] = []
        """Of each call of the network."""

    def note(self, network: Any, arguments: Any, output: Any) -> None:
        self.network_outputs.append(first_tensor(output))

    @property
    def passes(self) -> int:
        return sum(map(len, self.network_outputs))


def _check_steps(settings: DrawSettings, scheduler: Any) -> None:
    if (settings.steps or 0) > (most := scheduler.config.get("num_train_timesteps", 10**4)):
        raise PosthocError(f"steps is {settings.steps}, and this pipeline has {most}.")


def check_terminal_noise(scheduler: Any) -> None:
    config = scheduler.config
    if config.get("rescale_betas_zero_snr") and config.get("prediction_type") == "epsilon":
        raise PosthocError(
            "this pipeline's scheduler has zero terminal SNR (rescale_betas_zero_snr) and predicts epsilon, "
            "which at the first step says nothing of the picture. In its scheduler_config.json, set "
            "prediction_type to v_prediction if it was trained so, or else rescale_betas_zero_snr to false."
        )


def _bytes_of(value: Any) -> int:
    return sum(map(_bytes_of, value)) if isinstance(value, list | tuple) else getattr(value, "nbytes", 0)


@contextmanager
def _quietly() -> Iterator[None]:
    with quiet(library("diffusers")), quiet(library("transformers")):
        yield


@contextmanager
def _explained(pipe: Any) -> Iterator[None]:
    try:
        yield
    except (Stop, PosthocError, MemoryError):
        raise
    except Exception as error:  # Pipelines refuse in many ways, and some only by failing.
        if "memory" in str(error):
            raise
        raise PosthocError(f"the {type(pipe).__name__} could not draw: {first_line(error)}") from error
