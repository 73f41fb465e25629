"""How to get a stock sampler's pictures in diffusers or ComfyUI, with no code of ours."""

from typing import Any

from posthoc.families.pipelines.drawing import Drawer
from posthoc.families.pipelines.exporting import call_lines, scheduler_lines
from posthoc.families.pipelines.scheduler import NoiseLevels
from posthoc.families.pipelines.stock import WITH_LEVELS
from posthoc.search.finished.studio import Sampler


def recipe_of(drawer: Drawer, sampler: Sampler) -> dict[str, Any]:
    """As `sweep.json` has it."""
    stock = drawer.stock(sampler.settings)
    recipe: dict[str, Any] = {
        "label": sampler.label,
        "scheduler": stock.kind,
        "config": stock.changes,
        "steps": sampler.settings.steps,
        "python": "\n".join([*scheduler_lines(stock), *call_lines(drawer, sampler.settings)]),
        **stock.timetable,
    }
    if stock.timetable:
        levels = NoiseLevels(drawer.pipe.scheduler)
        # ComfyUI's sigmas are a flow's times, as diffusers' are, and otherwise the noise levels.
        sigmas = recipe.get("sigmas") or [round(levels.level(step), 4) for step in recipe["timesteps"]]
        recipe["comfyui"] = {"sampler": WITH_LEVELS[levels.kind][1], "sigmas": [*sigmas, 0]}
    return recipe


def in_words(recipe: dict[str, Any]) -> str:
    if "comfyui" not in recipe:
        changes = "".join(f", {key}={value!r}" for key, value in recipe["config"].items())
        return f"diffusers' {recipe['scheduler']} with num_inference_steps={recipe['steps']}{changes}"
    argument = "timesteps" if "timesteps" in recipe else "sigmas"
    comfyui = recipe["comfyui"]
    return (
        f"diffusers' {recipe['scheduler']} with {argument}={recipe[argument]}, or in ComfyUI the sampler "
        f"{comfyui['sampler']} with the sigmas {', '.join(map(str, comfyui['sigmas']))}"
    )
