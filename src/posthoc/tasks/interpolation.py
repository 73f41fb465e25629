"""The seeds and conditions of the pictures on the way from each seed to the next."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from posthoc.data.types import Batch
from posthoc.errors import PosthocError
from posthoc.methods.editing import slerp
from posthoc.tasks.base import Task
from posthoc.tasks.capabilities import DrawsOwnNoise
from posthoc.tasks.labels import label_vectors
from posthoc.tasks.pictures import check_held


def start_noise(task: Task, seeds: Sequence[int]) -> Tensor:
    """The unit noise that these seeds start from when the condition has none."""
    if isinstance(task, DrawsOwnNoise):
        return task.start_noise(seeds)
    return task.noise(seeds).normal("start", *task.noise_shape or ())


def interpolated(task: Task, seeds: Sequence[int], condition: Batch, between: int) -> tuple[list[int], Batch]:
    """With `between` pictures between neighbours. Noise and labels blend; the rest is the nearer seed's."""
    if task.noise_shape is None:
        raise PosthocError("this kind of model does not start from noise that can be interpolated.")
    if len(seeds) < 2:
        raise PosthocError("interpolation needs at least two seeds.")
    if not isinstance(between, int) or between < 1:
        raise PosthocError(
            f"there are to be {between} pictures between two seeds. Give a count of 1 or more."
        )
    count = (len(seeds) - 1) * (between + 1) + 1
    check_held(count, torch.float32.itemsize * (prod(task.noise_shape) + task.spec.label_width))
    places = torch.arange(count)
    before, share = places // (between + 1), places % (between + 1) / (between + 1)
    after, nearer = (before + 1).clamp(max=len(seeds) - 1), (before + (share > 0.5)).tolist()

    path = {
        key: value[nearer] if isinstance(value, torch.Tensor) else [value[place] for place in nearer]
        for key, value in condition.items()
    }
    noise = condition["start"] if "start" in condition else start_noise(task, seeds).cpu()
    path["start"] = slerp(noise[before], noise[after], share)
    labels = label_vectors(task.spec, condition, len(seeds), share.device)
    if labels is not None:
        path["label"] = torch.lerp(labels[before], labels[after], share[:, None])
    return [seeds[place] for place in nearer], path
