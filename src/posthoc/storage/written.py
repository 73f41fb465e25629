"""The record of what posthoc wrote to paths that users chose. Only what matches it is ever deleted.

It lies in the user's cache, so outputs hold nothing but their own files, and no download can bring one along.
Without it nothing is lost: an earlier output is then set aside where it would have been replaced.

Each folder of outputs has a file of JSON lines, `[output's name, {file inside it: fingerprint}]`, in which
the last line for a name counts. Appending lets many ranks write many pictures.
"""

import filecmp
import json
import os
from contextlib import suppress
from pathlib import Path

from posthoc.errors import PosthocError
from posthoc.storage.atomic import is_draft, write_text
from posthoc.storage.cache import cache_folder
from posthoc.storage.hashing import digest
from posthoc.storage.stamps import checksum, stamp

_WORTH_READING = 2**22
"""A larger file goes by its stamp: reading all outputs again would take as long as making them."""
_SPARE_LINES = 1000


def _files(output: Path) -> dict[str, Path]:
    """By their names inside the output; a lone file's is '.'. A link counts as a file."""
    if output.is_symlink() or not output.is_dir():
        return {".": output}
    inside = [path for path in output.rglob("*") if path.is_symlink() or not path.is_dir()]
    return {path.relative_to(output).as_posix(): path for path in sorted(inside)}


def _fingerprint(file: Path) -> str:
    if file.is_symlink():
        return f"link to {file.readlink()}"
    if file.is_file() and file.stat().st_size <= _WORTH_READING:
        return checksum(file)
    return stamp(file)


def _record_of(folder: Path) -> Path:
    return cache_folder("written") / f"{digest(os.path.normcase(folder.resolve()))}.jsonl"


def note_written(output: Path) -> None:
    """Record the file or folder at `output` as it is now."""
    if is_draft(output) or not output.exists():
        return
    record = _record_of(output.parent)
    with suppress(OSError):  # A cache that is read-only must not stop the work.
        fingerprints = {name: _fingerprint(file) for name, file in _files(output).items()}
        record.parent.mkdir(parents=True, exist_ok=True)
        with record.open("a", encoding="ascii") as file:
            file.write(json.dumps([output.name, fingerprints]) + "\n")


class OwnOutputs:
    """What the record says of the outputs in one folder."""

    def __init__(self, folder: Path) -> None:
        self._outputs: dict[str, dict[str, str]] = {}
        record, lines = _record_of(folder), []
        with suppress(OSError):
            lines = record.read_bytes().splitlines()
        for line in lines:
            with suppress(ValueError, TypeError):  # A kill may have cut it short.
                name, fingerprints = json.loads(line)
                self._outputs[name] = dict(fingerprints)
        if len(lines) > len(self._outputs) + _SPARE_LINES:
            with suppress(PosthocError):
                write_text(record, "".join(json.dumps(item) + "\n" for item in self._outputs.items()))

    def knows(self, output: Path) -> bool:
        """Whether posthoc once wrote something under this name."""
        return output.name in self._outputs

    def first_loss(self, output: Path, successor: Path | None = None) -> Path | None:
        """A file of `output` that is neither as posthoc wrote it nor the same in the `successor`."""
        if not os.path.lexists(output):
            return None
        recorded = self._outputs.get(output.name, {})
        for name, file in _files(output).items():
            with suppress(OSError):
                if name in recorded and recorded[name] == _fingerprint(file):
                    continue
                if successor and not file.is_symlink() and filecmp.cmp(file, successor / name, shallow=False):
                    continue
            return file
        return None
