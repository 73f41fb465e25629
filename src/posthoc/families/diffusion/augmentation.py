"""Augmentation that the network is told of, so that it does not show in samples (Karras et al. 2022, F.2).

What was done to a picture follows its label. Sampling says that nothing was done.
"""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posthoc.methods.warping import composed, rotation, scaling, sometimes, translation, warp
from posthoc.schema import Section
from posthoc.seeding import Noise

TOLD = 7
"""How many numbers the network is told: the mirror, and one for each of `_CHANGES`."""
_CHANGES = {"zoom": 0.2, "turn": 0.25, "across": 0.125, "down": 0.125, "brightness": 0.2, "contrast": 0.3}
"""Deviations: in doublings, radians, shares of each side, pixel values, and doublings again."""


class AugmentConfig(Section):
    mirror: bool = True
    """Half of the pictures are mirrored."""
    probability: float = Field(0.0, ge=0, le=0.5)
    """Of each other change: a zoom, a turn, a shift across and down, brightness and contrast."""


def augmented(
    x: Tensor, source: Tensor | None, noise: Noise, config: AugmentConfig
) -> tuple[Tensor, Tensor | None, Tensor]:
    """`x` and `source` after the same random changes, and (N, `TOLD`) numbers: 0 for those not made."""
    if source is None:
        x, told = _changed(x, noise, config)
        return x, None, told
    both, told = _changed(torch.cat([x, source], dim=1), noise, config)
    return both[:, : x.shape[1]], both[:, x.shape[1] :], told


def _changed(x: Tensor, noise: Noise, config: AugmentConfig) -> tuple[Tensor, Tensor]:
    noise = noise.fork("augmentation")
    mirrored = noise.uniform("mirror", 1) < (0.5 if config.mirror else 0)
    x = torch.where(mirrored[..., None, None], x.flip(-1), x)
    if not config.probability:
        return x, F.pad(mirrored.float(), (0, len(_CHANGES)))
    draws = {name: sometimes(noise.normal(name), config.probability, noise, name) for name in _CHANGES}
    amount = {name: draws[name] * deviation for name, deviation in _CHANGES.items()}
    height, width = x.shape[-2:]
    zoom = amount["zoom"].exp2()
    # Shifts by whole pixels do not blur.
    shift = translation((amount["across"] * width).round(), (amount["down"] * height).round())
    x = warp(x, composed(scaling(zoom, zoom), rotation(amount["turn"]), shift))
    x = x * amount["contrast"].exp2().view(-1, 1, 1, 1) + amount["brightness"].view(-1, 1, 1, 1)
    return x, torch.column_stack([mirrored.float(), *draws.values()])


class ToldNetwork(nn.Module):
    """A network whose labels have `width` numbers. Those that a call leaves out at the end are 0."""

    def __init__(self, network: nn.Module, width: int) -> None:
        super().__init__()
        self.network, self.width = network, width

    def forward(self, x: Tensor, noise_level: Tensor, label: Tensor | None = None) -> Any:
        if label is None:
            label = noise_level.new_zeros(x.shape[0], self.width)
        return self.network(x, noise_level, F.pad(label, (0, self.width - label.shape[1])))
