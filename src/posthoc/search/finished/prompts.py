"""The prompts that a sampler is fitted on, and those that confirm it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

BUILT_IN = (
    "a photo of an old fisherman in a yellow raincoat",
    "a red fox asleep in the snow",
    "a narrow street at night with neon signs, after rain",
    "a watercolour of a lighthouse on a cliff",
    "a bowl of cherries on a white table, studio light",
    "a woman reading in a sunlit cafe",
    "an anime drawing of a girl on a bicycle",
    "a misty pine forest at dawn, seen from above",
    "an oil painting of a harbour in a storm",
    "a blue vintage car parked beside a brick wall",
    "a close-up of a bee on a purple flower",
    "a 3D render of a small friendly robot",
    "a wide desert under a sky full of stars",
    "a black and white portrait of a laughing man",
    "a flat logo of an owl on a plain background",
    "a crowded market with baskets of spices",
    "two dogs running along a beach",
    "a modern living room with large windows",
    "a pencil sketch of a cathedral",
    "a dragon flying over a burning castle",
    "a shop sign that says OPEN",
    "a slice of chocolate cake on a green plate",
    "a child flying a kite in a green field",
    "a jellyfish glowing in dark water",
)


@dataclass(frozen=True)
class Prompts:
    """Both are empty for a model that takes no text."""

    fitting: tuple[str, ...] = ()
    confirming: tuple[str, ...] = ()

    @classmethod
    def split(cls, prompts: Sequence[str]) -> Self:
        """Every other one, so that a list sorted by subject gives both parts all subjects."""
        distinct = tuple(dict.fromkeys(prompts))
        return cls(distinct[::2], distinct[1::2] or distinct)

    @property
    def are_apart(self) -> bool:
        return self.fitting != self.confirming
