"""All that the user is told about a data set, in one list. Each file is used, or is here with a reason."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from posthoc.errors import first_few

_NAMED = 3


class Concern(enum.Enum):
    UNUSABLE = enum.auto()
    """An item that cannot be trained on."""
    FLAWED = enum.auto()
    """Training can go on, but `data check --strict` fails."""
    MISSED = enum.auto()
    """A file that is left out, though the user probably meant it to be used."""
    LEFT_OUT = enum.auto()
    """A file that is left out, as the user probably expects."""
    WARNING = enum.auto()
    NOTE = enum.auto()


class Finding(NamedTuple):
    kind: Concern
    text: str
    """With a `path`, the reason alone. Without one, whole sentences."""
    path: str = ""
    """The file or row, as messages show it."""


class Findings:
    def __init__(self, found: Iterable[Finding] = ()) -> None:
        self.all = list(found)
        self.unusable_paths: set[str] = set()
        self._accounted: dict[str, Finding | None] = {}
        """Files that are no items: why each is left out, or None if it was read, as a table is."""

    def unusable(self, path: object, reason: str) -> None:
        """An item keeps the first reason that it is given."""
        if str(path) not in self.unusable_paths:
            self.unusable_paths.add(str(path))
            self.all.append(Finding(Concern.UNUSABLE, reason, str(path)))

    def warn(self, text: str) -> None:
        self.all.append(Finding(Concern.WARNING, text))

    def note(self, text: str) -> None:
        self.all.append(Finding(Concern.NOTE, text))

    def was_read(self, paths: Iterable[object]) -> None:
        for path in paths:
            self._accounted.setdefault(str(path), None)

    def leave_out(self, paths: Iterable[object], reason: str, kind: Concern = Concern.LEFT_OUT) -> None:
        """A file keeps the first reason that it is given."""
        for path in map(str, paths):
            if self._accounted.get(path) is None:
                self._accounted[path] = finding = Finding(kind, reason, path)
                self.all.append(finding)

    def accounts_for(self, path: str) -> bool:
        return path in self._accounted

    def of(self, *kinds: Concern) -> list[Finding]:
        return [finding for finding in self.all if finding.kind in kinds]

    @property
    def unused(self) -> list[Finding]:
        return self.of(Concern.MISSED, Concern.LEFT_OUT)

    def warnings(self, root: str) -> list[str]:
        return self._sentences(Concern.WARNING) + self._files_by_reason(Concern.MISSED, root)

    def notes(self, root: str) -> list[str]:
        return self._sentences(Concern.NOTE) + self._files_by_reason(Concern.LEFT_OUT, root)

    def _sentences(self, kind: Concern) -> list[str]:
        return list(dict.fromkeys(finding.text for finding in self.of(kind)))

    def _files_by_reason(self, kind: Concern, root: str) -> list[str]:
        groups: dict[str, list[str]] = {}
        for finding in self.of(kind):
            groups.setdefault(finding.text, []).append(finding.path.removeprefix(f"{root}/"))
        return [f"{root}: left out {first_few(paths, _NAMED)} ({why})." for why, paths in groups.items()]
