"""A sweep's record as tables of text, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]
Table = tuple[list[str], list[list[str]]]


def _with_margin(value: float | None, margin: float | None, digits: int = 4, sign: str = "") -> str:
    if value is None:
        return "not finite"
    return f"{value:{sign}.{digits}g}" + (f" +/- {_two_digits(margin)}" if margin else "")


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"


def _gap(row: Row, leader: Row) -> str:
    if row is leader:
        return ""
    return _with_margin(row["gap"], row["gap_margin"], 3, "+") + ("  tie" if row["tie"] else "")


def round_table(record: Row, rows: Sequence[Row]) -> Table:
    header = ["candidate", record["metric"]["title"], "behind the leader by"]
    return header, [
        [row["label"], _with_margin(row["score"], row["margin"]), _gap(row, rows[0])] for row in rows
    ]


def final_table(record: Row) -> Table:
    rows = record["final"]
    roles = [[role for role in row["roles"] if role != "search" or row is not rows[0]] for row in rows]
    roles[0].insert(0, "winner")
    header, cells = round_table(record, rows)
    return ["", *header[:2], "behind the winner by"], [
        [", ".join(names), *line] for names, line in zip(roles, cells, strict=True)
    ]
