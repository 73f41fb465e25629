"""What a loop needs from several processes. On one process each function does the trivial thing."""

import math
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from posthoc import progress
from posthoc.errors import PosthocError

__all__ = [
    "agreed_seed",
    "average_gradients",
    "barrier",
    "gather",
    "mean",
    "print0",
    "rank",
    "start",
    "stop",
    "timed",
    "world_size",
]

T = TypeVar("T")


def is_joined() -> bool:
    """Whether this process is in a group, if only of one."""
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_joined() else 0


def world_size() -> int:
    return dist.get_world_size() if is_joined() else 1


def choose_device(name: str = "auto") -> torch.device:
    """This process's device: the named kind, or the first of CUDA, MPS and CPU that is there."""
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if other := torch.accelerator.current_accelerator(check_available=True):
        available[other.type] = True
    if name == "auto":
        without_cuda = "mps" if available["mps"] and not several else "cpu"
        name = "cuda" if available["cuda"] else without_cuda
    kind, _, index = name.partition(":")
    if kind not in available or (index and not index.isdigit()):
        raise PosthocError(f"'{name}' is not a device. Use auto, cpu, mps, cuda or cuda:N.")
    if not available[kind]:
        raise PosthocError(f"device '{name}' was asked for, but this PyTorch finds no such device.")
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= torch.cuda.device_count():
        raise PosthocError(f"this process needs GPU {number}, but there are {torch.cuda.device_count()}.")
    return torch.device("cuda", number)


def start(device: str = "auto", timeout: float = 1800) -> torch.device:
    """Join the processes that torchrun started, if any, and return this one's device."""
    chosen = choose_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_joined():
        # gloo stays beside NCCL, so that ranks can agree on flags without waiting for the GPU.
        backend = "cpu:gloo,cuda:nccl" if chosen.type == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    return chosen


def stop() -> None:
    if is_joined():
        dist.destroy_process_group()


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def print0(*values: object, **options: Any) -> None:
    if rank() == 0:
        print(*values, **options)


@contextmanager
def timed(label: str) -> Iterator[None]:
    """Print on rank 0 how long the block took."""
    began = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    print0(f"{label}: {time.perf_counter() - began:.2f} s")


def gather_objects(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def gather(tensor: Tensor) -> Tensor:
    """All ranks' tensors joined along dimension 0, in rank order. Their lengths may differ, or be 0."""
    if world_size() == 1:
        return tensor
    tensor = torch.atleast_1d(tensor.detach())
    lengths = gather_objects(len(tensor))
    padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded)
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])


def total(tensor: Tensor) -> Tensor:
    """The sum over ranks."""
    if world_size() == 1:
        return tensor
    result = tensor.detach().clone()
    dist.all_reduce(result)
    return result


def mean(tensor: Tensor) -> Tensor:
    """The mean over ranks."""
    return tensor if world_size() == 1 else total(tensor) / world_size()


def agreed_seed(seed: int | None = None) -> int:
    """Rank 0's seed on every rank; a fresh random one if it gives none."""
    return gather_objects(secrets.randbits(31) if seed is None else seed)[0]


def together(work: Callable[[], T]) -> T:
    """Run `work` on every rank. If it fails on one for a reason the user can mend, it fails on all."""
    if world_size() == 1:
        return work()
    result: Any = None
    failure = None
    try:
        result = work()
    except (PosthocError, OSError) as error:
        failure = str(error)
    if failures := [message for message in gather_objects(failure) if message is not None]:
        raise PosthocError(failures[0])
    return result


def on_rank0(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone; every rank gets its result, or its error."""
    result: Any = together(lambda: work() if rank() == 0 else None)
    return gather_objects(result)[0]


def share_of(count: int) -> range:
    """This rank's part of `count` items. The parts in rank order are the items in order."""
    return range(count * rank() // world_size(), count * (rank() + 1) // world_size())


def spread(items: Sequence[T], work: Callable[[Sequence[T]], Tensor], batch: int, label: str) -> Tensor:
    """One row of `work` for each item, in order, on every rank. Each rank does an equal part.

    All ranks call `work` equally often, as sharded networks need: one that has run out repeats an item.
    """
    share = share_of(len(items))
    mine = items[share.start : share.stop]
    largest_share = math.ceil(len(items) / world_size())

    def own_rows() -> Tensor:
        rows = []
        with progress.bar(label, len(items)) as bar:
            for start in range(0, largest_share, batch):
                part = mine[start : start + batch]
                rows.append(work(part or items[:1])[: len(part)])
                bar.advance(len(part) * world_size())
        return torch.cat(rows)

    return gather(together(own_rows))


def average_gradients(parameters: Iterable[Tensor], gain: float = 1.0, bucket_bytes: int = 2**25) -> None:
    """Replace each gradient by `gain` times its mean over ranks.

    A gradient that only some ranks have counts as zero on the others; one that none has stays None.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    used = gather_objects([parameter.grad is not None for parameter in trained])
    buckets: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for parameter, *used_by in zip(trained, *used, strict=True):
        if not any(used_by):
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        bucket = buckets.setdefault((parameter.grad.dtype, parameter.grad.device), [])
        bucket.append(parameter.grad)
        if sum(gradient.nbytes for gradient in bucket) >= bucket_bytes:
            _average_bucket(bucket, gain)
            bucket.clear()
    for bucket in filter(None, buckets.values()):
        _average_bucket(bucket, gain)


def _average_bucket(gradients: list[Tensor], gain: float) -> None:
    if world_size() == 1:
        torch._foreach_mul_(gradients, gain)
        return
    flat = torch.cat([gradient.flatten() for gradient in gradients]).mul_(gain / world_size())
    dist.all_reduce(flat)
    for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view(gradient.shape))
