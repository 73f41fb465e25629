"""Which tensors of a model are averaged, under what names, whatever wraps or shards it."""

import copy
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from posthoc.devices import is_sharded, local_part, sharded_like, whole
from posthoc.errors import PosthocError

BUFFER_POLICIES = ("auto", "copy", "average")
_STATISTICS = ("running_mean", "running_var")
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclass
class Slot:
    """A place in the model. Moving a model replaces its buffers, so the tensor is looked up on each use."""

    name: str
    registry: dict[str, Any]  # its module's parameters or buffers
    key: str
    shard: Any  # FSDP2 swaps gathered parameters in for the forward pass, so its shard is held here.

    @property
    def tensor(self) -> Tensor:
        return self.registry[self.key] if self.shard is None else local_part(self.shard.detach())

    def as_whole(self, part: Tensor) -> Tensor:
        """`part`, shaped like this rank's share, as a DTensor if the model's tensor is one."""
        shard = self.shard
        if shard is None:
            return part
        return type(shard.data).from_local(
            part.to(shard.device),
            shard.device_mesh,
            shard.placements,
            shape=shard.shape,
            stride=shard.stride(),
        )

    def gathered(self, part: Tensor) -> Tensor:
        return whole(self.as_whole(part))

    def share_of(self, saved: Tensor) -> Tensor:
        """This rank's share of a saved tensor, which may be sharded or whole."""
        shape = (self.tensor if self.shard is None else self.shard).shape
        if saved.shape != shape:
            raise PosthocError(
                f"'{self.name}' has the shape {tuple(saved.shape)} in the saved state, "
                f"but {tuple(shape)} in the model."
            )
        if not is_sharded(saved):
            return local_part(sharded_like(saved.detach(), self.shard))
        if self.shard is None or _position(saved) != _position(self.shard):
            raise PosthocError(
                f"the saved state holds only another rank's part of '{self.name}'. Store the state with "
                "torch.distributed.checkpoint, or have each rank store and load its own."
            )
        return local_part(saved.detach())


def _position(shard: Any) -> tuple[list[int], list[int]]:
    """How many parts there are, and which of them this one is."""
    return list(shard.device_mesh.shape), list(shard.device_mesh.get_coordinate())


def check_whole(name: str, tensor: Tensor) -> None:
    """These libraries leave an empty or a flattened part in a parameter's place."""
    if hasattr(tensor, "ds_id"):
        library, advice = "DeepSpeed's ZeRO stage 3", "stage 2"
    elif getattr(tensor, "_fsdp_flattened", False) or getattr(tensor, "_is_flat_param", False):
        library, advice = "FSDP1", "FSDP2 (fully_shard)"
    else:
        return
    raise PosthocError(
        f"'{name}' is split by {library}, which the Averager cannot follow. Use {advice}, or save whole "
        "checkpoints and average them with posthoc reconstruct."
    )


def reshard(model: nn.Module) -> None:
    """Drop FSDP2's gathered copies, which would hide the shards or outlive a change to them."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None:
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def _walk(module: nn.Module, prefix: str, trained: bool) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each module, its name without wrappers, and whether the nearest parameters around it are trained."""
    if flags := [parameter.requires_grad for parameter in module.parameters()]:
        trained = any(flags)
    yield prefix, module, trained
    parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, prefix if parallel or name in _WRAPPED else f"{prefix}{name}.", trained)


class Tracked:
    """A model's trainable parameters, and the persistent buffers of its parts that are not frozen."""

    def __init__(self, model: nn.Module, buffers: str) -> None:
        self.averaged: list[Slot] = []
        self.copied: list[Slot] = []
        self.buffers: set[str] = set()
        self.aliases: dict[str, str] = {}
        self._names: dict[int, str] = {}
        reshard(model)
        for prefix, module, trained in _walk(model, "", True):
            for key, parameter in module._parameters.items():
                if parameter is not None and parameter.requires_grad:
                    self._add(self.averaged, prefix + key, module._parameters, key)
            for key, buffer in module._buffers.items():
                if buffer is not None and trained and key not in module._non_persistent_buffers_set:
                    # Averaged weights give other activations than the last ones, which a copy would describe.
                    wanted = buffers == "average" or (buffers == "auto" and key in _STATISTICS)
                    averaged = wanted and buffer.is_floating_point()
                    self._add(self.averaged if averaged else self.copied, prefix + key, module._buffers, key)
                    self.buffers.add(prefix + key)
        if all(slot.name in self.buffers for slot in self.averaged):
            raise PosthocError("the model has no trainable parameters, so there is nothing to average.")

    def copying_buffers(self) -> "Tracked":
        other = copy.copy(self)
        other.averaged = [slot for slot in self.averaged if slot.name not in self.buffers]
        other.copied = [slot for slot in (*self.averaged, *self.copied) if slot.name in self.buffers]
        return other

    def shares_of(self, saved: Mapping[str, Tensor]) -> list[Tensor]:
        """This rank's share of each saved tensor, in the order of `averaged`."""
        slots = {slot.name: slot for slot in self.averaged}
        if different := sorted(slots.keys() ^ saved.keys()):
            side = "model" if different[0] in slots else "saved state"
            raise PosthocError(
                f"the saved state does not fit the model: only the {side} has '{different[0]}'."
            )
        return [slot.share_of(saved[name]) for name, slot in slots.items()]

    def _add(self, slots: list[Slot], name: str, registry: dict[str, Any], key: str) -> None:
        tensor = registry[key]
        check_whole(name, tensor)
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise PosthocError(f"'{name}' has no values yet. Initialise the model, then make the Averager.")
        first = self._names.setdefault(id(tensor), name)
        if first != name:
            self.aliases[name] = first
        else:
            slots.append(Slot(name, registry, key, tensor if is_sharded(tensor) else None))
