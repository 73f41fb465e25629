"""Text files, however an editor saved them, and the JSON files of programs."""

import json
import os
from pathlib import Path
from typing import Any

import chardet

from posthoc import progress
from posthoc.errors import PosthocError

MAX_TEXT_BYTES = 2**30
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
# Without a byte-order mark, one stray zero byte makes English look like Chinese in these.
_UNMARKED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


def decode_text(data: bytes, name: object, code_page: str | None = None) -> tuple[str, str]:
    """The text, with lines that end in `\\n`, and its encoding: Unicode, or else `code_page`, or a guess."""
    found = chardet.detect(
        data,
        max_bytes=MAX_TEXT_BYTES,
        encoding_era=chardet.EncodingEra.ALL if code_page else chardet.EncodingEra.MODERN_WEB,
        include_encodings=(*UNICODE, code_page) if code_page else None,
        exclude_encodings=_UNMARKED,
        no_match_encoding=code_page or "cp1252",
    )
    # chardet names no encoding for text that starts like a binary file, as "BMW" starts like a bitmap.
    encoding = found["encoding"] or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise PosthocError(f"{name} is not text in one known encoding. Save it as UTF-8.") from None
    if "\0" in text:
        raise PosthocError(f"{name} is not text: it holds zero bytes. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n"), encoding


def _read(path: str | os.PathLike[str], limit: int) -> bytes:
    try:
        if (size := Path(path).stat().st_size) > limit:
            raise PosthocError(f"{path} has {size:,} bytes; the limit for this kind of file is {limit:,}.")
        return Path(path).read_bytes()
    except OSError as error:
        raise PosthocError(f"cannot read {path}: {error.strerror}.") from error


def read_text(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> str:
    """A file that a person may have saved."""
    text, encoding = decode_text(_read(path, limit), path)
    if encoding.lower() not in UNICODE:
        progress.message(f"note: read {path} as {encoding}, by a guess. To leave no doubt, save it as UTF-8.")
    return text


def parse_json(text: str | bytes, name: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise PosthocError(f"{name} is nested too deeply to be read.") from None
    except ValueError as error:
        raise PosthocError(f"{name} is not valid JSON: {error}.") from None


def read_json(path: str | os.PathLike[str]) -> Any:
    """A file that a program wrote, and so in Unicode."""
    return parse_json(_read(path, MAX_TEXT_BYTES), path)


def config_in(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """The keys and values of a JSON file that the folder may lack."""
    config = read_json(folder / name) if (folder / name).is_file() else None
    return config if isinstance(config, dict) else {}


def check_format(record: Any, kind: str, newest: int, name: object) -> int:
    """The version of one of our records, `{"format": kind, "version": n, ...}`, if this release reads it."""
    if not isinstance(record, dict) or record.get("format") != kind or type(record.get("version")) is not int:
        raise PosthocError(f"{name} is not a {kind} file.")
    if record["version"] > newest:
        raise PosthocError(
            f"{name} has {kind} version {record['version']}, and this release reads up to {newest}. "
            "Upgrade posthoc."
        )
    return int(record["version"])
