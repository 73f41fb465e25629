"""StyleDrop (Sohn et al. 2023): a small adapter on a frozen text-conditioned masked model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from posthoc.data.sources import Data
from posthoc.data.types import Batch
from posthoc.errors import PosthocError, warn
from posthoc.families.masked.decoding import MEAN_SHARE
from posthoc.families.masked.task import Masked, MaskedSettings
from posthoc.families.masked.uvit import Bottleneck
from posthoc.methods.guidance import guide
from posthoc.methods.sizes import Width
from posthoc.methods.solvers import Steps
from posthoc.schema import Location, Section
from posthoc.seeding import Noise
from posthoc.storage.hashing import weights_fingerprint
from posthoc.storage.remote import localise
from posthoc.storage.text import config_in
from posthoc.tasks.base import Setup, Task
from posthoc.tasks.labels import with_prompts
from posthoc.tasks.model import Model
from posthoc.tasks.settings import Range, SearchSpace
from posthoc.training.folder import RunFolder
from posthoc.training.phase import Phase, Step
from posthoc.training.summary import read_run_record

_MASKS_FOR_A_SCORE = 16


class StyleConfig(Section):
    base: Location
    """A masked model that was trained on text. It is named and hashed, never copied."""
    phrase: str = ""
    """Added to every caption and prompt that lacks it, as in 'in watercolour style'."""
    rank: Width = 32
    shared: bool = False


class StyleLoss(Section):
    smoothing: float = Field(0.1, ge=0, lt=1)


class StyleSettings(Section):
    """What is unset comes from the base's own settings."""

    style_guidance: NonNegativeFloat = 3.0
    """The adapter's weight against the base: 0 is the base itself, and 1 the adapter as it was trained."""
    guidance: NonNegativeFloat | None = None
    """The base's weight against the empty prompt. It is constant; by default, the mean of the base's ramp."""
    steps: Steps | None = None
    temperature: NonNegativeFloat | None = None
    prompts: tuple[str, ...] = ()


class StyleFacts(Section):
    base_hash: str
    width: PositiveInt
    blocks: PositiveInt
    image_shape: tuple[PositiveInt, PositiveInt, PositiveInt]


def text_model(base: Model, name: str) -> Masked:
    if not (isinstance(base.task, Masked) and base.task.takes_prompts):
        raise PosthocError(f"{name} cannot be a base: a style needs a masked model that was trained on text.")
    return base.task


def facts_of(base: Masked) -> StyleFacts:
    return StyleFacts(
        base_hash=weights_fingerprint(base.main),
        width=base.model.width,
        blocks=base.model.depth + 1,
        image_shape=base.known.image_shape,
    )


class Style(Task):
    """The base stays out of `networks`, so nothing trains, averages or stores it."""

    ModelConfig = StyleConfig
    LossConfig = StyleLoss
    SampleConfig = StyleSettings
    # The base's blocks use the adapter's tensors, outside any forward pass that could gather them.
    eager = ("adapter",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        setup.allow_targets()
        self.model: StyleConfig = setup.model
        self.objective: StyleLoss = setup.loss
        self._open_model = setup.open_model
        self._base: Model | None = None
        self._captions: list[str] = []
        if setup.facts is None:
            self._base = self._open_base()
            self.known = facts_of(text_model(self._base, self.model.base))
            self._check_data()
        else:
            self.known = StyleFacts.parse(setup.facts, "facts")
        self.image_shape = self.known.image_shape
        self.networks["adapter"] = Bottleneck(
            self.known.width, self.known.blocks, self.model.rank, self.model.shared
        )

    @classmethod
    def data_defaults(cls, model: StyleConfig) -> dict[str, Any]:
        # Whatever is wrong with the base is reported when it is opened.
        with suppress(PosthocError, LookupError, TypeError, ValueError):
            run = RunFolder(localise(model.base))
            stored = read_run_record(run)["blueprint"] if run.blueprint.exists() else config_in(run.path)
            channels, *sides = stored["facts"]["image_shape"]
            return {"channels": channels, "resolution": tuple(sides)}
        return {}

    def _check_data(self) -> None:
        spec, (channels, height, width) = self.spec, self.known.image_shape
        shape = (spec.channels, spec.height, spec.width)
        if spec.frames or spec.kind != "pixels" or shape != self.known.image_shape:
            raise PosthocError(
                f"the base draws {channels}-channel images of {height}x{width}, and the references must be "
                f"such images. Set data.resolution={height}x{width} data.channels={channels}."
            )
        if not spec.captioned:
            raise PosthocError(
                "the references have no captions. Say what each shows in a .txt file beside it, "
                "or what all show, as in data.captions='a house'."
            )

    def facts(self) -> dict[str, Any]:
        return self.known.model_dump(mode="json")

    def _open_base(self, prefer: Callable[[Model], bool] | None = None) -> Model:
        assert self._open_model
        try:
            return self._open_model(self.model.base, prefer=prefer)
        except PosthocError as error:
            raise PosthocError(f"cannot open the adapter's base: {error}") from error

    def _was_trained_on(self, base: Model) -> bool:
        return weights_fingerprint(base.task.main) == self.known.base_hash

    def use_base(self, base: Model | None = None, force: bool = False) -> None:
        name = "the given base" if base else self.model.base
        base = base or self._base or self._open_base(self._was_trained_on)
        found, own = facts_of(text_model(base, name)), self.known
        if (found.width, found.blocks) != (own.width, own.blocks):
            raise PosthocError(
                f"the adapter is for {own.blocks} blocks of width {own.width}, "
                f"and {name} has {found.blocks} of width {found.width}."
            )
        if found.base_hash != own.base_hash:
            message = (
                f"the adapter was trained on another base ({own.base_hash[:12]}) "
                f"than {name} ({found.base_hash[:12]})."
            )
            if not force:
                raise PosthocError(f"{message} Give the right one with --base, or add --force-base.")
            warn(message)
        self._base, self.image_shape = base, found.image_shape

    @property
    def _base_model(self) -> Model:
        if self._base is None:
            self.use_base()
        assert self._base
        return self._base

    @property
    def base(self) -> Masked:
        task = text_model(self._base_model, self.model.base)
        if task.device != self.device:
            task.to(self.device)
        if next(task.main.parameters()).requires_grad:
            task.main.requires_grad_(False)
        return task

    @property
    def takes_prompts(self) -> bool:
        return True

    def _phrased(self, batch: Batch) -> Batch:
        phrase = self.model.phrase.strip()
        captions = [
            c if phrase.casefold() in c.casefold() else f"{c} {phrase}".strip() for c in batch["caption"]
        ]
        return batch | {"caption": captions}

    def prepare(self, data: Data) -> Data:
        self._captions = sorted(set(data.reference.all_captions()))
        self.base.text.remembered(self._phrased({"caption": self._captions})["caption"])
        return data.map(self.base.tokenized)

    def phases(self) -> list[Phase]:
        return [Phase("style", ("adapter",), self._loss)]

    def _loss(self, batch: Batch, step: Step) -> Tensor:
        sums = self.base.cross_entropy(
            self._phrased(batch), step.noise, self.objective.smoothing, adapter=self.main()
        )
        return sums / self.base.masked_per_sample(step)

    def held_out_loss(self, batch: Batch, noise: Noise) -> Tensor:
        sums = self.base.cross_entropy(self._phrased(batch), noise, adapter=self.main())
        return sums / (MEAN_SHARE * self.base.length)

    def search_space(self) -> SearchSpace:
        return {**self.base.search_space(), "style_guidance": Range(1.0, 3.0, log=True, limits=(0.5, 5.0))}

    def condition(self, seeds: Sequence[int]) -> Batch:
        return {}

    def _settings_of_base(self, settings: StyleSettings) -> MaskedSettings:
        own = self._base_model.settings
        assert isinstance(own, MaskedSettings)
        given = settings.model_dump(exclude={"style_guidance"}, exclude_none=True)
        return own.replace(**given | {"prompts": settings.prompts or own.prompts})

    def _unstyled(self, settings: StyleSettings) -> MaskedSettings:
        """With the adapter off the base keeps its own settings, since the others suit the adapter."""
        return self._settings_of_base(StyleSettings(prompts=settings.prompts))

    def _text_weight(self, settings: StyleSettings) -> float:
        if settings.guidance is None:
            return (1 + self._settings_of_base(settings).guidance) / 2
        return settings.guidance

    def calls(self, settings: StyleSettings) -> int:
        if settings.style_guidance == 0:
            return self.base.calls(self._unstyled(settings))
        steps, text_weight = self._settings_of_base(settings).steps, self._text_weight(settings)
        guiding_passes = (text_weight != settings.style_guidance) + (text_weight != 1)
        return steps + (steps - 1) * guiding_passes

    def sample(self, seeds: Sequence[int], condition: Batch, settings: StyleSettings) -> Tensor:
        base = self.base
        if settings.style_guidance == 0:
            return base.sample(seeds, condition, self._unstyled(settings))
        shared, text_weight = self._settings_of_base(settings), self._text_weight(settings)
        base.check_guidance(text_weight)
        condition = self._phrased(with_prompts(condition, seeds, shared.prompts))
        context, empty = base.context(condition, len(seeds)), base.context({}, len(seeds))
        adapter = self.main()

        def predict(tokens: Tensor, step: int) -> Tensor:
            # A + (style - 1)(A - B) + (text - 1)(B - U), with no guidance at the first step.
            style, text = (settings.style_guidance, text_weight) if step else (1.0, 1.0)
            return guide(
                lambda: base.main(tokens, context, adapter),
                (text - style, lambda: base.main(tokens, context)),
                (1 - text, lambda: base.main(tokens, empty)),
            )

        return base.generate(seeds, condition, shared, predict)

    def preview(self, seeds: Sequence[int], settings: StyleSettings) -> Tensor:
        """The base's sample, with the styled one of the same seed and prompt to the right."""
        condition = with_prompts({}, seeds, self._settings_of_base(settings).prompts or self._captions)
        plain = self.sample(seeds, condition, settings.replace(style_guidance=0))
        return torch.cat([plain, self.sample(seeds, condition, settings)], dim=-1)

    @torch.no_grad()
    def alignment(self, images: Tensor, prompts: Sequence[str]) -> Tensor:
        """How much better the base predicts each image with its prompt than without, in nats a token.

        It is low for an image that shows the references' content in place of what was asked for.
        """
        base = self.base
        bare = {"tokens": base.tokenizer.encode(images)}
        gains = []
        for draw in range(_MASKS_FOR_A_SCORE):
            # Every image gets the same masks, so that their scores differ by the image alone.
            noise = Noise.of([draw] * len(images), "alignment", device=self.device)
            with_prompt = base.cross_entropy(bare | {"caption": prompts}, noise)
            gains.append(base.cross_entropy(bare, noise) - with_prompt)
        return torch.stack(gains).mean(0).cpu() / (MEAN_SHARE * base.length)
