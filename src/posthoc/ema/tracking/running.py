"""The arithmetic of running averages."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_TINY_BLEND = 2**-14
_BATCH_BYTES = 2**26  # bounds the temporary copies of a 16-bit or offloaded model


class RunningAverage:
    """One average of a list of tensors, in float32 or better.

    Late in a long run an update moves the average by less than float32 can resolve. The newest weights
    then collect in `recent`, a second average that holds `share` of the whole and is merged now and
    then. Both blend factors are near the square root of the true one, and an update is still one pass.
    """

    def __init__(self, weights: Sequence[Tensor], device: torch.device | None) -> None:
        self.tensors = [
            weight.detach().to(
                device or weight.device, torch.promote_types(weight.dtype, torch.float32), copy=True
            )
            for weight in weights
        ]
        self.recent: list[Tensor] = []
        self.share = 0.0

    def destination(self, blend: float) -> tuple[list[Tensor], float]:
        """The tensors to move toward the weights, and how far, for the average to move by `blend`."""
        if blend >= _TINY_BLEND or self.share >= math.sqrt(blend):
            self.merge()
        if blend >= _TINY_BLEND:
            return self.tensors, blend
        self.recent = self.recent or [torch.zeros_like(tensor) for tensor in self.tensors]
        self.share += blend * (1 - self.share)
        return self.recent, blend / self.share

    def merge(self) -> None:
        if self.share:
            torch._foreach_lerp_(self.tensors, self.recent, self.share)
            torch._foreach_zero_(self.recent)
            self.share = 0.0

    def value(self, index: int, weight: Tensor, blend: float) -> Tensor:
        """One tensor's average as it would be after an update by `blend`. May be the stored tensor."""
        average = self.tensors[index]
        if self.share:
            average = average.lerp(self.recent[index], self.share)
        return average.lerp(weight.to(average), blend) if blend else average

    def restore(self, tensors: Sequence[Tensor], recent: Sequence[Tensor], share: float) -> None:
        for own, saved in zip(self.tensors, tensors, strict=True):
            own.copy_(saved)
        self.recent = [
            saved.to(own, copy=True) for own, saved in zip(self.tensors, recent, strict=bool(recent))
        ]
        self.share = share

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Go to the device that the model has moved to."""
        self.merge()
        self.recent = []
        self.tensors = [
            tensor.to(weight.device) for tensor, weight in zip(self.tensors, weights, strict=True)
        ]


class HostCopy:
    """Carries weights to averages on the CPU. The device goes on while they travel and are blended in."""

    def __init__(self, averages: Sequence[RunningAverage]) -> None:
        self._averages = averages
        self._weights = [torch.empty_like(tensor, pin_memory=True) for tensor in averages[0].tensors]
        self._blends: Sequence[float] = ()

    def send(self, blends: Sequence[float], weights: Sequence[Tensor]) -> None:
        for copy, weight in zip(self._weights, weights, strict=True):
            copy.copy_(weight, non_blocking=True)
        backend = torch.get_device_module(weights[0].device)
        self._arrived = backend.Event()
        self._arrived.record(backend.current_stream(weights[0].device))
        self._blends = blends

    def receive(self) -> None:
        """Finish the last update. It waits for the copy alone, not for the work queued after it."""
        if self._blends:
            self._arrived.synchronize()
            blend_in(self._averages, self._blends, self._weights)
            self._blends = ()
            del self._arrived


def blend_in(averages: Sequence[RunningAverage], blends: Sequence[float], weights: Sequence[Tensor]) -> None:
    """Move each average toward the weights, with a few fused kernels and no wait for the device."""
    moves = [average.destination(blend) for average, blend in zip(averages, blends, strict=True)]
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    factors: list[float] = []
    converted = 0
    for index, weight in enumerate(weights):
        first = moves[0][0][index]
        if weight.dtype is not first.dtype or weight.device != first.device:
            weight = weight.to(first.device).to(first.dtype)
            converted += weight.nbytes
        # All averages of one tensor are neighbours in the list, so it is still cached for the second.
        for tensors, factor in moves:
            targets.append(tensors[index])
            sources.append(weight)
            factors.append(factor)
        if converted >= _BATCH_BYTES or index == len(weights) - 1:
            torch._foreach_lerp_(targets, sources, factors)
            targets, sources, factors, converted = [], [], [], 0
