"""A pipeline, its teacher and its judge: where a sweep's pictures are drawn, scored and kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from posthoc import progress
from posthoc.families.pipelines.denoiser import PipelineDenoiser
from posthoc.families.pipelines.settings import DrawSettings
from posthoc.families.pipelines.task import PipelineTask
from posthoc.methods.fitting.teacher import Teacher
from posthoc.methods.pixels import NotFinite
from posthoc.scoring.scorer import SEARCH_SEEDS
from posthoc.search.finished.likeness import Likeness
from posthoc.search.finished.prompts import Prompts
from posthoc.search.store import RowStore
from posthoc.tasks.model import Model


@dataclass(frozen=True)
class Sampler:
    """A candidate."""

    key: str
    settings: DrawSettings = field(compare=False)
    label: str = field(compare=False)
    calls: int = field(compare=False)

    def __str__(self) -> str:
        return self.label

    def record(self) -> dict[str, Any]:
        return {"settings": self.settings.model_dump(mode="json", exclude={"fitted", "wiring", "prompts"})}


@dataclass(frozen=True)
class Draws:
    """Seeds from `first` on, which take the prompts in turn."""

    first: int
    texts: tuple[str, ...]

    def seeds(self, places: range) -> range:
        return range(self.first + places.start, self.first + places.stop)

    def prompts(self, places: range) -> list[str] | None:
        return [self.texts[place % len(self.texts)] for place in places] if self.texts else None


class Studio:
    def __init__(
        self,
        model: Model,
        denoiser: PipelineDenoiser,
        teacher_levels: Sequence[float],
        likeness: Likeness,
        prompts: Prompts,
        store: RowStore,
    ) -> None:
        self.model, self.denoiser, self.likeness, self.store = model, denoiser, likeness, store
        self.drawer = cast(PipelineTask, model.task).drawer
        self.teacher_levels = teacher_levels
        self.searching, self.confirming = Draws(SEARCH_SEEDS, prompts.fitting), Draws(0, prompts.confirming)
        self.bar = progress.Bar("", None, 0)
        """Counts network calls."""
        self._shown: dict[tuple[Draws, int], tuple[Tensor, Tensor]] = {}

    @property
    def teacher_calls(self) -> int:
        return (len(self.teacher_levels) - 1) * self.denoiser.wiring.passes

    def _paths(self, draws: Draws, places: range) -> Tensor:
        """For each seed, the teacher's states from its noise down to its result."""
        paths = []
        for start in range(0, len(places), self.denoiser.batch):
            part = places[start : start + self.denoiser.batch]
            with self.model.sampling():
                paths.append(self.denoiser.path(draws.seeds(part), draws.prompts(part), self.teacher_levels))
            self.bar.advance(len(part) * self.teacher_calls)
        return torch.cat(paths)

    def teacher(self, count: int) -> Teacher:
        """Its paths from the first noises of the search."""
        paths = self.store.rows(["paths"], count, lambda places: self._paths(self.searching, places))
        return self.denoiser.teacher(paths, self.teacher_levels)

    def decode(self, final: Tensor, draws: Draws, first: int = 0) -> Tensor:
        with self.model.sampling():
            return self.denoiser.decode(
                final.to(self.drawer.device), draws.prompts(range(first, first + len(final)))
            )

    def teachers_pictures(self, draws: Draws, count: int) -> tuple[Tensor, Tensor]:
        """They and their features."""

        def draw(places: range) -> Tensor:
            if draws == self.searching:
                final = self.teacher(places.stop).final[places.start :]
            else:
                final = self._paths(draws, places)[:, -1]
            return self.decode(final, draws, places.start)

        if (draws, count) not in self._shown:
            pictures = self.store.rows(["pictures", draws.first], count, draw)
            self._shown[draws, count] = pictures, self.likeness.features(pictures)
        return self._shown[draws, count]

    def predict(self, x: Tensor, level: float, guided: bool) -> tuple[Tensor, Tensor | None]:
        """For the first noises of the search."""
        self.bar.advance(len(x) * (self.denoiser.wiring.passes if guided else 1))
        with self.model.sampling():
            return self.denoiser.predict(x, level, guided, self.searching.prompts(range(len(x))))

    def draw(self, model: Model, draws: Draws, places: range) -> Tensor:
        texts = draws.prompts(places)
        batches = model.batches(draws.seeds(places), {"caption": texts} if texts else {})
        return torch.cat([pictures for _, pictures in batches])

    def with_sampler(self, sampler: Sampler) -> Model:
        return replace(self.model, settings=sampler.settings)

    def rows(self, sampler: Sampler, draws: Draws, count: int, taught: int) -> Tensor:
        """`Likeness.rows` of its first `count` pictures. The teacher draws `taught` of them."""
        teachers, features = self.teachers_pictures(draws, taught)

        def compute(places: range) -> Tensor:
            self.bar.advance(len(places) * sampler.calls)
            try:
                pictures = self.draw(self.with_sampler(sampler), draws, places)
            except NotFinite:
                return torch.full((len(places), 1 + features.shape[1]), torch.nan)
            return self.likeness.rows(pictures, teachers[places.start : places.stop])

        return self.store.rows([draws.first, sampler.key], count, compute)
