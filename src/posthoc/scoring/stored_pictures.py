"""A folder of pictures in the place of a model, so that it can be compared with models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posthoc.data.types import Batch, Dataset
from posthoc.metrics.reference import shuffled
from posthoc.schema import Section
from posthoc.tasks.base import Setup, Task
from posthoc.tasks.model import Model
from posthoc.training.phase import Phase


class StoredPictures(Task):
    """Its sample for seed s is picture s, in an order that mixes any subfolders."""

    def __init__(self, pictures: Dataset, device: torch.device) -> None:
        super().__init__(Setup(pictures.spec.replace(classes=(), label_dim=0, captioned=False)))
        self.pictures, self._order, self._device = pictures, shuffled(len(pictures)), device

    @property
    def device(self) -> torch.device:
        return self._device

    def phases(self) -> list[Phase]:
        return []

    def calls(self, settings: Any) -> int:
        return 0

    def sample(self, seeds: Sequence[int], condition: Batch, settings: Any) -> Tensor:
        return self.pictures.load([self._order[seed % len(self._order)] for seed in seeds])["image"]

    def as_model(self) -> Model:
        return Model(self, Section(), {})
