"""A transformers image classifier's loss and accuracy on labelled images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.data.config import DataConfig
from posthoc.data.readers.splits import UNSEEN
from posthoc.data.sources import open_data
from posthoc.ema.point import Weights
from posthoc.errors import PosthocError, suggestion
from posthoc.media.images import to_pil
from posthoc.metrics.reference import shuffled
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial
from posthoc.search.scores.pretrained import Pretrained

_PROCESSOR_FILE = "preprocessor_config.json"
_BATCH, _STATISTICS_IMAGES = 64, 512
_ACCURACY = "The share of held-out images whose likeliest class is the right one."
_WARPED_FROM = 384
"""ConvNeXt's and ResNet's processor crops only below this size."""


def _reading(processor: Any) -> dict[str, Any]:
    """The size and fit at which the processor has no resizing left to do."""
    size = dict(processor.size or {}) if processor.do_resize else {}
    if size.get("height"):
        return {"resolution": (size["height"], size["width"]), "fit": "stretch"}
    if not (edge := size.get("shortest_edge")):
        return {"resolution": "native"}
    if share := getattr(processor, "crop_pct", None):
        if edge >= _WARPED_FROM:
            return {"resolution": edge, "fit": "stretch"}
        return {"resolution": int(edge / share)}
    return {"resolution": edge}


class ClassifierScore(Score):
    name = title = "loss"
    meaning = "The mean cross-entropy of the right class on held-out images."
    figures = {"accuracy": {"title": "accuracy", "meaning": _ACCURACY, "is_share": True}}  # noqa: RUF012
    is_known = True

    def __init__(
        self, like: Path, data: str, base: str | None, metric: str | None, device: torch.device
    ) -> None:
        if metric not in (None, "loss", "accuracy"):
            raise PosthocError(f"a classifier's metric is loss or accuracy, not '{metric}'.")
        if metric == "accuracy":
            self.name = self.title = metric
            self.meaning, self.maximize, self.figures = _ACCURACY, True, {}
        self._models, self._device = Pretrained(like, "AutoModelForImageClassification", base, device), device
        self._processor = self._models.companion("AutoImageProcessor", "image processor", _PROCESSOR_FILE)
        channels = getattr(self._models.config, "num_channels", 3)
        config = DataConfig(path=data, split=UNSEEN, channels=channels, **_reading(self._processor))
        self._images = open_data(config, adjustable=False).reference
        self.examples, self._order = len(self._images), shuffled(len(self._images))
        if self.examples < FEWEST_EXAMPLES or not self._images.spec.classes:
            raise PosthocError(
                f"{data} should hold at least {FEWEST_EXAMPLES} images, in a folder for each class."
            )
        self.statistics_cost = min(_STATISTICS_IMAGES, self.searched)
        self.data = f"{data}: {self.examples:,} images in {len(self._images.spec.classes)} classes"
        preparation = self._processor.to_dict()
        self.identity = [self._images.fingerprint(), self.name, preparation, self._models.identity]

    def _output_of_each_class(self) -> Tensor:
        """By the model's names for them. A model that has none takes them as numbers, or else in order."""
        classes = self._images.spec.classes
        known = {str(name): int(number) for number, name in self._models.config.id2label.items()}
        if all(name in known for name in classes):
            return torch.tensor([known[name] for name in classes])
        if all(name.isdecimal() and int(name) < len(known) for name in classes):
            return torch.tensor([int(name) for name in classes])
        if len(classes) == len(known) and all(name.startswith("LABEL_") for name in known):
            return torch.arange(len(classes))
        unknown = next(name for name in classes if name not in known)
        raise PosthocError(
            f"the model has no class '{unknown}'.{suggestion(unknown, known)} "
            "Name the folders as its classes, or by their numbers."
        )

    def _batches(self, examples: range, model: Any) -> Iterator[tuple[Tensor, Tensor]]:
        for part in torch.tensor(self._order)[examples].tensor_split(-(-len(examples) // _BATCH)):
            batch = self._images.load(part.tolist())
            pixels = self._processor([*map(to_pil, batch["image"])], return_tensors="pt")["pixel_values"]
            yield pixels.to(self._device, model.dtype), batch["label"]

    @torch.no_grad()
    def part(self, trial: Trial, examples: range) -> Tensor:
        model, rows = self._models.open(trial), []
        outputs = self._output_of_each_class()
        for pixels, labels in self._batches(examples, model):
            logits, right = model(pixel_values=pixels).logits.float().cpu(), outputs[labels]
            losses = F.cross_entropy(logits, right, reduction="none")
            rows.append(torch.stack([losses, logits.argmax(1) == right], 1))
        return torch.cat(rows)[:, 1:] if self.maximize else torch.cat(rows)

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
        return dict(model.state_dict())

    def complete(self, model: Path) -> None:
        if not (model / _PROCESSOR_FILE).is_file():
            self._processor.save_pretrained(model)
