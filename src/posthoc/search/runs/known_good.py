"""Settings that have served denoising models well, where a search begins."""

import math

from posthoc.families.diffusion.task import Diffusion
from posthoc.search.runs.guidance_kinds import (
    AUTO,
    BY_ITSELF,
    BY_MODEL,
    GUIDE_LENGTH,
    GUIDE_TIME,
    GUIDE_WEIGHT,
    HIGHEST_GUIDED,
    KIND,
    LOWEST_GUIDED,
    NONE,
    OWN_WEIGHT,
)
from posthoc.search.space import Values
from posthoc.tasks.base import Task


def known_good(task: Task, last_time: int) -> dict[str, Values]:
    """By their titles, the likeliest first. They suit 16 calls."""
    if not isinstance(task, Diffusion):
        return {}
    scale = task.objective.sigma_scale
    euler = {
        "solver": "euler",
        "sigma_max": 20 * scale,
        "sigma_min": 0.02 * scale,
        "rho": 7.0,
        "contrast": 1.02,
    }
    second_order = euler | {"solver": "dpm++"}
    guided = {LOWEST_GUIDED: 0.0, HIGHEST_GUIDED: math.inf, GUIDE_WEIGHT: 2.0, OWN_WEIGHT: 1.5}
    autoguided = guided | {KIND: AUTO, GUIDE_TIME: last_time / 8, GUIDE_LENGTH: 0.05}
    if task.has_inner_guide:
        # It costs no call, and leaves less for a second guide to do. Euler's steps blur such a model.
        inner = second_order | {"sigma_max": 40 * scale, "sigma_min": 0.03 * scale, "rho": 5.0, KIND: NONE}
        by_class = inner | guided | {KIND: BY_ITSELF, "inner_guidance": 1.5}
        return {
            "DPM-Solver++ with inner guidance": inner,
            "DPM-Solver++ with the guide": inner | guided | {KIND: BY_MODEL, GUIDE_WEIGHT: 1.5},
            "DPM-Solver++ with inner and classifier-free guidance": by_class,
            "DPM-Solver++ with inner guidance and autoguidance": inner
            | autoguided
            | {"inner_guidance": 1.35},
            "DPM-Solver++ with strong inner guidance": inner | {"inner_guidance": 2.2},
            "DPM-Solver++ with weak inner guidance": inner | {"inner_guidance": 1.35},
        }
    return {
        "Euler with autoguidance": euler | autoguided,
        "Euler with the guide": euler | guided | {KIND: BY_MODEL},
        "DPM-Solver++ with autoguidance": second_order | autoguided | {GUIDE_LENGTH: 0.15},
        "DPM-Solver++ with classifier-free guidance": second_order | guided | {KIND: BY_ITSELF},
        "DPM-Solver++": second_order | {KIND: NONE, "sigma_min": 0.04 * scale},
    }
