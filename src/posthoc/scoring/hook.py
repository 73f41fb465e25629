"""Scores during training, and the best point so far."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from posthoc import distributed
from posthoc.config.scoring import find_metric
from posthoc.config.sweep import ScoreConfig, SweepConfig
from posthoc.config.targets import Importer
from posthoc.data.sources import Data
from posthoc.errors import PosthocError, quietly
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.metric import Metric
from posthoc.metrics.registry import metric_named
from posthoc.scoring.panel import Panel
from posthoc.scoring.scorer import SEARCH_SEEDS, Judge, Scorer, check_scorable
from posthoc.tasks.model import Model
from posthoc.training.hooks import Hook, Training
from posthoc.units import format_count


def _logged_as(metric: Metric) -> str:
    return "score/held_out_loss" if metric.rows == "losses" else f"score/{metric.name}"


class Scores(Hook):
    """Scores the first tracked average on the same seeds each time.

    A new best gets a snapshot. Snapshots are never pruned, so the point outlives its checkpoint.
    """

    name = "score"

    def __init__(
        self,
        model: Model,
        data: Data,
        config: ScoreConfig,
        sweep: SweepConfig,
        importer: Importer,
        stored: Callable[[Path, int], Model],
    ) -> None:
        """`stored(run, at)` opens the first tracked average at an earlier time, on networks of its own."""
        self.model, self.config, self.every, self._stored = model, config, config.every, stored
        sweep = sweep.for_a_panel()
        self.scorer = Scorer(model, data, sweep.batch)
        self._panel = Panel(sweep, self.scorer, model, importer)
        self.best: dict[str, Any] = {}
        # The first metric ranks the points.
        self.counts: dict[Metric, int] = {}
        usual = "fit" if model.task.source_shape else "frechet"
        metric = find_metric(usual if sweep.metric == "auto" else sweep.metric, importer)
        if config.images and metric.rows == "features":
            self.counts[metric] = max(config.images, 2)
        if config.held_out_images and data.held_out is not None and model.task.has_held_out_loss:
            self.counts[metric_named("loss")] = config.held_out_images
        if self.every and not self.counts:
            raise PosthocError(
                "score.every is set, but there is nothing to score. Set score.images or data.holdout."
            )
        if self.every and config.images:
            check_scorable(sweep, data, model.task)

    def _judge_of(self, metric: Metric) -> Judge | None:
        return self._panel.judge if metric.rows == "features" else None

    def _score(self, metric: Metric, model: Model, first_seed: int, count: int) -> Estimate:
        return self.scorer.score(metric, model, range(first_seed, first_seed + count), self._judge_of(metric))

    def _title(self, metric: Metric) -> str:
        judge = self._judge_of(metric)
        return metric.title(judge.reference, judge.extractor) if judge else metric.title(None, None)

    def __call__(self, trainer: Training) -> dict[str, float]:
        ranking = next(iter(self.counts))
        with trainer.averaged():
            scores = {
                metric: self._score(metric, self.model, SEARCH_SEEDS, count).value
                for metric, count in self.counts.items()
                if metric is ranking or self.scorer.held_out is not None
            }
        # A resumed run may score in another way, and then the old best is no yardstick.
        judge = self._judge_of(ranking)
        judged_by = judge and [judge.extractor.record, judge.reference.count]
        method = repr([ranking.name, judged_by, self.counts[ranking], self.model.settings.model_dump()])
        ranked = scores[ranking] if ranking.lower_is_better else -scores[ranking]
        if self.best.get("method") != method or ranked < self.best["score"]:
            self.best = {"method": method, "score": ranked, "at": trainer.time}
            trainer.save_snapshot()
        shown = ", ".join(f"{self._title(metric)} {value:.4g}" for metric, value in scores.items())
        trainer.journal.message(
            f"At {format_count(trainer.time)}: {shown}; best at {format_count(self.best['at'])}."
        )
        values = {_logged_as(metric): value for metric, value in scores.items()}
        values["score/best_at"] = self.best["at"]
        return values | (self._score_best_again(trainer, ranking) if trainer.finished else {})

    def _score_best_again(self, trainer: Training, metric: Metric) -> dict[str, float]:
        """The lowest of many noisy scores is too low, so the figure to quote comes from fresh seeds."""
        count, at = self.config.final_images or 4 * self.counts[metric], self.best["at"]
        if at == trainer.time:
            with trainer.averaged():
                score = self._score(metric, self.model, 0, count)
        else:
            # Rank 0 finished writing the earlier snapshot before it began the last one.
            distributed.barrier()
            with quietly():
                model = self._stored(trainer.folder.path, at)
            score = self._score(metric, model, 0, count)
        trainer.journal.message(
            f"The best point, at {format_count(at)}, on {count:,} fresh samples: "
            f"{self._title(metric)} {score.value:.4g} +/- {score.margin or 0:.2g}."
        )
        return {"score/best": score.value, "score/best_margin": score.margin or 0.0}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.best)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = dict(state)
