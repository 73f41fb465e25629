"""What a table or a JSON file says about the files that it names."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from posthoc.data.config import SetConfig
from posthoc.data.files.stores import Store, inside_name
from posthoc.data.files.tables import CAPTION_COLUMNS, LABEL_COLUMNS, as_caption, find_column, parse_table
from posthoc.data.files.texts import Texts
from posthoc.data.findings import Findings
from posthoc.errors import PosthocError
from posthoc.storage.text import check_format

PACK_FORMAT, PACK_VERSION = "posthoc-pack", 1
_FILE_COLUMNS = (
    "file_name",
    "image_file_name",
    "video_file_name",
    "file",
    "path",
    "file_path",
    "image_path",
    "image",
)


@dataclass
class Mention:
    """What one row of a table says of the file `written`, which is relative to the table."""

    table: str
    written: str
    caption: str | None = None
    label: Any = None

    @property
    def name(self) -> str | None:
        return inside_name(self.written, self.table.rpartition("/")[0])

    def names(self, folders: Collection[str]) -> Iterator[str]:
        """`name`, and then what follows any of `folders` in a path that starts above the table."""
        parts = self.written.replace("\\", "/").split("/")
        starts = [place + 1 for place, part in enumerate(parts[:-1]) if part.casefold() in folders]
        for start in [0] if ".." in parts else [0, *starts]:
            if name := inside_name("/".join(parts[start:]), self.table.rpartition("/")[0]):
                yield name


def table_entries(
    store: Store, name: str, options: SetConfig, texts: Texts, findings: Findings
) -> Iterator[Mention]:
    """Hugging Face's metadata.csv or metadata.jsonl."""
    where = store.where(name)
    anchors = [options.image_column] if options.image_column else _FILE_COLUMNS
    table = parse_table(texts.read(store, name), where, anchors)
    file = find_column(table.columns, options.image_column, _FILE_COLUMNS, where)
    if not file:
        raise PosthocError(f"{where} has no column 'file_name'.")
    caption = find_column(table.columns, options.caption_column, CAPTION_COLUMNS, where) or ""
    label = find_column(table.columns, options.label_column, LABEL_COLUMNS, where) or ""
    if not caption and not label and len(table.columns) > 1:
        others = ", ".join(column for column in table.columns if column != file)
        findings.warn(
            f"{where} has no column 'text' or 'label'. Set data.caption_column to use one of: {others}."
        )
    if not table.rows:
        findings.warn(f"{where} has no rows.")
    for number, row in table.rows:
        if not isinstance(row.get(file), str):
            raise PosthocError(f"line {number} of {where} has no {file}.")
        yield Mention(name, row[file].strip(), as_caption(row.get(caption)), row.get(label))


def is_style_json(document: Any) -> bool:
    """StyleDrop's {"file.jpg": ["object", "style"]}."""
    return (
        isinstance(document, dict)
        and bool(document)
        and all(isinstance(parts, list | str) and parts for parts in document.values())
        and all(isinstance(part, str) for parts in document.values() for part in parts)
    )


def style_entries(name: str, document: dict[str, Any]) -> Iterator[Mention]:
    for written, parts in document.items():
        caption = parts if isinstance(parts, str) else " ".join(part.strip() for part in parts)
        yield Mention(name, written.strip(), as_caption(caption))


def edm2_entries(store: Store, name: str, texts: Texts) -> tuple[list[Mention], list[str]]:
    """The labels of EDM2's and StyleGAN's dataset.json, and the class names that `pack` adds to it."""
    document, where = texts.json(store, name), store.where(name)
    pairs = document.get("labels", 0) if isinstance(document, dict) else 0
    if pairs is not None and not (
        isinstance(pairs, list)
        and all(isinstance(p, list) and len(p) == 2 and type(p[0]) is str for p in pairs)
    ):
        raise PosthocError(f'{where} should hold {{"labels": [[file, label], ...]}} or {{"labels": null}}.')
    classes: Any = []
    if "posthoc" in document:
        check_format(document["posthoc"], PACK_FORMAT, PACK_VERSION, where)
        classes = document["posthoc"].get("classes")
        if not isinstance(classes, list):
            raise PosthocError(f"{where} has no list of class names.")
    return [Mention(name, written, label=label) for written, label in pairs or ()], list(map(str, classes))
