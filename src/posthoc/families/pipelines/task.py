"""A finished diffusers pipeline of any kind, as a model that only draws."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from posthoc.data.types import Batch, DataSpec
from posthoc.errors import PosthocError
from posthoc.families.pipelines.drawing import Drawer
from posthoc.families.pipelines.kinds import FAMILIES
from posthoc.families.pipelines.opening import Opened, open_pipeline
from posthoc.families.pipelines.part_way import pipeline_noise
from posthoc.families.pipelines.settings import DrawSettings
from posthoc.families.pipelines.stock import has_decoder
from posthoc.methods.pixels import from_pixels
from posthoc.schema import Location, Section
from posthoc.tasks.base import Setup, Task
from posthoc.tasks.capabilities import DrawsOwnNoise, SizedBySettings
from posthoc.tasks.labels import with_prompts
from posthoc.tasks.pictures import edit_of, pasted
from posthoc.training.phase import Phase


class PipelineConfig(Section):
    base: Location
    """The pipeline: a folder, a name on the Hub, or a single file."""


class PipelineTask(Task, DrawsOwnNoise, SizedBySettings):
    """Its weights stay where they are, so a stored model of this task holds only settings."""

    ModelConfig: ClassVar[type[Section]] = PipelineConfig
    SampleConfig: ClassVar[type[Section]] = DrawSettings

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.facts is None:
            raise PosthocError(
                "the task 'pipeline' only draws. To train a pipeline, use the recipe finetune."
            )
        self.model = setup.model
        self.opened, self.drawer = self.open_base(setup.facts.get("revision"))
        self.networks |= self.drawer.networks
        self.fit_to(DrawSettings())

    def open_base(self, revision: str | None) -> tuple[Opened, Drawer]:
        opened = open_pipeline(self.model.base, revision)
        return opened, Drawer(opened.pipe)

    def fit_to(self, settings: DrawSettings) -> None:
        """Take the size that these settings draw as that of the model."""
        drawer, pipe = self.drawer, self.drawer.pipe
        config = pipe.vae.config if hasattr(pipe, "vae") else drawer.main.config
        channels = 3 if drawer.frames(settings) or hasattr(pipe, "vqvae") else config.get("in_channels", 3)
        height, width = drawer.size(settings)
        shape = {"channels": channels, "height": height, "width": width, "frames": drawer.frames(settings)}
        self.spec = DataSpec(**shape, captioned=drawer.takes_prompts)
        # Only for these is it known how a picture becomes latents.
        if self.opened.files.kind in FAMILIES:
            factor = getattr(pipe, "vae_scale_factor", 1)
            self.image_shape = (channels, height, width)
            self.noise_shape = (config.get("latent_channels", channels), height // factor, width // factor)

    @property
    def device(self) -> torch.device:
        return self.drawer.device

    def to(self, device: torch.device | str) -> None:
        self.drawer.to(device)

    def phases(self) -> list[Phase]:
        return []

    def facts(self) -> dict[str, Any]:
        return {"revision": self.opened.files.revision}

    def own_state(self, network: str) -> dict[str, Tensor]:
        return {}

    @property
    def takes_prompts(self) -> bool:
        return self.drawer.takes_prompts

    def completed(self, settings: Any) -> DrawSettings:
        self.fit_to(settings)
        return self.drawer.completed(settings)

    def calls(self, settings: DrawSettings) -> int:
        return self.drawer.calls(settings)

    def picture_shape(self, settings: Any) -> Any:
        return self.image_shape and (self.spec.channels, *self.drawer.size(settings))

    def start_noise(self, seeds: Sequence[int]) -> Tensor:
        return pipeline_noise(seeds, self.noise_shape or ())

    def _encode(self, images: Tensor) -> Tensor:
        if not has_decoder(self.drawer.pipe):
            return from_pixels(images)
        vae = self.drawer.pipe.vae
        latents = vae.encode(from_pixels(images).to(vae.dtype)).latent_dist.mode().float()
        shift = vae.config.shift_factor if FAMILIES[self.opened.files.kind].shifts_latents else None
        return (latents - (shift or 0.0)) * vae.config.scaling_factor

    def sample(self, seeds: Sequence[int], condition: Batch, settings: DrawSettings) -> Tensor:
        prompts = with_prompts(condition, seeds, settings.prompts)["caption"] if self.takes_prompts else None
        self.drawer.widen()
        edit = edit_of(condition, self._encode, self.device)
        return pasted(self.drawer.draw(seeds, prompts, settings, condition.get("start"), edit), condition)

    def segments(
        self, seeds: Sequence[int], condition: Batch, settings: Any, frames: int
    ) -> Iterator[Tensor]:
        yield self.sample(
            seeds, condition, settings if frames == self.spec.frames else settings.replace(frames=frames)
        )
