"""The account of a data set's files: each one is used, or is here with the reason why not."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from posthoc.data.files.stores import Store, suffix_of
from posthoc.errors import first_few

TABLE_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
CAPTION_SUFFIXES = (".txt", ".caption")
_NAMED = 3
_DOCUMENT = re.compile(r"readme|licen[cs]e|copying|notice|citation")
_OTHER_MEDIA = frozenset(
    ".psd .xcf .kra .svg .eps .pdf .tga .jp2 .exr .hdr .dds .ico .dcm "  # noqa: SIM905
    ".dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .flv .ts .mts .m2ts .3gp .mxf".split()
)


@dataclass(frozen=True)
class Reason:
    text: str
    warns: bool = False
    """Whether the user probably meant the file to be used."""


HELD_OUT = "held-out"
"""As a split: the validation split, or else the test split, or else what would be read anyway."""
_HELD_OUT_SPLITS = ("val", "valid", "validation", "test", "testing")


def split_meant(asked: str | None, known: Container[str]) -> str | None:
    if asked != HELD_OUT:
        return asked
    return next((split for split in _HELD_OUT_SPLITS if split in known), None)


OTHER_SPLIT = Reason("of another split; data.split chooses one")
UNREAD_METADATA = Reason("a table that is applied to none of the items", warns=True)


def _usual_reason(name: str) -> Reason:
    """For a file that no reader has said anything about."""
    base, suffix = name.rpartition("/")[2].lower(), suffix_of(name)
    if base in (*TABLE_NAMES, "metadata.parquet"):
        return UNREAD_METADATA if suffix != ".parquet" else Reason("save it as metadata.csv", warns=True)
    if suffix in CAPTION_SUFFIXES and not _DOCUMENT.match(base):
        return Reason("text without a picture of the same name", warns=True)
    if suffix in (".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods"):
        return Reason("a table, which is read only as metadata.csv, .tsv or .jsonl", warns=True)
    if suffix in _OTHER_MEDIA:
        return Reason("in a format that is not read; convert to PNG, JPEG or MP4", warns=True)
    if suffix in (".zip", ".npy", ".npz"):
        return Reason("an archive or array beside the data; give its own path to read it")
    if base.endswith((".tar", ".tar.gz", ".tgz", ".parquet")):
        return Reason("a shard beside the data; give a pattern such as '*.tar' to read shards", warns=True)
    return Reason("not a kind of file that is read here")


@dataclass
class Account:
    """Paths are those that messages show."""

    used: set[str] = field(default_factory=set)
    """Tables, captions, archives: what was read, but is not an item."""
    unused: dict[str, Reason] = field(default_factory=dict)

    def leave_out(self, paths: Iterable[object], reason: Reason) -> None:
        for path in paths:
            self.unused.setdefault(str(path), reason)

    def close(self, store: Store, items: Container[str] = ()) -> None:
        """Enter every file of `store` that is neither among `items` nor used."""
        for name, cause in store.set_aside.items():
            self.unused.setdefault(store.where(name), Reason(cause))
        # A caption goes the way of its picture.
        by_stem = {path.rpartition(".")[0]: reason for path, reason in self.unused.items()}
        for name in store.names:
            if name not in items and (path := store.where(name)) not in self.used:
                is_caption = suffix_of(name) in CAPTION_SUFFIXES
                inherited = by_stem.get(path.rpartition(".")[0]) if is_caption else None
                self.unused.setdefault(path, inherited or _usual_reason(name))

    def lines(self, origin: str, warns: bool) -> list[str]:
        """A line for each reason that `warns`, or for each of the others."""
        groups: dict[str, list[str]] = {}
        for path, reason in self.unused.items():
            if reason.warns == warns:
                groups.setdefault(reason.text, []).append(path.removeprefix(f"{origin}/"))
        return [
            f"{origin}: left out {first_few(paths, _NAMED)} ({reason})." for reason, paths in groups.items()
        ]
