"""How networks are laid out over devices: DDP or FSDP2, compilation, activation checkpointing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from posthoc import distributed
from posthoc.devices import DTYPES, is_sharded, local_part
from posthoc.training.config import TrainConfig
from posthoc.training.phase import Trainable, trained_networks


@torch.no_grad()
def total_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The 2-norm of all of them together, the same on every rank."""

    def norm(parts: list[Tensor]) -> Tensor:
        if not parts:
            return torch.zeros((), device=device)
        return torch.stack(torch._foreach_norm(parts)).float().norm()

    unsharded = norm([tensor for tensor in tensors if not is_sharded(tensor)])
    shards = [local_part(tensor) for tensor in tensors if is_sharded(tensor)]
    if not shards:
        return unsharded
    return (distributed.total(norm(shards).square()) + unsharded.square()).sqrt()


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The units of sharding and recomputation: outermost container members that have layers inside."""
    holds_blocks = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if holds_blocks and not is_container and any(list(layer.parameters()) for layer in child.children()):
            yield child
        else:
            yield from blocks(child)


class _LossRunner(nn.Module):
    """Lets DDP see a whole loss as one forward pass, however often it calls the networks."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Layout:
    """Places a task's networks. Build optimizers and averages after it: sharding replaces the parameters."""

    def __init__(self, task: Trainable, config: TrainConfig, device: torch.device) -> None:
        self.device = device
        self.trained = trained_networks(task.phases(), task.networks)
        joined = distributed.is_joined()
        self.sharded = joined and config.parallel == "fsdp"
        self._replicated = joined and not self.sharded
        self._runners: dict[tuple[str, ...], DistributedDataParallel] = {}
        self._compiled = 0
        for name, network in self.trained.items():
            if name not in task.eager:
                self._transform(network, config)
        for network in task.networks.values():
            network.to(device)
        if self._replicated:
            for names in dict.fromkeys(phase.networks for phase in task.phases()):
                if networks := [self.trained[name] for name in names if name in self.trained]:
                    self._runners[names] = DistributedDataParallel(
                        _LossRunner(networks), find_unused_parameters=True
                    )

    def _transform(self, network: nn.Module, config: TrainConfig) -> None:
        # All three act in place, so parameter names stay as they are.
        units = list(blocks(network))
        if config.activation_checkpointing:
            for unit in units or [network]:
                unit.forward = partial(checkpoint, unit.forward, use_reentrant=False)
        if config.compile:
            # FSDP2's hooks must stay outside the compiled code. Blocks of one class differ in their
            # sizes, which the compiler would take for a reason to make slower kernels for any size.
            for unit in units if self.sharded else [network]:
                unit.forward = torch.compile(unit.forward, dynamic=False if self.sharded else None)
                self._compiled += 1
        if self.sharded:
            self._shard(network, units, DTYPES[config.gather_precision])

    def _shard(self, network: nn.Module, units: list[nn.Module], gathered: torch.dtype) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.device.type, (distributed.world_size(),))
        # FSDP2 cannot split a scalar. These stay whole, and `finish_backward` averages their gradients.
        scalars = {parameter for parameter in network.parameters() if parameter.ndim == 0}
        mixed = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, output_dtype=torch.float32)
        for unit in (*units, network):
            # What lies outside the blocks, such as noise levels and output scales, needs all its digits.
            policy = MixedPrecisionPolicy() if unit is network or gathered == torch.float32 else mixed
            sharded = fully_shard(
                unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=scalars
            )
            if hasattr(sharded, "set_reduce_scatter_unused_params"):
                sharded.set_reduce_scatter_unused_params(True, recurse=False)

    def backward(self, networks: tuple[str, ...], compute: Callable[[], Tensor], last: bool) -> None:
        """Accumulate the gradients of `compute()`. DDP exchanges them on the `last` micro-batch only."""
        with self._room_to_compile():
            if not self._replicated:
                compute().backward()
                return
            runner = self._runners[networks]
            with nullcontext() if last else runner.no_sync():
                runner(compute).backward()

    def _room_to_compile(self) -> AbstractContextManager[object]:
        """The compiler's limits count by function, and all blocks of a class share one."""
        if not self._compiled:
            return nullcontext()
        settings = torch._dynamo.config
        limit = settings.recompile_limit * self._compiled
        return settings.patch(
            recompile_limit=limit,
            accumulated_recompile_limit=max(limit, settings.accumulated_recompile_limit),
        )

    def finish_backward(self, parameters: Sequence[Tensor]) -> None:
        if self.sharded:
            distributed.average_gradients(p for p in parameters if not is_sharded(p))

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are the stored ones. DDP does so itself."""
        if self.sharded:
            for network in self.trained.values():
                for buffer in network.buffers():
                    torch.distributed.broadcast(buffer, src=0)

    def shards(self) -> Mapping[tuple[str, str], Tensor]:
        """The sharded parameters, by network and name."""
        return {
            (name, key): parameter
            for name, network in self.trained.items()
            for key, parameter in network.named_parameters(remove_duplicate=False)
            if is_sharded(parameter)
        }
