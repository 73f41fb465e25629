"""Classes, vector labels and prompts, as networks take them."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.data.types import Batch, DataSpec
from posthoc.devices import to_device
from posthoc.errors import PosthocError, suggestion

Label = int | str
"""A class's number or name. Text is a name if a class has that name, and else a number."""


def class_numbers(classes: Sequence[str], labels: Any, count: int) -> list[int]:
    """For `count` seeds, from one `Label` or one for each."""
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if isinstance(labels, str) or not isinstance(labels, Sequence):
        return [_class_number(classes, labels)] * count
    if len(labels) != count:
        raise PosthocError(f"there are {len(labels)} labels for {count} seeds. Give one, or one a seed.")
    return [_class_number(classes, label) for label in labels]


def _class_number(classes: Sequence[str], label: Label) -> int:
    if not classes:
        raise PosthocError("this model was trained without classes, so none can be chosen.")
    if label in classes:
        return classes.index(label)
    if not re.fullmatch(r"-?\d{1,18}(\.0)?", str(label)):
        raise PosthocError(f"this model has no class '{label}'.{suggestion(str(label), classes)}")
    number = int(str(label).removesuffix(".0"))
    if not 0 <= number < len(classes):
        raise PosthocError(f"class {label} is out of range: this model has classes 0 to {len(classes) - 1}.")
    return number


def label_vectors(spec: DataSpec, batch: Batch, count: int, device: torch.device) -> Tensor | None:
    """(count, spec.label_width), or None for data without labels. A row of zeros means no label."""
    if not spec.label_width:
        return None
    if "label" not in batch:
        return torch.zeros(count, spec.label_width, device=device)
    label = to_device(batch["label"], device)
    return (label if label.ndim == 2 else F.one_hot(label, spec.label_width)).float()


def with_prompts(condition: Batch, seeds: Sequence[int], prompts: Sequence[str]) -> Batch:
    """`condition` with a caption for each seed: its own, or else `prompts` in turn."""
    if "caption" in condition:
        return condition
    if not prompts:
        raise PosthocError(
            "this model draws from text. Give a prompt: --prompt TEXT, --prompts FILE, or prompt= in Python."
        )
    return condition | {"caption": [prompts[seed % len(prompts)] for seed in seeds]}
