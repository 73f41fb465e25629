"""What the classifiers of texts and of images share: their outputs' names, and their measures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.errors import PosthocError, suggestion
from posthoc.metrics.estimate import Estimate
from posthoc.search.scores.base import Score

_MEASURES = {
    "loss": ("loss", "The mean cross-entropy of the right class on held-out examples."),
    "accuracy": ("accuracy", "The share of held-out examples whose likeliest class is the right one."),
    "f1": ("F1", "Of class 1 where there are two classes, and else the mean over the classes (macro F1)."),
}


def outputs_for(classes: Sequence[str], config: Any, where: object) -> list[int]:
    """The model's output for each class, by its name or else by its number. The order is never guessed."""
    known = {str(name): int(number) for number, name in config.id2label.items()}
    folded = {name.casefold(): number for name, number in known.items()}
    if all(name in known for name in classes):
        return [known[name] for name in classes]
    if len(folded) == len(known) and all(name.casefold() in folded for name in classes):
        return [folded[name.casefold()] for name in classes]
    numbers = {str(number) for number in range(config.num_labels)}
    if all((name.lstrip("0") or "0") in numbers for name in classes):
        return [int(name) for name in classes]
    unknown = next((name for name in classes if name not in known and name not in numbers), classes[0])
    if all(name.startswith("LABEL_") for name in known) and not unknown.lstrip("-").isdecimal():
        raise PosthocError(
            f"the checkpoints store no class names, so the order of '{unknown}' and the other classes of "
            f"{where} is unknown. Name the classes by their numbers in training, or save a config with "
            "id2label into the run's folder."
        )
    raise PosthocError(
        f"the model has no class '{unknown}', which {where} has.{suggestion(unknown, known)} "
        f"Name the classes as the model does, or by their numbers from 0 to {config.num_labels - 1}."
    )


def f1_score(right: np.ndarray, chosen: np.ndarray, classes: int) -> Estimate:
    """F1 is 2 hits / (truths + choices), a ratio of two means, which gives each example's influence."""
    scored = [1] if classes == 2 else np.union1d(right, chosen)
    value, influence = 0.0, np.zeros(len(right))
    for one in scored:
        hits = 2.0 * ((right == one) & (chosen == one))
        mentions = 1.0 * (right == one) + (chosen == one)
        if mentions.any():
            ratio = Estimate.ratio_of(hits, mentions)
            value += ratio.value / len(scored)
            influence += np.asarray(ratio.influence) / len(scored)
    return Estimate(float(value), influence)


class ClassScore(Score):
    """Its rows hold an example's loss, its right class and the model's choice."""

    is_known = True

    def __init__(self, metric: str | None, config: Any) -> None:
        self.name = (metric or "loss").lower()
        if self.name not in _MEASURES:
            raise PosthocError(f"a classifier's metric is loss, accuracy or f1, not '{metric}'.")
        self.title, self.meaning = _MEASURES[self.name]
        self.maximize, self._classes = self.name != "loss", config.num_labels
        others = {name: measure for name, measure in _MEASURES.items() if name not in (self.name, "loss")}
        self.figures = {
            name: {"title": title, "meaning": meaning, "is_share": True}
            for name, (title, meaning) in others.items()
        }

    @staticmethod
    def rows(logits: Tensor, right: Tensor) -> Tensor:
        logits = logits.float().cpu()
        return torch.stack([F.cross_entropy(logits, right, reduction="none"), right, logits.argmax(1)], 1)

    def estimate(self, rows: Tensor) -> tuple[Estimate, dict[str, Estimate]]:
        losses, right, chosen = rows.T.double().numpy()
        measures = {
            "loss": Estimate.mean_of(losses),
            "accuracy": Estimate.mean_of(right == chosen),
            "f1": f1_score(right, chosen, self._classes),
        }
        return measures[self.name], {name: measures[name] for name in self.figures}
