"""The real pairs on which a model that draws from a picture is scored."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.data.sets.views import for_scoring
from posthoc.data.types import Batch, Dataset
from posthoc.errors import PosthocError
from posthoc.metrics.fit import DRAWS, Thumbnails
from posthoc.metrics.reference import shuffled
from posthoc.tasks.base import Task

_ITEMS_FOR_SPREAD, _FEW_PAIRS = 64, 32
Rows = Callable[[Tensor], Tensor]


class RealPairs:
    """Gives each seed a source and its real picture, from `held_out` if there is any."""

    def __init__(self, task: Task, real: Dataset | None, held_out: Dataset | None, search_seeds: int) -> None:
        if real is None or task.source_shape is None or real.spec.source != task.source_shape:
            raise PosthocError(
                "this model draws from a given picture, so it is scored on real pairs of the sizes that it "
                "was trained on. Give its run as --ref, for the run's held-out pairs, or add --sources."
            )
        self.items, self._real = for_scoring(held_out or real), for_scoring(real)
        self._order, self._search_seeds = shuffled(len(self.items)), search_seeds
        self._source_shape = task.source_shape
        needs = {"source": True, "label": task.spec.label_width, "caption": task.takes_prompts}
        self._keys = [key for key, needed in needs.items() if needed]
        self._rows: dict[Rows, dict[int, Tensor]] = {}

    def numbers(self, seeds: Sequence[int]) -> list[int]:
        """A search takes items from the far end, which leaves the final scores fresh ones, if any."""
        far = self._search_seeds
        places = [seed // DRAWS if seed < far else -1 - (seed - far) // DRAWS for seed in seeds]
        return [self._order[place % len(self._order)] for place in places]

    def condition(self, seeds: Sequence[int]) -> Batch:
        batch = self.items.load(self.numbers(seeds))
        if lacking := [key for key in self._keys if key not in batch]:
            raise PosthocError(f"this model needs a {lacking[0]} for each sample, and the pairs have none.")
        return {key: batch[key] for key in self._keys}

    def pictures(self, seeds: Sequence[int]) -> Tensor:
        return self.items.load(self.numbers(seeds))["image"]

    def rows(self, judge: Rows, seeds: Sequence[int], batch: int) -> Tensor:
        """What `judge` makes of `pictures`, computed once for each item. Every rank calls this."""

        def work(part: Sequence[int]) -> Tensor:
            return judge(self.items.load(part)["image"])

        known, numbers = self._rows.setdefault(judge, {}), self.numbers(seeds)
        if missing := sorted(set(numbers) - known.keys()):
            known |= zip(missing, distributed.spread(missing, work, batch, "real pairs"), strict=True)
        return torch.stack([known[number] for number in numbers])

    @cached_property
    def thumbnails(self) -> Thumbnails:
        return Thumbnails.of(self.pictures([0]).shape[1:], self._source_shape)

    @cached_property
    def thumbnail_spread(self) -> float:
        """Their total variance, among all real pictures, since the held-out ones may be few."""
        some = shuffled(len(self._real))[:_ITEMS_FOR_SPREAD]
        return float(
            torch.cat([self.thumbnails(self._real.load([one])["image"]) for one in some]).var(0).sum()
        )

    def caution(self, samples: int) -> str | None:
        """What to keep in mind about a score of so many samples, if anything."""
        count = len(self.items)
        if count >= min(_FEW_PAIRS, samples // DRAWS):
            return None
        return (
            f"The samples come from only {count} real pair{'s' * (count != 1)}, and the intervals leave out "
            "the luck of which. Hold more out with data.holdout, or give others as --ref."
        )
