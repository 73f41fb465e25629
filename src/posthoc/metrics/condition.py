"""What a sample was asked to show, as numbers that a metric can compare."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from posthoc.data.types import Batch

ConditionKey = Literal["label", "caption"]
CAPTION_WIDTH = 512
# Chinese, Japanese and Thai put no spaces between words, so there each character is a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def condition_key(batch: Batch) -> ConditionKey | None:
    """Which part of a batch is its condition. A caption says more than a label."""
    if "caption" in batch:
        return "caption"
    return "label" if "label" in batch else None


def condition_of(batch: Batch, key: ConditionKey | None = None) -> Tensor | None:
    """int64 classes (N,), or float32 embeddings (N, d) of captions or vector labels, on the CPU."""
    key = key or condition_key(batch)
    if key not in batch:
        return None
    if key == "caption":
        return _hashed_words(batch["caption"])
    labels = torch.as_tensor(batch["label"]).cpu()
    return labels.long() if labels.ndim == 1 else labels.float()


def _hashed_words(captions: Sequence[str]) -> Tensor:
    """Unit vectors of words and word pairs, by signed feature hashing (Weinberger et al. 2009)."""
    counts = torch.zeros(len(captions), CAPTION_WIDTH)
    for row, caption in zip(counts.numpy(), captions, strict=True):
        words = _WORD.findall(caption.casefold()) or [caption]
        for term in (*words, *pairwise(words)):
            rest, place = divmod(xxhash.xxh3_64_intdigest(ascii(term).encode()), CAPTION_WIDTH)
            row[place] += 1 if rest % 2 else -1
    return F.normalize(counts, dim=1)


class Groups:
    """Real items, numbered by their distinct conditions."""

    def __init__(self, condition: Tensor) -> None:
        self.conditions, self.of_real, self.sizes = condition.unique(
            dim=0, return_inverse=True, return_counts=True
        )
        self._numbers = {row.tobytes(): number for number, row in enumerate(self.conditions.numpy())}

    def __len__(self) -> int:
        return len(self.sizes)

    def find(self, condition: Tensor) -> Tensor:
        """Each row's group, or -1 where no real item has its condition."""
        rows = condition.to(self.conditions.dtype).numpy()
        return torch.tensor([self._numbers.get(row.tobytes(), -1) for row in rows])
