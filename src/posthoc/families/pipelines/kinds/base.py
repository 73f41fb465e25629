"""What differs between kinds of pipeline: their parts, noise levels, text features and network inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from posthoc.methods.text_encoder import TextEncoder
from posthoc.seeding import Noise

Text = dict[str, Tensor]
"""`text` (N, tokens, features) and, in most families, `pooled` (N, features). Empty without text."""
Encoders = Mapping[str, TextEncoder]


class Example(NamedTuple):
    """A training pair, with its time as the scheduler counts it, and each sample's weight in the loss."""

    noisy: Tensor
    time: Tensor
    target: Tensor
    weight: Tensor | float = 1.0


class Family(ABC):
    """Built from configs alone. It holds no weights."""

    network: ClassVar[str]
    """The part that is trained."""
    parts: ClassVar[dict[str, str]]
    """The class of each part with weights."""
    optional: ClassVar[tuple[str, ...]] = ()
    schedulers: ClassVar[tuple[str, ...]]
    """The values of `sample.scheduler`, the default first."""
    searched_schedulers: ClassVar[tuple[str, ...]] = ()
    scheduler_repairs: ClassVar[dict[str, Any]] = {}
    lora_targets: ClassVar[tuple[str, ...] | None] = None
    """Endings of the layers that a LoRA adapts by default. None is all."""
    t5_tokens: ClassVar[int | None] = None
    shifts_latents: ClassVar[bool] = False

    prediction: str
    usual_guidance = 1.0
    """That of diffusers' pipeline. 1 means that the family takes none."""
    distilled = False
    """Whether guidance is an input of the network, which costs no second pass."""
    negative_is_zeros = False
    """Whether zeros take the place of an empty negative prompt's features."""
    stride = 1
    """The sides of the network's input are multiples of this."""
    longest_side: int | None = None

    def __init__(self, index: Mapping[str, Any], config_of: Callable[[str], dict[str, Any]]) -> None:
        self.config = config_of(self.network)
        self.vae_config = config_of("vae") if "vae" in self.parts else {}
        self.vae_factor: int = 2 ** (len(self.vae_config.get("block_out_channels", [0])) - 1)
        self.size = self.config.get("sample_size")
        """Of the network's input, as the pipeline draws it by default."""

    @abstractmethod
    def objection(self, scheduler: Any) -> str | None:
        """Why this member of the family cannot be fine-tuned, if it cannot."""

    @abstractmethod
    def example(self, scheduler: Any, clean: Tensor, noise: Noise, snr_gamma: float | None = None) -> Example:
        """As diffusers' training script for the family makes one."""

    @abstractmethod
    def predict(self, network: Any, x: Tensor, time: Tensor, text: Text, guidance: float) -> Tensor:
        """The network's output, in the shape of `x`. Only a `distilled` network reads `guidance`."""

    def encode(self, encoders: Encoders, captions: Sequence[str]) -> Text:
        return {}
