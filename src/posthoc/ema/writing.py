"""One average, written to a given path in the form of its inputs."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from posthoc.ema.collection import Length, SnapshotSet
from posthoc.ema.output_files import fill_outputs, is_output
from posthoc.ema.outputs import Output, suffix_like
from posthoc.ema.plans import Plan, Target
from posthoc.errors import PosthocError, suggestion
from posthoc.storage.replacing import replacing

if TYPE_CHECKING:
    import torch

__all__ = ["output_suffix", "write_average"]

Tensors = Mapping[str, "torch.Tensor"]


def output_suffix(snapshots: SnapshotSet) -> str:
    """How the name of an average ends: as the inputs' names do, so with nothing for folders."""
    return suffix_like(snapshots.snapshots[-1], "same")


def _by_stored_name(replacements: Tensors, plan: Plan) -> Tensors:
    latest, shapes = plan.targets[0].latest, plan.shapes()
    stored = {latest.aliases.get(name, name): tensor for name, tensor in replacements.items()}
    for name, tensor in stored.items():
        if name not in shapes:
            raise PosthocError(f"{latest.path} has no tensor '{name}' to replace.{suggestion(name, shapes)}")
        if tuple(tensor.shape) != shapes[name]:
            raise PosthocError(
                f"'{name}' has the shape {shapes[name]}, but its replacement has {tuple(tensor.shape)}."
            )
    return stored


def write_average(
    snapshots: SnapshotSet,
    length: Length,
    path: str | os.PathLike[str],
    *,
    at: int | None = None,
    replacements: Tensors | None = None,
    durable: bool = True,
) -> Target:
    """Write a std, a profile or a {time: coefficient} mixture to `path`, which should end in `output_suffix`.

    `replacements`, such as recomputed BatchNorm statistics, go by the names that `SnapshotSet.weights` gives.
    Only an earlier average at `path` is replaced.
    """
    inputs, ours = [item.path for item in snapshots.snapshots], partial(is_output, key=snapshots.options.key)

    def write() -> Target:
        (target,) = snapshots.targets([length], at)
        plan = snapshots.plan([target])
        given = _by_stored_name(replacements or {}, plan)
        target.replaced = tuple(given)
        with replacing(path, ours, inputs=inputs, flag="path", durable=durable) as draft:
            output = Output(draft, plan, target, "same", None)
            fill_outputs(snapshots, plan, [output], "cpu", replacements=given)
        return target

    return snapshots.despite_damage(write)
