"""diffusers' own schedulers, by the names that settings give them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from posthoc.errors import PosthocError, first_line
from posthoc.families.pipelines.files import library
from posthoc.families.pipelines.scheduler import NoiseLevels
from posthoc.weights.pretrained import quiet

_DPM, _UNIPC, _FLOW_EULER = (
    "DPMSolverMultistepScheduler",
    "UniPCMultistepScheduler",
    "FlowMatchEulerDiscreteScheduler",
)
_NO_OTHER_LEVELS = {"use_karras_sigmas": False, "use_exponential_sigmas": False, "use_beta_sigmas": False}
WITH_LEVELS = {"betas": ("dpm++", "dpmpp_2m"), "flow": ("euler", "euler")}
"""The scheduler that takes a list of levels, by its name here and in ComfyUI."""


@dataclass(frozen=True)
class Stock:
    """A scheduler's class, and what is changed in the config of the pipeline's own."""

    kind: str
    changes: dict[str, Any] = field(default_factory=dict)
    timetable: dict[str, list[float]] = field(default_factory=dict)
    """`timesteps` or `sigmas`, if the levels are given."""

    def build(self, own: Any) -> Any:
        diffusers = library("diffusers")
        try:
            with quiet(diffusers):
                return getattr(diffusers, self.kind).from_config(own.config, **self.changes)
        except (AttributeError, ImportError, NotImplementedError, TypeError, ValueError) as error:
            raise PosthocError(f"cannot make a {self.kind} for this pipeline: {first_line(error)}") from error


def noise_kind(own: Any) -> str | None:
    try:
        return NoiseLevels(own).kind
    except ValueError:
        return None


def stock_schedulers(pipe: Any) -> dict[str, Stock]:
    """Those that suit the pipeline's kind of noise."""
    own = pipe.scheduler
    table = {"own": Stock(type(own).__name__)}
    if noise_kind(own) == "flow" and not own.config.get("invert_sigmas"):
        shift = own.config.get("flow_shift" if own.config.get("use_flow_sigmas") else "shift", 1.0)
        flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": shift}
        table |= {"euler": Stock(_FLOW_EULER, {"shift": shift}), "dpm++": Stock(_DPM, flow)}
        table["unipc"] = Stock(_UNIPC, flow)
    if noise_kind(own) == "betas":
        # DDIM and DDPM would clip latents as if they were pixels.
        unclipped = {"clip_sample": False} if has_decoder(pipe) else {}
        karras = {"use_karras_sigmas": True}
        table |= {
            "ddim": Stock("DDIMScheduler", unclipped),
            "ddpm": Stock("DDPMScheduler", unclipped),
            "dpm++": Stock(_DPM),
            "dpm++-karras": Stock(_DPM, karras),
            "deis": Stock("DEISMultistepScheduler"),
            "unipc": Stock(_UNIPC),
            "unipc-karras": Stock(_UNIPC, karras),
            "unipc-3": Stock(_UNIPC, {"solver_order": 3}),
        }
        if hasattr(pipe, "prepare_latents"):  # The others never scale their latents, as Euler needs.
            table["euler"] = Stock("EulerDiscreteScheduler")
    return table


def scheduler_for_adapters(pipe: Any) -> str:
    """The pipeline's own, as a LoRA's trainer would draw. But DDPM's leaves noise in few steps."""
    return "ddim" if type(pipe.scheduler).__name__ == "DDPMScheduler" else "own"


def has_decoder(pipe: Any) -> bool:
    return any(getattr(pipe, name, None) is not None for name in ("vae", "vqvae", "movq"))


def stock_named(pipe: Any, name: str, levels: Sequence[float] | None = None) -> Stock:
    table = stock_schedulers(pipe)
    if name not in table:
        raise PosthocError(f"scheduler is {name}, and this pipeline takes {', '.join(table)}.")
    if not levels:
        return table[name]
    noise_levels = NoiseLevels(pipe.scheduler)
    if name != WITH_LEVELS.get(noise_levels.kind, [None])[0]:
        raise PosthocError("levels go with the scheduler dpm++, or for a flow with euler.")
    if noise_levels.kind == "flow":
        unshifted = {"shift": 1.0, "use_dynamic_shifting": False, "shift_terminal": None}
        times = [round(level / (1 + level), 5) for level in levels]
        return Stock(_FLOW_EULER, unshifted | _NO_OTHER_LEVELS, {"sigmas": times})
    timesteps: list[float] = []
    for level in reversed(levels):  # Two steps may not share a timestep.
        timesteps.insert(0, max(round(noise_levels.timestep(level)), timesteps[0] + 1 if timesteps else 0))
    plain = {"algorithm_type": "dpmsolver++", "solver_order": 2, "final_sigmas_type": "zero"}
    return Stock(_DPM, plain | _NO_OTHER_LEVELS, {"timesteps": timesteps})
