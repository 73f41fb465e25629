"""A sweep's record as tables of text, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]
Table = tuple[list[str], list[list[str]]]


def with_margin(value: float | None, margin: float | None, digits: int = 4, sign: str = "") -> str:
    if value is None:
        return "not finite"
    return f"{value:{sign}.{digits}g}" + (f" +/- {float(f'{margin:.2g}'):g}" if margin else "")


def _gap(row: Row, leader: Row) -> str:
    if row is leader:
        return ""
    return with_margin(row["gap"], row["gap_margin"], 3, "+") + ("  tie" if row["tie"] else "")


def _figure(row: Row, name: str, about: Row) -> str:
    if row.get(name) is None:
        return ""
    if not about["is_share"]:
        return with_margin(row[name], row[f"{name}_margin"])
    return f"{row[name]:.0%}" + ("  too poor" if name in row.get("failed", ()) else "")


def _scores(record: Row, rows: Sequence[Row], first: str) -> dict[str, list[str]]:
    """The columns that all tables of scores have. `first` is what the top row is called."""
    return {
        "calls": [str(row.get("calls") or "") for row in rows],
        record["metric"]["title"]: [with_margin(row["score"], row["margin"]) for row in rows],
        f"behind the {first} by": [_gap(row, rows[0]) for row in rows],
    }


def round_table(record: Row, rows: Sequence[Row]) -> Table:
    return _table({"candidate": [row["label"] for row in rows], **_scores(record, rows, "leader")})


def _table(columns: Mapping[str, list[str]]) -> Table:
    """Without the columns that are empty."""
    filled = {title: cells for title, cells in columns.items() if any(cells)}
    return list(filled), [list(row) for row in zip(*filled.values(), strict=True)]


def role_of(row: Row, winner: Row) -> str:
    roles = [role for role in row["roles"] if f"{role} at the winner's cost" not in row["roles"]]
    if row["label"] == winner["label"]:
        return ", ".join(["winner", *(role for role in roles if role != "search")])
    return ", ".join("the search's choice" if role == "search" else role for role in roles)


def final_table(record: Row, labels: bool = True) -> Table:
    rows = record["final"]
    columns = {"": [role_of(row, rows[0]) for row in rows]}
    if labels:
        columns["candidate"] = [row["label"] for row in rows]
    columns |= _scores(record, rows, "winner")
    for name, about in record.get("figures", {}).items():
        title = about["title"] if labels else name.replace("_", " ")
        columns[title] = [_figure(row, name, about) for row in rows]
    return _table(columns)


def comparison_table(record: Row) -> Table:
    rows = record["rows"]
    columns = {"model": [row["model"] for row in rows], **_scores(record, rows, "best")}
    for name, about in record["figures"].items():
        margins = [row[f"{name}_margin"] if about["is_share"] else None for row in rows]
        columns[name.replace("_", " ")] = [
            _figure(row, name, about) + (f" +/- {margin:.0%}" if margin else "")
            for row, margin in zip(rows, margins, strict=True)
        ]
    return _table(columns)


def colour_table(colours: Row) -> Table:
    """At lags that double, and at the last."""
    last = colours["lags"]
    lags = sorted({*(2**power for power in range(last.bit_length())), last})
    columns = {"frames later": list(map(str, lags))}
    for side in ("real", "generated"):
        if curve := colours[side]:
            cells = [f"{curve['mean'][lag]:.3f} +/- {curve['deviation'][lag]:.3f}" for lag in lags]
            columns[f"{side} ({curve['clips']:,} clips)"] = cells
    return _table(columns)


def colour_verdict(colours: Row) -> str:
    if colours["gap"] is None:
        return "The real curve needs the real videos themselves."
    side, meaning = ("above", "too little is new") if colours["excess"] > 0 else ("below", "too much changes")
    return (
        f"The mean gap over lags 1 to {colours['lags']} is {colours['gap']:.3f}. On average the generated "
        f"curve is {abs(colours['excess']):.3f} {side} the real one; far {side} means that {meaning}."
    )


def checkpoint_table(record: Row) -> Table:
    rows = record["checkpoints"]
    several = len({row["run"] for row in rows}) > 1
    stored = next((row["stored"]["name"] for row in rows if row["stored"]), "")
    columns = {
        "run": [row["title"] * several for row in rows],
        "checkpoint": [row["name"] for row in rows],
        record["unit"]: [f"{row['at']:,}" for row in rows],
        f"stored {stored}": [f"{row['stored']['value']:.5g}" if row["stored"] else "" for row in rows],
        "weight in the winner": [f"{row['weight']:.3g}" for row in rows],
    }
    return _table(columns)
