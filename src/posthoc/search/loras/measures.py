"""The four measures of a candidate's pictures: likeness, prompt following, variety and copying."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.data.types import DataSpec
from posthoc.metrics.copies import CopyCheck, Matches
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.default import judge_for
from posthoc.metrics.features.extractor import area_resize, with_channels
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.reference import shuffled
from posthoc.report.record import Column
from posthoc.search.loras.prompts import Shot
from posthoc.search.loras.subject import Subject, stills

LARGEST_EDGE = 224
_SMALLEST_SEEN = 112
_MOST_COMPARED = 256
_COLOUR_CELLS = (4, 4)

LIKENESS = Column(
    name="likeness",
    title="likeness",
    meaning="How much the pictures, taken together, resemble yours: 1 less the squared distance between "
    "their mean features. The nearest of yours is left out, so that a copy earns nothing by it.",
    lower_is_better=False,
)
FIGURES = {
    "following": Column(
        title="prompt following",
        meaning="How much of the base's response to a change of prompt is left. The base has 100%.",
        lower_is_better=False,
        is_share=True,
    ),
    "variety": Column(
        title="variety",
        meaning="How far two pictures of one prompt differ. Two of your own pictures have 100%.",
        lower_is_better=False,
        is_share=True,
    ),
    "copies": Column(
        title="copies",
        meaning="The pictures that repeat one of yours, also mirrored, shifted or blurred.",
        is_share=True,
    ),
}


def squares(samples: Tensor, largest: int = LARGEST_EDGE) -> Tensor:
    """The middle of each uint8 picture or clip, in colour, as it is measured."""
    pictures = with_channels(stills(samples), 3)
    height, width = pictures.shape[2:]
    side = min(height, width)
    middle = pictures.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
    if side <= largest:
        return middle
    return F.interpolate(middle.float(), largest, mode="bilinear", antialias=True).round().byte()


@dataclass(frozen=True)
class Seen:
    """What the measures need of some pictures, with a row for each."""

    shots: Sequence[Shot]
    features: Tensor
    """Unit vectors."""
    colours: Tensor
    matches: Matches
    is_sound: bool
    """False if all are black, as when a program's arithmetic overflowed."""

    def pairs(self, other: "Seen") -> tuple[Tensor, Tensor]:
        """Which of its pictures share their prompt with which of `other`, and which their seed."""
        same = [[(a.prompt == b.prompt, a.seed == b.seed) for b in other.shots] for a in self.shots]
        prompt, seed = torch.tensor(same).unbind(2)
        return prompt, seed


class Measures:
    def __init__(self, subject: Subject, edge: int, choice: FeatureChoice) -> None:
        """`edge` is that of the `squares` of the candidates' pictures."""
        self.originals = subject.at_size(edge)
        if choice.name == "auto" and choice.size is None and edge > 16:
            choice = replace(choice, size=max(edge, _SMALLEST_SEEN))
        self.extractor = judge_for(DataSpec(channels=3, height=edge, width=edge), choice)
        parts = torch.arange(len(self.originals)).split(64)
        pictures = torch.cat([squares(self.originals.load(part.tolist())["image"], edge) for part in parts])
        self._copies = CopyCheck(pictures, choice.device)
        self._own = F.normalize(self.extractor(pictures[shuffled(len(pictures))[:_MOST_COMPARED]]))
        count = len(self._own)
        self._own_variety = float((1 - self._own @ self._own.T).sum()) / (count * (count - 1))

    def see(self, pictures: Tensor, shots: Sequence[Shot]) -> Seen:
        pictures = squares(pictures)
        colours = area_resize(pictures / 255, _COLOUR_CELLS).flatten(1)
        features = F.normalize(self.extractor(pictures))
        is_sound = bool(pictures.any())
        return Seen(shots, features, colours, self._copies.match(pictures), is_sound)

    def likeness(self, seen: Seen) -> Estimate:
        """1 - |a - b|^2 for the two mean features, which is 1 - a.a + 2 a.b - b.b.

        a.b alone would be highest for a LoRA that draws only the subject's most typical picture.
        """
        across = (seen.features @ self._own.T).sort(1).values[:, :-1].mean(1)
        same_prompt, same_seed = seen.pairs(seen)
        # Pictures that share a seed or a prompt are more alike than two at random.
        unrelated = ~same_seed & ~same_prompt
        if not unrelated.any(1).all():
            unrelated = ~same_seed
        within = (seen.features @ seen.features.T * unrelated).sum(1) / unrelated.sum(1).clamp(min=1)
        value = 2 * across.mean() - within.mean() + self._own_variety
        return Estimate(float(value), Estimate.mean_of(2 * (across - within)).influence)

    def figures(self, seen: Seen, base: Seen | None) -> dict[str, Estimate]:
        """Those of `FIGURES` that these pictures can show."""
        figures = {
            "following": _following(seen, base) if base else None,
            "variety": self._variety(seen),
            "copies": Estimate.mean_of(seen.matches.copied),
        }
        return {name: figure for name, figure in figures.items() if figure is not None}

    def _variety(self, seen: Seen) -> Estimate | None:
        same_prompt, same_seed = seen.pairs(seen)
        partners = (same_prompt & ~same_seed).float()
        if not partners.any(1).all() or self._own_variety <= 0:
            return None
        distances = ((1 - seen.features @ seen.features.T) * partners).sum(1) / partners.sum(1)
        return Estimate.mean_of(distances / self._own_variety)


def _following(seen: Seen, base: Seen) -> Estimate | None:
    """The mean of the responses in features and in colours, each as a share of the base's own."""
    shares = []
    for kind in ("features", "colours"):
        own, usual = _response(seen, base, kind), _response(base, base, kind)
        if own and usual and usual.value > (usual.margin or 0):
            shares.append((own.value + cast(np.ndarray, own.influence)) / usual.value)
    return Estimate.mean_of(np.mean(shares, 0)) if shares else None


def _response(seen: Seen, base: Seen, kind: str) -> Estimate | None:
    """How far a change of prompt at one seed moves the pictures the way that it moves the base's.

    The base's way is taken from other seeds, or a candidate would score just for being near the base.
    """
    same_prompt, same_seed = seen.pairs(seen)
    partners = same_seed & ~same_prompt
    same_prompt, same_seed = seen.pairs(base)
    guides = (same_prompt & ~same_seed).float()
    if not partners.any(1).all() or not guides.any(1).all():
        return None
    partner = partners.float().argmax(1)
    own, expected = getattr(seen, kind), guides @ getattr(base, kind) / guides.sum(1, keepdim=True)
    moved, way = own - own[partner], expected - expected[partner]
    along, whole = (moved * way).sum(1).double(), way.square().sum(1).double()
    if not whole.any():
        return None
    # The slope of a regression, and each picture's influence on it.
    slope = along.sum() / whole.sum()
    return Estimate(float(slope), ((along - slope * whole) / whole.mean()).numpy())
