"""Why an average may be poor, and what would help. Each remedy is solved for before it is advised."""

import math

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.plans import WeightedSum
from posthoc.ema.profiles import PLAIN, PowerProfile

POOR_ERROR = 0.25
_STDS = (0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)


def is_doubtful(target: WeightedSum) -> bool:
    return target.error is None or target.error > POOR_ERROR


def _better_request(target: WeightedSum, error: float, snapshots: SnapshotSet) -> str | None:
    """The smallest change that gives a good average, if there is one."""
    (drift,) = snapshots.targets([target.profile], target.time)
    if not is_doubtful(drift):
        return f"The drift solver's is {drift.error:.2g}"
    stored = snapshots.sources(target.time)[-1].time
    (later,) = snapshots.targets([target.profile], stored)
    if not is_doubtful(later):
        return f"At {stored:,} {snapshots.unit}, where there is a snapshot, it is {later.error:.2g}"
    errors = {other.profile: other.error or 0.0 for other in snapshots.targets(_STDS, target.time)}
    good = [profile for profile in errors if errors[profile] <= POOR_ERROR]
    asked = target.profile.std if isinstance(target.profile, PowerProfile) else None
    if good and asked:
        best = min(good, key=lambda profile: abs(math.log(getattr(profile, "std", asked) / asked)))
    else:
        best = min(errors, key=errors.__getitem__)
    return f"For {best} it is {errors[best]:.2g}" if errors[best] < 0.8 * error else None


def doubt(target: WeightedSum, snapshots: SnapshotSet) -> str:
    where = f"at {target.time:,} {snapshots.unit}"
    if target.error is None:
        return f"the plain weights {where} were not stored, so they are estimated."
    sentences = [
        f"{target.profile} {where} has a predicted error of {target.error:.2g}, "
        "where 1 is no better than the plain weights",
        _better_request(target, target.error, snapshots),
    ]
    if all(snapshot.profile == PLAIN for snapshot in snapshots.snapshots):
        times = snapshots.times
        sentences.append(
            f"The {len(times)} checkpoints span {times[0]:,} to {times[-1]:,} {snapshots.unit}, and the even "
            f"mean of the last few is exact (posthoc reconstruct --last {len(times)}). Next time, keep more"
        )
    else:
        sentences.append("Next time, track this length or snapshot more often")
    return ". ".join(filter(None, sentences)) + "."
