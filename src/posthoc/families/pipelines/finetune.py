"""Fine-tuning the U-Net or transformer of a diffusers pipeline, in full or with LoRA."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from posthoc.data.sources import Data
from posthoc.data.types import Batch
from posthoc.errors import PosthocError
from posthoc.families.pipelines.adapters.trained import (
    LoraConfig,
    add_lora,
    factor_state,
    merged_state,
    scaled_lora,
)
from posthoc.families.pipelines.assembled import as_arguments, assembled
from posthoc.families.pipelines.files import library
from posthoc.families.pipelines.kinds.base import Text
from posthoc.families.pipelines.part_way import pipeline_noise, unpacked
from posthoc.families.pipelines.pipeline import Pipeline
from posthoc.families.pipelines.settings import DrawSettings
from posthoc.families.pipelines.text_to_image import TextToImage
from posthoc.methods.pixels import from_pixels
from posthoc.schema import Location, Section
from posthoc.seeding import Noise
from posthoc.storage.hashing import weights_fingerprint
from posthoc.tasks.base import Setup, Task
from posthoc.tasks.capabilities import DrawsOwnNoise, Scalable
from posthoc.tasks.labels import with_prompts
from posthoc.tasks.pictures import edit_of, pasted
from posthoc.tasks.settings import Range, SearchSpace
from posthoc.training.optimizers import OptimizerConfig
from posthoc.training.phase import Phase, Step

SCHEDULERS = {
    "own": None,
    "ddim": "DDIMScheduler",
    "ddpm": "DDPMScheduler",
    "dpm++": "DPMSolverMultistepScheduler",
}
_FULL_RATE, _TEXT_LORA_RATE, _PIXEL_LORA_RATE = 1e-5, 1e-4, 1e-3
_MOST_STEPS = 100
_PREVIEW_CAPTIONS = 16


class FinetuneConfig(Section):
    base: Location
    """The pipeline: a folder, or a name on the Hub."""
    lora: Annotated[LoraConfig | None, BeforeValidator(lambda value: None if value == 0 else value)] = None
    """A rank or a section. With null, false or 0, the whole network is trained."""
    frozen_dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    """For the text encoders, and for the network under a LoRA."""


class FinetuneLoss(Section):
    snr_gamma: PositiveFloat | None = None
    """Min-SNR weighting; 5 is usual."""
    caption_dropout: float = Field(0.0, ge=0, lt=1)


class FinetuneSettings(Section):
    scheduler: Literal["own", "ddim", "ddpm", "dpm++"] | None = None
    """By default DDIM for a U-Net. A flow model has only its own."""
    steps: PositiveInt = 25
    guidance: float | None = Field(None, ge=1)
    """diffusers' `guidance_scale`. By default that of the pipeline."""
    lora_scale: NonNegativeFloat = 1.0
    """The strength of a LoRA: 0 is the base, and 1 the adapter as it was trained."""
    negative_prompt: str = ""
    prompts: tuple[str, ...] = ()
    """For previews, which otherwise use the data's captions, and for samples without a prompt."""


class Finetune(Task, DrawsOwnNoise, Scalable):
    ModelConfig = FinetuneConfig
    LossConfig = FinetuneLoss
    SampleConfig = FinetuneSettings

    @classmethod
    def data_defaults(cls, model: FinetuneConfig) -> dict[str, Any]:
        shape = Pipeline(model.base).image_shape()
        return {"channels": shape[0], "resolution": shape[1:]} if shape else {}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        setup.require_images("finetune", "pixels")
        setup.allow_targets()
        self.spec = setup.spec.replace(classes=(), label_dim=0)
        self.model: FinetuneConfig = setup.model
        self.objective: FinetuneLoss = setup.loss
        self.snapshot_plain = self.model.lora is not None
        self._captions: list[str] = []
        stored = setup.facts or {}
        if self.model.lora:
            library("peft")  # Before any download.
        self.pipeline = Pipeline(self.model.base, stored.get("revision"))
        self.family = family = self.pipeline.family
        self.sampled = (family.network,)
        self._noise_levels = self.pipeline.scheduler()
        self._most_steps: int = self._noise_levels.config.num_train_timesteps
        self._check_fit()

        frozen_dtype = getattr(torch, self.model.frozen_dtype)
        if self.pipeline.takes_text:
            library("transformers")
        self.pipeline.fetch(*self.pipeline.weighted)
        self.text = TextToImage(self.pipeline, self.spec, frozen_dtype) if self.pipeline.takes_text else None
        self.image_shape = (self.spec.channels, self.spec.height, self.spec.width)
        self.shape = self.noise_shape = self.text.shape if self.text else self.image_shape
        self._dtype = frozen_dtype if self.model.lora else torch.float32
        # Stored runs know a U-Net by its float32 weights. Flux's would take 48 GB.
        loaded_as = None if family.network == "unet" else self._dtype
        self.networks[family.network] = self.pipeline.network(family.network, loaded_as)
        self._facts: dict[str, Any] = {"revision": self.pipeline.revision}
        if self.model.lora:
            key = f"{family.network}_fingerprint"
            self._facts[key] = fingerprint = weights_fingerprint(self.main)
            if stored.get(key, fingerprint) != fingerprint:
                raise PosthocError(
                    f"the {family.network} of {self.model.base} is not the one that this LoRA was trained on."
                )
            torch.nn.Module.to(self.main, frozen_dtype)  # diffusers' own `to` warns at any cast.
            add_lora(self.main, self.model.lora, family.lora_targets)

    def _check_fit(self) -> None:
        """All that the configs can tell, before any weights are downloaded."""
        spec, base, family = self.spec, self.model.base, self.family
        if self.pipeline.takes_text and not spec.captioned:
            raise PosthocError(
                f"{base} draws from text, and this data has no captions. Put NAME.txt beside each "
                "image, or give one for all: data.captions='a photo of my dog'."
            )
        if self.objective.caption_dropout and not self.pipeline.takes_text:
            raise PosthocError(f"loss.caption_dropout is set, but {base} takes no text.")
        if self.objective.snr_gamma and family.prediction == "flow":
            raise PosthocError(f"loss.snr_gamma is set, but {base} is a flow model, with its own weighting.")
        channels = family.config.get("in_channels", 3)
        if not self.pipeline.takes_text and spec.channels != channels:
            raise PosthocError(
                f"{base} needs {channels} channels, and the data has {spec.channels}. Change data.channels."
            )
        stride, longest = family.stride * family.vae_factor, (family.longest_side or 0) * family.vae_factor
        if spec.height % stride or spec.width % stride or 0 < longest < max(spec.height, spec.width):
            limit = f" and of at most {longest}" if longest else ""
            raise PosthocError(
                f"{base} needs sides divisible by {stride}{limit}, and the data is "
                f"{spec.height}x{spec.width}. Change data.resolution."
            )

    def facts(self) -> dict[str, Any]:
        return self._facts

    def own_state(self, network: str) -> dict[str, Tensor]:
        return factor_state(self.main) if self.model.lora else super().own_state(network)

    def plain_state(self) -> dict[str, Tensor]:
        return merged_state(self.main)

    def adjust_optimizer(self, network: str, config: OptimizerConfig) -> OptimizerConfig:
        lora_rate = _TEXT_LORA_RATE if self.text else _PIXEL_LORA_RATE
        usual = lora_rate if self.model.lora else _FULL_RATE
        return config if config.lr is not None else config.replace(lr=usual)

    def prepare(self, data: Data) -> Data:
        if not self.text:
            return data
        self._captions = list(dict.fromkeys(data.reference.all_captions()))[:_PREVIEW_CAPTIONS]
        return self.text.prepare(data, self.device, ["", *self._captions])

    def phases(self) -> list[Phase]:
        return [Phase("finetune", self.sampled, self._loss)]

    def predict(self, x: Tensor, time: Tensor, text: Text, guidance: float = 1.0) -> Tensor:
        """The network's output, in float32. Flux is trained at guidance 1, where it predicts the data."""
        text = {key: features.to(self._dtype) for key, features in text.items()}
        return self.family.predict(self.main, x.to(self._dtype), time, text, guidance).float()

    def _error(self, batch: Batch, noise: Noise, objective: FinetuneLoss) -> Tensor:
        clean = self.text.draw(batch["latent"], noise) if self.text else from_pixels(batch["image"])
        text: Text = {key: batch[key] for key in ("text", "pooled") if self.text and key in batch}
        if self.text and objective.caption_dropout:
            dropped = noise.uniform("caption dropout") < objective.caption_dropout
            for key, empty in self.text.embed([""], self.device).items():
                text[key] = torch.where(dropped.view(-1, *[1] * (empty.ndim - 1)), empty, text[key])
        example = self.family.example(self._noise_levels, clean, noise, objective.snr_gamma)
        error = self.predict(example.noisy, example.time, text) - example.target
        return error.square().flatten(1).mean(1) * example.weight

    def _loss(self, batch: Batch, step: Step) -> Tensor:
        return self._error(batch, step.noise, self.objective)

    def held_out_loss(self, batch: Batch, noise: Noise) -> Tensor:
        return self._error(batch, noise, FinetuneLoss())

    @property
    def takes_prompts(self) -> bool:
        return self.text is not None

    def completed(self, settings: Any) -> FinetuneSettings:
        self._check_settings(settings)
        return settings.replace(
            scheduler=settings.scheduler or self.family.schedulers[0],
            guidance=settings.guidance or self.family.usual_guidance,
        )

    def _check_settings(self, settings: FinetuneSettings) -> None:
        base, family, guided = self.model.base, self.family, settings.guidance not in (None, 1)
        if not self.text and (guided or settings.negative_prompt or settings.prompts):
            raise PosthocError(f"{base} takes no text, so it has no guidance and no prompts.")
        if guided and family.usual_guidance == 1:
            raise PosthocError(f"guidance is {settings.guidance:g}, but {base} was distilled to need none.")
        if settings.negative_prompt and (family.distilled or family.usual_guidance == 1):
            raise PosthocError(f"{base} takes no negative prompt: it was distilled to make one pass a step.")
        if settings.scheduler not in (None, *family.schedulers):
            raise PosthocError(
                f"scheduler is {settings.scheduler}, and {base} takes {', '.join(family.schedulers)}."
            )
        if settings.lora_scale != 1 and not self.model.lora:
            raise PosthocError(f"lora_scale is {settings.lora_scale:g}, but this model has no LoRA.")
        if settings.steps > self._most_steps:
            raise PosthocError(f"steps is {settings.steps}, and {base} has {self._most_steps}.")

    def scheduler(self, settings: FinetuneSettings) -> Any:
        return self.pipeline.scheduler(SCHEDULERS[settings.scheduler or self.family.schedulers[0]])

    def calls(self, settings: FinetuneSettings) -> int:
        settings, steps = self.completed(settings), settings.steps
        if self.family.prediction != "flow":
            # Some schedulers, such as PNDM and Heun's, visit a step more than once.
            scheduler = self.scheduler(settings)
            scheduler.set_timesteps(steps)
            steps = len(scheduler.timesteps)
        return steps * (1 if self.family.distilled or settings.guidance == 1 else 2)

    def search_space(self) -> SearchSpace:
        space: dict[str, Any] = {}
        if self.family.searched_schedulers:
            space["scheduler"] = self.family.searched_schedulers
        space["steps"] = Range(2, max(min(self._most_steps, _MOST_STEPS), 3), log=True)
        usual = self.family.usual_guidance
        if usual != 1:
            space["guidance"] = Range(0.4 * usual, 1.2 * usual, log=True, limits=(1.2, 15.0))
        if self.model.lora:
            space["lora_scale"] = Range(0.7, 1.3, limits=(0.25, 2.0))
        return space

    def meanings(self) -> dict[str, str]:
        meanings = {"lora_scale": "The LoRA's strength: 0 is the base, and 1 the adapter as it was trained."}
        if self.family.distilled:
            meanings["guidance"] = (
                "How closely to follow the prompt. It is an input, and costs no second call."
            )
        return meanings

    def scaled(self, settings: FinetuneSettings) -> AbstractContextManager[None]:
        self._check_settings(settings)
        return scaled_lora(self.main, settings.lora_scale)

    def preview(self, seeds: Sequence[int], settings: FinetuneSettings) -> Tensor:
        if not self.text:
            return self.sample(seeds, {}, settings)
        try:
            return self.sample(seeds, {}, settings.replace(prompts=settings.prompts or self._captions))
        finally:
            self.text.release()

    def _features(self, seeds: Sequence[int], condition: Batch, settings: FinetuneSettings) -> Text:
        """A row for each seed's prompt, and a last one for the negative prompt."""
        if not self.text:
            return {}
        prompts = with_prompts(condition, seeds, settings.prompts)["caption"]
        text = self.text.embed([*prompts, settings.negative_prompt], self.device)
        if self.family.negative_is_zeros and not settings.negative_prompt:
            for features in text.values():
                features[-1].zero_()
        return text

    def start_noise(self, seeds: Sequence[int]) -> Tensor:
        return pipeline_noise(seeds, self.shape)

    def sample(self, seeds: Sequence[int], condition: Batch, settings: FinetuneSettings) -> Tensor:
        settings = self.completed(settings)
        text = as_arguments(self._features(seeds, condition, settings))
        vae = self.text.vae_on(self.device).model if self.text else None
        drawer = assembled(self.pipeline, self.main, self._dtype, vae)
        chosen = settings.model_dump(include={"scheduler", "steps", "guidance"})
        drawing = DrawSettings(**chosen, height=self.spec.height, width=self.spec.width)
        edit = edit_of(condition, self.text.encode if self.text else from_pixels, self.device)
        with self.scaled(settings):
            drawn = drawer.draw(seeds, text or None, drawing, condition.get("start"), edit)
        return pasted(self.text.decode(unpacked(drawn, self.shape)) if self.text else drawn, condition)
