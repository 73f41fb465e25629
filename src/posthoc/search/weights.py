"""A candidate's weights."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from posthoc.ema.collection import SnapshotSet
from posthoc.errors import PosthocWarning
from posthoc.search.space import Candidate, Space, choose_groups, in_group, snap_times


@contextmanager
def quietly() -> Iterator[None]:
    """A search tries lengths that the snapshots represent poorly. It reports that once, for the winner."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PosthocWarning)
        yield


def weights_of(snapshots: SnapshotSet, candidate: Candidate) -> dict[str, Tensor]:
    stds = [candidate.std, *(std for _, std in candidate.groups)]
    with quietly():
        weights, *others = snapshots.many([(std, candidate.at) for std in stds])
    for (group, _), other in zip(candidate.groups, others, strict=True):
        weights = weights | {name: tensor for name, tensor in other.items() if in_group(name, group)}
    return weights


def predicted_error(snapshots: SnapshotSet, candidate: Candidate) -> float | None:
    with quietly():
        return None if candidate.std is None else snapshots.predicted_error(candidate.std, candidate.at)


def space_of(
    snapshots: SnapshotSet, stds: Sequence[float], times: Sequence[float], groups: bool | Sequence[str]
) -> Space:
    """The lengths and stopping points to try. The last time is among them, since the baselines are there."""
    space = Space(
        stds=tuple(sorted(set(stds))),
        times=snap_times([*times, 1], snapshots.times),
        tracked=tuple(snapshots.stds),
        plain_times=tuple(snapshots.plain_times),
    )
    if not groups:
        return space
    return replace(space, groups=choose_groups(weights_of(snapshots, space.usual(space.stds[0])), groups))
