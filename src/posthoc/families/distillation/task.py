"""A student of a few calls that learns to draw, from the same noise, what a denoising teacher draws."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from posthoc.data.cache import Encodings
from posthoc.data.encoded import Generated
from posthoc.data.sources import Data
from posthoc.data.types import Batch, Dataset, DataSpec
from posthoc.errors import PosthocError, warn
from posthoc.families.diffusion.task import Diffusion
from posthoc.families.distillation.loss import student_loss, student_sigmas, weight_size
from posthoc.limits import MAX_SAMPLES
from posthoc.methods.editing import Edit, on_levels
from posthoc.methods.pixels import check_finite
from posthoc.methods.solvers import euler
from posthoc.schema import Location, PositiveCount, Section
from posthoc.seeding import Noise
from posthoc.storage.hashing import digest
from posthoc.tasks.base import Setup, Task
from posthoc.tasks.capabilities import DrawsFromNoise, HasTeacher, SizedBySettings
from posthoc.tasks.model import Model
from posthoc.tasks.pictures import pasted
from posthoc.training.optimizers import OptimizerConfig
from posthoc.training.phase import Phase, Step

_RELATIVE_RATE = 0.03
"""The default learning rate, as a share of the size of the teacher's weights."""
_NUMBERS_AT_ONCE, _LARGEST_BATCH = 2**18, 64
"""For the teacher's batches."""


class DistillConfig(Section):
    teacher: Location
    """A denoising model or its run. It is named and hashed, and a stored student does not need it."""
    teacher_settings: dict[str, Any] = Field(default_factory=dict)
    """Changes to the teacher's own sampler, guidance and precision."""
    calls: int = Field(4, ge=1, le=16)
    middle_sigma: PositiveFloat = 0.7
    """About half of the student's calls are above this noise level."""


class DistillLoss(Section):
    pairs: PositiveCount = Field(25_000, le=MAX_SAMPLES)
    """How many pictures the teacher draws for the student to learn from."""
    contrast: NonNegativeFloat = 0.2
    """The weight of matching local contrast. It works against blur and grain."""


class StudentSettings(Section):
    """There is one right way to sample a student, so its solver, steps and guidance are no settings."""

    vae: Location | None = None


class StudentFacts(Section):
    teacher_hash: str
    blueprint: dict[str, Any]
    """The teacher's, since the student has its network."""
    sigmas: tuple[PositiveFloat, ...] = Field(min_length=1)
    """The noise level of each of the student's Euler steps."""
    weight_size: NonNegativeFloat


def _denoising(model: Model, name: str) -> Diffusion:
    if model.then:
        raise PosthocError(f"{name} is a chain of models. Distil each of its stages alone.")
    if not isinstance(model.task, Diffusion):
        raise PosthocError(
            f"{name} cannot be a teacher: that takes a model of the diffusion task, or a diffusers "
            "pipeline's own folder. Export a fine-tune with --to diffusers first."
        )
    return model.task


def _described(spec: DataSpec) -> str:
    labels = f" with labels of {spec.label_dim} numbers" if spec.label_dim else ""
    sources = " from {}-channel sources of {}x{}".format(*spec.source) if spec.source else ""
    return f"{spec.channels}-channel {spec.kind} of {spec.height}x{spec.width}{sources}{labels}"


class Distill(Task, DrawsFromNoise, HasTeacher, SizedBySettings):
    """The teacher stays out of `networks`. It draws its pictures before the first step, and is let go."""

    ModelConfig = DistillConfig
    LossConfig = DistillLoss
    SampleConfig = StudentSettings

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert setup.open_model and setup.rebuild_model
        setup.allow_targets()
        self.model: DistillConfig = setup.model
        self.objective: DistillLoss = setup.loss
        self._open_model = setup.open_model
        if setup.facts is None:
            # The student starts as a copy of the teacher.
            start = self._open_teacher()
            self.known = self._facts_of(start)
            self._check_data(start.task.spec)
        else:
            self.known = StudentFacts.parse(setup.facts, "facts")
            start = setup.rebuild_model(self.known.blueprint)
        self.student, self._vae = _denoising(start, self.model.teacher), dict(start.settings)["vae"]
        self.spec, self.noise_shape = self.student.spec, self.student.shape
        self.source_shape = self.student.source_shape
        self.networks, self.sampled = self.student.networks, self.student.sampled

    @property
    def picture_task(self) -> Diffusion:
        return self.student

    @classmethod
    def data_run(cls, model: DistillConfig) -> str:
        return model.teacher

    def _open_teacher(self, prefer: Callable[[Model], bool] | None = None) -> Model:
        try:
            teacher: Model = self._open_model(self.model.teacher, prefer=prefer)
        except PosthocError as error:
            raise PosthocError(f"cannot open the teacher: {error}") from error
        _denoising(teacher, self.model.teacher)
        teacher.check_weights()
        return self._as_teacher(teacher)

    def _as_teacher(self, teacher: Model) -> Model:
        # With churn a picture would not follow from its first noise, which is all that the student sees.
        teacher = teacher.with_settings(**self.model.teacher_settings)
        return teacher.with_settings(churn=0) if dict(teacher.settings)["churn"] else teacher

    def _facts_of(self, teacher: Model) -> StudentFacts:
        settings: Any = teacher.settings
        sample = settings.model_dump(mode="json", exclude={*settings.added})
        return StudentFacts(
            teacher_hash=teacher.fingerprint(),
            blueprint=teacher.blueprint | {"sample": sample},
            sigmas=tuple(student_sigmas(self.model.calls, settings.sigmas()[0], self.model.middle_sigma)),
            weight_size=weight_size(teacher.task.main),
        )

    def _check_data(self, drawn: DataSpec) -> None:
        """The data gives the sweep its real images, and the teacher its sources and vector labels."""
        spec = self.spec
        sizes = [(one.channels, one.height, one.width, one.frames) for one in (spec, drawn)]
        conditions_fit = drawn.label_dim in (0, spec.label_dim) and drawn.source == spec.source
        if (spec.kind == drawn.kind and sizes[0] != sizes[1]) or not conditions_fit:
            raise PosthocError(
                f"the teacher draws {_described(drawn)}, and the data holds {_described(spec)}. Give the "
                f"teacher's data, with data.resolution={drawn.height}x{drawn.width} "
                f"data.channels={drawn.channels}{' and its data.source' * (drawn.source != spec.source)}."
            )

    def facts(self) -> dict[str, Any]:
        return self.known.model_dump(mode="json")

    def teacher(self) -> Model:
        """The one that the run began with, on the CPU."""
        teacher = self._open_teacher(
            lambda one: self._as_teacher(one).fingerprint() == self.known.teacher_hash
        )
        if teacher.fingerprint() != self.known.teacher_hash:
            raise PosthocError(
                f"the teacher {self.model.teacher} has changed since this run began. "
                "Put the old one back, or distil the new one in another --out."
            )
        return teacher

    @property
    def _conditioned_by_items(self) -> bool:
        return bool(self.spec.label_dim or self.source_shape)

    def prepare(self, data: Data) -> Data:
        teacher, real = self.teacher(), data.reference
        for model in filter(None, (teacher, teacher.guide)):
            model.task.to(self.device)
        key = digest(self.known.teacher_hash, real.fingerprint() if self._conditioned_by_items else None)
        batch = max(1, min(_LARGEST_BATCH, _NUMBERS_AT_ONCE // prod(self.student.shape)))
        pairs = Generated(
            self.spec, key, self.objective.pairs, batch, lambda numbers: self._pairs(teacher, real, numbers)
        )
        return Data.of(pairs)

    def _pairs(self, teacher: Model, real: Dataset, numbers: range) -> Encodings:
        """Each picture with its condition, and the key of the noise that it came from."""
        noise, condition = Noise.of(numbers, "pairs", device=self.device), self.condition(numbers)
        if self._conditioned_by_items:
            # The items may be sorted by class, so sources are taken from all over them.
            spread = len(real) / self.objective.pairs if self.source_shape else 1
            items = real.load([int(number * spread) % len(real) for number in numbers])
            condition = {key: items[key] for key in ("label", "source") if key in items}
        task: Any = teacher.task
        with teacher.sampling():
            target = task.generate(noise, condition, teacher.settings)
        check_finite(target)
        return condition | {"noise": noise.keys, "target": target.half()}

    def adjust_optimizer(self, network: str, config: OptimizerConfig) -> OptimizerConfig:
        # A magnitude-preserving network's weights are about 1, and other networks' a few hundredths.
        return config.replace(lr=_RELATIVE_RATE * self.known.weight_size) if config.lr is None else config

    def phases(self) -> list[Phase]:
        return [Phase("distill", ("denoiser",), self._loss)]

    def after_step(self, phase: Phase, time: int) -> None:
        self.student.after_step(phase, time)

    def _generate(self, start: Tensor, condition: Batch, edit: Edit | None = None) -> Tensor:
        denoise = self.student.conditioned(condition, start.shape[0])
        return euler(*on_levels(denoise, start, [*self.known.sigmas, 0.0], edit))

    def _loss(self, batch: Batch, step: Step) -> Tensor:
        # The targets are exact, so dropout would only blur them.
        self.main.eval()
        start = Noise(batch["noise"]).normal("start", *self.student.shape)
        x, target = self._generate(start, batch), batch["target"].float()
        loss, error = student_loss(x, target, self.objective.contrast, is_pixels=not self.student.latents)
        step.log("error", error)
        return loss

    @property
    def has_held_out_loss(self) -> bool:
        """Closeness to the teacher says little about how good pictures look, so it ranks nothing."""
        return False

    def calls(self, settings: StudentSettings) -> int:
        return len(self.known.sigmas)

    def check_sampling(self, settings: StudentSettings) -> None:
        if self.student.latents:
            self.student.latents.decoder(settings.vae or self._vae)

    def sample(self, seeds: Sequence[int], condition: Batch, settings: StudentSettings) -> Tensor:
        vae = settings.vae or self._vae
        start, edit = self.student.start(self.noise(seeds), condition, vae)
        return pasted(self.student.decode(self._generate(start, condition, edit), vae), condition)

    def first_noise(self) -> tuple[str, tuple[int, ...]]:
        return self.student.first_noise()

    def from_noise(self, start: Tensor, condition: Batch, settings: StudentSettings) -> Tensor:
        return self.student.decode(self._generate(start, condition), settings.vae or self._vae)

    def picture_shape(self, settings: StudentSettings) -> tuple[int, int, int]:
        return self.student.picture_shape(StudentSettings(vae=settings.vae or self._vae))

    def other_models(self) -> dict[str, Model]:
        try:
            teacher = self.teacher()
        except PosthocError as error:
            warn(f"the student is swept without its teacher beside it: {error}")
            return {}
        return {"teacher": teacher, "teacher at the student's cost": self._at_own_cost(teacher)}

    def _at_own_cost(self, teacher: Model) -> Model:
        """The best setting that the teacher's sweep found at the student's calls, or else a sound one."""
        sigmas = self.known.sigmas
        with suppress(PosthocError):
            swept = self._open_model(self.model.teacher, calls=len(sigmas))
            if swept.calls == len(sigmas):
                return swept
        lowest = {"sigma_min": sigmas[-1]} if len(sigmas) > 1 else {}
        # Heun's two calls a step are wasted on so few.
        solver = {"solver": "dpm++"} if dict(teacher.settings)["solver"] == "heun" else {}
        return teacher.with_settings(steps=len(sigmas), guidance=1, **solver, **lowest)
