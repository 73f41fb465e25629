"""The arithmetic on one block, on an accelerator."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from posthoc import devices
from posthoc.ema.summing import floats
from posthoc.ema.summing.blocks import Block, Group, Scratch
from posthoc.ema.summing.sums import Groups, Sums

_CUDA_THREADS = 4  # At least so many, so that some read and write while the others' blocks are away.


def _tensor(bits: np.ndarray, dtype: str) -> Tensor:
    return torch.from_numpy(bits.view(f"i{bits.itemsize}")).view(getattr(torch, dtype))


class _Pinned(Scratch):
    def allocate(self, size: int) -> np.ndarray:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


class DeviceSums:
    """Only stored bits go to the device, and only outputs' bits come back.

    On CUDA each thread has pinned memory and a stream, so its copies overlap the others' work.
    """

    def __init__(self, device: torch.device, coefficients: np.ndarray) -> None:
        self._device, self._coefficients = device, coefficients
        self._scratch = _Pinned() if device.type == "cuda" else Scratch()
        self._columns: dict[tuple[Group, str], Tensor] = {}
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream(device))

    def stored(self, group: Group, width: int) -> np.ndarray:
        return self._scratch.matrix("stored", len(group.members), width, floats.bits_type(group.dtype))

    def _coefficients_of(self, group: Group, dtype: str) -> Tensor:
        if (group, dtype) not in self._columns:
            columns = np.ascontiguousarray(self._coefficients[:, group.members], dtype)
            self._columns[group, dtype] = torch.from_numpy(columns).to(self._device)
        return self._columns[group, dtype]

    def outputs(self, block: Block, groups: Groups) -> np.ndarray | None:
        bits = self._scratch.matrix(
            "outputs", len(self._coefficients), block.width, floats.bits_type(block.dtype)
        )
        dtype, origin = getattr(torch, block.sum_dtype), None
        total = torch.zeros(bits.shape, dtype=dtype, device=self._device)
        for number, (group, stored) in enumerate(groups):
            # The copy waits for this thread's stream alone; the next group then overwrites `stored`.
            values = _tensor(stored, group.dtype).to(self._device, copy=True).to(dtype)
            if number == 0 and group.dtype == block.sum_dtype:
                origin = values[-1].nan_to_num(0, 0, 0)  # as in `CpuSums.totals`
            if origin is not None:
                values -= origin
            total.addmm_(self._coefficients_of(group, block.sum_dtype), values)
        if origin is not None:
            total += origin
        result = total.to(getattr(torch, block.dtype))
        _tensor(bits, block.dtype).copy_(result)
        return bits if result.isfinite().all() else None


@contextmanager
def device_threads(device: torch.device) -> Iterator[tuple[int, Callable[[np.ndarray], Sums]]]:
    """How many threads to start, and what makes each one's `Sums` within it."""
    # Two threads crash Metal.
    threads = max(torch.get_num_threads(), _CUDA_THREADS) if device.type == "cuda" else 1
    with devices.kernels(tf32=False):
        yield threads, functools.partial(DeviceSums, device)
