"""A diffusers pipeline as a teacher. Both it and its student run on the pipeline's own code."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from posthoc.data.cache import Encodings
from posthoc.data.encoded import Generated
from posthoc.data.sources import Data
from posthoc.data.types import Batch, Dataset
from posthoc.errors import PosthocError, warn
from posthoc.families.distillation.loss import student_loss, student_sigmas, weight_size
from posthoc.families.distillation.task import DistillConfig, DistillLoss
from posthoc.families.pipelines.denoiser import PipelineDenoiser
from posthoc.families.pipelines.drawing import Drawer
from posthoc.families.pipelines.opening import open_pipeline
from posthoc.families.pipelines.settings import DrawSettings, Wiring
from posthoc.families.pipelines.stock import has_decoder
from posthoc.families.pipelines.task import PipelineConfig, PipelineTask
from posthoc.methods.fitting import steps
from posthoc.methods.fitting.stored import Fitted
from posthoc.schema import Section
from posthoc.storage.hashing import digest, weights_fingerprint
from posthoc.tasks.base import Setup
from posthoc.tasks.model import Model
from posthoc.training.optimizers import OptimizerConfig
from posthoc.training.phase import Phase, Step

_RELATIVE_RATE = 0.001
"""The default learning rate, as a share of the size of the teacher's weights."""
_HIGHEST_LEVEL = 15.0
"""Above it, a network that predicts the noise says too little of the picture to learn from."""
_PAIR_SEEDS = 4 * 10**9
_MOST_PROMPTS, _READ_AT_ONCE = 10_000, 64
_PIXELS_AT_ONCE, _LARGEST_BATCH = 2**20, 64


class PipelineStudentFacts(Section):
    revision: str | None
    teacher_hash: str
    sigmas: tuple[PositiveFloat, ...] = Field(min_length=1)
    first_spread: PositiveFloat
    """The factor on the unit noise that makes the first state."""
    channels: PositiveInt
    wiring: Wiring
    guidance: NonNegativeFloat | None
    """1, unless the network takes the weight as an input."""
    weight_size: NonNegativeFloat


def euler_steps(sigmas: Sequence[float], first_spread: float, channels: int) -> Fitted:
    """Euler's method in the form of a fitted sampler, which any pipeline and its export can run."""
    rows = [[first_spread]]
    for sigma, target in zip(sigmas, [*sigmas[1:], 0.0], strict=True):
        kept = target / sigma
        rows.append([*(kept * weight for weight in rows[-1]), 1 - kept])
    groups = channels.bit_length()
    no_constant = {"constant": [0.0] * channels, "constant_shape": [channels, 1, 1]}
    return Fitted.model_validate(
        {
            "levels": sigmas,
            "guided": [False] * len(sigmas),
            "axes": torch.eye(channels).tolist(),
            "edges": [],
            "rows": [{"weights": [[weight] * groups for weight in row], **no_constant} for row in rows],
        }
    )


class DistillPipeline(PipelineTask):
    """The student is the pipeline with another denoiser. It needs the teacher's other parts to draw."""

    ModelConfig = DistillConfig
    LossConfig = DistillLoss

    @classmethod
    def data_defaults(cls, model: DistillConfig) -> dict[str, Any]:
        drawer = Drawer(open_pipeline(model.teacher).pipe)
        channels = 3 if has_decoder(drawer.pipe) else drawer.main.config.in_channels
        return {"channels": channels, "resolution": drawer.size(_teacher_settings(model))}

    def __init__(self, setup: Setup) -> None:
        super().__init__(
            replace(setup, model=PipelineConfig(base=setup.model.teacher), facts=setup.facts or {})
        )
        setup.allow_targets()
        setup.require_images("distill", "pixels")
        if self.spec.frames or len(self.networks) > 1:
            raise PosthocError(
                f"{self.model.base} draws clips, and only pipelines of pictures can be teachers."
            )
        if self.takes_prompts and not setup.spec.captioned:
            raise PosthocError(
                "the teacher draws from text, and the data has no captions to prompt it with. "
                "Give them beside the pictures, or as data.captions='a photo of a {class}'."
            )
        self.config: DistillConfig = setup.model
        self.objective: DistillLoss = setup.loss
        self._open_model, self._size = (
            setup.open_model,
            {"height": setup.spec.height, "width": setup.spec.width},
        )
        self._prompts: list[str] = []
        # Small updates would vanish in 16-bit weights.
        for part in self.drawer.pipe.components.values():
            if isinstance(part, torch.nn.Module):
                torch.nn.Module.float(part).requires_grad_(part is self.drawer.main)
        self.known = PipelineStudentFacts.parse(setup.facts, "facts") if setup.facts else self._new_facts()

    def _teaching(self) -> DrawSettings:
        return _teacher_settings(self.config).replace(**self._size)

    @torch.no_grad()
    def _new_facts(self) -> PipelineStudentFacts:
        teaching = self.drawer.completed(self._teaching())
        # The student learns what a second pass would add.
        guidance = 1.0 if self.drawer.watch(teaching).passes > 1 else teaching.guidance
        denoiser = PipelineDenoiser(self.drawer, teaching.replace(guidance=guidance))
        highest = min(denoiser.noise_levels.highest, _HIGHEST_LEVEL)
        return PipelineStudentFacts(
            revision=self.opened.files.revision,
            teacher_hash=weights_fingerprint(self.main),
            sigmas=tuple(student_sigmas(self.config.calls, highest, self.config.middle_sigma)),
            first_spread=math.hypot(highest, 1),
            channels=denoiser.noise([0]).shape[1],
            wiring=denoiser.wiring,
            guidance=guidance,
            weight_size=weight_size(self.main),
        )

    def facts(self) -> dict[str, Any]:
        return self.known.model_dump(mode="json")

    def own_state(self, network: str) -> dict[str, Tensor]:
        return self.networks[network].state_dict()

    @cached_property
    def _settings(self) -> DrawSettings:
        known = self.known
        fitted = euler_steps(known.sigmas, known.first_spread, known.channels)
        return DrawSettings(fitted=fitted, wiring=known.wiring, guidance=known.guidance, **self._size)

    def completed(self, settings: Any) -> DrawSettings:
        if settings.scheduler or settings.steps or settings.levels:
            raise PosthocError("a student has its own steps. Set their number as model.calls.")
        return super().completed(self._settings.replace(**settings.model_dump(exclude_defaults=True)))

    def prepare(self, data: Data) -> Data:
        self._prompts = _captions(data.reference, self.objective.pairs) if self.takes_prompts else []
        key = digest(self.known.teacher_hash, self._teaching().model_dump_json(), self._prompts)
        batch = max(1, min(_LARGEST_BATCH, _PIXELS_AT_ONCE // (self.spec.height * self.spec.width)))
        opened: list[PipelineDenoiser] = []

        def draw(numbers: range) -> Encodings:
            if not opened:  # Pictures that the cache holds need no teacher.
                opened.append(self._teacher(batch))
            return self._pairs(opened[0], numbers)

        return Data.of(Generated(self.spec, key, self.objective.pairs, batch, draw))

    @torch.no_grad()
    def _teacher(self, batch: int) -> PipelineDenoiser:
        drawer = Drawer(open_pipeline(self.model.base, self.known.revision).pipe)
        stored_as = drawer.main.dtype
        if weights_fingerprint(torch.nn.Module.float(drawer.main)) != self.known.teacher_hash:
            raise PosthocError(
                f"the teacher {self.model.base} has changed since this run began. "
                "Put the old one back, or distil the new one in another --out."
            )
        torch.nn.Module.to(drawer.main, stored_as)
        drawer.to(self.device)
        return PipelineDenoiser(drawer, self._teaching(), batch)

    def _prompts_of(self, numbers: Sequence[int]) -> list[str] | None:
        return [self._prompts[number % len(self._prompts)] for number in numbers] if self._prompts else None

    @torch.no_grad()
    def _pairs(self, teacher: PipelineDenoiser, numbers: range) -> Encodings:
        seeds, levels = (
            [_PAIR_SEEDS + number for number in numbers],
            teacher.teacher_levels(self._teaching().steps),
        )
        taught = teacher.teacher(teacher.path(seeds, self._prompts_of(numbers), levels), levels)
        return {"number": torch.tensor(numbers), "noise": taught.noise.half(), "target": taught.final.half()}

    def adjust_optimizer(self, network: str, config: OptimizerConfig) -> OptimizerConfig:
        return config.replace(lr=_RELATIVE_RATE * self.known.weight_size) if config.lr is None else config

    def phases(self) -> list[Phase]:
        return [Phase("distill", tuple(self.networks), self._loss)]

    @cached_property
    def _learner(self) -> PipelineDenoiser:
        with torch.no_grad():
            learner = PipelineDenoiser(self.drawer, self._settings, batch=2**31)
        learner.learns = True
        return learner

    def _loss(self, batch: Batch, step: Step) -> Tensor:
        # The targets are exact, so dropout would only blur them.
        self.main.eval()
        prompts, fitted = self._prompts_of(batch["number"].tolist()), self._settings.fitted
        assert fitted

        def predict(x: Tensor, level: float, guided: bool) -> tuple[Tensor, Tensor | None]:
            return self._learner.predict(x, level, guided, prompts)

        x = steps.sample(fitted.model_dump(), predict, batch["noise"].float())
        is_pixels = not has_decoder(self.drawer.pipe)
        loss, error = student_loss(x, batch["target"].float(), self.objective.contrast, is_pixels)
        step.log("error", error)
        return loss

    @property
    def has_held_out_loss(self) -> bool:
        return False

    def other_models(self) -> dict[str, Model]:
        assert self._open_model
        try:
            teacher = self._open_model(self.model.base)
        except PosthocError as error:
            warn(f"the student is swept without its teacher beside it: {error}")
            return {}
        teacher = teacher.with_settings(**self._teaching().model_dump(exclude_defaults=True))
        cheap = teacher.with_settings(steps=len(self.known.sigmas), guidance=self.known.guidance)
        return {"teacher": teacher, "teacher at the student's cost": cheap}


def _teacher_settings(model: DistillConfig) -> DrawSettings:
    return DrawSettings.parse(model.teacher_settings, "model.teacher_settings")


def _captions(items: Dataset, wanted: int) -> list[str]:
    """From all over the data, which may be sorted by subject."""
    count = min(len(items), wanted, _MOST_PROMPTS)
    places = torch.linspace(0, len(items) - 1, count).round().long()
    return [
        caption for part in places.split(_READ_AT_ONCE) for caption in items.load(part.tolist())["caption"]
    ]
