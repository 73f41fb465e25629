"""Measurements that cost no synchronisation until they are read."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from posthoc import distributed
from posthoc.devices import to_device, widest_float

_MOST_PENDING = 256


class Meter:
    """Weighted means of the finite values added. They wait on the device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._dtype = device, widest_float(device)
        self._pending: dict[str, list[tuple[Tensor, float]]] = defaultdict(list)
        self._sums: dict[str, Tensor] = {}

    def add(self, name: str, value: Tensor, weight: float = 1.0) -> None:
        self._pending[name].append((value.detach(), weight))
        if len(self._pending[name]) >= _MOST_PENDING:
            self._fold(name)

    def _fold(self, name: str) -> None:
        tensors, numbers = zip(*self._pending.pop(name), strict=True)
        values = torch.stack(tensors).to(self._dtype)
        weights = to_device(torch.tensor(numbers, dtype=self._dtype), self._device) * values.isfinite()
        sums = torch.stack([(values.nan_to_num(0, 0, 0) * weights).sum(), weights.sum()])
        self._sums[name] = sums + self._sums.get(name, 0)

    def state_dict(self) -> dict[str, list[float]]:
        """Each name's weighted sum and total weight, as their means over ranks, in one exchange."""
        for name in list(self._pending):
            self._fold(name)
        names = sorted(self._sums)
        if not names:
            return {}
        means = distributed.mean(torch.stack([self._sums[name] for name in names]))
        return dict(zip(names, means.tolist(), strict=True))

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        self._sums = {
            name: torch.tensor(sums, dtype=self._dtype, device=self._device) for name, sums in state.items()
        }

    def take(self) -> dict[str, float]:
        """The means over all ranks; then start again."""
        sums, self._sums = self.state_dict(), {}
        means = {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}
        # Rounded, since the last digits of a sum depend on where checkpoints split it.
        return {name: float(np.float32(mean)) for name, mean in means.items()}


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return float("nan")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


class Stopwatch:
    """Where the wall-clock time of the last steps went."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._restart()

    def _restart(self) -> None:
        self._began = time.perf_counter()
        self._waiting = self._stepping = 0.0
        self._steps = 0

    def add_step(self, waiting: float, stepping: float) -> None:
        self._waiting += waiting
        self._stepping += stepping
        self._steps += 1

    def take(self, batch: int) -> dict[str, float]:
        """Seconds a step, throughput and memory, each from the worst rank; then start again."""
        own = [self._waiting, self._stepping, time.perf_counter() - self._began, peak_memory_mb(self._device)]
        waiting, stepping, elapsed, memory = distributed.gather(torch.tensor([own])).amax(0).tolist()
        steps = self._steps
        self._restart()
        return {
            "data_time": waiting / steps,
            "step_time": stepping / steps,
            "samples_per_second": steps * batch / elapsed,
            "memory_mb": memory,
        }
