"""What only some tasks can do. Each default says "not this task", so a task overrides only what it offers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from posthoc.data.types import Batch, DataSpec
from posthoc.errors import PosthocError
from posthoc.seeding import Noise


class Steered:
    """What `Model.sample` may pass besides a class."""

    takes_guide = False
    """Whether another model of this task can guide `sample`. Its task is then `self.guide`, or None."""
    image_shape: tuple[int, int, int] | None = None
    """The shape of the condition's `image`, if `sample` can start from one. `mask` marks what to redraw."""
    noise_shape: tuple[int, ...] | None = None
    """The shape of the condition's `start` noise, if `sample` denoises. An `image` then has a `strength`."""
    source_shape: tuple[int, int, int] | None = None
    """The shape of the condition's `source`, if `sample` needs a picture to make its own from."""
    noise: Callable[..., Noise]

    @property
    def picture_task(self) -> Any:
        """The task that may read sources and write samples in its own way. A student's is its teacher's."""
        return self

    def picture_shape(self, settings: Any) -> tuple[int, int, int] | None:
        """`image_shape`, for a task in which that depends on the settings."""
        return self.image_shape

    def start_noise(self, seeds: Sequence[int]) -> Tensor:
        """The unit noise that these seeds start from when the condition has none."""
        return self.noise(seeds).normal("start", *self.noise_shape or ())

    @property
    def takes_prompts(self) -> bool:
        """Whether the condition may hold a `caption` for each seed."""
        return False


class StreamsClips:
    """For `Model.segments`."""

    spec: DataSpec
    sample: Callable[..., Tensor]

    def segments(
        self, seeds: Sequence[int], condition: Batch, settings: Any, frames: int
    ) -> Iterator[Tensor]:
        """Clips of `frames` frames, as pieces like `sample`'s that follow each other in time."""
        if frames != self.spec.frames:
            raise PosthocError(f"this model makes clips of {self.spec.frames} frames only.")
        yield self.sample(seeds, condition, settings)


class Previewed:
    """For `Previews`, during training."""

    sample: Callable[..., Tensor]
    condition: Callable[..., Batch]

    def check_sampling(self, settings: Any) -> None:
        """Raises if something that only sampling needs is missing. A run then trains without sampling."""

    def preview(self, seeds: Sequence[int], settings: Any) -> Tensor:
        return self.sample(seeds, self.condition(seeds), settings)

    def diagnose(self) -> dict[str, float]:
        """Figures on the averaged weights, which are shown and logged with each preview."""
        return {}


class Compared:
    """For the sweep."""

    def other_models(self) -> dict[str, Any]:
        """`Model`s that are scored and shown beside this task's own, by their roles. None can win."""
        return {}


class Adapts:
    """For `posthoc.load`, and the snapshots of an adapter."""

    snapshot_plain = False
    """Whether every snapshot time keeps the plain weights in place of averages, as LoRA needs."""

    def use_base(self, base: Any = None, force: bool = False) -> None:
        """Check and take up the `Model` `base`, by default the one that the adapter was trained on."""
        if base is not None:
            raise PosthocError("this model is not an adapter, so it takes no base.")
