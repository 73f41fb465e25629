"""A sweep whose candidates a `Score` evaluates: on the search's share of the data, and then on the rest."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.errors import PosthocError, warn
from posthoc.metrics.estimate import Estimate
from posthoc.report.record import Column
from posthoc.scoring.outcome import Outcome
from posthoc.search.engine import Budget
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial
from posthoc.search.store import RowStore
from posthoc.search.sweep import C, Sweep
from posthoc.weights.layout import NotFiniteTensor

_FEWEST_SCORED = 16


def budget_for(score: Score, total: int) -> Budget:
    """`total` counts examples, or calls of a score that always covers them all."""
    if score.examples is None:
        return Budget(total, most=1)
    return Budget(total, min(_FEWEST_SCORED, score.searched), score.searched)


class ScoredSweep(Sweep[C]):
    """A subclass calls `use` in its `prepare`, and makes trials of its candidates."""

    splits = False
    """Whether to keep back a third of the values of a score that always covers all its examples."""

    def use(self, score: Score, store: RowStore) -> None:
        self.score, self._store = score, store
        self.metric = Column(
            name=score.name, title=score.title, meaning=score.meaning, lower_is_better=not score.maximize
        )
        self.figures = {name: Column.model_validate(about) for name, about in score.figures.items()}
        self.judged = score.examples and score.examples - score.searched
        self.fresh = score.examples is not None or score.confirms
        self._asked: dict[tuple[str | int, C | None], int] = {}
        self._values_each: dict[str | int, int] = {}

    @abstractmethod
    def trial(self, candidate: C) -> Trial:
        """The candidate, for the score."""

    @abstractmethod
    def delivered(self, winner: C, path: Path) -> Trial:
        """The same, made of nothing but what was written."""

    def key(self, candidate: C) -> Any:
        """All that its scores depend on, beyond the store's identity."""
        return candidate.record()

    def expect(self, candidates: list[C]) -> None:
        """Is told which candidates' weights will be asked for next."""

    def check_sources(self, candidate: C) -> None:
        """Fail if a file that it was just made from has changed."""

    @property
    def passes(self) -> float:
        """What all scores so far took, stored ones included, in passes over the examples."""
        return sum(self._asked.values()) / (self.score.examples or 1)

    def measure(self, candidates: Sequence[C], size: int) -> Iterator[Outcome]:
        """On the first `size` of the search's examples."""
        series, count = ("score", 1) if self.score.examples is None else (0, size)
        return (self._outcome(rows, series, final=False) for rows in self._rows(candidates, series, count))

    def judge(self, candidates: Sequence[C]) -> Iterator[Outcome]:
        series, count = self._final_series
        return (self._outcome(rows, series, final=True) for rows in self._rows(candidates, series, count))

    def rescore(self, winner: C, path: Path) -> Outcome:
        series, count = self._final_series
        self._asked[series, None] = count
        rows = self._compute(self.delivered(winner, path), series, range(count))
        self.score.close()  # Its model may map the files that are about to be moved.
        return self._outcome(rows, series, final=True)

    def close(self) -> None:
        if hasattr(self, "score"):
            self.score.close()

    @property
    def _final_series(self) -> tuple[str | int, int]:
        """A series is named by its first example, or by the function that gives all its values at once."""
        if self.judged:
            return self.score.searched, self.judged
        return "confirm" if self.score.confirms else "score", 1

    def _rows(self, candidates: Sequence[C], series: str | int, count: int) -> Iterator[Tensor]:
        def compute(one: C, missing: range) -> Tensor:
            rows = self._compute(self.trial(one), series, missing)
            self.check_sources(one)
            return rows

        stored = self._store.rows_of_each(
            candidates, partial(self._series, series), count, compute, self.expect
        )
        for one, rows in zip(candidates, stored, strict=True):
            self._asked[series, one] = max(count, self._asked.get((series, one), 0))
            yield rows

    def _series(self, series: str | int, candidate: C) -> list[Any]:
        return [series, self.key(candidate)]

    def _compute(self, trial: Trial, series: str | int, missing: range) -> Tensor:
        try:
            if isinstance(series, int):
                rows = self.score.part(trial, range(series + missing.start, series + missing.stop))
            else:
                rows = (self.score.confirm if series == "confirm" else self.score.whole)(trial)[None]
        except PosthocError as error:
            if not isinstance(error.__cause__, NotFiniteTensor):
                raise
            warn(f"{error.__cause__} Averages that hold it lose.")
            rows = torch.full((len(missing), 1), torch.nan)
        # Ranks that disagreed in the last digit could walk different ways and then wait for each other.
        return distributed.gather_objects(rows)[0]

    def _outcome(self, rows: Tensor, series: str | int, final: bool) -> Outcome:
        if not rows.isfinite().all():
            return Outcome(Estimate(math.inf))
        if isinstance(series, str):
            rows = self._share(rows[0], series, final)
        estimate, figures = self.score.estimate(rows.reshape(len(rows), -1))
        return Outcome(-estimate if self.score.maximize else estimate, figures=figures)

    def _share(self, values: Tensor, series: str, final: bool) -> Tensor:
        """Of the values of a score that covers all its examples, those for the search or for the judge."""
        usual = self._values_each.setdefault(series, len(values))
        if len(values) != usual:
            raise PosthocError(
                f"the score gave {usual:,} values for one candidate and {len(values):,} for another. "
                "They are compared example by example, so each needs the same examples, in the same order."
            )
        if not self.splits or self.score.confirms or len(values) < FEWEST_EXAMPLES:
            return values
        self.fresh = True
        is_kept_back = torch.arange(len(values)) % 3 == 2
        return values[is_kept_back if final else ~is_kept_back]
