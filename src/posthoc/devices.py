"""What differs between devices: copies, precision and sharded tensors."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def queues_copies(device: torch.device) -> bool:
    """Whether copies between `device` and pinned memory can safely run while the host goes on."""
    # MPS may read a source after it has been freed (pytorch issue 189690), and has no pinned memory.
    return device.type not in ("cpu", "mps", "meta")


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`tensor` on `device`. A copy from the CPU is queued behind the device's work, so the host goes on."""
    device = torch.device(device)
    if not (tensor.is_cpu and queues_copies(device)):
        return tensor.to(device)
    # Pinning refuses the overlapping memory of an expanded tensor.
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def batch_to_device(batch: Mapping[str, Any], device: torch.device | str) -> dict[str, Any]:
    """`to_device` for each tensor of a batch. Captions and other values stay as they are."""
    return {
        key: to_device(value, device) if isinstance(value, Tensor) else value for key, value in batch.items()
    }


def quickest_precision(device: torch.device) -> Precision:
    """16 bits where the device has instructions for them. Elsewhere they are slower than float32."""
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    if device.type != "cpu":
        return "fp32"
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return "bf16" if capabilities.get("amx_bf16") or capabilities.get("avx512_bf16") else "fp32"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Compute in `precision`. "fp32" also switches off an autocast around it."""
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


@contextmanager
def kernels(
    *, tf32: bool | None = None, cudnn_benchmark: bool | None = None, deterministic: bool = False
) -> Iterator[None]:
    """Choose CUDA's kernels for the block. What is not given stays as it is."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        if tf32 is not None:
            # Reading `allow_tf32` raises unless it agrees with `fp32_precision`, and some libraries read it.
            # So both are set, and it is never read here.
            matmul, cudnn = backends.cuda.matmul, backends.cudnn
            for owner, operations in ((matmul, [matmul]), (cudnn, [cudnn.conv, cudnn.rnn])):
                for operation in operations:
                    stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
                stack.callback(setattr, owner, "allow_tf32", operations[0].fp32_precision == "tf32")
                owner.allow_tf32 = tf32
                for operation in operations:
                    operation.fp32_precision = "tf32" if tf32 else "ieee"
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
        if deterministic or cudnn_benchmark is not None:
            stack.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
            # The fastest algorithm may be another one in the next process.
            backends.cudnn.benchmark = not deterministic and cudnn_benchmark
        yield


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def is_sharded(tensor: Tensor) -> bool:
    # Where no one has imported DTensor there is none, and importing it takes half a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """This rank's share, in the same memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def sharded_like(tensor: Tensor, model: Any) -> Tensor:
    """A tensor that every rank has whole, split as `model` is, if that is sharded. Nothing is exchanged."""
    if not is_sharded(model):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)


def whole(tensor: Any) -> Tensor:
    """Gathered from all ranks, if it is sharded. Every rank must then call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
