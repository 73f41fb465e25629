"""A denoising task, on pixels or on a VAE's latents: a network, an objective and a sampler."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from posthoc.data.sources import Data
from posthoc.data.types import Batch, Dataset
from posthoc.devices import batch_to_device, to_device
from posthoc.errors import PosthocError
from posthoc.families.diffusion.architectures import Edm2Config, NetworkConfig
from posthoc.families.diffusion.augmentation import TOLD, ToldNetwork, augmented
from posthoc.families.diffusion.gaussian import GaussianDenoiser
from posthoc.families.diffusion.objectives import EdmObjective, Objective
from posthoc.families.diffusion.sampling import Conditioned, DiffusionSettings, Predictions
from posthoc.families.diffusion.sources import as_channels, fold
from posthoc.methods.corruption import corrupt
from posthoc.methods.editing import Denoise, Edit, edited
from posthoc.methods.fitting import steps as fitted_steps
from posthoc.methods.latents import LatentSpace
from posthoc.methods.magnitude import force_weight_norm
from posthoc.methods.pixels import from_pixels, to_pixels
from posthoc.methods.solvers import solve
from posthoc.schema import Section
from posthoc.seeding import Noise
from posthoc.tasks.base import Setup, Task
from posthoc.tasks.capabilities import DrawsFromNoise, SizedBySettings
from posthoc.tasks.labels import label_vectors
from posthoc.tasks.pictures import edit_of, pasted
from posthoc.tasks.settings import Range, SearchSpace
from posthoc.training.phase import Phase, Step

_USUAL_INNER_GUIDANCE = 1.7
_FEWEST_MEASURED, _MOST_MEASURED, _MEASURED_NUMBERS = 32, 2048, 2**24
"""The pictures whose spectrum is measured, and the numbers that they should hold at most."""


class Diffusion(Task, DrawsFromNoise, SizedBySettings):
    """EDM2, unless `model.architecture` or `loss.objective` name another network or objective.

    If the data has sources, the network gets each as further input channels. A subclass that lays out its
    pictures otherwise overrides `check_data`, `space`, `source_channels`, `appended` and `network`.
    """

    ModelConfig: ClassVar[type[Section]] = Edm2Config
    LossConfig: ClassVar[type[Section]] = EdmObjective
    SampleConfig: ClassVar[type[DiffusionSettings]] = DiffusionSettings
    sampled: tuple[str, ...] = ("denoiser",)
    takes_guide = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec = setup.spec
        self.check_data(setup)
        setup.allow_targets("denoiser")
        self.model: NetworkConfig = setup.model
        self.objective: Objective = setup.loss
        self.latents: LatentSpace | None = None
        if self.model.vae or spec.kind == "latents":
            self.latents = LatentSpace(self.model, spec, self.model.sigma_data, setup.facts)
            self.networks["latents"], self.sampled = self.latents, ("denoiser", "latents")
        self.shape = self.space()
        self.noise_shape, self.source_shape = self.shape, spec.source
        self.label_dim = spec.label_width
        network = setup.networks.get("denoiser")
        if self.objective.augment and (network is not None or spec.objects):
            raise PosthocError(
                "loss.augment is for the built-in networks, on single pictures. "
                "Set it to null, and mirror with data.flip=true."
            )
        if network is None:
            network = self.network()
        self.has_inner_guide = "denoiser" not in setup.networks and bool(dict(self.model).get("inner_guide"))
        self.networks["denoiser"] = self.objective.denoiser_for(
            network, self.model, self.shape, self.source_channels
        )
        for key in ("source_dropout", "corruption"):
            if getattr(self.objective, key) and not self.source_shape:
                raise PosthocError(f"loss.{key} is set, but the data has no source. Set data.source too.")

    def check_data(self, setup: Setup) -> None:
        setup.require_images("diffusion", "pixels", "latents")

    def space(self) -> tuple[int, int, int]:
        """The shape of what is denoised."""
        return self.latents.shape if self.latents else (self.spec.channels, self.spec.height, self.spec.width)

    @property
    def source_channels(self) -> int:
        """How many channels `appended` gives."""
        if self.source_shape is None:
            return 0
        return self.source_shape[0] * fold(self.source_shape[1:], self.shape[1:]) ** 2

    def appended(self, source: Tensor) -> Tensor:
        """Sources in [-1, 1], as channels of the denoiser's height and width."""
        return as_channels(source, self.shape[1:])

    def network(self) -> nn.Module:
        if not self.objective.augment:
            return self.model.network(self.shape, self.label_dim, self.source_channels)
        width = self.label_dim + TOLD
        return ToldNetwork(self.model.network(self.shape, width, self.source_channels), width)

    def facts(self) -> dict[str, Any]:
        return self.latents.facts if self.latents else {}

    def prepare(self, data: Data) -> Data:
        if self.latents:
            data = self.latents.prepare(data)
        if isinstance(self.main, GaussianDenoiser) and not self.main.gaussian.is_measured:
            self.main.gaussian.measure(*self._examples(data.reference))
        return data

    def _examples(self, items: Dataset) -> tuple[Tensor, Tensor | None]:
        """Pictures from all over the data, and their sources, as training sees them."""
        count = min(len(items), _MOST_MEASURED, max(_FEWEST_MEASURED, _MEASURED_NUMBERS // prod(self.shape)))
        indices = torch.linspace(0, len(items) - 1, count).round().long().tolist()
        batch = batch_to_device(items.load(indices, Noise.of(indices, "examples")), self.device)
        noise = Noise.of(indices, "examples", device=self.device)
        return self.clean(batch, noise), self.source(batch, noise)

    def completed(self, settings: DiffusionSettings) -> DiffusionSettings:
        if self.has_inner_guide and settings.inner_guidance is None:
            return settings.replace(inner_guidance=_USUAL_INNER_GUIDANCE)
        return settings

    def check_sampling(self, settings: DiffusionSettings) -> None:
        if settings.fitted and len(settings.fitted.axes) != self.shape[0]:
            raise PosthocError(
                "the fitted sampler is another model's. Sweep again, or add --set fitted=null."
            )
        if settings.inner_guidance not in (None, 1) and not self.has_inner_guide:
            raise PosthocError(
                f"inner_guidance is {settings.inner_guidance:g}, but this model was trained without "
                "model.inner_guide. Set it to 1."
            )
        if self.latents:
            self.latents.decoder(settings.vae)

    def phases(self) -> list[Phase]:
        weight = self.objective.gradient_scale(prod(self.shape))
        return [Phase("diffusion", ("denoiser",), self.loss, weight=weight)]

    def after_step(self, phase: Phase, time: int) -> None:
        force_weight_norm(self.main)

    def label(self, batch: Batch, count: int) -> Tensor | None:
        return label_vectors(self.spec, batch, count, self.device)

    def source(self, batch: Batch, noise: Noise | None = None) -> Tensor | None:
        """The batch's sources as the denoiser takes them. With `noise`, as training corrupts them."""
        if self.source_shape is None:
            return None
        if "source" not in batch:
            raise PosthocError(
                "this model makes a picture from another. Give one: --image, or image= in Python."
            )
        source = from_pixels(to_device(batch["source"], self.device))
        if noise is not None and self.objective.corruption:
            source = corrupt(source, noise, self.objective.corruption)
        return self.appended(source)

    def clean(self, batch: Batch, noise: Noise) -> Tensor:
        """The batch's pictures, as the denoiser should give them."""
        return self.latents.draw(batch["latent"], noise) if self.latents else from_pixels(batch["image"])

    def loss(self, batch: Batch, step: Step) -> Tensor:
        noise, objective = step.noise, self.objective
        label = _dropped(self.label(batch, len(noise)), objective.label_dropout, noise)
        clean, source = self.clean(batch, noise), self.source(batch, noise)
        if objective.augment:
            clean, source, told = augmented(clean, source, noise, objective.augment)
            label = told if label is None else torch.cat([label, told], dim=1)
        source = _dropped(source, objective.source_dropout, noise)
        loss, error = objective.losses(self.main, clean, label, noise, source)
        step.log("error", error)
        return loss

    def held_out_loss(self, batch: Batch, noise: Noise) -> Tensor:
        label, source = self.label(batch, len(noise)), self.source(batch)
        _, error = self.objective.losses(self.main, self.clean(batch, noise), label, noise, source)
        return error

    @property
    def _classifier_free(self) -> bool:
        return bool((self.label_dim and self.objective.label_dropout) or self.objective.source_dropout)

    def calls(self, settings: DiffusionSettings) -> int:
        return settings.calls

    def search_space(self) -> SearchSpace:
        guidance = (
            {"guidance": Range(1.2, 2.5, log=True, limits=(1.05, 8.0))} if self._classifier_free else {}
        )
        if self.has_inner_guide:
            guidance["inner_guidance"] = Range(1.3, 2.4, log=True, limits=(1.0, 4.0))
        scale = self.objective.sigma_scale
        return {
            "solver": tuple(self.SampleConfig.solvers),
            "steps": Range(2, 32, log=True, limits=(1, 256)),
            "sigma_min": Range(0.015, 0.15, log=True, limits=(0.002, 2.0), with_calls=-1.1).scaled(scale),
            "sigma_max": Range(5.0, 60.0, log=True, limits=(1.5, 160.0), with_calls=0.6).scaled(scale),
            "rho": Range(2.0, 9.0, log=True, limits=(1.0, 20.0)),
            "guidance_interval": Range(0.8, 20.0, log=True, limits=(0.2, 160.0)).scaled(scale),
            **guidance,
            **({} if self.latents or self.source_shape else {"contrast": (1.0, 1.02, 1.05)}),
        }

    def conditioned(self, condition: Batch, count: int) -> Conditioned:
        return Conditioned(self.main, self.label(condition, count), self.source(condition))

    def predictions(self, condition: Batch, count: int, settings: DiffusionSettings) -> Predictions:
        """For `count` samples. Guidance is refused if there is nothing to guide by."""
        main, weaker = self.conditioned(condition, count), self._weaker(condition, count, settings.guidance)
        # The two differ only in what guidance is to bring out.
        inner = 1.0 if settings.inner_guidance is None else settings.inner_guidance
        return Predictions(replace(main, inner_guidance=inner), replace(weaker, inner_guidance=inner))

    def _weaker(self, condition: Batch, count: int, weight: float) -> Conditioned:
        """The prediction that guidance steers away from: the guide's, or its own without the condition."""
        if isinstance(self.guide, Diffusion):
            if self.guide.shape != self.shape or self.guide.label_dim not in (0, self.label_dim):
                raise PosthocError(
                    f"the guide has shape {self.guide.shape} and {self.guide.label_dim} classes; "
                    f"the model has {self.shape} and {self.label_dim}."
                )
            if self.latents and self.guide.latents:
                self.latents.check_guide(self.guide.latents)
            if self.guide.source_shape not in (None, self.source_shape):
                raise PosthocError(
                    f"the guide takes sources of shape {self.guide.source_shape}, and the model "
                    f"{self.source_shape or 'none'}."
                )
            return self.guide.conditioned(condition, count)
        if weight != 1 and not self._classifier_free:
            key = "source_dropout" if self.source_shape else "label_dropout"
            raise PosthocError(
                f"guidance {weight:g} needs something to guide by, and this model has no guide and was not "
                f"trained with loss.{key}. Give --guide MODEL, or --guide-at TIME for a run."
            )
        label = self.label({} if self.objective.label_dropout else condition, count)
        source = self.source(condition)
        if source is not None and self.objective.source_dropout:
            source = torch.zeros_like(source)
        return Conditioned(self.main, label, source)

    def sample(self, seeds: Sequence[int], condition: Batch, settings: DiffusionSettings) -> Tensor:
        self.check_sampling(settings)
        x = self.generate(self.noise(seeds), condition, settings)
        return pasted(self.decode(x, settings.vae), condition)

    def picture_shape(self, settings: Any) -> tuple[int, int, int]:
        return self.latents.picture_shape(self.latents.decoder(settings.vae)) if self.latents else self.shape

    def encode(self, images: Tensor, vae: str | None) -> Tensor:
        return self.latents.encode(images, self.latents.decoder(vae)) if self.latents else from_pixels(images)

    def start(self, noise: Noise, condition: Batch, vae: str | None) -> tuple[Tensor, Edit | None]:
        """The unit noise that the sampler starts from, and the picture if there is one."""
        start = (
            condition["start"].to(self.device) if "start" in condition else noise.normal("start", *self.shape)
        )
        return start, edit_of(condition, partial(self.encode, vae=vae), self.device)

    def decode(self, x: Tensor, vae: str | None) -> Tensor:
        """uint8 pictures from what the denoiser gives."""
        return self.latents.decode(x, self.latents.decoder(vae)) if self.latents else to_pixels(x)

    def generate(self, noise: Noise, condition: Batch, settings: DiffusionSettings) -> Tensor:
        """The sampler's result, before it is decoded."""
        start, edit = self.start(noise, condition, settings.vae)
        return self._denoised(start, condition, settings, noise, edit)

    def first_noise(self) -> tuple[str, tuple[int, ...]]:
        return "start", self.shape

    def from_noise(self, start: Tensor, condition: Batch, settings: DiffusionSettings) -> Tensor:
        """uint8 pictures from unit noise, by tensor operations alone, so that they can be exported."""
        return self.decode(self._denoised(start, condition, settings), settings.vae)

    def _denoised(
        self,
        start: Tensor,
        condition: Batch,
        settings: DiffusionSettings,
        noise: Noise | None = None,
        edit: Edit | None = None,
    ) -> Tensor:
        predictions = self.predictions(condition, start.shape[0], settings)

        def denoise(x: Tensor, sigma: float) -> Tensor:
            return predictions.guided(x, sigma, settings.guidance_at(sigma))

        if edit and noise:
            return self._edited(denoise, start, edit, settings, noise)
        if settings.fitted:
            x = fitted_steps.sample(settings.fitted.model_dump(), predictions.needed, start)
        else:
            x = solve(denoise, start, settings, noise)
        return x if settings.contrast == 1 else x * settings.contrast

    def _edited(
        self, denoise: Denoise, start: Tensor, edit: Edit, settings: DiffusionSettings, noise: Noise
    ) -> Tensor:
        return edited(denoise, start, edit, noise)


def _dropped(condition: Tensor | None, share: float, noise: Noise) -> Tensor | None:
    """Zeros for `share` of the samples. The draw is the same for every kind of condition."""
    if condition is None or not share:
        return condition
    return condition * (noise.uniform("label dropout", *[1] * (condition.ndim - 1)) >= share)
