"""Giving a fit's pictures about as much of each frequency as real pictures have.

Strong guidance draws clearer things, and with them grain and fringes of colour. A factor on each band of the
last row takes those out, and costs no call.
"""

import torch
from torch import Tensor

from posthoc.methods.fitting.fit import short
from posthoc.methods.fitting.stored import Fitted
from posthoc.methods.fitting.teacher import Teacher

_LOWEST_FREQUENCY = 0.1
"""Below it, a few dozen pictures do not tell a band's power."""
_LEAST_GAIN, _MOST_GAIN = 0.35, 1.25
_AT_ONCE = 16


def band_powers(teacher: Teacher, pictures: Tensor) -> Tensor:
    """The mean square of the coefficients in each cell. The pictures are from -1 to 1."""
    device = teacher.noise.device
    sums = [teacher.spectrum.of(part.to(device)).square().sum(0) for part in pictures.split(_AT_ONCE)]
    squares = torch.stack(sums).sum(0).flatten() / len(pictures)
    return torch.stack([squares[members].mean() for members in teacher.members]).cpu()


def gains_toward(teacher: Teacher, final: Tensor, real_powers: Tensor) -> Tensor:
    """The factor on each cell that gives `final` the real pictures' power."""
    powers = band_powers(teacher, final.clamp(-1, 1))
    gains = (real_powers / powers).sqrt().nan_to_num(1).clamp(_LEAST_GAIN, _MOST_GAIN)
    is_coarse = torch.tensor([0, *teacher.edges]) < _LOWEST_FREQUENCY
    return gains.view(-1, len(is_coarse)).masked_fill(is_coarse, 1).flatten()


def toned(fitted: Fitted, gains: Tensor) -> Fitted:
    """The last row's constant is in the coarsest band, whose gain is 1."""
    last = fitted.rows[-1]
    last = last.replace(weights=short(torch.tensor(last.weights) * gains))
    return fitted.model_copy(update={"rows": (*fitted.rows[:-1], last)})
