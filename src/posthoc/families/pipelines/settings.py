"""What decides a pipeline's picture, besides the seed and the prompt."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from posthoc.methods.fitting.stored import Fitted
from posthoc.schema import Extended, Section

SchedulerName = Literal[
    "own", "ddim", "ddpm", "euler", "dpm++", "dpm++-karras", "deis", "unipc", "unipc-karras", "unipc-3"
]
Side = Annotated[int, Field(gt=0, le=16_384)]


class Wiring(Section):
    """How a pipeline's own loop works, as found by watching one step of it."""

    networks: tuple[Literal["unet", "transformer", "transformer_2"], ...] = Field(min_length=1)
    channel_axis: int = Field(1, ge=1, le=4)
    tokens_in_rows: bool = False
    """Whether the latents are one picture's patches in reading order, as Flux packs them."""
    passes: PositiveInt = 1
    """The network calls that a guided step costs."""
    guidance: Literal["fixed", "first half", "second half", "second call"] = "fixed"
    """Where a doubled batch has the prompt, or that the guide is a second call. Fixed cannot be left out."""
    compares: bool = False
    """Whether the difference of the network's two outputs has the shape of the latents."""


class DrawSettings(Extended):
    added: ClassVar[tuple[str, ...]] = ("height", "width", "frames", "options", "levels", "fitted", "wiring")

    scheduler: SchedulerName | None = None
    """By default DDIM for a U-Net, and otherwise the pipeline's own."""
    steps: Annotated[int, Field(gt=0, le=10_000)] | None = None
    """By default 25, or the pipeline's own number if that is lower."""
    guidance: NonNegativeFloat | None = None
    """diffusers' `guidance_scale`. By default that of the pipeline."""
    negative_prompt: str = ""
    prompts: tuple[str, ...] = ()
    """For samples without a prompt."""
    height: Side | None = None
    width: Side | None = None
    frames: Side | None = None
    options: dict[str, bool | int | float] = Field(default_factory=dict)
    """Further arguments of the pipeline's call, such as `clip_skip`."""
    levels: tuple[PositiveFloat, ...] | None = Field(None, min_length=1)
    """The noise level of each step, in place of the scheduler's own."""
    fitted: Fitted | None = None
    """A sampler from `posthoc sweep`, in place of the scheduler."""
    wiring: Wiring | None = None

    @model_validator(mode="after")
    def _one_sampler(self) -> Self:
        if self.fitted and (self.scheduler or self.steps not in (None, len(self.fitted.levels))):
            raise ValueError(
                f"this model's sampler was fitted to its {len(self.fitted.levels)} steps. For other steps or "
                "another scheduler, add --set fitted=null, or sweep again with other --calls."
            )
        if self.levels and self.steps not in (None, len(self.levels)):
            raise ValueError(
                f"there are {len(self.levels)} levels for {self.steps} steps. "
                f"Give --steps {len(self.levels)}, or --set levels=null."
            )
        if self.fitted and not self.wiring:
            raise ValueError("a fitted sampler needs its wiring. Sweep the pipeline again.")
        return self
