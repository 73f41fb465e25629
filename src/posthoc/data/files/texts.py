"""The text files of one data set. Those that are not Unicode share one code page."""

from typing import Any

from posthoc.data.config import SetConfig
from posthoc.data.files.stores import Store, Unusable
from posthoc.errors import PosthocError, first_few
from posthoc.limits import MAX_METADATA_BYTES
from posthoc.storage.text import decode_text, guess_encoding, parse_json


class Texts:
    """Reads captions and tables, and keeps those whose encoding is in doubt."""

    def __init__(self, options: SetConfig) -> None:
        self._code_page = options.encoding or options.rules.code_page
        self._by_line = options.rules.shares_code_page and "\n".encode(self._code_page or "ascii") == b"\n"
        self.paths: set[str] = set()
        self.doubtful: dict[str, bytes] = {}

    def read(self, store: Store, name: str, limit: int = MAX_METADATA_BYTES) -> str:
        where = store.where(name)
        self.paths.add(where)
        try:
            data = store.read(name, limit)
        except Unusable as error:
            raise PosthocError(f"{where} {error}.") from None
        guess = guess_encoding(data)
        if not self._code_page:
            if not guess.is_unicode:
                self.doubtful[where] = data
            return decode_text(data, where, guess.encoding)
        if self._by_line and (guess.encoding == "utf-8" or not guess.is_unicode):
            lines = [_as_utf8(line, self._code_page, where) for line in data.splitlines(keepends=True)]
            return decode_text(b"".join(lines), where, "utf-8")
        return decode_text(data, where, guess.encoding if guess.is_unicode else self._code_page)

    def json(self, store: Store, name: str, limit: int = MAX_METADATA_BYTES) -> Any:
        return parse_json(self.read(store, name, limit), store.where(name))

    def shared_code_page(self) -> str:
        """A few words can be text in many encodings, so all the `doubtful` files are judged as one."""
        lines = [line for data in self.doubtful.values() for line in data.splitlines()]
        guess = guess_encoding(b"\n".join(line for line in lines if line.isascii() or not _is_utf8(line)))
        if not guess.is_sure:
            raise PosthocError(
                f"cannot tell the encoding of {first_few(list(self.doubtful), 3)}, which may be "
                f"{guess.encoding}. Save as UTF-8, or name it, as in data.encoding={guess.encoding}."
            )
        return guess.encoding


def _is_utf8(line: bytes) -> bool:
    return line.decode(errors="ignore").encode() == line


def _as_utf8(line: bytes, code_page: str, where: str) -> bytes:
    """Files and rows that were saved again as UTF-8 may lie among those in the code page."""
    # One Chinese character in seven is also a letter in UTF-8. Real UTF-8 has another length when misread.
    is_utf8 = _is_utf8(line) and not line.isascii()
    if is_utf8 and len(line.decode()) != len(line.decode(code_page, "replace")):
        return line
    return decode_text(line, where, code_page).encode()
