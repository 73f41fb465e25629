"""A run's candidates as models, and their samples' scores, each computed once."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.errors import quietly
from posthoc.metrics.estimate import Estimate
from posthoc.models.run import StoredRun
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.panel import Panel
from posthoc.scoring.scorer import SEARCH_SEEDS
from posthoc.search.runs.yardstick import by_both_judges
from posthoc.search.space import Candidate
from posthoc.search.store import RowStore
from posthoc.storage.hashing import weights_fingerprint
from posthoc.tasks.model import Model

_TIMED_SAMPLES, _SLOW_SECONDS = 48, 2.0
_FRESH_SEEDS = 2 * SEARCH_SEEDS


@dataclass
class Evaluator:
    """Every rank makes every call."""

    run: StoredRun
    panel: Panel
    store: RowStore
    guide: Model | None = None
    """The separate model that guides, if the config names one."""
    others: Mapping[str, Model] = field(default_factory=dict)
    """The models that the task offers for comparison."""

    def __post_init__(self) -> None:
        model, real, guide = self.panel.model, self.panel.scorer.real, self.guide
        self._others = {role: other.fingerprint() for role, other in self.others.items()}
        guided_by = guide and [guide.blueprint, *map(weights_fingerprint, guide.task.networks.values())]
        # Prompts and vector labels come from the real items.
        self._common = [dict(model.settings), model.precision, guided_by, real and real.fingerprint()]
        if model.task.source_shape:
            self._common.append(self.panel.scorer.pairs.items.fingerprint())

    def model(self, candidate: Candidate) -> Model:
        """Valid until the next is asked for."""
        if candidate.other:
            return self.others[candidate.other]
        guide = candidate.guide or (self.guide if candidate.settings.get("guidance", 1) != 1 else None)
        with quietly():
            return self.run.model(
                candidate.point, guide, precision=self.panel.model.precision, **candidate.settings
            )

    def _rows(
        self, what: Any, candidates: Sequence[Candidate], count: int, make: Callable[[Model, range], Tensor]
    ) -> Iterator[Tensor]:
        """Each candidate's first `count` rows of the series `what`."""

        def series(one: Candidate) -> list[Any]:
            return [what, self._others[one.other] if one.other else one.record(), self._common]

        def expect(missing: list[Candidate]) -> None:
            self.run.expect(point for one in missing for point in one.points)

        return self.store.rows_of_each(
            candidates, series, count, lambda one, numbers: make(self.model(one), numbers), expect
        )

    def _losses(self, candidates: Sequence[Candidate], seeds: range) -> Iterator[Tensor]:
        scorer = self.panel.scorer
        what = ["losses", seeds.start, scorer.held_out and scorer.held_out.fingerprint()]
        return self._rows(
            what, candidates, len(seeds), lambda model, part: scorer.losses(model, _at(seeds, part))
        )

    def _features(self, candidates: Sequence[Candidate], seeds: range) -> Iterator[Tensor]:
        judges = self.panel.judges(final=True)

        def make(model: Model, part: range) -> Tensor:
            return self.panel.scorer.features(model, _at(seeds, part), *judges, lenient=True)

        what = ["features", seeds.start, [judge.identity for judge in judges]]
        return self._rows(what, candidates, len(seeds), make)

    def _outcomes(self, candidates: Sequence[Candidate], seeds: range) -> Iterator[Outcome]:
        panel = self.panel
        rows = self._losses(candidates, seeds) if panel.by_loss else self._features(candidates, seeds)
        return (panel.outcome(part, seeds, final=True) for part in rows)

    def measure(self, candidates: Sequence[Candidate], count: int) -> Iterator[Outcome]:
        return self._for_the_search(candidates, range(SEARCH_SEEDS, SEARCH_SEEDS + count))

    def measure_afresh(self, candidates: Sequence[Candidate], numbers: range) -> Iterator[Outcome]:
        return self._for_the_search(
            candidates, range(_FRESH_SEEDS + numbers.start, _FRESH_SEEDS + numbers.stop)
        )

    def _for_the_search(self, candidates: Sequence[Candidate], seeds: range) -> Iterator[Outcome]:
        for outcome in self._outcomes(candidates, seeds):
            yield _with_shortfall(by_both_judges(outcome, self.panel.sign))

    def final(self, candidates: Sequence[Candidate]) -> Iterator[Outcome]:
        return self._outcomes(candidates, range(self.panel.config.final_images))

    def final_rows(self, candidate: Candidate) -> Tensor:
        """What the judges made of each of its final samples."""
        return next(self._features([candidate], range(self.panel.config.final_images)))

    def final_of(self, model: Model) -> Outcome:
        """As `final`, for a model that was opened from a file. Nothing is stored, and nothing reused."""
        panel, seeds = self.panel, range(self.panel.config.final_images)
        if panel.by_loss:
            return panel.outcome(panel.scorer.losses(model, seeds), seeds, final=False)
        features = panel.scorer.features(model, seeds, *panel.judges(final=False), lenient=True)
        return panel.outcome(features, seeds, final=False)

    def screen(self, candidates: Sequence[Candidate], count: int) -> dict[Candidate, Outcome]:
        """By held-out loss, at the price of one network call a sample."""
        losses = self._losses(candidates, range(SEARCH_SEEDS, SEARCH_SEEDS + count))
        estimates = (
            Estimate.mean_of(rows) if rows.isfinite().all() else Estimate(math.inf) for rows in losses
        )
        return dict(zip(candidates, map(Outcome, estimates), strict=True))

    def pictures(self, candidates: Sequence[Candidate], count: int) -> dict[Candidate, Tensor]:
        drawn = self._rows("pictures", candidates, count, self.panel.scorer.pictures)
        return dict(zip(candidates, drawn, strict=True))

    def speed(self, candidate: Candidate) -> float:
        """Samples a second. It is stored, so that a resumed sweep makes the same plan."""
        panel, ranks = self.panel, distributed.world_size()

        def seconds_for(model: Model, count: int) -> float:
            judges, began = panel.judges(final=True), monotonic()
            if panel.by_loss:
                panel.scorer.losses(model, range(count))
            else:
                panel.scorer.features(model, range(count), *judges, lenient=True)
            return float(distributed.gather_objects(monotonic() - began)[0])

        def timed(model: Model, _: range) -> Tensor:
            few, many = 2 * ranks, _TIMED_SAMPLES * ranks
            seconds_for(model, few)  # The first samples also pay for loading the judges.
            if (seconds := seconds_for(model, few)) > _SLOW_SECONDS:
                return torch.tensor([few / seconds])
            return torch.tensor([many / seconds_for(model, many)])

        what = ["speed", ranks, panel.describe(), self.run.device.type]
        return float(next(self._rows(what, [candidate], 1, timed)))


def _with_shortfall(outcome: Outcome) -> Outcome:
    """Each standard error of agreement under its limit costs one of the score.

    Few samples seldom fail the guard outright, so a search would drift to what the final ones refuse.
    """
    score, shortfall = outcome.score, outcome.excesses.get("agreement")
    if shortfall is None or shortfall.value <= 0 or not shortfall.margin or not score.margin:
        return outcome
    penalty = shortfall.value / shortfall.margin * score.margin
    return replace(outcome, score=replace(score, value=score.value + penalty))


def _at(seeds: range, numbers: range) -> range:
    return seeds[numbers.start : numbers.stop]
