"""Parquet files, and the Arrow files of Hugging Face's `save_to_disk`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posthoc.data.config import SetConfig
from posthoc.data.files.shards import Shards
from posthoc.data.files.stores import Store, Unusable, check_member_count, check_size
from posthoc.data.files.tables import CAPTION_COLUMNS, LABEL_COLUMNS, as_caption, find_column
from posthoc.data.readers.listing import Listing
from posthoc.errors import PosthocError, require
from posthoc.limits import MAX_IMAGE_BYTES
from posthoc.storage.cache import cached_copy
from posthoc.storage.stamps import stamp
from posthoc.storage.text import parse_json

_IMAGE_COLUMNS = ("image", "img", "jpg", "png", "webp", "video")


def _mapped(path: Path) -> Any:
    """The table, mapped from disk. Parquet cannot read one row alone, so it is copied to Arrow once."""
    arrow = require("pyarrow", "parquet", f"Reading {path.name}")

    def convert(copy: Path) -> None:
        parquet = require("pyarrow.parquet", "parquet", f"Reading {path.name}")
        # Opened here, since Arrow takes only names that are valid UTF-8.
        with path.open("rb") as file, parquet.ParquetFile(file) as source:
            check_member_count(source.metadata.num_rows, path)
            with copy.open("wb") as target, arrow.ipc.new_stream(target, source.schema_arrow) as stream:
                for rows in source.iter_batches(256):
                    stream.write_batch(rows)

    try:
        mappable = cached_copy(path, "parquet-1", convert) if path.suffix.lower() == ".parquet" else path
        file = arrow.memory_map(os.fsencode(mappable))
        open_table = arrow.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else arrow.ipc.open_stream
        return open_table(file).read_all()
    except (arrow.ArrowException, OSError) as error:
        raise PosthocError(f"{path} is truncated or damaged ({error}).") from None


def _holds_files(kind: Any) -> bool:
    types = require("pyarrow.types", "parquet", "Reading tables")
    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(types.is_binary(kind) or types.is_large_binary(kind))


class _Rows(Store):
    """One column of encoded files, named by row number."""

    def __init__(self, path: Path, options: SetConfig) -> None:
        self.path, self.findings, self.skipped, self._stamp = path, [], {}, stamp(path)
        self.table = _mapped(path)
        self.file_columns = files = [field.name for field in self.table.schema if _holds_files(field.type)]
        column = find_column(self.table.column_names, options.image_column, (), path)
        self.column = column or find_column(files, None, [*_IMAGE_COLUMNS, *files], path)
        if self.column not in files:
            columns = ", ".join(self.table.column_names)
            raise PosthocError(f"{path} has no column of encoded images; its columns are {columns}.")
        self._files = self.table[self.column]
        self.names = list(map(str, range(self.table.num_rows)))

    def read(self, name: str, limit: int = MAX_IMAGE_BYTES) -> bytes:
        value = self._files[int(name)].as_py()
        data = value["bytes"] if isinstance(value, dict) else value
        if not isinstance(data, bytes):
            raise Unusable("holds no image" if value is None else "holds a path instead of the image's bytes")
        check_size(len(data), limit)
        return data

    def stamp(self, name: str) -> str:
        return f"{self.column}:{self._stamp}"

    def where(self, name: str) -> str:
        return f"{self.path}, row {name}"

    def values(self, asked: str | None, usual: Sequence[str]) -> list[Any]:
        column = find_column(self.table.column_names, asked, usual, self.path)
        return self.table[column].to_pylist() if column else [None] * len(self.names)

    def class_names(self, asked: str | None) -> list[str]:
        """Those of a `ClassLabel`, which `datasets` keeps in the schema."""
        column = find_column(self.table.column_names, asked, LABEL_COLUMNS, self.path)
        described = (self.table.schema.metadata or {}).get(b"huggingface", b"{}").decode(errors="replace")
        try:
            return list(map(str, parse_json(described, self.path)["info"]["features"][column]["names"]))
        except (KeyError, TypeError):
            return []


def list_columnar(origin: Path, files: Sequence[Path], options: SetConfig) -> Listing:
    parts = [_Rows(file, options) for file in files]
    store = Shards(origin, list(parts))
    listing = Listing(
        str(origin), store.names, store, kind="clips" if parts[0].column == "video" else "images"
    )
    captions = [as_caption(v) for part in parts for v in part.values(options.caption_column, CAPTION_COLUMNS)]
    listing.captions = captions if any(captions) else None
    if others := [column for column in parts[0].file_columns if column != parts[0].column]:
        listing.findings.note(
            f"{origin}: left out the column {', '.join(others)}; data.image_column chooses one."
        )
    if options.reads_labels:
        labels = [label for part in parts for label in part.values(options.label_column, LABEL_COLUMNS)]
        classes = parts[0].class_names(options.label_column)
        # A ClassLabel of -1 means that the label is withheld.
        labels = [None if classes and label == -1 else label for label in labels]
        listing.set_column(labels, classes, options.rules)
    return listing
