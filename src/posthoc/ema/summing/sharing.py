"""One pass over the snapshots, divided among the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.ema.plans import Plan
from posthoc.ema.summing.blocks import Tally
from posthoc.ema.summing.execution import InMemory, execute_share
from posthoc.errors import PosthocError

_BUCKET_BYTES = 2**25


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for part in (part for tensor in tensors for part in tensor.split(_BUCKET_BYTES)):
        bucket.append(part)
        size += len(part)
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if size:
        yield bucket


def execute_together(plan: Plan, memory: InMemory, device: str) -> Tally:
    """Fill `memory` on every rank, or fail on every rank. Returns what this rank has read."""
    everything = [torch.from_numpy(data) for state in memory.data for data in state.values()]
    for data in everything:
        data.zero_()
    outcome: Tally | PosthocError
    try:
        share = slice(distributed.rank(), None, distributed.world_size())
        outcome = execute_share(plan, memory, share, device)
    except PosthocError as error:
        outcome = error
    outcomes = distributed.gather_objects(outcome)
    for other in outcomes:
        if isinstance(other, PosthocError):
            raise other
    tallies = [other for other in outcomes if isinstance(other, Tally)]
    Tally.joined(tallies).check(plan.sources)
    # Each byte was written by one rank and is 0 on the others, so adding bytes rounds nothing.
    for bucket in _buckets(everything):
        joined = distributed.total(torch.cat(bucket).to(distributed.choose_device(device)))
        for part, whole in zip(bucket, joined.split([len(part) for part in bucket]), strict=True):
            part.copy_(whole)
    return replace(tallies[distributed.rank()], not_finite=Tally.joined(tallies).not_finite)
