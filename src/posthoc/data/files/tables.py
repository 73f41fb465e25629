"""CSV and JSON Lines tables, however a spreadsheet or a script saved them."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from posthoc.errors import PosthocError, suggestion
from posthoc.storage.text import parse_json

CAPTION_COLUMNS = ("text", "caption", "prompt", "captions", "prompts", "txt", "description")
LABEL_COLUMNS = ("label", "class", "labels", "cls", "category", "class_name")
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_NUMBER = re.compile(r"-?[0-9]{1,18}([.,][0-9]+)?([eE][+-][0-9]{1,2})?")
_NO_VALUE = re.compile(r"|-|#?n/a|nan|null|#[a-z/0]+[!?]", re.IGNORECASE)


@dataclass
class Table:
    columns: list[str]
    rows: list[tuple[int, dict[str, Any]]]
    """Each row's line number, and its values by column."""


def column_key(header: str) -> str:
    """`File Name`, `file_name` and `FILENAME` are one column."""
    return re.sub(r"[\W_]+", "", header).casefold()


def find_column(columns: Iterable[str], asked: str | None, usual: Sequence[str], name: object) -> str | None:
    """The column that the user `asked` for, which must be there, or else the first of the `usual` ones."""
    by_key = {column_key(column): column for column in columns}
    if asked and column_key(asked) not in by_key:
        raise PosthocError(f"{name} has no column '{asked}'.{suggestion(asked, by_key.values())}")
    return next((by_key[key] for key in map(column_key, [asked] if asked else usual) if key in by_key), None)


def parse_table(text: str, name: str, anchors: Sequence[str], columns: Sequence[str] = ()) -> Table:
    """A table of the kind that `name` ends in.

    A CSV's header is the first line with one of `anchors`. If `columns` are given, it needs none.
    """
    if name.lower().endswith(".jsonl"):
        return _parse_json_lines(text, name)
    return _parse_csv(text, name, anchors, columns)


def _parse_json_lines(text: str, name: str) -> Table:
    spellings: dict[str, str] = {}
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        # Files joined with `cat` keep each part's byte-order mark.
        if line := line.strip().lstrip("\ufeff"):
            row = parse_json(line, f"line {number} of {name}")
            if not isinstance(row, dict):
                raise PosthocError(f"line {number} of {name} is not a JSON object.")
            rows.append((number, {spellings.setdefault(column_key(key), key): row[key] for key in row}))
    return Table(list(spellings.values()), rows)


def _find_header(text: str, anchors: Sequence[str]) -> tuple[int, str] | None:
    """The header's line, from 0, and the delimiter that splits it into the most cells."""
    keys = set(map(column_key, anchors))
    found = []
    for number, line in enumerate(itertools.islice(io.StringIO(text), _LINES_ABOVE_HEADER)):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[: 2**16]], delimiter=delimiter, skipinitialspace=True), [])
            filled = [key for key in map(column_key, cells) if key]
            if keys.intersection(filled):
                # A title such as "Images" can look like a header of one column; a wider one beats it.
                found.append((-min(len(filled), 2), number, -len(cells), _DELIMITERS.index(delimiter)))
    if not found:
        return None
    _, number, fewer_cells, delimiter_place = min(found)
    # With one column nothing tells the delimiter, and a comma in a row is part of its text.
    return number, "\x1f" if fewer_cells == -1 else _DELIMITERS[delimiter_place]


def _records(text: str, name: str, skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(io.StringIO(text), skipped, None)
    # Strict, because an unclosed quote would otherwise swallow the rows after it in silence.
    # The reader takes blanks after a closing quote for a fault too, so they go first.
    tidy = (re.sub(r'(?<=") +$', "", line) for line in lines)
    reader = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = skipped + 1
    try:
        for cells in reader:
            yield start, [cell.strip() for cell in cells]
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise PosthocError(f"line {start} of {name} cannot be read ({error}). Check its quotes.") from None


def _parse_csv(text: str, name: str, anchors: Sequence[str], columns: Sequence[str]) -> Table:
    if found := _find_header(text, anchors):
        skipped, delimiter = found
    elif columns:
        # A row begins with a name, so the first delimiter in it is the table's.
        skipped, delimiter = 0, next((letter for letter in text if letter in _DELIMITERS), ",")
    else:
        first = text.lstrip().partition("\n")[0][:80]
        raise PosthocError(f"{name} has no header with a column '{anchors[0]}'. It starts with {first!r}.")
    records = _records(text, name, skipped, delimiter)
    header = next(records)[1] if found else list(columns)
    while header and not header[-1]:
        header.pop()
    keys = [key for key in map(column_key, header) if key]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise PosthocError(f"{name} has two columns named '{twice}'.")
    rows = []
    for number, cells in records:
        if any(cells[len(header) :]):
            raise PosthocError(
                f"line {number} of {name} has more cells than the header's {len(header)}. "
                f"Put quotes around text that holds {delimiter!r}."
            )
        if any(cells) and [key for key in map(column_key, cells) if key] != keys:
            values = {column: cell for column, cell in zip(header, cells, strict=False) if column and cell}
            rows.append((number, values))
    return Table([column for column in header if column], rows)


def as_caption(value: Any) -> str | None:
    """A cell as a caption; of several, the first."""
    if isinstance(value, list):
        value = value[0] if value else None
    return None if value is None else str(value).strip() or None


def as_labels(values: list[Any]) -> list[Any]:
    """Labels that were written as text become numbers, if all of them are; `n/a` and the like become None."""
    texts = {v: unicodedata.normalize("NFKC", v).strip() for v in values if isinstance(v, str)}
    read: dict[str, Any] = {value: text for value, text in texts.items() if not _NO_VALUE.fullmatch(text)}
    if all(map(_NUMBER.fullmatch, read.values())):
        read = {value: float(text.replace(",", ".")) for value, text in read.items()}
        if all(number.is_integer() for number in read.values()):
            read = {value: int(number) for value, number in read.items()}
    return [read.get(value) if isinstance(value, str) else value for value in values]
