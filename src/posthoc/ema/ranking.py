"""Checkpoints in the order of the validation figures that their trainer stored."""

from collections.abc import Sequence

from posthoc.ema.snapshots import Snapshot
from posthoc.errors import PosthocError, first_few, warn


def worst_first(snapshots: Sequence[Snapshot], maximize: bool | None = None) -> list[Snapshot]:
    """Those that have a figure. Of two with the same figure, the later is the better."""
    figures = {snapshot: snapshot.figure for snapshot in snapshots if snapshot.figure}
    folder, names = snapshots[0].path.parent, sorted({figure.name for figure in figures.values()})
    if not figures:
        raise PosthocError(
            f"the checkpoints in {folder} store no validation figure, so the best are unknown. "
            "Average the last ones, or have `posthoc sweep` score them."
        )
    if len(names) > 1:
        raise PosthocError(
            f"the checkpoints in {folder} store different figures ({', '.join(names)}), which cannot be "
            "compared. Move those of one kind to another folder."
        )
    if maximize is None:
        directions = {figure.maximize for figure in figures.values()} - {None}
        if len(directions) != 1:
            raise PosthocError(
                f"it is not known whether a higher '{names[0]}' is better. "
                "Give --maximize or --minimize, or maximize= in Python."
            )
        maximize = directions.pop()
    if without := [snapshot.name for snapshot in snapshots if snapshot not in figures]:
        warn(f"left out of the best, for lack of a stored '{names[0]}': {first_few(without)}.")
    sign = 1 if maximize else -1
    return sorted(figures, key=lambda snapshot: (sign * figures[snapshot].value, snapshot.time))
