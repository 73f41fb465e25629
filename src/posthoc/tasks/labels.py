"""Classes and vector labels, as networks take them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.data.types import Batch, DataSpec


def label_vectors(spec: DataSpec, batch: Batch, count: int, device: torch.device) -> Tensor | None:
    """(count, spec.label_width), or None for data without labels. A row of zeros means no label."""
    if not spec.label_width:
        return None
    if "label" not in batch:
        return torch.zeros(count, spec.label_width, device=device)
    label = batch["label"].to(device)
    return (label if label.ndim == 2 else F.one_hot(label, spec.label_width)).float()
