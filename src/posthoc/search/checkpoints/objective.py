"""A score's outcomes for candidates, each computed once, on the search's data and on the rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.errors import PosthocError, warn
from posthoc.metrics.estimate import Estimate
from posthoc.search.engine import Outcome
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial
from posthoc.search.space import Candidate
from posthoc.search.store import RowStore
from posthoc.weights.layout import NotFiniteTensor


@dataclass
class Objective:
    score: Score
    trial: Callable[[Any], Trial]
    store: RowStore
    expect: Callable[[list[Candidate]], object] = lambda _: None
    """Is told which candidates' weights will be asked for next."""
    splits: bool = False
    """Whether to keep a third of the values of a score that always covers all its examples."""
    _held_back: bool = field(default=False, init=False)

    @property
    def sign(self) -> int:
        return -1 if self.score.maximize else 1

    @property
    def is_fresh(self) -> bool:
        """Whether `judge` uses data that `measure` never did."""
        return self.score.examples is not None or self.score.confirms or self._held_back

    @property
    def judged(self) -> int | None:
        return self.score.examples and self.score.examples - self.score.searched

    def measure(self, candidates: Sequence[Candidate], size: int) -> Iterator[Outcome]:
        if self.score.examples is None:
            return self._whole("score", self.score.whole, candidates, final=False)
        return self._part(candidates, range(size))

    def judge(self, candidates: Sequence[Candidate]) -> Iterator[Outcome]:
        if self.score.examples is not None:
            return self._part(candidates, range(self.score.searched, self.score.examples))
        if self.score.confirms:
            return self._whole("confirm", self.score.confirm, candidates, final=True)
        return self._whole("score", self.score.whole, candidates, final=True)

    def _whole(
        self, role: str, call: Callable[[Trial], Tensor], candidates: Sequence[Candidate], final: bool
    ) -> Iterator[Outcome]:
        for (values,) in self._rows(role, candidates, 1, lambda trial, _: call(trial)[None]):
            if self.splits and not self.score.confirms and len(values) >= FEWEST_EXAMPLES:
                self._held_back = True
                is_held_back = torch.arange(len(values)) % 3 == 2
                values = values[is_held_back if final else ~is_held_back]
            yield self._outcome(values)

    def _part(self, candidates: Sequence[Candidate], examples: range) -> Iterator[Outcome]:
        def compute(trial: Trial, missing: range) -> Tensor:
            return self.score.part(trial, examples[missing.start : missing.stop])

        return map(self._outcome, self._rows(examples.start, candidates, len(examples), compute))

    def _rows(
        self,
        role: Any,
        candidates: Sequence[Candidate],
        count: int,
        compute: Callable[[Trial, range], Tensor],
    ) -> Iterator[Tensor]:
        def rows(one: Candidate, missing: range) -> Tensor:
            try:
                values = compute(self.trial(one), missing)
            except PosthocError as error:
                if not isinstance(error.__cause__, NotFiniteTensor):
                    raise
                warn(f"{error.__cause__} Averages that hold it lose.")
                values = torch.full((len(missing), 1), torch.nan)
            # Ranks that disagreed in the last digit could walk different ways and then wait for each other.
            return distributed.gather_objects(values)[0]

        return self.store.rows_of_each(candidates, lambda one: [role, one.record()], count, rows, self.expect)

    def _outcome(self, values: Tensor) -> Outcome:
        if not values.isfinite().all():
            return Outcome(Estimate(math.inf))
        own, *others = values.reshape(len(values), -1).T.numpy()
        figures = dict(zip(self.score.figures, map(Estimate.mean_of, others), strict=True))
        return Outcome(Estimate.mean_of(self.sign * own), figures=figures)
