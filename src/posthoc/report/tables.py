"""A sweep's record as tables of text, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from posthoc.models.choice import GUARD_NOTES
from posthoc.report.record import CHOICE, Column, Record, ScoredRow
from posthoc.report.sections import Table


def with_margin(value: float | None, margin: float | None, digits: int = 4, sign: str = "") -> str:
    if value is None:
        return "not finite"
    return f"{value:{sign}.{digits}g}" + (f" +/- {float(f'{margin:.2g}'):g}" if margin else "")


def headline(record: Record) -> str:
    """What the sweep gained over the model that the user would have taken without it."""
    gain, winner, title = record.gain, record.winner, record.metric.title
    if gain is None:
        return f"The winner scores {with_margin(winner.score, winner.margin)} in {title}."
    rival = f"what you would use without a sweep ({gain.over}: {gain.label})"
    if gain.label == winner.label:
        return f"Nothing beat {rival}, so that is the winner."
    if gain.value is None:
        return f"The winner scores {with_margin(winner.score, winner.margin)}; {rival} has no finite score."
    noise = ", which is within the noise" if abs(gain.value) <= (gain.margin or 0) else ""
    if gain.value < 0:  # That model costs more than was allowed, or fails a guard.
        behind = f"{with_margin(-gain.value, gain.margin, 3)} in {title} behind"
        failed = [guard for row in record.final if row.label == gain.label for guard in row.failed]
        if failed:
            faults = " and ".join(GUARD_NOTES[guard] for guard in failed)
            refusal = f"{rival[0].upper()}{rival[1:]} {faults}, so it cannot win."
            return f"{refusal} The winner is {behind} it{noise}."
        return f"The winner is {behind} {rival}{noise}."
    return f"The winner gains {with_margin(gain.value, gain.margin, 3)} in {title} over {rival}{noise}."


def _gap(row: ScoredRow, leader: ScoredRow) -> str:
    if row is leader:
        return ""
    return with_margin(row.gap, row.gap_margin, 3, "+") + ("  tie" if row.tie else "")


def _figure(row: ScoredRow, name: str, about: Column) -> str:
    value, margin = row.figure(name)
    if value is None:
        return ""
    shown = f"{value:.0%}" if about.is_share else with_margin(value, margin)
    guards = {name, f"yardstick_{name}", *(["yardstick_grain"] if name == "detail" else [])}
    return shown + ("  too poor" if guards & {*row.failed} else "")


def _scores(title: str, rows: Sequence[ScoredRow], first: str) -> dict[str, list[str]]:
    """The columns that all tables of scores have. `first` is what the top row is called."""
    return {
        "calls": [str(row.calls or "") for row in rows],
        title: [with_margin(row.score, row.margin) for row in rows],
        f"behind the {first} by": [_gap(row, rows[0]) for row in rows],
    }


def round_table(record: Record, rows: Sequence[ScoredRow]) -> Table:
    return _table({"candidate": [row.label for row in rows], **_scores(record.metric.title, rows, "leader")})


def _table(columns: Mapping[str, list[str]]) -> Table:
    """Without the columns that are empty."""
    filled = {title: cells for title, cells in columns.items() if any(cells)}
    return list(filled), [list(row) for row in zip(*filled.values(), strict=True)]


def role_of(row: ScoredRow, winner: ScoredRow) -> str:
    titles = [role.title for role in row.roles if role != CHOICE]
    # A title that another one continues would only repeat it.
    titles = [title for title in titles if not any(other.startswith(f"{title} ") for other in titles)]
    if row.label == winner.label:
        return ", ".join(["winner", *titles])
    return ", ".join(["the search's choice", *titles] if CHOICE in row.roles else titles)


def final_table(record: Record, labels: bool = True) -> Table:
    rows = record.final
    columns = {"": [role_of(row, rows[0]) for row in rows]}
    if labels:
        columns["candidate"] = [row.label for row in rows]
    columns |= _scores(record.metric.title, rows, "winner")
    for name, about in record.figures.items():
        title = about.title if labels else name.replace("_", " ")
        columns[title] = [_figure(row, name, about) for row in rows]
    return _table(columns)


def comparison_table(comparison: Mapping[str, Any]) -> Table:
    """Of what `posthoc.compare` returns."""
    rows = [ScoredRow.model_validate(row | {"label": row["model"]}) for row in comparison["rows"]]
    columns = {"model": [row.label for row in rows], **_scores(comparison["metric"]["title"], rows, "best")}
    for name, described in comparison["figures"].items():
        about = Column.model_validate(described)
        margins = [row.figure(name)[1] if about.is_share else None for row in rows]
        columns[name.replace("_", " ")] = [
            _figure(row, name, about) + (f" +/- {margin:.0%}" if margin else "")
            for row, margin in zip(rows, margins, strict=True)
        ]
    return _table(columns)


def colour_table(colours: Mapping[str, Any]) -> Table:
    """At lags that double, and at the last."""
    last = colours["lags"]
    lags = sorted({*(2**power for power in range(last.bit_length())), last})
    columns = {"frames later": list(map(str, lags))}
    for side in ("real", "generated"):
        if curve := colours[side]:
            cells = [f"{curve['mean'][lag]:.3f} +/- {curve['deviation'][lag]:.3f}" for lag in lags]
            columns[f"{side} ({curve['clips']:,} clips)"] = cells
    return _table(columns)


def colour_verdict(colours: Mapping[str, Any]) -> str:
    if colours["gap"] is None:
        return "The real curve needs the real videos themselves."
    side, meaning = ("above", "too little is new") if colours["excess"] > 0 else ("below", "too much changes")
    return (
        f"The mean gap over lags 1 to {colours['lags']} is {colours['gap']:.3f}. On average the generated "
        f"curve is {abs(colours['excess']):.3f} {side} the real one; far {side} means that {meaning}."
    )


def checkpoint_table(record: Record) -> Table:
    rows = record.checkpoints
    several = len({row.run for row in rows}) > 1
    stored = next((row.stored.name for row in rows if row.stored), "")
    columns = {
        "run": [row.title * several for row in rows],
        "checkpoint": [row.name for row in rows],
        record.unit: [f"{row.at:,}" for row in rows],
        f"stored {stored}": [f"{row.stored.value:.5g}" if row.stored else "" for row in rows],
        "weight in the winner": [f"{row.weight:.3g}" for row in rows],
    }
    return _table(columns)
