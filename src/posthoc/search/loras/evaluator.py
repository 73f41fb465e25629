"""From a candidate to its pictures, each drawn once, and from those to its outcome."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from posthoc.errors import warn
from posthoc.methods.pixels import NotFinite
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.table import FeatureChoice
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.scorer import SEARCH_SEEDS
from posthoc.search.checkpoints.pool import Average
from posthoc.search.loras.measures import Measures, Seen, squares
from posthoc.search.loras.prompts import BLOCK, Shot, Shots
from posthoc.search.loras.sources import DRAWS_OF_NOISE, LoraSource
from posthoc.search.loras.subject import Subject
from posthoc.search.store import RowStore

_ROUNDING_OF_PIXELS = 0.1
"""The mean difference, of 255, between two drawings of one picture on a GPU."""


@dataclass
class Evaluator:
    source: LoraSource
    subject: Subject
    features: FeatureChoice
    prompts: Sequence[str]
    store: RowStore
    judged: int
    """The pictures of a finalist, which come from other seeds than the search's."""

    def __post_init__(self) -> None:
        self._measures: Measures | None = None
        self.finalists: dict[Average, Seen] = {}
        """Those that have final pictures."""

    @property
    def measures(self) -> Measures:
        """Only the first pictures tell the size to measure at."""
        assert self._measures, "nothing was drawn yet"
        return self._measures

    def shots(self, numbers: range, is_final: bool = True) -> list[Shot]:
        return Shots(self.prompts, 0 if is_final else SEARCH_SEEDS)(numbers)

    def _pictures(self, candidate: Average, count: int, is_final: bool) -> Tensor:
        """Only the finalists' are kept at their full size."""
        source = self.source
        key = source.pool.key(candidate) if candidate.strength else "base"

        def draw(numbers: range) -> Tensor:
            drawn = source.draw(candidate, self.shots(numbers, is_final))
            source.pool.check_unchanged(candidate)
            return drawn

        if not source.takes_shots:  # Whatever the program draws is one row, for the search and the final.
            return self.store.rows(["own", key], 1, lambda numbers: draw(numbers)[None])[0]
        if is_final:
            return self.store.rows(["final", key], count, draw)
        return self.store.rows(["search", key], count, lambda numbers: squares(draw(numbers)))

    def final_pictures(self, candidate: Average) -> Tensor:
        return self._pictures(candidate, self.judged, is_final=True)

    def _see(self, pictures: Tensor, is_final: bool) -> Seen:
        if self._measures is None:
            self._measures = Measures(self.subject, squares(pictures[:1]).shape[-1], self.features)
        return self._measures.see(pictures, self.shots(range(len(pictures)), is_final))

    @cached_property
    def _base(self) -> Seen | None:
        base = self.source.base
        return None if base is None else self._see(self.final_pictures(base), is_final=True)

    def _outcome(self, seen: Seen) -> Outcome:
        if not seen.is_sound:
            return Outcome(Estimate(math.inf))
        return Outcome(-self.measures.likeness(seen), figures=self.measures.figures(seen, self._base))

    def measure(self, candidate: Average, count: int | None = None) -> Outcome:
        """On so many of the search's pictures, or without a `count` on the final ones."""
        is_final = count is None
        try:
            seen = self._see(self._pictures(candidate, count or self.judged, is_final), is_final)
        except NotFinite as error:
            if not candidate.strength:
                raise
            warn(f"{candidate} cannot win: {error}")
            return Outcome(Estimate(math.inf))
        if is_final:
            self.finalists[candidate] = seen
        return self._outcome(seen)

    def measure_written(self, winner: Average, path: Path) -> Outcome:
        """Its first pictures are drawn again. If they are not the ones that were judged, so are the rest."""
        judged = self.final_pictures(winner)
        again = self.source.draw_written(path, self.shots(range(BLOCK)))
        if (again.float() - judged[: len(again)]).abs().mean() <= _ROUNDING_OF_PIXELS:
            again = judged
        elif rest := range(len(again), len(judged)):
            again = torch.cat([again, self.source.draw_written(path, self.shots(rest))])
        return self._outcome(self._see(again, is_final=True))

    def held_out_loss(self, candidate: Average) -> float:
        key = [self.source.held_out_identity(), self.source.pool.key(candidate)]
        losses = self.store.rows(key, DRAWS_OF_NOISE, lambda _: self.source.held_out_losses(candidate))
        return float(losses.mean().nan_to_num(math.inf))
