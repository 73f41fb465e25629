"""A student that another program distilled. It only works on the grid that it learned (Heek et al. 2024)."""

from typing import Literal

from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.families.diffusion.sampling import DiffusionSettings
from posthoc.families.diffusion.task import Diffusion
from posthoc.methods.editing import Denoise, Edit, on_levels
from posthoc.methods.solvers import euler
from posthoc.seeding import Noise
from posthoc.tasks.base import Setup
from posthoc.tasks.settings import SearchSpace


class FewStepSettings(DiffusionSettings):
    solver: Literal["euler"] = "euler"


class FewStep(Diffusion):
    SampleConfig = FewStepSettings
    takes_guide = False

    def __init__(self, setup: Setup) -> None:
        if setup.facts is None:
            raise PosthocError(
                "the task 'few-step' only samples imported students. Train one with 'distill'."
            )
        super().__init__(setup)

    def _edited(
        self, denoise: Denoise, start: Tensor, edit: Edit, settings: DiffusionSettings, noise: Noise
    ) -> Tensor:
        return euler(*on_levels(denoise, start, settings.sigmas(), edit))

    def search_space(self) -> SearchSpace:
        return {}
