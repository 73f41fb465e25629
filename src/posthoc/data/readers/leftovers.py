"""Why the files that no reader took are left out."""

import re
from collections.abc import Container

from posthoc.data.files.stores import Store, suffix_of
from posthoc.data.findings import Concern, Findings

TABLE_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
CAPTION_SUFFIXES = (".txt", ".caption")
UNREAD_TABLE = "a table that is applied to none of the items"
_DOCUMENT = re.compile(r"readme|licen[cs]e|copying|notice|citation")
_OTHER_MEDIA = frozenset(
    ".psd .xcf .kra .svg .eps .pdf .tga .jp2 .exr .hdr .dds .ico .dcm "  # noqa: SIM905
    ".dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .flv .ts .mts .m2ts .3gp .mxf".split()
)


def _usual_reason(name: str) -> tuple[str, Concern]:
    base, suffix = name.rpartition("/")[2].lower(), suffix_of(name)
    if base in TABLE_NAMES:
        return UNREAD_TABLE, Concern.MISSED
    if base == "metadata.parquet":
        return "save it as metadata.csv", Concern.MISSED
    if suffix in CAPTION_SUFFIXES and not _DOCUMENT.match(base):
        return "text without a picture of the same name", Concern.MISSED
    if suffix in (".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods"):
        return "a table, which is read only as metadata.csv, .tsv or .jsonl", Concern.MISSED
    if suffix in _OTHER_MEDIA:
        return "in a format that is not read; convert to PNG, JPEG or MP4", Concern.MISSED
    if suffix in (".zip", ".npy", ".npz"):
        return "an archive or array beside the data; give its own path to read it", Concern.LEFT_OUT
    if base.endswith((".tar", ".tar.gz", ".tgz", ".parquet")):
        return "a shard beside the data; give a pattern such as '*.tar' to read shards", Concern.MISSED
    return "not a kind of file that is read here", Concern.LEFT_OUT


def name_leftovers(findings: Findings, store: Store, items: Container[str] = ()) -> None:
    """Give a reason to every file of `store` that is neither among the `items` nor accounted for."""
    for name, reason in store.skipped.items():
        findings.leave_out([store.where(name)], reason)
    by_stem = {finding.path.rpartition(".")[0]: finding for finding in findings.unused}
    for name in store.names:
        if name in items or findings.accounts_for(store.where(name)):
            continue
        path = store.where(name)
        picture = by_stem.get(path.rpartition(".")[0])
        if picture and suffix_of(name) in CAPTION_SUFFIXES:  # A caption goes the way of its picture.
            findings.leave_out([path], picture.text, picture.kind)
        else:
            findings.leave_out([path], *_usual_reason(name))
