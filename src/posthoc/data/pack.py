"""Write a data set as a zip in EDM2's layout."""

import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

from posthoc import progress
from posthoc.data.config import DataConfig
from posthoc.data.files.decoding import from_channels_first
from posthoc.data.parallel import chunks, in_order
from posthoc.data.readers.entries import PACK_FORMAT, PACK_VERSION
from posthoc.data.sources import open_data
from posthoc.data.types import Dataset
from posthoc.errors import PosthocError, warn
from posthoc.storage.replacing import check_output, replacing
from posthoc.storage.text import check_format

__all__ = ["pack", "pack_path"]

_CHUNK = 16


def _stem(index: int) -> str:
    return f"{index // 1000:05d}/img{index:08d}"


def _members(dataset: Dataset, indices: range) -> tuple[dict[str, bytes], list[Any]]:
    batch = dataset.load(indices)
    members = {}
    for place, index in enumerate(indices):
        file = io.BytesIO()
        from_channels_first(batch["image"][place].numpy()).save(file, "PNG", compress_level=0)
        members[f"{_stem(index)}.png"] = file.getvalue()
        if "caption" in batch and batch["caption"][place]:
            members[f"{_stem(index)}.txt"] = batch["caption"][place].encode(errors="replace")
    return members, batch["label"].tolist() if "label" in batch else []


def add_member(archive: zipfile.ZipFile, name: str, content: bytes) -> None:
    # A ZipInfo's date is fixed, so the same images give the same archive.
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o644 << 16
    archive.writestr(member, content)


def is_pack(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        record = json.loads(archive.read("dataset.json"))["posthoc"]
    return bool(check_format(record, PACK_FORMAT, PACK_VERSION, path))


def pack_path(config: DataConfig, out: Path) -> Dataset:
    """Pack all of `config.path`, and return what was packed. A wrong `out` is refused before any reading."""
    if out.suffix.lower() != ".zip":
        raise PosthocError(f"--out is {out}, but it should end in .zip.")
    if out.resolve() == Path(config.path or "").resolve():
        raise PosthocError(f"--out is the data set itself, {out}. Choose another name.")
    check_output(out, is_pack)
    dataset = open_data(config).reference
    pack(dataset, out, config.workers)
    return dataset


def pack(dataset: Dataset, out: str | os.PathLike[str], workers: int | None = None) -> None:
    """Uncompressed PNGs and `dataset.json`, plus class names and captions, which EDM2 passes over."""
    spec = dataset.spec
    if spec.objects:
        raise PosthocError(
            "a pack holds one picture an item, and these objects have six. Just zip the folder, which "
            "data.path reads as well; or pack each file as an image: data.objects=false."
        )
    if spec.source:
        raise PosthocError(
            "a pack holds one picture an item, so the sources would be lost. Shrink while training, or "
            "zip each of the two folders as it is: data.path and data.source.path both read zips."
        )
    if spec.kind != "pixels":
        raise PosthocError(f"only images and clips can be packed, and this data holds {spec.kind}.")
    if spec.frames:
        raise PosthocError("clips are packed into a folder of zips. Give `posthoc data pack` one as --out.")
    if spec.height != spec.width or spec.height.bit_count() != 1:
        warn(f"EDM2's own code needs a square power of two, and these are {spec.height}x{spec.width}.")
    parts = chunks(len(dataset), _CHUNK)
    workers = 0 if dataset.loading == "processes" else workers
    labels: list[Any] = []
    with (
        replacing(out, is_pack) as partial,
        zipfile.ZipFile(partial, "w") as archive,
        progress.bar("Packing", len(dataset)) as bar,
    ):
        packed = in_order(lambda part: _members(dataset, part), parts, workers)
        for part, (members, part_labels) in zip(parts, packed, strict=True):
            bar.advance(len(part))
            labels += part_labels
            for name, content in members.items():
                add_member(archive, name, content)
        document = {
            "labels": [[f"{_stem(index)}.png", label] for index, label in enumerate(labels)] or None,
            "posthoc": {"format": PACK_FORMAT, "version": PACK_VERSION, "classes": spec.classes},
        }
        add_member(archive, "dataset.json", json.dumps(document).encode())
