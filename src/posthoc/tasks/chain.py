"""What it takes for one model's samples to be the next one's sources."""

from collections.abc import Sequence
from typing import Any

from posthoc.data.types import Batch
from posthoc.errors import PosthocError
from posthoc.seeding import derive_seed
from posthoc.tasks.base import Task
from posthoc.tasks.capabilities import FollowsClips
from posthoc.tasks.pictures import picture_shape


def _described(shape: Sequence[int], task: Task) -> str:
    channels, height, width = shape
    return f"{channels}-channel {'clips' if task.spec.frames else 'images'} of {height}x{width}"


def check_link(first: Task, settings: Any, second: Task) -> None:
    """Refuse a `second` stage that cannot take what the `first` makes with these settings."""
    if second.source_shape is None:
        raise PosthocError(
            "the second model takes no picture as its condition, so it cannot follow another. "
            "One that was trained with data.source can, such as super-resolution."
        )
    spec = first.spec
    made = _described(picture_shape(first, settings) or (spec.channels, spec.height, spec.width), first)
    taken = _described(second.source_shape, second)
    if made != taken:
        raise PosthocError(f"the first model makes {made}, and the second takes {taken}.")
    if second.spec.frames and not isinstance(second, FollowsClips):
        raise PosthocError("the second model cannot follow another's clips.")
    if second.spec.classes and not (spec.classes and set(spec.classes) <= set(second.spec.classes)):
        raise PosthocError(
            "the second model needs a class for each picture, and the first has none, or others. "
            "Train it on the same classes, or with data.labels=false."
        )
    if second.spec.label_dim not in (0, spec.label_dim):
        raise PosthocError(
            f"the second model needs labels of {second.spec.label_dim} numbers, unlike the first."
        )


def handed_on(first: Task, second: Task, seeds: Sequence[int], condition: Batch) -> tuple[list[int], Batch]:
    """The second stage's seeds and labels. With the same seeds, its noise would resemble its source."""
    later = [derive_seed(seed, "then") for seed in seeds]
    if not second.spec.label_width or "label" not in condition:
        return later, {}
    label = condition["label"]
    if not second.spec.classes:
        return later, {"label": label}
    numbers = [second.spec.classes.index(name) for name in first.spec.classes]
    if not label.is_floating_point():
        return later, {"label": label.new_tensor(numbers)[label]}
    blend = label.new_zeros(len(label), len(second.spec.classes))
    blend[:, numbers] = label
    return later, {"label": blend}
