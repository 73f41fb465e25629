"""What a sweep, a comparison or training judges by: a metric and features, guards, and a second opinion."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posthoc.config.scoring import find_features, find_metric, scoring_targets
from posthoc.config.sweep import JudgeConfig
from posthoc.config.targets import Importer, trusted_importer
from posthoc.errors import PosthocError
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.default import second_judge
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.metric import Metric, Samples
from posthoc.metrics.registry import metric_named
from posthoc.models.run import StoredRun
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.scorer import Judge, Scorer
from posthoc.tasks.model import Model

_FEWEST_REAL_IMAGES, _MOST_REAL_IMAGES, _REAL_IMAGES_A_CLASS = 3000, 10_000, 20
_COPIES_ALLOWED, _COPIES_BEYOND_REAL = 0.05, 0.03
"""The share of copies that a candidate may have. It is more where the real images repeat each other."""
SECOND = "second_judge"


def scoring_importer(run: StoredRun, config: JudgeConfig) -> Importer:
    """Code that this command names is the user's own. Code that only the stored config names needs trust."""
    names = {"sweep.metric": config.metric, "sweep.features": config.features}
    stored = scoring_targets(*(name for key, name in names.items() if key not in run.overridden))
    return Importer([*trusted_importer(stored, run.folder.config).folders, Path.cwd()])


@dataclass
class Panel:
    config: JudgeConfig
    scorer: Scorer
    model: Model
    importer: Importer
    own_metric: Metric | None = None
    own_features: Any = None
    """Objects from Python, which stand in for the config's names."""
    limits: dict[str, float] = field(default_factory=dict)
    """The worst value that each guard allows."""

    @cached_property
    def metric(self) -> Metric:
        if self.own_metric or self.config.metric != "auto":
            return find_metric(self.own_metric or self.config.metric, self.importer)
        if self.judge.thumbnails:
            return metric_named("fit")
        # Inception features are asked for to get the customary FID, and moments alone allow nothing else.
        by_moments = self.judge.extractor.name == "inception" or self.judge.reference.features is None
        return metric_named("frechet" if by_moments else "mmd")

    @property
    def by_loss(self) -> bool:
        named = self.own_metric or self.config.metric != "auto"
        return bool(named) and self.metric.rows == "losses"

    @property
    def sign(self) -> int:
        return 1 if self.metric.lower_is_better else -1

    @cached_property
    def judge(self) -> Judge:
        config, model = self.config, self.model
        features = find_features(self.own_features or config.features, self.importer)
        choice = FeatureChoice(
            features, config.feature_size, config.feature_weights, model.task.device, model.precision
        )
        return self.scorer.judge(choice, config.reference, self._real_images)

    @property
    def _real_images(self) -> int:
        config = self.config
        if config.reference_images or config.metric == "frechet":
            return config.reference_images or _MOST_REAL_IMAGES
        wanted = _REAL_IMAGES_A_CLASS * len(self.model.task.spec.classes)
        return min(max(_FEWEST_REAL_IMAGES, wanted, config.final_images), _MOST_REAL_IMAGES)

    @cached_property
    def second(self) -> Judge | None:
        if self.by_loss or self.config.reference or self.judge.extractor.weakness:
            return None
        extractor = second_judge(self.judge.extractor, self.model.precision)
        count = min(self._real_images, _MOST_REAL_IMAGES)
        return self.scorer.judge_by(extractor, count) if extractor else None

    def judges(self, final: bool) -> list[Judge]:
        """With `final`, the second too."""
        if self.by_loss:
            return []
        return [self.judge, self.second] if final and self.second else [self.judge]

    @cached_property
    def guards(self) -> list[Metric]:
        guards = [] if self.by_loss else map(metric_named, ("agreement", "copies", "detail"))
        return [guard for guard in guards if not guard.why_not(self.stand_ins(2), self.judge.reference)]

    def set_limits(self, baselines: Iterable[Outcome]) -> None:
        """A winner must follow its condition as often as the best of `baselines` does, and must not copy."""
        if shares := [one.figures["agreement"].value for one in baselines if "agreement" in one.figures]:
            self.limits["agreement"] = max(shares)
        if any(guard.name == "copies" for guard in self.guards):
            among_real = metric_named("copies").of_real(self.judge.reference) or 0
            self.limits["copies"] = max(_COPIES_ALLOWED, among_real + _COPIES_BEYOND_REAL)

    def outcome(self, rows: Tensor, seeds: range, final: bool) -> Outcome:
        """From the features of `judges(final)`, or from losses."""
        if not rows.isfinite().all():
            return Outcome(Estimate(math.inf))
        if self.by_loss:
            return Outcome(self._signed(self.metric.estimate(Samples(rows), None)))
        reference = self.judge.reference
        samples = self.scorer.samples(rows[:, : self.judge.width], seeds, self.judge)
        figures = {guard.name: guard.estimate(samples, reference) for guard in self.guards}
        excesses = {}
        for guard in self.guards:
            if guard.name in self.limits:
                figure = figures[guard.name]
                # Copying gets no benefit of the doubt: without an influence, an excess has no margin.
                influence = None if guard.name == "copies" else figure.influence
                above = Estimate(figure.value - self.limits[guard.name], influence)
                excesses[guard.name] = above if guard.lower_is_better else -above
        if final and self.second:
            others = self.scorer.samples(rows[:, self.judge.width :], seeds, self.second)
            figures[SECOND] = self.metric.estimate(others, self.second.reference)
        return Outcome(self._signed(self.metric.estimate(samples, reference)), excesses, figures)

    def _signed(self, estimate: Estimate) -> Estimate:
        return estimate if self.sign == 1 else -estimate

    def check(self) -> None:
        """Refuse, before any sampling, a metric that this reference cannot serve."""
        if not self.by_loss and (reason := self.metric.why_not(self.stand_ins(2), self.judge.reference)):
            raise PosthocError(reason)

    def cautions(self) -> list[str]:
        """What a reader of the final scores of samples should keep in mind."""
        few = self.metric.small_sample_note(self.stand_ins(self.config.final_images), self.judge.reference)
        pairs = self.scorer.pairs.caution(self.config.final_images) if self.judge.thumbnails else None
        return [note for note in (self.judge.extractor.weakness, few and f"This is {few}", pairs) if note]

    def stand_ins(self, count: int) -> Samples:
        """Rows with the shape and the conditions of so many samples."""
        return self.scorer.samples(torch.zeros(count, self.judge.width), range(count), self.judge)

    def describe(self) -> dict[str, Any]:
        metric = self.metric
        about = {"name": metric.name, "meaning": metric.meaning}
        if self.by_loss:
            held_out_items = len(self.scorer.held_out or ())
            return about | {"title": metric.title(None, None), "held_out_items": held_out_items}
        extractor, reference = self.judge.extractor, self.judge.reference
        return about | {
            "title": metric.title(reference, extractor),
            "features": extractor.record,
            "reference_samples": reference.count,
            "of_real": metric.of_real(reference),
        }

    def describe_figures(self) -> dict[str, Any]:
        """The finalists' further columns, by their keys in each row."""
        figures = {
            guard.name: {
                "title": guard.title(self.judge.reference, None),
                "meaning": guard.meaning,
                "of_real": guard.of_real(self.judge.reference),
                "limit": self.limits.get(guard.name),
                "is_share": True,
            }
            for guard in self.guards
        }
        if self.second:
            figures[SECOND] = {
                "title": f"second judge: {self.metric.title(self.second.reference, self.second.extractor)}",
                "meaning": "The same score through another network. The search went by the mean of the two.",
                "is_share": False,
            }
        return figures
