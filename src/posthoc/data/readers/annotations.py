"""Labels and captions from the files that accompany images: tables, JSON and files beside each image."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from posthoc.data.config import SetConfig
from posthoc.data.files.shards import Shards
from posthoc.data.files.stores import Folder, Store, suffix_of
from posthoc.data.files.tables import CAPTION_COLUMNS, LABEL_COLUMNS, as_caption, as_labels, find_column
from posthoc.data.files.texts import Texts
from posthoc.data.findings import Concern, Findings
from posthoc.data.readers.entries import Mention, table_entries
from posthoc.data.readers.leftovers import CAPTION_SUFFIXES, UNREAD_TABLE
from posthoc.data.readers.listing import Listing
from posthoc.data.readers.samples import is_part, key_and_part
from posthoc.errors import PosthocError, suggestion
from posthoc.limits import MAX_CAPTION_BYTES
from posthoc.storage.text import parse_json

_PART_SUFFIXES = (*CAPTION_SUFFIXES, ".cls", ".json")


def _loosely(name: str) -> str:
    """Windows ignores letter case in names, and macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name).casefold()


def folder_names(*paths: Path) -> set[str]:
    """What a table's paths may call these folders or archives."""
    names = {os.path.basename(os.path.abspath(path)).casefold() for path in paths}  # noqa: PTH100, PTH119
    return (names | {name.removesuffix(".zip").partition(".tar")[0] for name in names}) - {""}


class Annotations:
    """Gathers what is said about a listing's items, by name, so that a gap cannot shift the others."""

    def __init__(self, listing: Listing, store: Store, options: SetConfig, texts: Texts) -> None:
        self.listing, self.store, self.options, self.texts = listing, store, options, texts
        self.captions: dict[str, str] = {}
        self.labels: dict[str, Any] = {}
        self.mentioned: set[str] = set()
        self._labels_from_table = False

    @cached_property
    def _known(self) -> set[str]:
        return {*self.store.names, *self.store.skipped, *self.listing.frames}

    @cached_property
    def _loose(self) -> dict[str, str]:
        return {_loosely(name): name for name in [*self.store.names, *self.listing.frames]}

    def _find(self, entry: Mention, folders: set[str]) -> str | None:
        for wanted in entry.names(folders):
            if name := wanted if wanted in self._known else self._loose.get(_loosely(wanted)):
                return name
        return None

    def add(self, entries: Sequence[Mention]) -> None:
        """The entries of one file."""
        if not entries:
            return
        table, found = entries[0].table, []
        searches = self.options.rules.searches_for_tables
        folders = folder_names((self.store.path / table).parent) if searches else set()
        for entry in entries:
            if name := self._find(entry, folders):
                found.append((name, entry))
                continue
            path = self.store.where(entry.name) if entry.name else entry.written
            fault = "points outside the data set" if entry.name is None else "does not exist"
            self.listing.findings.unusable(path, f"is named in {table}, but {fault}")
        self._take(found, self.store.where(table))

    def _take(self, found: Iterable[tuple[str, Mention]], table: str) -> None:
        repeated = []
        for name, entry in found:
            self.mentioned.add(name)
            self._labels_from_table |= entry.label is not None and suffix_of(table) != ".json"
            for known, value in ((self.captions, entry.caption), (self.labels, entry.label)):
                if value is not None and known.setdefault(name, value) != value:
                    repeated.append(name)
        if repeated:
            self.listing.findings.warn(
                f"{table} lists {repeated[0]} again with other values; each file's first row is used."
            )

    def _members(self) -> dict[str, str]:
        """The items by their paths in their archives, with and without a folder that wraps them all."""
        names = self.listing.names
        paths = [name.partition("/")[2] for name in names] if isinstance(self.store, Shards) else list(names)
        wrapper = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - cut back to a whole folder
        counts = Counter(paths)
        unique = [(path, name) for path, name in zip(paths, names, strict=True) if counts[path] == 1]
        return {_loosely(path[start:]): name for start in (wrapper, 0) for path, name in unique}

    def add_from_beside(self, table: Path, archives: Sequence[Path], *, in_set: bool) -> None:
        """A table that lies beside the archives. Unless it is `in_set`, it may be about other files."""
        findings, about_table = self.listing.findings, Findings()
        try:
            entries = list(
                table_entries(Folder(table.parent, []), table.name, self.options, self.texts, about_table)
            )
        except PosthocError as error:
            if in_set:
                raise
            findings.leave_out([table], str(error).rstrip("."), Concern.MISSED)
            return
        members, folders = self._members(), folder_names(table.parent, *archives)
        matches = [
            [members[n] for n in map(_loosely, entry.names(folders)) if n in members] for entry in entries
        ]
        found = [(names[0], entry) for names, entry in zip(matches, entries, strict=True) if names]
        if not found:
            findings.leave_out([table], UNREAD_TABLE, Concern.MISSED if in_set else Concern.LEFT_OUT)
            return
        self._take(found, str(table))
        findings.all += about_table.all
        if others := len(entries) - len(found):
            self.listing.findings.note(f"{others:,} rows of {table} name none of the items.")

    def add_sidecars(self, *, webdataset: bool) -> None:
        """`a.txt` beside `a.jpg`; in shards also `a.cls`, `a.json` and parts such as `a.en.txt`."""
        suffixes = _PART_SUFFIXES if webdataset else CAPTION_SUFFIXES
        by_stem: dict[str, list[str]] = {}
        by_key: dict[str, list[str]] = {}
        for name in (name for name in self.store.names if suffix_of(name) in suffixes):
            by_stem.setdefault(name.rpartition(".")[0], []).append(name)
            if webdataset and self.options.rules.groups_parts:
                by_key.setdefault(key_and_part(name)[0], []).append(name)
        pictures = Counter(key_and_part(name)[0] for name in self.listing.names if by_key)
        for name in self.listing.names if by_stem else ():
            key = key_and_part(name)[0] if webdataset else name
            own = by_stem.get(name.rpartition(".")[0]) or by_stem.get(name) or by_stem.get(key, [])
            sidecars = sorted(own, key=lambda file: suffixes.index(suffix_of(file)))
            try:
                if pictures[key] == 1:
                    self._add_parts(name, list(dict.fromkeys([*sidecars, *by_key.get(key, [])])))
                else:
                    for sidecar in sidecars:
                        self._add_sidecar(
                            name, sidecar, self.options.caption_column, self.options.label_column
                        )
            except PosthocError as error:
                self.listing.findings.unusable(
                    self.listing.where(name), f"has an unreadable caption or label: {error}"
                )

    def _add_parts(self, name: str, parts: list[str]) -> None:
        """A column key names a part, or else a key of the sample's JSON."""
        asked = [self.options.caption_column, self.options.label_column]
        taken = []
        for place, values in enumerate((self.captions, self.labels)):
            column = asked[place]
            if part := next(
                (p for p in parts if column and is_part(p, column) and suffix_of(p) != ".json"), None
            ):
                asked[place] = None
                taken.append(part)
                if text := self.texts.read(self.store, part, MAX_CAPTION_BYTES).strip():
                    values[name] = text
        column = asked[0] or asked[1]
        if column and ".json" not in map(suffix_of, parts):
            raise PosthocError(
                f"it has no part '{column}'.{suggestion(column, (key_and_part(p)[1] for p in parts))}"
            )
        for part in (part for part in parts if part not in taken):
            self._add_sidecar(name, part, *asked)

    def _add_sidecar(self, name: str, sidecar: str, caption_key: str | None, label_key: str | None) -> None:
        where, suffix = self.store.where(sidecar), suffix_of(sidecar)
        if suffix in CAPTION_SUFFIXES and name in self.captions and self.options.rules.groups_parts:
            reason = "a second caption of its picture; in shards, data.caption_column chooses"
            self.listing.findings.leave_out([where], reason)
            return
        text = self.texts.read(self.store, sidecar, MAX_CAPTION_BYTES).strip()
        row = {"cls" if suffix == ".cls" else "txt": text or None}
        if is_json := suffix == ".json":
            record = parse_json(text, where)
            row = record if isinstance(record, dict) else {}
        caption = find_column(row, caption_key if is_json else None, CAPTION_COLUMNS, where)
        label = find_column(row, label_key if is_json else None, LABEL_COLUMNS, where)
        if caption and (words := as_caption(row[caption])) and (name not in self.captions or caption_key):
            self.captions[name] = words
        if label and row[label] is not None and (name not in self.labels or label_key):
            self.labels[name] = row[label]

    def apply(self, classes: list[str]) -> None:
        """Put it all into the listing."""
        listing = self.listing
        if any(name in self.captions for name in listing.names):
            listing.captions = [self.captions.get(name) for name in listing.names]
        if self.labels and self.options.reads_labels:
            labels = as_labels([self.labels.get(name) for name in listing.names])
            if self._labels_from_table:
                listing.set_column(labels, classes, self.options.rules)
            else:
                listing.set_labels(labels, classes)
