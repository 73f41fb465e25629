"""A task: named networks, the phases that train them, and how to sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from posthoc.data.sources import Data
from posthoc.data.types import Batch, DataSpec
from posthoc.errors import PosthocError
from posthoc.schema import Section
from posthoc.seeding import Noise
from posthoc.tasks.settings import SearchSpace
from posthoc.training.optimizers import OptimizerConfig
from posthoc.training.phase import Phase, Step


@dataclass(frozen=True)
class Setup:
    """All that a task is built from."""

    spec: DataSpec
    model: Any = None
    """The `model:` section, checked against the task's `ModelConfig`; `loss` likewise."""
    loss: Any = None
    networks: Mapping[str, nn.Module] = field(default_factory=dict)
    """Networks that the config built by `target`. They take the place of the task's own."""
    facts: Mapping[str, Any] | None = None
    """None for a new run. For a stored one, what `facts()` gave; `own_state` is loaded afterwards."""
    open_model: Callable[..., Any] | None = None
    """Opens a stored model or run as a `Model`, for a task that builds on one. It is `open_base`."""
    rebuild_model: Callable[[dict[str, Any]], Any] | None = None
    """Builds a `Model` with fresh weights from the `blueprint` of another."""

    def require_images(self, subject: str, *kinds: str) -> None:
        """Refuse clips, objects, and any but these kinds of data."""
        if self.spec.objects:
            raise PosthocError(
                f"{subject} trains on single images, and this data holds objects with six views each. "
                "Train multi-view on it, or read each file as an image: data.objects=false."
            )
        if self.spec.frames or self.spec.kind not in kinds:
            held = "clips" if self.spec.frames else self.spec.kind
            raise PosthocError(f"{subject} trains on images, and this data holds {held}.")

    def allow_targets(self, *names: str) -> None:
        """Refuse a new run with a `target` for any other network, which the task would not use."""
        if self.facts is None and (unused := self.networks.keys() - set(names)):
            allowed = f"only for {' and '.join(names)}" if names else "for none of its networks"
            raise PosthocError(
                f"networks.{min(unused)}.target would not be used: this task takes a target {allowed}."
            )


class Task(ABC):
    """A subclass needs `phases` and `sample`. All else has a default.

    What only a few tasks can do belongs in `capabilities.py`.
    """

    ModelConfig: ClassVar[type[Section]] = Section
    LossConfig: ClassVar[type[Section]] = Section
    SampleConfig: ClassVar[type[Section]] = Section

    sampled: tuple[str, ...] = ()
    """The networks that sampling needs, the one to sweep first. Empty means all, in their order."""
    eager: tuple[str, ...] = ()
    """Networks to keep out of compilation and sharding, as a double backward needs."""
    average_buffers = False
    earliest_stop = 0
    """The sweep prefers stopping points after this sample, for instance because the loss changes there."""
    snapshot_plain = False
    """Whether every snapshot time keeps the plain weights in place of averages, as LoRA needs."""

    takes_guide = False
    """Whether another model of this task can guide `sample`. Its task is then `self.guide`, or None."""
    image_shape: tuple[int, int, int] | None = None
    """The shape of the condition's `image`, if `sample` can start from one. `mask` marks what to redraw."""
    noise_shape: tuple[int, ...] | None = None
    """The shape of the condition's `start` noise, if `sample` denoises. An `image` then has a `strength`."""
    source_shape: tuple[int, int, int] | None = None
    """The shape of the condition's `source`, if `sample` needs a picture to make its own from."""

    def __init__(self, setup: Setup) -> None:
        self.spec = setup.spec
        self.networks: dict[str, nn.Module] = dict(setup.networks)
        self.guide: Task | None = None

    @classmethod
    def data_defaults(cls, model: Any) -> dict[str, Any]:
        """Values for `data:` keys that are unset, such as the resolution of a pretrained base."""
        return {}

    @abstractmethod
    def phases(self) -> Sequence[Phase]: ...

    @abstractmethod
    def sample(self, seeds: Sequence[int], condition: Batch, settings: Any) -> Tensor:
        """uint8 (N, C, H, W), or (N, C, T, H, W) for clips. Item i depends only on seed i and condition i."""

    @property
    def sampled_names(self) -> tuple[str, ...]:
        return self.sampled or tuple(self.networks)

    @property
    def main(self) -> nn.Module:
        return self.networks[self.sampled_names[0]]

    @property
    def device(self) -> torch.device:
        return next(self.main.parameters()).device

    def to(self, device: torch.device | str) -> None:
        for network in self.networks.values():
            network.to(device)

    def noise(self, seeds: Sequence[int]) -> Noise:
        return Noise.of(seeds, "sample", device=self.device)

    def condition(self, seeds: Sequence[int]) -> Batch:
        """The default: the classes in turn, so that any range of seeds is balanced."""
        return {"label": torch.tensor(seeds) % len(self.spec.classes)} if self.spec.classes else {}

    def completed(self, settings: Any) -> Any:
        """The sample settings with those defaults filled in that depend on the model."""
        return settings

    def calls(self, settings: Any) -> int:
        """The network passes that one sample costs, those for guidance included. Decoders do not count."""
        return 1

    def search_space(self) -> SearchSpace:
        """The sample settings that a sweep may vary without a guide, each with values worth trying."""
        return {}

    def held_out_loss(self, batch: Batch, noise: Noise) -> Tensor | None:
        """A loss for each prepared sample that is comparable between candidates, or None if there is none."""
        if not self.has_held_out_loss:
            return None
        return self.phases()[0].loss(batch, Step(noise, noise)).expand(len(noise))

    @property
    def has_held_out_loss(self) -> bool:
        """With several phases, such as a GAN's, no one loss compares candidates unless the task gives one."""
        return len(self.phases()) == 1 or type(self).held_out_loss is not Task.held_out_loss

    def prepare(self, data: Data) -> Data:
        """The data as the losses read it, for instance encoded to tokens."""
        return data

    def adjust_optimizer(self, network: str, config: OptimizerConfig) -> OptimizerConfig:
        return config

    def after_step(self, phase: Phase, time: int) -> None:  # noqa: B027
        """Runs without gradients after the phase's optimizer step. `time` is that before the step."""

    def facts(self) -> dict[str, Any]:
        """Plain values, found while building, that building again will need, such as a base's hash."""
        return {}

    def own_state(self, network: str) -> dict[str, Tensor]:
        """The tensors that a stored model must carry, because building the task does not restore them."""
        return self.networks[network].state_dict()

    def plain_state(self) -> dict[str, Tensor]:
        """The main network's weights as code without posthoc would load them."""
        return self.main.state_dict()

    def frozen_state(self, network: str) -> dict[str, Tensor]:
        """The part of `own_state` that is not trained, and that snapshots therefore lack."""
        parameters = self.networks[network].named_parameters(remove_duplicate=False)
        trained = {name for name, parameter in parameters if parameter.requires_grad}
        return {name: tensor for name, tensor in self.own_state(network).items() if name not in trained}

    # Few tasks need the rest. It is here because users' tasks call and override it as part of this class.

    @property
    def takes_prompts(self) -> bool:
        """Whether the condition may hold a `caption` for each seed."""
        return False

    def segments(
        self, seeds: Sequence[int], condition: Batch, settings: Any, frames: int
    ) -> Iterator[Tensor]:
        """Clips of `frames` frames, as pieces like `sample`'s that follow each other in time."""
        if frames != self.spec.frames:
            raise PosthocError(f"this model makes clips of {self.spec.frames} frames only.")
        yield self.sample(seeds, condition, settings)

    def check_sampling(self, settings: Any) -> None:  # noqa: B027
        """Raises if something that only sampling needs is missing. A run then trains without sampling."""

    def preview(self, seeds: Sequence[int], settings: Any) -> Tensor:
        return self.sample(seeds, self.condition(seeds), settings)

    def diagnose(self) -> dict[str, float]:
        """Figures on the averaged weights, which are shown and logged with each preview."""
        return {}

    def other_models(self) -> dict[str, Any]:
        """`Model`s that a sweep scores and shows beside this task's own, by their titles. None can win."""
        return {}

    def meanings(self) -> dict[str, str]:
        """For the report, a plain sentence or two on each sampler setting that is this task's own."""
        return {}

    def use_base(self, base: Any = None, force: bool = False) -> None:
        """Check and take up the `Model` `base`, by default the one that the adapter was trained on."""
        if base is not None:
            raise PosthocError("this model is not an adapter, so it takes no base.")
