"""The steps that `posthoc.sweep_checkpoints` and `posthoc.sweep` share."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from posthoc import progress
from posthoc.errors import PosthocError
from posthoc.report.gallery import Gallery
from posthoc.search import store
from posthoc.search.checkpoints.inputs import STATISTICS
from posthoc.search.checkpoints.objective import Objective
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.checkpoints.record import basic_record
from posthoc.search.checkpoints.search import RECOMPUTED_LEADERS, CheckpointSearch
from posthoc.search.engine import Budget
from posthoc.search.record import Record, check_scores_differ
from posthoc.search.scores.base import Score, Trial
from posthoc.search.verdict import Verdict, decide

DEFAULT_PASSES = 15
_FEWEST_SCORED = 16
_FINALISTS = 5
"""The search's choice and the baselines, which the budget keeps room for."""
_PICTURED_SHARES = (0, 1 / 4, 1 / 2, 3 / 4)


def budget_for(score: Score, total: int) -> Budget:
    """`total` counts examples, or calls of a score that always covers them all."""
    if score.examples is None:
        return Budget(total, most=1)
    return Budget(total, min(_FEWEST_SCORED, score.searched), score.searched)


@dataclass
class CheckpointSweep:
    pool: Pool
    score: Score
    rows: store.RowStore
    scratch: Path | None = None

    @property
    def recomputes(self) -> bool:
        return self.score.statistics_cost is not None and self.pool.has_statistics

    def trial(self, one: Average) -> Trial:
        if one.recomputed and one not in self.pool.statistics:
            state = self.score.statistics(self.trial(replace(one, recomputed=False)))
            stored = self.pool.by_stored_names(state)
            kept = {name: stored[name].detach().cpu().clone() for name in stored if name.endswith(STATISTICS)}
            if not kept:
                raise PosthocError("recompute returned none of the checkpoints' BatchNorm statistics.")
            self.pool.statistics[one] = kept
        written = partial(self.pool.written, one, self.scratch) if self.scratch else None
        return Trial(partial(self.pool.weights, one), written)

    def budget(self, passes: float) -> Budget:
        """What is left for the search of so many passes over all examples."""
        score = self.score
        if score.examples is None:
            return budget_for(score, int(passes))
        confirming = _FINALISTS * (score.examples - score.searched)
        statistics = (RECOMPUTED_LEADERS + 1) * (score.statistics_cost or 0) if self.recomputes else 0
        total = max(int(passes * score.examples) - confirming - statistics, 3 * score.searched)
        return budget_for(score, total)

    def run(self, budget: Budget, soup: bool = False, splits: bool = False) -> tuple[Verdict, Record]:
        objective = Objective(self.score, self.trial, self.rows, splits=splits)
        self.search = CheckpointSearch(
            self.pool, objective.measure, budget, soup=soup, recompute=self.recomputes
        )
        finalists = self.search.run()
        verdict = decide(
            self.search.space,
            finalists,
            lambda some: progress.each(objective.judge(some), "finalists", len(some)),
            keeps_choice=True,
        )
        check_scores_differ(record := basic_record(self.search, verdict, objective, self.pool))
        return verdict, record

    def gallery(self, verdict: Verdict) -> Gallery | None:
        others = {role: one for role, one in verdict.roles.items() if role != "search"}
        roles = {"winner": verdict.winner, **others}
        line = self.search.timelines[0]
        along = [line.single(int(share * line.last)) for share in _PICTURED_SHARES]
        sound = {role: one for role, one in roles.items() if verdict.outcomes[one].value < math.inf}
        sections: dict[str, dict[str, Any]] = {
            "The winner and the baselines, on the same seeds": sound,
            "Along the run": {str(one): one for one in along},
        }
        trials = {one: self.trial(one) for row in sections.values() for one in row.values()}
        return self.score.gallery(
            {title: {k: trials[one] for k, one in row.items()} for title, row in sections.items()}
        )
