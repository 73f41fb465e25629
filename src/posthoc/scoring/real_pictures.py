"""What a report shows beside samples: each one's class or prompt, and a real picture of the same."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posthoc.data.sets.views import for_scoring
from posthoc.data.types import Batch
from posthoc.metrics.reference import shuffled
from posthoc.scoring.scorer import Scorer

_REAL_ITEMS_SEARCHED = 256


def _conditions(batch: Batch, key: str | None) -> list[Any]:
    if key is None or key not in batch:
        return []
    return list(batch[key]) if key == "caption" else torch.as_tensor(batch[key]).tolist()


def asked_of(scorer: Scorer, count: int, classes: Sequence[str]) -> list[str]:
    asked = _conditions(scorer.condition(range(count)), scorer.condition_key)
    return [item if isinstance(item, str) else classes[item] for item in asked if not isinstance(item, list)]


def real_images(scorer: Scorer, count: int) -> Tensor | None:
    """Of the same class or caption as the sample in each place, where one is found."""
    if scorer.real is None or scorer.real.spec.kind != "pixels":
        return None
    if scorer.takes_sources:
        return scorer.pairs.pictures(range(count))
    real, key = for_scoring(scorer.real), scorer.condition_key
    wanted = _conditions(scorer.condition(range(count)), key)
    order = shuffled(len(real))[: _REAL_ITEMS_SEARCHED if wanted else count]
    found: dict[int, Tensor] = {}
    for item in order:
        batch = real.load([item])
        (own,) = _conditions(batch, key) or [None]
        places = [place for place in range(count) if place not in found]
        matching = [place for place in places if not wanted or own is None or wanted[place] == own]
        found |= dict.fromkeys(matching[:1], batch["image"][0])
        if len(found) == count:
            break
    blank = torch.full_like(real.load([0])["image"][0], 255)
    return torch.stack([found.get(place, blank) for place in range(count)])
