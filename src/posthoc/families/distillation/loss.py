"""Distillation by regression (Luhman and Luhman 2021), through all the calls of a few-step student."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WINDOW = 3
"""The edge of the patches whose contrast is compared."""
_SMOOTHING = 1e-6
"""Keeps the root's gradient finite at 0."""
_FAINTEST = 0.03
"""Contrast below this, about 4 of 255 grey levels, hardly counts."""
_NEAR_THE_END = 0.97


def student_sigmas(calls: int, sigma_max: float, middle: float) -> list[float]:
    """The noise level of each call. After the first they are even in the angle atan(sigma / middle)."""
    first = math.atan(sigma_max / middle)
    return [sigma_max, *(middle * math.tan(first * (1 - call / calls)) for call in range(1, calls))]


def clipped(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both as pixels show them. An x past black or white keeps its gradient if the target is far from there.

    A student may thus overshoot, which is the only way for it to draw exact black, with no grain.
    """
    target = target.clamp(-1, 1)
    same_end = (x.abs() > 1) & (x * target > _NEAR_THE_END)
    return torch.where(same_end, x.detach().sign(), x), target


def distance(x: Tensor, target: Tensor) -> Tensor:
    """Each sample's mean absolute error. Squared, the edges' errors would drown out faint grain."""
    return (x - target).abs().flatten(1).mean(1)


def log_contrast(x: Tensor) -> Tensor:
    """The local strength of horizontal and of vertical detail, whatever its sign and exact place.

    As to the eye, a change counts for more where the picture is flat.
    """
    differences = torch.cat([x - x.roll(1, dim) for dim in (2, 3)], dim=1)
    energy = F.avg_pool2d(differences.square(), _WINDOW, stride=1, padding=_WINDOW // 2)
    return ((energy + _SMOOTHING).sqrt() + _FAINTEST).log()


def student_loss(x: Tensor, target: Tensor, contrast: float, is_pixels: bool) -> tuple[Tensor, Tensor]:
    """For each sample, the loss to train on, and the distance from the teacher's picture alone."""
    if is_pixels:
        x, target = clipped(x, target)
    error = distance(x, target)
    return error + contrast * distance(log_contrast(x), log_contrast(target)), error


def weight_size(network: nn.Module) -> float:
    """The root mean square of its weights, which the learning rate follows."""
    weights = [weight.detach() for weight in network.parameters()]
    squares = sum(float(weight.float().square().sum()) for weight in weights)
    return math.sqrt(squares / sum(weight.numel() for weight in weights))
