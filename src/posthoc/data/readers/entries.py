"""What a table or a JSON file says about the files that it names."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from posthoc.data.config import SetConfig
from posthoc.data.files.stores import Store, Unusable, inside_name
from posthoc.data.files.tables import CAPTION_COLUMNS, LABEL_COLUMNS, as_caption, find_column, parse_table
from posthoc.data.limits import MAX_METADATA_BYTES
from posthoc.errors import PosthocError, first_few
from posthoc.storage.text import UNICODE, check_format, decode_text, parse_json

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


class Texts:
    """Reads the text files of one data set, and keeps note of those whose encoding had to be guessed."""

    def __init__(self, options: SetConfig) -> None:
        self._code_page = options.encoding or ("cp1252" if options.as_released else None)
        self.guessed: dict[str, str] = {}
        self.paths: set[str] = set()

    def read(self, store: Store, name: str, limit: int = MAX_METADATA_BYTES) -> str:
        where = store.where(name)
        self.paths.add(where)
        try:
            text, encoding = decode_text(store.read(name, limit), where, self._code_page)
        except Unusable as error:
            raise PosthocError(f"{where} {error}.") from None
        if not self._code_page and encoding.lower() not in UNICODE:
            self.guessed[where] = encoding
        return text

    def json(self, store: Store, name: str, limit: int = MAX_METADATA_BYTES) -> Any:
        return parse_json(self.read(store, name, limit), store.where(name))

    def remarks(self) -> list[str]:
        """A few bytes can be text in several encodings, so a guess is never silent."""
        if not self.guessed:
            return []
        guesses = [f"{path} as {encoding}" for path, encoding in self.guessed.items()]
        return [
            f"read text that is not UTF-8 by a guess: {first_few(guesses, 3)}. "
            "To leave no doubt, save it as UTF-8 or set data.encoding."
        ]


def _check_one_encoding(labels: set[str], encoding: str, where: str) -> None:
    """Rows in UTF-8 among rows in a code page would split a class in two."""
    for label in sorted(labels):
        if not label.isascii() and (twin := label.encode().decode(encoding, "replace")) in labels:
            raise PosthocError(
                f"{where} mixes UTF-8 with another encoding: it has the labels '{label}' and '{twin}'. "
                "Save all of it as UTF-8."
            )


def table_entries(
    store: Store, name: str, options: SetConfig, texts: Texts, notes: list[str]
) -> Iterator[Mention]:
    """Hugging Face's metadata.csv or metadata.jsonl."""
    where = store.where(name)
    anchors = [options.image_column] if options.image_column else _FILE_COLUMNS
    table = parse_table(texts.read(store, name), where, anchors)
    if not (file := find_column(table.columns, options.image_column, _FILE_COLUMNS, where)):
        raise PosthocError(f"{where} has no column 'file_name'.")
    caption = find_column(table.columns, options.caption_column, CAPTION_COLUMNS, where) or ""
    label = find_column(table.columns, options.label_column, LABEL_COLUMNS, where) or ""
    if not caption and not label and len(table.columns) > 1:
        others = ", ".join(column for column in table.columns if column != file)
        notes.append(
            f"{where} has no column 'text' or 'label'. Set data.caption_column to use one of: {others}."
        )
    if not table.rows:
        notes.append(f"{where} has no rows.")
    if encoding := texts.guessed.get(where):
        _check_one_encoding({str(row.get(label)) for _, row in table.rows}, encoding, where)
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
        if not isinstance(classes := document["posthoc"].get("classes"), list):
            raise PosthocError(f"{where} has no list of class names.")
    return [Mention(name, written, label=label) for written, label in pairs or ()], list(map(str, classes))
