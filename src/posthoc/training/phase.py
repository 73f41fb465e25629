"""What the loop asks of the thing it trains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor, nn

from posthoc.data.types import Batch
from posthoc.seeding import Noise


@dataclass
class Step:
    """What a loss may know besides its micro-batch."""

    noise: Noise
    """One stream for each sample of the micro-batch, fixed by the seed, the phase and its position."""
    global_noise: Noise
    """The same for the whole global batch, for terms that are normalised over all of it."""
    time: int = 0
    """Samples seen before this step."""
    logged: dict[str, Tensor] = field(default_factory=dict)

    def log(self, name: str, value: Tensor) -> None:
        """Add the mean of `value` to the run's metrics. Every rank must log the same names."""
        self.logged[name] = value.detach().float().mean()


@dataclass(frozen=True)
class Phase:
    """One optimizer step of the named networks. The other networks get no gradients from it."""

    name: str
    networks: tuple[str, ...]
    loss: Callable[[Batch, Step], Tensor]
    """Gives one value a sample, or their mean."""
    every: int = 1
    """In steps, counting from the first."""
    weight: float = 1.0
    start: int = 0
    """In samples."""
    fresh_batch: bool = False
    """Whether it gets samples of its own in place of the step's batch. They do not count as time."""


class Trainable(Protocol):
    networks: dict[str, nn.Module]
    eager: tuple[str, ...]

    def phases(self) -> Sequence[Phase]: ...

    def after_step(self, phase: Phase, time: int) -> None: ...

    def own_state(self, network: str) -> dict[str, Tensor]: ...


def trained_networks(phases: Sequence[Phase], networks: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The networks that some phase updates and that are not wholly frozen."""
    named = {name for phase in phases for name in phase.networks}
    return {
        name: network
        for name, network in networks.items()
        if name in named and any(parameter.requires_grad for parameter in network.parameters())
    }
