"""MUSE: a transformer that predicts a frozen tokenizer's masked tokens, given a class or text."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from posthoc.data.parallel import chunks
from posthoc.data.sources import Data
from posthoc.data.types import Batch, Dataset, DataSpec
from posthoc.devices import to_device
from posthoc.errors import PosthocError
from posthoc.families.masked.decoding import (
    MEAN_SHARE,
    decode,
    mask_counts,
    masked_cross_entropy,
    training_mask,
)
from posthoc.families.masked.tokenizer import as_tokens, autoencoder_of, tokenizer_hash
from posthoc.families.masked.uvit import UViT, UViTConfig
from posthoc.families.masked.vq import Autoencoder, AutoencoderConfig
from posthoc.methods.editing import hide
from posthoc.methods.guidance import guide_by_conditions
from posthoc.methods.solvers import Steps
from posthoc.methods.text_encoder import DEFAULT_ENCODER, DEFAULT_LENGTH, TextEncoder
from posthoc.metrics.reference import shuffled
from posthoc.schema import Location, Section
from posthoc.seeding import Noise
from posthoc.tasks.base import Setup, Task
from posthoc.tasks.labels import with_prompts
from posthoc.tasks.pictures import pasted
from posthoc.tasks.settings import Range, SearchSpace
from posthoc.training.phase import Phase, Step

Condition = Literal["text", "class", "none"]
_PREVIEW_PROMPTS = 10


class MaskedConfig(UViTConfig):
    tokenizer: Location | None = None
    """A tokenizer's run or model, a diffusers VQModel or a VQGAN checkpoint. The run keeps a copy."""
    condition: Literal["auto"] | Condition = "auto"
    """`auto` is text if the data has captions, and else its classes, if any."""
    text_encoder: Location = DEFAULT_ENCODER
    text_length: int = Field(DEFAULT_LENGTH, ge=2, le=4096)
    truncate_text: bool = False
    """Cut captions and prompts that are too long, in place of refusing them."""
    cache_text: bool = True
    """False encodes captions at every step, for sets whose features would not fit the disk."""


class MaskedLoss(Section):
    smoothing: float = Field(0.1, ge=0, lt=1)
    condition_dropout: float = Field(0.15, ge=0, lt=1)


class MaskedSettings(Section):
    steps: Steps = 12
    temperature: NonNegativeFloat = 2.0
    """It falls to 0 over the steps."""
    guidance: NonNegativeFloat = 1.0
    """It rises from 1 toward this over the steps. MUSE's scale is one less."""
    prompts: tuple[str, ...] = ()
    """For previews, and for sampling without a prompt."""


class MaskedFacts(Section):
    tokenizer: AutoencoderConfig
    tokenizer_colors: PositiveInt
    image_shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    text_width: int = Field(0, ge=0)
    text_fingerprint: str | None = None


def _condition_of(model: MaskedConfig, spec: DataSpec) -> Condition:
    if model.condition == "auto":
        if spec.captioned:
            return "text"
        return "class" if spec.classes else "none"
    if model.condition == "text" and not spec.captioned:
        raise PosthocError("model.condition is text, but the data has no captions. Set data.captions.")
    if model.condition == "class" and not spec.classes:
        raise PosthocError("model.condition is class, but the data has no classes.")
    return model.condition


def _open_tokenizer(setup: Setup) -> Autoencoder:
    name = setup.model.tokenizer
    if name is None:
        raise PosthocError(
            "'model.tokenizer' is not set. Train one with `posthoc train tokenizer` and give its folder as "
            "model.tokenizer=FOLDER, or name a diffusers VQModel or a VQGAN checkpoint."
        )
    assert setup.open_model
    try:
        return autoencoder_of(setup.open_model(name), name)
    except PosthocError as error:
        raise PosthocError(f"model.tokenizer: {error}") from error


class Masked(Task):
    ModelConfig = MaskedConfig
    LossConfig = MaskedLoss
    SampleConfig = MaskedSettings
    sampled = ("transformer", "tokenizer")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec = setup.spec
        setup.require_images("a masked model", "pixels", "tokens")
        setup.allow_targets()
        self.model: MaskedConfig = setup.model
        self.objective: MaskedLoss = setup.loss
        self.kind = _condition_of(self.model, spec)
        self._text: TextEncoder | None = None
        self._captions: list[str] = []
        if setup.facts is None:
            self.tokenizer = _open_tokenizer(setup)
            self.known = self._find_facts()
        else:
            self.known = MaskedFacts.parse(setup.facts, "facts")
            self.tokenizer = Autoencoder(self.known.tokenizer, self.known.tokenizer_colors)
        self.image_shape = self.known.image_shape
        self.grid = [side // self.tokenizer.config.factor for side in self.image_shape[1:]]
        self.length, self.mask_id = self.grid[0] * self.grid[1], self.tokenizer.config.codes
        classes = len(spec.classes) if self.kind == "class" else 0
        transformer = UViT(self.model, self.mask_id, self.length, classes, self.known.text_width)
        # It travels with the weights, because they mean nothing with any other tokenizer's codes.
        transformer.register_buffer("tokenizer_hash", torch.zeros(16, dtype=torch.uint8))
        self.networks |= {"transformer": transformer, "tokenizer": self.tokenizer}
        if setup.facts is None:
            transformer.get_buffer("tokenizer_hash").copy_(tokenizer_hash(self.tokenizer))

    def _find_facts(self) -> MaskedFacts:
        spec, tokenizer = self.spec, self.tokenizer
        shape, factor = (spec.channels, spec.height, spec.width), tokenizer.config.factor
        if spec.kind == "tokens":
            shape = (tokenizer.colors, spec.height * factor, spec.width * factor)
        tokenizer.check_images(*shape)
        if self.kind == "text":
            self._text = self._load_text()
        return MaskedFacts(
            tokenizer=tokenizer.config,
            tokenizer_colors=tokenizer.colors,
            image_shape=shape,
            text_width=self._text.width if self._text else 0,
            text_fingerprint=self._text.fingerprint if self._text else None,
        )

    def facts(self) -> dict[str, Any]:
        return self.known.model_dump(mode="json")

    @cached_property
    def _tokenizer_hash(self) -> Tensor:
        """Not before the stored weights are in place."""
        return tokenizer_hash(self.tokenizer)

    def _check_tokenizer(self) -> None:
        if not self.main.get_buffer("tokenizer_hash").cpu().equal(self._tokenizer_hash):
            raise PosthocError(
                "the tokenizer does not match the model: the transformer's weights were trained on another "
                "tokenizer's codes. Use the tokenizer that they were trained with."
            )

    def _load_text(self, imported: bool = False) -> TextEncoder:
        model = self.model
        try:
            return TextEncoder(
                model.text_encoder, model.text_length, model.truncate_text, like_openclip=imported
            )
        except PosthocError as error:
            raise PosthocError(f"model.text_encoder: {error}") from error

    @property
    def text(self) -> TextEncoder:
        if self._text is None:
            known = self.known
            # Only a model that was imported from MUSE does not know its encoder's fingerprint.
            text = self._load_text(imported=known.text_fingerprint is None)
            if text.width != known.text_width or known.text_fingerprint not in (None, text.fingerprint):
                raise PosthocError(f"{text.name} is not the text encoder that this model was trained with.")
            self._text = text
        return self._text.to(self.device)

    @property
    def takes_prompts(self) -> bool:
        return self.kind == "text"

    def tokenized(self, dataset: Dataset) -> Dataset:
        self._check_tokenizer()
        if dataset.spec.kind == "pixels":
            return as_tokens(dataset, self.tokenizer)
        highest = max(int(dataset.load(part)["tokens"].max()) for part in chunks(len(dataset), 8192))
        if highest >= self.mask_id:
            raise PosthocError(
                f"the tokenizer does not match the data: it has {self.mask_id:,} codes, and the data holds "
                f"the token {highest:,}."
            )
        return dataset

    def prepare(self, data: Data) -> Data:
        if self.takes_prompts:
            real = data.reference
            captions = real.load(shuffled(len(real))[: 10 * _PREVIEW_PROMPTS])["caption"]
            self._captions = sorted(list(dict.fromkeys(captions))[:_PREVIEW_PROMPTS])
            # First, so that a caption that is too long is found before the images are encoded.
            data = data.map(self.text.cached) if self.model.cache_text else data
        return data.map(self.tokenized)

    def context(self, batch: Batch, count: int) -> Tensor | None:
        """The transformer's condition. An empty `batch` gives that of no class, or of the empty prompt."""
        if self.kind == "class":
            no_class = torch.full((count,), len(self.spec.classes), device=self.device)
            return to_device(batch.get("label", no_class), self.device)
        if self.kind == "none":
            return None
        if "text" in batch:
            return batch["text"].float()
        if "caption" not in batch:
            return self.text.remembered([""]).float().expand(count, -1, -1)
        return (self.text.encode if self.main.training else self.text.remembered)(batch["caption"]).float()

    def cross_entropy(
        self,
        batch: Batch,
        noise: Noise,
        smoothing: float = 0.0,
        dropout: float = 0.0,
        adapter: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Each sample's sum over the tokens that `noise` masks."""
        tokens = batch["tokens"].flatten(1).long()
        mask, context = training_mask(noise, self.length), self.context(batch, len(tokens))
        if dropout and context is not None and (empty := self.context({}, len(tokens))) is not None:
            dropped = noise.uniform("condition dropout", *[1] * (context.ndim - 1)) < dropout
            context = torch.where(dropped, empty, context)
        logits = self.main(tokens.masked_fill(mask, self.mask_id), context, adapter)
        return masked_cross_entropy(logits, tokens, mask, smoothing)

    def masked_per_sample(self, step: Step) -> Tensor:
        """The divisor that makes the loss a mean over the global batch's masked tokens, however split."""
        return mask_counts(step.global_noise, self.length).float().mean()

    def phases(self) -> list[Phase]:
        return [Phase("masked", ("transformer",), self._loss)]

    def _loss(self, batch: Batch, step: Step) -> Tensor:
        sums = self.cross_entropy(
            batch, step.noise, self.objective.smoothing, self.objective.condition_dropout
        )
        return sums / self.masked_per_sample(step)

    def held_out_loss(self, batch: Batch, noise: Noise) -> Tensor:
        return self.cross_entropy(batch, noise) / (MEAN_SHARE * self.length)

    @property
    def guidable(self) -> bool:
        return self.kind != "none" and self.objective.condition_dropout > 0

    def check_guidance(self, weight: float) -> None:
        if weight != 1 and not self.guidable:
            raise PosthocError(
                f"guidance {weight:g} needs a model that was trained on classes or text, "
                "with loss.condition_dropout above 0."
            )

    def check_sampling(self, settings: MaskedSettings) -> None:
        self.check_guidance(settings.guidance)
        if settings.prompts and self.takes_prompts:
            self.text.remembered(settings.prompts)

    def calls(self, settings: MaskedSettings) -> int:
        # The ramp starts from no guidance.
        guided_steps = 0 if settings.guidance == 1 else settings.steps - 1
        return settings.steps + guided_steps

    def search_space(self) -> SearchSpace:
        guidance = {"guidance": Range(1.3, 5.0, log=True, limits=(1.1, 16.0))} if self.guidable else {}
        return {
            "steps": Range(4, 24, log=True, limits=(1, 128)),
            "temperature": Range(1.0, 4.5, log=True, limits=(0.25, 16.0)),
            **guidance,
        }

    def condition(self, seeds: Sequence[int]) -> Batch:
        return super().condition(seeds) if self.kind == "class" else {}

    def generate(
        self,
        seeds: Sequence[int],
        condition: Batch,
        settings: MaskedSettings,
        predict: Callable[[Tensor, int], Tensor],
    ) -> Tensor:
        """Decode with `predict(tokens, step)`: whole images, or the `mask` of the condition's `image`."""
        self._check_tokenizer()
        start = torch.full((len(seeds), self.length), self.mask_id, device=self.device)
        if "image" in condition:
            if "mask" not in condition:
                raise PosthocError("an image needs a mask, which is white where it is to be filled in.")
            image, mask = condition["image"].to(self.device), condition["mask"].to(self.device)
            touched = F.max_pool2d(mask[:, None].float(), self.tokenizer.config.factor).flatten(1) > 0
            start = torch.where(touched, start, self.tokenizer.encode(hide(image, mask)).flatten(1))
        tokens = decode(predict, start, self.mask_id, settings.steps, settings.temperature, self.noise(seeds))
        drawn = self.tokenizer.decode(tokens.unflatten(1, self.grid), self.known.image_shape[0])
        return pasted(drawn, condition)

    def sample(self, seeds: Sequence[int], condition: Batch, settings: MaskedSettings) -> Tensor:
        self.check_guidance(settings.guidance)
        if self.takes_prompts:
            condition = with_prompts(condition, seeds, settings.prompts)
        context, empty = self.context(condition, len(seeds)), self.context({}, len(seeds))

        def predict(tokens: Tensor, step: int) -> Tensor:
            weight = (1 - settings.guidance) * step / settings.steps
            return guide_by_conditions(self.main, tokens, context, (weight, empty))

        return self.generate(seeds, condition, settings, predict)

    def preview(self, seeds: Sequence[int], settings: MaskedSettings) -> Tensor:
        return super().preview(seeds, settings.replace(prompts=settings.prompts or self._captions))
