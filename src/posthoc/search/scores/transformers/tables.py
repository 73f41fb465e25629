"""The rows of a file of held-out examples, in whichever container it was saved."""

import glob
import gzip
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from posthoc.errors import PosthocError, first_line, require
from posthoc.storage.text import parse_json, read_text, text_of

Row = dict[str, Any]
MOST_BYTES = 2**26
_JSON, _CSV = (".json", ".jsonl", ".ndjson", ".jsonlines"), (".csv", ".tsv")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")


class NamedLabel(int):
    """A class's number, where the file also gives its name."""

    name: str


def read_rows(path: Path) -> list[Row] | str:
    """The rows of a table, without their empty cells; or the text of a file of prose."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_char_device() or path.is_block_device():
        raise PosthocError(f"{path} is a device, not a file of examples.")
    if path.is_dir() or suffix in (".parquet", ".pq", ".arrow"):
        with _datasets(path) as (library, options):
            return _rows(_open_binary(library, path, options))
    text = _text_of(path)
    if not text.strip():
        raise PosthocError(f"{path} is empty.")
    if suffix in _JSON or _LOOKS_LIKE_JSON.match(text):
        return _tidy(_json_rows(text, path))
    return _csv_rows(text, path) if suffix in _CSV else text


def _text_of(path: Path) -> str:
    if path.suffix.lower() != ".gz":
        return read_text(path, MOST_BYTES)
    try:
        with gzip.open(path) as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, EOFError) as error:
        raise PosthocError(f"cannot read {path}: {first_line(error)}") from error
    if len(data) > MOST_BYTES:
        raise PosthocError(f"{path} unpacks to more than {MOST_BYTES:,} bytes, the limit for held-out text.")
    return text_of(data, path)


@contextmanager
def _datasets(path: Path) -> Iterator[tuple[ModuleType, dict[str, Any]]]:
    """The library, silenced, and the options with which it leaves no copy of the data in its cache."""
    library = require("datasets", "transformers", "Reading a table of examples")
    level, had_bars = library.logging.get_verbosity(), library.is_progress_bar_enabled()
    library.logging.set_verbosity(logging.CRITICAL)
    library.disable_progress_bars()
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            yield library, {"cache_dir": cache, "keep_in_memory": True}
    except PosthocError:
        raise
    except Exception as error:  # Each reader under datasets has errors of its own.
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise PosthocError(f"cannot read {path}: {first_line(cause)}") from error
    finally:
        library.logging.set_verbosity(level)
        if had_bars:
            library.enable_progress_bars()


def _csv_rows(text: str, path: Path) -> list[Row]:
    """Every cell stays the text that it is, so that `007` and `None` survive."""
    text = re.sub(r"\Asep=.\n", "", text.lstrip("\n"))  # Excel's note of the separator.
    header, _, body = text.partition("\n")
    if not body.strip():
        raise PosthocError(f"{path} has a header and no rows.")
    separator = max(",;\t", key=header.count)
    as_text = {"converters": dict.fromkeys(range(header.count(separator) + 1), str), "na_filter": False}
    with _datasets(path) as (library, options):
        clean = Path(options["cache_dir"], "rows")
        clean.write_text(text, "utf-8", newline="\n")
        table = library.Dataset.from_csv(str(clean), sep=separator, **options, **as_text)
    if "__index_level_0__" in set(table.column_names) - set(header.split(separator)):
        raise PosthocError(
            f"the first row of {path} has more cells than its header. Put texts with '{separator}' in quotes."
        )
    return _rows(table)


def _json_rows(text: str, path: Path) -> list[Row]:
    """Not through datasets, whose reader turns a text such as "2020-01-01" into a time."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) > 1 and lines[0][1].rstrip().endswith(("}", '"')) and not text.lstrip().startswith("["):
        rows = [parse_json(line, f"line {number} of {path}") for number, line in lines]
    else:
        rows = parse_json(text, path)
    if isinstance(rows, dict):  # Such as {"version": 1, "data": [...]}.
        held_out = [rows[split] for split in _HELD_OUT_SPLITS if isinstance(rows.get(split), list)]
        lists = held_out[:1] or [cell for cell in rows.values() if isinstance(cell, list)]
        rows = lists[0] if len(lists) == 1 else [rows]
    if not isinstance(rows, list) or not all(isinstance(row, dict | str | list) for row in rows):
        raise PosthocError(f'{path} should hold examples like {{"text": "..."}}, in a list or one a line.')
    column: dict[type, str] = {str: "text", list: "messages"}
    return [row if isinstance(row, dict) else {column[type(row)]: row} for row in rows]


def _open_binary(library: ModuleType, path: Path, options: dict[str, Any]) -> Any:
    if path.is_dir():
        return _open_saved(library, path)
    if not path.is_file():
        raise PosthocError(f"{path} is not a file.")
    if path.suffix.lower() == ".arrow":
        return library.Dataset.from_file(str(path))
    import pyarrow.parquet

    with path.open("rb") as file:
        facts = pyarrow.parquet.read_metadata(file)
    _check_size(sum(facts.row_group(n).total_byte_size for n in range(facts.num_row_groups)), path)
    return library.Dataset.from_parquet(glob.escape(str(path.resolve())), **options)


def _open_saved(library: ModuleType, folder: Path) -> Any:
    """What `save_to_disk` wrote. Of several splits, the one that training did not see."""
    for part in (folder, *(folder / split for split in _HELD_OUT_SPLITS)):
        if (part / "state.json").is_file():
            return library.Dataset.load_from_disk(str(part))
    raise PosthocError(
        f"{folder} is a folder, with no validation or test split from save_to_disk. Name the held-out file."
    )


def _check_size(size: int, name: object) -> None:
    if size > MOST_BYTES:
        raise PosthocError(f"{name} holds {size:,} bytes; the limit for held-out text is {MOST_BYTES:,}.")


def _filled(value: Any) -> Any:
    """Without the empty fields that a table adds to give all its rows the same keys."""
    if isinstance(value, dict):
        return {key: _filled(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_filled(item) for item in value]
    if isinstance(value, str):  # Scraped JSON may hold half an emoji, which no tokenizer takes.
        return value.encode(errors="replace").decode()
    return value


def _rows(table: Any) -> list[Row]:
    _check_size(table.data.nbytes, "the table")
    rows = table.to_list()
    for column, feature in table.features.items():
        if names := getattr(feature, "names", None):
            for row in rows:
                if row[column] in range(len(names)):
                    row[column] = label = NamedLabel(row[column])
                    label.name = names[label]
    return _tidy(rows)


def _tidy(rows: list[Row]) -> list[Row]:
    return [{key.strip().lower(): cell for key, cell in _filled(row).items()} for row in rows]
