"""Text files, however an editor saved them, and the JSON files of programs."""

import json
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chardet

from posthoc import progress
from posthoc.errors import PosthocError

MAX_TEXT_BYTES = 2**30
_SHORTEST_EVIDENCE = 8  # bytes
_AMPLE_EVIDENCE = 200  # bytes outside ASCII
_CONFIDENT = 0.2  # In trials on captions of a few words, chardet's wrong guesses had 0.16 at most.


@dataclass(frozen=True)
class Guess:
    encoding: str
    is_sure: bool

    @property
    def is_unicode(self) -> bool:
        return self.encoding.startswith(("ascii", "utf"))


def guess_encoding(data: bytes) -> Guess:
    found = chardet.detect(
        data,
        max_bytes=MAX_TEXT_BYTES,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        # Without a byte-order mark, one stray zero byte makes English look like Chinese in these.
        exclude_encodings=("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"),
    )
    # chardet names no encoding for text that starts like a binary file, as "BMW" starts like a bitmap.
    encoding = (found["encoding"] or "utf-8").lower()
    # The Latin code pages share most letters, so chardet is never confident of one.
    head = data[: 2**20]
    is_western = head.decode(encoding, "replace") == head.decode("cp1252", "replace")
    is_ample = len(head) - len(head.decode("ascii", "ignore")) >= _AMPLE_EVIDENCE
    is_sure = found["confidence"] >= _CONFIDENT or is_western or is_ample
    return Guess(encoding, is_sure and len(data) >= _SHORTEST_EVIDENCE)


def decode_text(data: bytes, name: object, encoding: str) -> str:
    """With lines that end in `\\n`."""
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise PosthocError(f"{name} is not text in {encoding}. Save it as UTF-8.") from None
    if "\0" in text:
        raise PosthocError(f"{name} is not text: it holds zero bytes. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> bytes:
    """All of a file or a pipe, unless it has more than `limit` bytes."""
    try:
        status = Path(path).stat()
        if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            raise PosthocError(f"{path} is a device, not a file.")
        if status.st_size > limit:
            raise PosthocError(
                f"{path} has {status.st_size:,} bytes; the limit for this kind of file is {limit:,}."
            )
        data = bytearray()
        with Path(path).open("rb") as file:
            while piece := file.read(2**20):  # A pipe states no size.
                data += piece
                if len(data) > limit:
                    raise PosthocError(f"{path} has more than {limit:,} bytes, the limit for such a file.")
        return bytes(data)
    except OSError as error:
        raise PosthocError(f"cannot read {path}: {error.strerror}.") from error


def text_of(data: bytes, name: object) -> str:
    """The bytes of a file that a person may have saved."""
    guess = guess_encoding(data)
    text = decode_text(data, name, guess.encoding)
    if not guess.is_unicode:
        if not guess.is_sure:
            raise PosthocError(
                f"cannot tell the encoding of {name}, perhaps {guess.encoding}. Save it as UTF-8."
            )
        progress.message(f"note: read {name} as {guess.encoding}, by a guess. UTF-8 would leave no doubt.")
    return text


def read_text(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> str:
    return text_of(read_bytes(path, limit), path)


def parse_json(text: str | bytes, name: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise PosthocError(f"{name} is nested too deeply to be read.") from None
    except ValueError as error:
        raise PosthocError(f"{name} is not valid JSON: {error}.") from None


def read_json(path: str | os.PathLike[str]) -> Any:
    """A file that a program wrote, and so in Unicode."""
    return parse_json(read_bytes(path, MAX_TEXT_BYTES), path)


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
