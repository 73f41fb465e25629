"""A transformers image classifier's loss, accuracy and F1 on labelled images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posthoc.data.config import DataConfig
from posthoc.data.readers.splits import UNSEEN
from posthoc.data.sources import open_data
from posthoc.ema.point import Weights
from posthoc.errors import PosthocError
from posthoc.media.images import to_pil
from posthoc.metrics.reference import shuffled
from posthoc.search.scores.base import FEWEST_EXAMPLES, Trial
from posthoc.search.scores.transformers.classes import ClassScore, outputs_for
from posthoc.search.scores.transformers.loading import OWN_TRAINER, LoadedModel

_PROCESSOR_FILE = "preprocessor_config.json"
_BATCH, _STATISTICS_IMAGES = 64, 512
_WARPED_FROM = 384
"""ConvNeXt's and ResNet's processor crops only below this size."""


def _reading(processor: Any) -> dict[str, Any]:
    """The size and fit at which the processor has no resizing left to do."""
    size = dict(processor.size or {}) if processor.do_resize else {}
    if size.get("height"):
        return {"resolution": (size["height"], size["width"]), "fit": "stretch"}
    edge = size.get("shortest_edge")
    if not edge:
        return {"resolution": "native"}
    if share := getattr(processor, "crop_pct", None):
        if edge >= _WARPED_FROM:
            return {"resolution": edge, "fit": "stretch"}
        return {"resolution": int(edge / share)}
    return {"resolution": edge}


class ImageClassifierScore(ClassScore):
    def __init__(
        self, like: Path, data: str, base: str | None, metric: str | None, device: torch.device
    ) -> None:
        self._models = LoadedModel(like, base, device, "AutoModelForImageClassification")
        kind = type(self._models.outline).__name__
        if "ForImageClassification" not in kind:
            raise PosthocError(f"--data scores image classifiers, and {like} holds a {kind}. {OWN_TRAINER}")
        super().__init__(metric, self._models.config)
        self._processor = self._models.companion("AutoImageProcessor", "image processor", _PROCESSOR_FILE)
        channels = getattr(self._models.config, "num_channels", 3)
        config = DataConfig(path=data, split=UNSEEN, channels=channels, **_reading(self._processor))
        self._images = open_data(config, adjustable=False).reference
        self.examples, self._order = len(self._images), shuffled(len(self._images))
        if self.examples < FEWEST_EXAMPLES or not self._images.spec.classes:
            raise PosthocError(
                f"{data} should hold at least {FEWEST_EXAMPLES} images, in a folder for each class."
            )
        self._outputs = torch.tensor(outputs_for(self._images.spec.classes, self._models.config, data))
        self.statistics_cost = min(_STATISTICS_IMAGES, self.searched // 2)
        self.data = f"{data}: {self.examples:,} images in {len(self._images.spec.classes)} classes"
        preparation = self._processor.to_dict()
        self.identity = [
            self._images.fingerprint(),
            self._outputs.tolist(),
            preparation,
            self._models.identity,
        ]

    def _batches(self, examples: range, model: Any) -> Iterator[tuple[Tensor, Tensor]]:
        for part in torch.tensor(self._order)[examples].tensor_split(-(-len(examples) // _BATCH)):
            batch = self._images.load(part.tolist())
            pixels = self._processor([*map(to_pil, batch["image"])], return_tensors="pt")["pixel_values"]
            yield pixels.to(model.device, model.dtype), batch["label"]

    @torch.no_grad()
    def part(self, trial: Trial, examples: range) -> Tensor:
        model, rows = self._models.open(trial), []
        for pixels, labels in self._batches(examples, model):
            rows.append(self.rows(model(pixel_values=pixels).logits, self._outputs[labels]))
        return torch.cat(rows)

    @torch.no_grad()
    def statistics(self, trial: Trial) -> Weights:
        """From the images that the search sees. Dropout stays off."""
        model = self._models.open(trial)
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                layer.reset_running_stats()
                layer.train().momentum = None
        for pixels, _ in self._batches(range(self.statistics_cost or 0), model):
            model(pixel_values=pixels)
        self._models.forget()
        return dict(model.state_dict())

    def complete(self, model: Path) -> None:
        if not (model / _PROCESSOR_FILE).is_file():
            self._processor.save_pretrained(model)

    def close(self) -> None:
        self._models.close()
