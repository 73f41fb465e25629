"""Text and JSON files, however an editor saved them."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from posthoc.errors import PosthocError

MAX_TEXT_BYTES = 2**30
# UTF-32's marks come first: they start with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def decode_text(data: bytes, name: object) -> str:
    """UTF-8, UTF-16 or -32 with a byte-order mark, or else Windows-1252; lines end in `\\n`."""
    marked = [encoding for mark, encoding in _MARKS if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise PosthocError(f"{name} is not text in a known encoding. Save it as UTF-8.")


def read_text(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> str:
    try:
        if (size := Path(path).stat().st_size) > limit:
            raise PosthocError(f"{path} has {size:,} bytes; the limit for this kind of file is {limit:,}.")
        return decode_text(Path(path).read_bytes(), path)
    except OSError as error:
        raise PosthocError(f"cannot read {path}: {error.strerror}.") from error


def parse_json(text: str, name: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise PosthocError(f"{name} is nested too deeply to be read.") from None
    except ValueError as error:
        raise PosthocError(f"{name} is not valid JSON: {error}.") from None


def read_json(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> Any:
    return parse_json(read_text(path, limit), path)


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
