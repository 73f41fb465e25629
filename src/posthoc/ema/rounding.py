"""How much of the difference between snapshots is only the rounding of their storage."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from posthoc.ema.snapshots import Snapshot
from posthoc.ema.solver import MIN_RIDGE, covariance
from posthoc.ema.summing import floats
from posthoc.weights.layout import Files

_FRACTION_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
_PLACES, _RUN = 64, 128  # The probe reads this many runs of this many values.
_EARLIER = (0.9, 0.75, 0.5)


def ridge(rounding: float, dtype: str) -> float:
    """The solver's, for a snapshot in `dtype`. `rounding` is what `measure_rounding` gives."""
    return float(np.clip(rounding * 4.0 ** -_FRACTION_BITS.get(dtype, 23), MIN_RIDGE, 1))


def main_dtype(snapshot: Snapshot) -> str:
    sizes: Counter[str] = Counter()
    for name, entry in snapshot.entries.items():
        sizes[entry.dtype] += entry.numel * snapshot.is_averaged(name)
    return max(sizes, key=sizes.__getitem__, default="float32")


def _places(snapshot: Snapshot) -> list[tuple[str, int, int]]:
    dtype = main_dtype(snapshot)
    names = sorted(n for n, e in snapshot.entries.items() if snapshot.is_averaged(n) and e.dtype == dtype)
    names = names if dtype in _FRACTION_BITS else []
    ends = np.cumsum([0, *(snapshot.entries[name].numel for name in names)])
    places = []
    for position in np.unique(np.arange(_PLACES) * ends[-1] // _PLACES) if ends[-1] else ():
        index = np.searchsorted(ends, position, side="right") - 1
        places.append((names[index], int(position - ends[index]), int(min(_RUN, ends[index + 1] - position))))
    return places


def _probe(snapshot: Snapshot, places: list[tuple[str, int, int]]) -> np.ndarray:
    parts = [np.zeros(0)]
    with Files() as files:
        for name, start, count in places:
            entry = snapshot.entries[name]
            bits = np.empty(count, floats.bits_type(entry.dtype))
            files.read(entry, start, bits.data.cast("B"))
            parts.append(floats.decode(bits, entry.dtype))
    return np.concatenate(parts)


@np.errstate(all="ignore")
def measure_rounding(snapshots: Sequence[Snapshot]) -> float:
    """The variance of rounding the weights to no fraction bits, over the run's drift variance.

    It compares a few thousand weights of the last snapshot with those of a few earlier ones.
    """
    last, places = snapshots[-1], _places(snapshots[-1])
    others = sorted(snapshots[:-1], key=lambda other: other.profile != last.profile)
    chosen = [
        min(others, key=lambda other: abs(other.time - share * last.time)) for share in _EARLIER if others
    ]
    values = np.array([_probe(snapshot, places) for snapshot in [last, *chosen]])
    # Frozen weights round the same way every time, so only those that move count.
    values = values[:, (np.abs(values) < 1e30).all(0) & (values != values[0]).any(0)]
    if not values.size:
        return 0.1  # Typical of a run from scratch.
    averages = [snapshot.average for snapshot in [last, *chosen]]
    kernel = covariance(averages, averages) / averages[0][0]
    expected = (kernel[0, 0] + kernel.diagonal() - 2 * kernel[0]).sum()
    drift = np.square(values - values[0]).mean(1).sum() / expected
    spacing = np.where(values[0] == 0, 0, np.ldexp(0.5, np.frexp(values[0])[1]))
    return float(np.square(spacing).mean() / 12 / drift)
