"""An average that is summed a tensor at a time, as each is asked for, and is never whole in memory."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from posthoc.ema.plans import Plan
from posthoc.ema.summing.blocks import Tally
from posthoc.ema.summing.execution import InMemory, execute_share
from posthoc.weights.coupled import SpectralNorm

if TYPE_CHECKING:
    from torch import Tensor


class LazyAverage(Mapping[str, "Tensor"]):
    """The tensors of a plan's one target, in `dtypes`. `check` is told of each read, and may refuse it."""

    def __init__(self, plan: Plan, dtypes: dict[str, str], check: Callable[[Plan, Tally], None]) -> None:
        self._plan, self._check, self._lock = plan, check, threading.Lock()
        self._stored = {name: name for name in dtypes} | plan.targets[0].latest.aliases
        shapes = plan.shapes()
        self.shapes = {name: shapes[stored] for name, stored in self._stored.items()}
        self.dtypes = {name: dtypes[stored] for name, stored in self._stored.items()}
        self._groups = {name: group for group in (*plan.pairs, *plan.spectral_norms) for name in group}
        self._waiting: dict[str, Tensor] = {}  # made together with one that was asked for
        self._unread = set(dtypes)
        self._tally = Tally([0] * len(plan.sources))

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> "Tensor":
        with self._lock:
            stored = self._stored[name]
            if stored not in self._waiting:
                self._waiting |= self._make(stored)
            return self._waiting.pop(stored)

    def _make(self, name: str) -> dict[str, "Tensor"]:
        plan = replace(self._plan, pairs=[], spectral_norms=[], only=[name])
        if group := self._groups.get(name):
            plan.only = list(filter(None, group))
            if isinstance(group, SpectralNorm):
                plan.spectral_norms = [group]
            else:
                plan.pairs = [group]
        memory = InMemory(plan, self.dtypes)
        tally = execute_share(plan, memory, slice(None), "cpu")
        self._check(plan, tally)
        # A snapshot's checksum is known once each of its tensors has been read.
        if name in self._unread:
            self._tally = Tally.joined([self._tally, tally])
            self._unread -= set(plan.names)
            if not self._unread:
                self._tally.check(plan.sources)
        return {name: memory.states[0][name] for name in plan.names}
