"""Files of prompts."""

import os
import re
from pathlib import Path
from typing import Any

from posthoc.data.files.tables import CAPTION_COLUMNS, find_column, parse_table
from posthoc.errors import PosthocError, first_few
from posthoc.limits import MAX_METADATA_BYTES
from posthoc.storage.text import parse_json, read_text

__all__ = ["read_prompts"]

_COLUMNS = ("prompt", *CAPTION_COLUMNS)


def read_prompts(path: str | os.PathLike[str]) -> list[str]:
    """One prompt a line; or the `prompt` column of a .csv, .tsv or .jsonl; or a .json list."""
    text, suffix = read_text(path, MAX_METADATA_BYTES), Path(path).suffix.lower()
    prompts: Any
    if suffix in (".csv", ".tsv", ".jsonl"):
        table = parse_table(text, str(path), _COLUMNS)
        column = find_column(table.columns, None, _COLUMNS, path)
        if not column:
            raise PosthocError(f"{path} has no column 'prompt'.")
        if lines := [number for number, row in table.rows if not str(row.get(column) or "").strip()]:
            raise PosthocError(
                f"{path} has no {column} on line {first_few(lines, 5)}. Fill or delete such rows."
            )
        prompts = [row[column] for _, row in table.rows]
    elif suffix == ".json":
        prompts = parse_json(text, path)
        if isinstance(prompts, list) and any(prompts) and "" in prompts:
            raise PosthocError(
                f"prompt {prompts.index('') + 1} of {path} is empty. Fill it in, or delete it."
            )
    else:
        prompts = [_unquoted(line.lstrip("\ufeff").strip()) for line in text.split("\n")]
    if not isinstance(prompts, list) or not all(isinstance(prompt, str) for prompt in prompts):
        raise PosthocError(f"{path} should hold a list of prompts, each of them text.")
    prompts = [prompt.strip() for prompt in prompts if prompt.strip()]
    if not prompts:
        raise PosthocError(f"{path} has no prompts. Write one on each line.")
    return prompts


def _unquoted(line: str) -> str:
    """Spreadsheets quote a line that holds a comma or a quote, even when they save plain text."""
    return line[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', line) else line
