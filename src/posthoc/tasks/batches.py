"""How many samples are drawn at once: what suits their size and the device, or fewer if need be."""

from collections.abc import Callable, Iterator
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch

from posthoc import progress
from posthoc.data.types import DataSpec
from posthoc.devices import is_sharded
from posthoc.errors import PosthocError
from posthoc.tasks.base import Task

T = TypeVar("T")
_PIXELS_ON_A_CPU, _PIXELS_ON_A_GPU = 2**16, 2**21
_LARGEST = 256
_largest_that_fits: WeakKeyDictionary[Task, int] = WeakKeyDictionary()


def usual_batch(spec: DataSpec, device: torch.device) -> int:
    """Small samples need large batches to keep a device busy, and large ones must fit its memory."""
    at_once = _PIXELS_ON_A_CPU if device.type == "cpu" else _PIXELS_ON_A_GPU
    pixels = spec.height * spec.width * (spec.frames or 1)
    return min(max(at_once // pixels, 1), _LARGEST)


def in_batches(task: Task, count: int, batch: int, draw: Callable[[slice], T]) -> Iterator[T]:
    """`draw` for one slice of `count` samples after another. Running out of memory halves the batch."""
    start = 0
    while start < count:
        size = min(batch, _largest_that_fits.get(task, batch), count - start)
        try:
            drawn = draw(slice(start, start + size))
        except torch.OutOfMemoryError as error:
            if size == 1:
                raise PosthocError(
                    f"one sample does not fit the memory of {task.device}. "
                    "Try --set precision=bf16, a smaller picture or another --device."
                ) from error
            # Ranks that share a network must call it equally often.
            if any(map(is_sharded, task.main.parameters())):
                raise
            _largest_that_fits[task] = size // 2
            progress.message(f"{size} samples at once did not fit in memory. Going on with {size // 2}.")
            continue
        yield drawn
        start += size
