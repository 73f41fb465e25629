"""The one frame rate at which a run's clips play."""

from collections.abc import Iterable
from statistics import median_low

import numpy as np

from posthoc.data.sets.inventory import Inventory
from posthoc.limits import FASTEST_FPS, SLOWEST_FPS

_ALIKE = 1.05
"""Rates within this ratio, such as 29.97 and 30 or 24 and 25, count as one."""


def differ(one: float, other: float) -> bool:
    return max(one, other) > _ALIKE * min(one, other)


def stated_rates(inventory: Inventory) -> np.ndarray:
    """Of each usable video: `data.fps`, or else its own, which is 0 where it has none that is credible."""
    listing, given = inventory.listing, inventory.options.fps
    packed = np.array([listing.rates.get(listing.names[place], 0.0) for place in inventory.usable])
    rates = np.full(len(packed), given) if given else np.where(packed, packed, inventory.facts["rate"])
    return np.where((rates >= SLOWEST_FPS) & (rates <= FASTEST_FPS), rates, 0)


def clip_rates(inventory: Inventory) -> list[float]:
    """Of the videos that have one, each slowed by the middle of the spacing's range."""
    if not inventory.frames:
        return []
    rates = stated_rates(inventory)
    return (rates[rates > 0] / np.mean(inventory.options.frame_spacing)).tolist()


def frame_rate(clips: Iterable[float]) -> tuple[float | None, list[str]]:
    """The median of these rates, and a warning if they differ."""
    rates = list(clips)
    if not rates:
        return None, []
    chosen = max(median_low(rates), SLOWEST_FPS)
    if not differ(min(rates), max(rates)):
        return chosen, []
    return chosen, [
        f"the clips run at {min(rates):.4g} to {max(rates):.4g} frames a second. Frames are read as they "
        f"are, so motion differs in speed, and samples play at the median, {chosen:.4g}. data.fps gives "
        "all files another rate."
    ]
