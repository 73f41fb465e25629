"""The one scorer, for `eval`, for scores during training and for the sweep."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.config.sweep import SweepConfig
from posthoc.data.sets.views import for_scoring
from posthoc.data.sources import Data
from posthoc.data.types import Batch, Dataset
from posthoc.devices import batch_to_device
from posthoc.errors import PosthocError
from posthoc.methods.pixels import NotFinite
from posthoc.metrics.colour import colour_similarity
from posthoc.metrics.condition import ConditionKey, condition_key, condition_of
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.evaluation import renumbered
from posthoc.metrics.features.default import judge_for
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.fit import Thumbnails
from posthoc.metrics.looks import LOOKS, RealPictures
from posthoc.metrics.metric import Answers, Metric, Samples
from posthoc.metrics.reference import Reference, reference_of, shuffled, stored_reference
from posthoc.scoring.pairs import RealPairs
from posthoc.seeding import Noise
from posthoc.tasks.base import Task
from posthoc.tasks.model import Model

SEARCH_SEEDS = 10**9
"""Choices are made on seeds from here on, which leaves 0, 1, 2, ... fresh for final scores and for users."""
_CONDITIONS_AT_ONCE = 128
_TOO_MANY_TO_GAIN_BY_COPYING, _FEWEST_HELD_OUT_A_CLASS = 10_000, 2


@dataclass(frozen=True, eq=False)
class Judge:
    """A feature network, and the real images as it sees them."""

    extractor: Extractor
    reference: Reference
    thumbnails: Thumbnails | None = None
    """For samples that have sources. They follow the features in each row."""

    @property
    def width(self) -> int:
        thumbnails = prod(self.thumbnails.size) if self.thumbnails else 0
        return len(self.reference.moments.mean) + thumbnails + (LOOKS if self.reference.pictures else 0)

    @property
    def identity(self) -> list[object]:
        """All that a sample's row depends on, for a cache."""
        pictures = self.reference.pictures
        return [self.extractor.record, pictures and pictures.originals.fingerprint()]

    def __call__(self, pictures: Tensor) -> Tensor:
        """A row for each: its features, then its thumbnail or its looks."""
        columns = [self.extractor(pictures)]
        if self.thumbnails:
            columns.append(self.thumbnails(pictures))
        if self.reference.pictures:
            columns.append(self.reference.pictures.looks(pictures))
        return torch.cat(columns, 1)

    def looks(self, rows: Tensor) -> Tensor | None:
        return rows[:, self.width - LOOKS : self.width] if self.reference.pictures else None

    def with_originals(self, originals: Dataset) -> "Judge":
        """A judge that also checks for copies of these pictures, and compares fine detail with theirs."""
        pictures = RealPictures(originals, self.extractor.device)
        return replace(self, reference=replace(self.reference, pictures=pictures))


def real_items(data: Data) -> Dataset:
    """What a run's samples are compared with: the held-out items, so that copying is not rewarded.

    Copies cannot sway a score against a large training set, which then serves, being the steadier. So it
    does where too few items are held out to stand for every class.
    """
    held_out = data.held_out
    if held_out is None or len(data.reference) >= _TOO_MANY_TO_GAIN_BY_COPYING:
        return data.reference
    enough = len(for_scoring(held_out)) >= _FEWEST_HELD_OUT_A_CLASS * max(1, len(data.spec.classes))
    return held_out if enough else data.reference


def check_scorable(config: SweepConfig, data: Data | None, task: Task) -> None:
    """Refuse, before any training, a sweep that could not be run after it."""
    if config.by_loss and not task.has_held_out_loss:
        raise PosthocError("this task has no loss that compares its candidates. Set sweep.metric=auto.")
    if config.by_loss and (data is None or data.held_out is None):
        raise PosthocError("sweep.metric=loss needs held-out data. Set data.holdout, for instance to 0.1.")
    if data and (reason := why_no_reference(config, data)):
        raise PosthocError(reason)


def why_no_reference(config: SweepConfig, data: Data) -> str | None:
    """Why samples cannot be scored against this data, if they are to be."""
    if config.by_loss or config.reference:
        return None
    if data.spec.kind != "pixels":
        return (
            f"the data holds {data.spec.kind}, and samples are scored against pictures. Give statistics "
            "as sweep.reference=FILE.npz, or set sweep.metric=loss."
        )
    return "a score needs at least 2 reference images." if len(for_scoring(data.reference)) < 2 else None


class Scorer:
    """For any models of `model`'s task. Every rank makes every call.

    Samples go by numbered seeds. Classes take turns; captions and vector labels come from the real items.
    So do sources, from held-out items if there are any.
    """

    def __init__(
        self,
        model: Model,
        real: Dataset | Data | None,
        batch: int | None = None,
        trained_on: Dataset | None = None,
    ) -> None:
        """Given a run's whole `Data`, it can score held-out loss too. `trained_on` is for other real data."""
        self._trained_on = trained_on
        self._model, self._task = model, model.task
        self.data = real if isinstance(real, Data) else None
        self.real = real_items(real) if isinstance(real, Data) else real
        self.batch = batch or model.usual_batch
        self._encoded_conditions = lru_cache(16)(self._encode_conditions)

    @cached_property
    def _order(self) -> list[int]:
        return shuffled(len(self.real or ()))

    @property
    def takes_sources(self) -> bool:
        return self._task.source_shape is not None

    @cached_property
    def pairs(self) -> RealPairs:
        return RealPairs(self._task, self.real, self.data.held_out if self.data else None, SEARCH_SEEDS)

    def condition(self, seeds: Sequence[int]) -> Batch:
        task, real = self._task, self.real
        if self.takes_sources:
            return self.pairs.condition(seeds)
        key = "caption" if task.takes_prompts else "label" if task.spec.label_dim else None
        if key is None:
            return task.condition(seeds)
        items = real.load([self._order[seed % len(real)] for seed in seeds]) if real else {}
        if key in items:
            return {**task.condition(seeds), key: items[key]}
        if own := task.condition(seeds):
            return own
        raise PosthocError(f"this model needs a {key} for each sample. Give reference images that have them.")

    @cached_property
    def condition_key(self) -> ConditionKey | None:
        return condition_key(self.condition([0]))

    def _encode_conditions(self, seeds: range) -> Tensor | None:
        if self.condition_key is None:
            return None
        parts = [seeds[at : at + _CONDITIONS_AT_ONCE] for at in range(0, len(seeds), _CONDITIONS_AT_ONCE)]
        encoded = [condition_of(self.condition(part)) for part in parts]
        return torch.cat([part for part in encoded if part is not None])

    def judge(self, choice: FeatureChoice, statistics: str | None = None, count: int | None = None) -> Judge:
        """By a file of `statistics`, or else by `count` of the real images."""
        if statistics:
            judge = self._fitted(*stored_reference(statistics, choice, self.pictures(self._model, [0])))
        else:
            assert self.real is not None, "without real images there must be statistics"
            judge = self.judge_by(judge_for(self.real.spec, choice), count)
        return judge if self.originals is None else judge.with_originals(self.originals)

    @property
    def originals(self) -> Dataset | None:
        """What the model could have copied: all its training pictures or, without them, the real ones."""
        originals = self._trained_on or (self.data.reference if self.data else self.real)
        if originals is None or originals.spec.kind != "pixels" or self.takes_sources:
            return None
        return for_scoring(originals)

    def judge_by(self, extractor: Extractor, count: int | None) -> Judge:
        assert self.real is not None
        reference = reference_of(for_scoring(self.real), extractor, count, condition=self.condition_key)
        return self._fitted(extractor, reference)

    def _fitted(self, extractor: Extractor, reference: Reference) -> Judge:
        """The real images' conditions count only if the samples have the same kind."""
        seeds = range(max(1, len(self._task.spec.classes)))
        if not self._labelled(torch.empty(len(seeds), 0), seeds, reference).shares_condition_with(reference):
            reference = replace(reference, condition=None)
        return Judge(extractor, reference, self.pairs.thumbnails if self.takes_sources else None)

    def _draw(self, model: Model, seeds: Sequence[int]) -> Tensor:
        return torch.cat([samples for _, samples in model.batches(seeds, self.condition(seeds), len(seeds))])

    def pictures(self, model: Model, seeds: Sequence[int]) -> Tensor:
        return distributed.spread(seeds, lambda part: self._draw(model, part), self.batch, "pictures")

    def colours(self, model: Model, seeds: Sequence[int], frames: int) -> Tensor:
        """Each seed's colour similarity over so many frames, which are drawn a segment at a time."""

        def work(part: Sequence[int]) -> Tensor:
            return colour_similarity(model.segments(part, frames, self.condition(part), len(part)))

        return distributed.spread(seeds, work, self.batch, "colours of samples")

    def features(self, model: Model, seeds: Sequence[int], *judges: Judge, lenient: bool = False) -> Tensor:
        """A row for each seed, with one judge's features after another's.

        Samples that are not finite are an error, or with `lenient` give rows of NaN.
        """

        def work(part: Sequence[int]) -> Tensor:
            with suppress(*([NotFinite] if lenient else [])):
                samples = self._draw(model, part)
                return torch.cat([judge(samples) for judge in judges], 1)
            return torch.full((len(part), sum(judge.width for judge in judges)), torch.nan)

        return distributed.spread(seeds, work, self.batch, "samples")

    def _labelled(self, features: Tensor, seeds: range, reference: Reference) -> Samples:
        samples = Samples(features, self._encoded_conditions(seeds))
        return renumbered(samples, self._task.spec.classes, reference)

    def samples(self, rows: Tensor, seeds: range, judge: Judge) -> Samples:
        """The judge's rows of these seeds, with what each was asked to show."""
        moments = judge.reference.moments
        width = len(moments.mean)
        samples = self._labelled(rows[:, :width], seeds, judge.reference)
        if judge.thumbnails is None:
            return replace(samples, looks=judge.looks(rows))
        real = self.pairs.rows(judge, seeds, self.batch)
        by_features = Answers(rows[:, :width], real[:, :width], float(moments.covariance.trace()))
        by_thumbnails = Answers(rows[:, width:], real[:, width:], self.pairs.thumbnail_spread)
        return replace(samples, answers=(by_features, by_thumbnails))

    def score(self, metric: Metric, model: Model, seeds: range, judge: Judge | None) -> Estimate:
        if metric.rows == "losses":
            return metric.estimate(Samples(self.losses(model, seeds)), None)
        assert judge
        samples = self.samples(self.features(model, seeds, judge), seeds, judge)
        return metric.estimate(samples, judge.reference)

    @cached_property
    def held_out(self) -> Dataset | None:
        """As the loss reads it; None if there is none, or if the task has no such loss."""
        if self.data is None or self.data.held_out is None or not self._task.has_held_out_loss:
            return None
        items = self._task.prepare(self.data).held_out
        return None if items is None or self._losses(self._model, items, [0]) is None else items

    def _losses(self, model: Model, items: Dataset, draws: Sequence[int]) -> Tensor | None:
        device = model.task.device
        batch = batch_to_device(items.load([draw % len(items) for draw in draws]), device)
        with model.sampling():
            return model.task.held_out_loss(batch, Noise.of(draws, "held-out", device=device))

    def losses(self, model: Model, draws: Sequence[int]) -> Tensor:
        """The loss of each numbered draw of a held-out item and its noise."""
        items = self.held_out
        if items is None:
            raise PosthocError(
                "there is no held-out loss here: it needs data.holdout and a task that has one."
            )

        def work(part: Sequence[int]) -> Tensor:
            return torch.as_tensor(self._losses(model, items, part)).detach().float().cpu()

        return distributed.spread(draws, work, self.batch, "held-out loss")
