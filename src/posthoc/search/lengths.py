"""What the record says of a search over a `Space` of EMA lengths, for a run and for `posthoc.sweep`."""

from typing import Any

from posthoc.ema.collection import SnapshotSet
from posthoc.errors import quietly
from posthoc.report.record import Record
from posthoc.search.engine import Search
from posthoc.search.recording import finite
from posthoc.search.space import Candidate

_POOR_RECONSTRUCTION = 0.3


def row_with_error(snapshots: SnapshotSet, candidate: Candidate) -> dict[str, Any]:
    """Its plain values, and how well the snapshots can represent its length."""
    point, error = candidate.point, None
    if point.std is not None:
        with quietly():
            error = finite(snapshots.predicted_error(point.std, point.at))
    return candidate.record() | {"predicted_error": error}


def describe_search(search: Search, winner: Candidate, record: Record) -> None:
    space = search.space
    if space.groups and not winner.point.groups:
        record.notes.append("Separate lengths for groups of layers won nothing beyond the noise.")
    if winner in search.values:
        record.notes += space.ends_reached(search.values[winner])
    error = record.winner.predicted_error or 0
    if error > _POOR_RECONSTRUCTION:
        record.notes.append(
            f"The snapshots only approximate the winner's length (predicted error {error:.2f}). "
            "Its score is that of the weights as they were reconstructed."
        )
    record.details["defaults"] = next(iter(space.baselines.values()), winner).record()["settings"]
