"""Making another finalist the winner of a finished sweep."""

import math
import tempfile
from pathlib import Path

import numpy as np

from posthoc.errors import PosthocError
from posthoc.metrics.estimate import Estimate
from posthoc.report.record import Record, RoleKind, ScoredRow
from posthoc.search.driver import publish
from posthoc.search.loras.finalists import Finalist, Finalists, grid_of, read_finalists
from posthoc.search.recording import finite
from posthoc.storage.copying import copy_inside, lies_inside
from posthoc.training.folder import RunFolder

SWEEPS_OWN = 1
"""The number of the finalist that the measures chose."""


class Result:
    """The folder of a sweep by pictures. Whoever changes it holds its lock."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.finalists = folder, Finalists.beside(folder)
        path = RunFolder(folder).sweep
        self.record = Record.read(path)
        self.drawn, rows = read_finalists(self.record, path)
        self.rows = {finalist.number: (row, finalist) for row, finalist in rows}
        if Path(self.record.best).name != self.record.best or not self.record.best.startswith("best"):
            raise PosthocError(f"{path} is damaged: it calls the winner '{self.record.best}'. Sweep again.")
        places = range(len(self.drawn.seeds))
        needed = [self.finalists.picture(number, place) for number in self.rows for place in places]
        needed += [self.finalists.model(number, self.record.best) for number in self.entrants]
        for file in [*needed, *map(self.finalists.original, self.drawn.yours)]:
            if not file.exists() or not lies_inside(file, folder):
                raise PosthocError(f"{file} is missing. Sweep again, which reuses the pictures that it has.")

    @property
    def entrants(self) -> list[int]:
        """In the sweep's order. A copy looks best of all, so a finalist that copies is left out."""
        rows = {number: row for number, (row, _) in sorted(self.rows.items())}
        sound = [
            number
            for number, row in rows.items()
            if row.score is not None and all(role.kind is not RoleKind.BASE for role in row.roles)
        ]
        original = [number for number in sound if "copies" not in rows[number].failed]
        return original if original[1:] else sound

    def restore(self) -> Record:
        """Go back to the winner that the folder had when it was opened."""
        pick = self.record.details.get("pick")
        return self.crown(next(iter(self.rows)), pick.get("note") if isinstance(pick, dict) else None)

    def crown(self, number: int, note: str | None) -> Record:
        """Rewrite `best`, the record and the report. `note` tells of a pick; without one, none was made."""
        record = self._record_with(number, note)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.folder) as scratch:
            written = Path(scratch)
            copy_inside(self.finalists.model(number, record.best), written / record.best, self.folder)
            publish(self.folder, record, written, grid_of(record, self.finalists), self.drawn.name)
        return record

    def _record_with(self, number: int, note: str | None) -> Record:
        record = self.record.model_copy(deep=True)
        earlier = record.details.pop("pick", None)
        if isinstance(earlier, dict):
            record.notes, record.delivered = list(earlier.get("notes", ())), earlier.get("delivered")
        rows = read_finalists(record, self.folder)[1]
        rows.sort(key=lambda pair: (pair[1].number != number, pair[1].number or math.inf))
        winner, chosen = rows[0]
        record.final = [row for row, _ in rows] + [
            row for row in record.final if "finalist" not in row.details
        ]
        for row, finalist in rows:
            gap = _likeness(winner, chosen) - _likeness(row, finalist)
            row.gap, row.gap_margin = finite(gap.value), finite(gap.margin)
            row.tie = row is not winner and abs(gap.value) <= (gap.margin or 0)
            if record.gain and record.gain.label == row.label:
                record.gain.value, record.gain.margin = row.gap, row.gap_margin
        record.winner = winner
        for checkpoint, weight in zip(record.checkpoints, chosen.weights, strict=False):
            checkpoint.weight = weight
        if note:
            record.details["pick"] = {"note": note, "notes": record.notes, "delivered": record.delivered}
            if number != SWEEPS_OWN:  # What was said of the winner was said of another.
                record.notes = [one for one in record.notes if "winner" not in one]
                record.delivered = None
            record.notes = [note, *record.notes]
        return record


def _likeness(row: ScoredRow, finalist: Finalist) -> Estimate:
    if row.score is None:
        return Estimate(-math.inf)
    return Estimate(row.score, np.array(finalist.likeness) if finalist.likeness else None)
