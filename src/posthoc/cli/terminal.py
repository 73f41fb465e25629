"""Output that shows users' text as text."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from posthoc.errors import printable

_ON_ONE_LINE = str.maketrans({"\n": "\\n", "\t": "\\t"})


def _writable(text: str) -> str:
    """Characters that the output's encoding lacks are spelled out, as Python does on standard error."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "") -> None:
    """Print a line, on rank 0 only."""
    if os.environ.get("RANK", "0") == "0":
        click.echo(_writable(text))


def say_json(document: Any) -> None:
    say(json.dumps(document, indent=2, allow_nan=False))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that they can be copied and searched."""
    from rich.cells import cell_len

    cells = [[_writable(str(cell).translate(_ON_ONE_LINE)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        say("  ".join(padded).rstrip())
