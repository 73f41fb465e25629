"""Tell what kind of data a path holds, and hand it to its reader."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from posthoc import progress
from posthoc.data.config import BUILT_IN, DataConfig, SetConfig
from posthoc.data.files.shards import TAR_ENDINGS, Shards, Tar
from posthoc.data.files.stores import Folder, Store, Zip, suffix_of
from posthoc.data.files.texts import Texts
from posthoc.data.findings import Concern
from posthoc.data.readers import arrays, layouts, muse
from posthoc.data.readers.columnar import list_columnar
from posthoc.data.readers.frame_zips import INDEX, list_frame_zips
from posthoc.data.readers.leftovers import name_leftovers
from posthoc.data.readers.listing import Listing
from posthoc.data.readers.splits import OTHER_SPLIT, SPLITS, UNSEEN, choose_split, unseen
from posthoc.data.readers.subsets import keep_subset
from posthoc.errors import PosthocError, first_few, suggestion, warn
from posthoc.storage.remote import from_hub

_HUB = "hf://datasets/"
_FEW = 16


@dataclass(frozen=True)
class ListingRequest:
    """What is to be listed, and with what."""

    options: SetConfig
    config: DataConfig
    texts: Texts

    @property
    def clips(self) -> bool:
        return self.config.frames is not None


@dataclass(frozen=True)
class Reader:
    """A kind of file that holds many items."""

    claims: Callable[[str], object]
    """By the file's own name, in lower case."""
    read: Callable[[Path, list[Path], ListingRequest], Listing]
    """From where the files were found, and those of the chosen split."""
    yields_to_pictures: bool = False
    """Beside loose pictures, such files were most likely made from them."""


def list_path(options: SetConfig, config: DataConfig) -> Listing:
    assert options.path
    texts = Texts(options)
    listing = _list(options.path, ListingRequest(options, config, texts))
    if texts.doubtful and options.rules.shares_code_page:
        code_page = texts.shared_code_page()
        listing = list_path(options.model_copy(update={"encoding": code_page}), config)
        listing.findings.note(
            f"read {first_few(list(texts.doubtful), 3)} as {code_page}, by a guess. "
            "To leave no doubt, save as UTF-8 or set data.encoding."
        )
        return listing
    if config.frames is not None and listing.kind != "clips":
        raise PosthocError(f"data.frames asks for clips, but {listing.origin} holds {listing.kind}.")
    if options.objects and listing.kind != "objects":
        raise PosthocError(
            f"this training needs objects, each a folder of the views 000.png to 005.png, but "
            f"{listing.origin} holds {listing.kind}."
        )
    for key, found in (("caption_column", listing.captions), ("label_column", listing.labels)):
        if getattr(options, key) and found is None and (key == "caption_column" or options.reads_labels):
            listing.findings.warn(f"data.{key} is set, but nothing in {listing.origin} has such a column.")
    return listing


def _list(written: str, request: ListingRequest) -> Listing:
    options = request.options
    if written in BUILT_IN and Path(written).exists():
        warn(f"'{written}' is the built-in data set. For the folder of that name, write ./{written}.")
    if written == "digits":
        if options.split not in (None, "train", UNSEEN):
            raise PosthocError(
                f"digits has no split '{options.split}'. In training, data.holdout sets one aside."
            )
        return arrays.list_digits()
    if written == "fashion-mnist":
        path = arrays.fashion_folder(options.split)
    else:
        path = from_hub(written) if written.startswith(_HUB) else Path(written)
    if path.is_dir():
        return _list_folder(path, request)
    if options.subset:
        raise PosthocError(f"data.subset is set, but {path} is not a folder whose README.md has subsets.")
    if path.is_file():
        return _list_file(path, request)
    if path.exists():
        raise PosthocError(f"{path} is a device or a pipe. Give a file or a folder.")
    files = _expand(path)
    return _list_containers(Path(os.path.commonpath(files)), files, request)


def _expand(path: Path) -> list[Path]:
    """The files of a pattern such as `shard-{000..099}.tar` or `train-*.parquet`."""
    if numbers := re.search(r"\{(\d{1,7})\.\.(\d{1,7})\}", str(path)):
        files = []
        for number in range(int(numbers[1]), int(numbers[2]) + 1):
            files.append(Path(str(path).replace(numbers[0], str(number).zfill(len(numbers[1])))))
            if not files[-1].is_file():
                raise PosthocError(f"{files[-1]} does not exist.")
    else:
        files = [Path(file) for file in sorted(glob.glob(str(path)))]  # noqa: PTH207
    if not files:
        beside = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggestion(str(path), [*beside[:1000], *BUILT_IN])
        raise PosthocError(f"{path} does not exist.{hint if 'Did you' in hint else ''}")
    if not all(_reader_of(file.name) for file in files):
        raise PosthocError(f"{path} matches more than tar, zip or Parquet shards. Give a folder instead.")
    return files


def _list_file(path: Path, request: ListingRequest) -> Listing:
    if _reader_of(path.name):
        return _list_containers(path, [path], request)
    if suffix_of(path.name) in layouts.MEDIA_SUFFIXES:
        return layouts.list_one_file(path, request.options, request.clips, request.texts)
    if suffix_of(path.name) in (".csv", ".tsv", ".jsonl", ".json"):
        return layouts.list_from_table(path, request.options, request.clips, request.texts)
    raise PosthocError(
        f"{path} is not a kind of data that can be read. Give a folder, an image or video, or a file "
        "ending in .zip, .tar, .parquet, .npy, .npz, .csv, .jsonl, .json or images-idx3-ubyte."
    )


def _list_folder(path: Path, request: ListingRequest) -> Listing:
    store = Folder(path)
    if request.options.rules.reads_subsets:
        request = replace(request, options=keep_subset(store, request.options))
    loose = [name for name in store.names if suffix_of(name) in layouts.MEDIA_SUFFIXES]
    loose = loose or layouts.latent_names(store)
    containers: dict[str, Reader] = {}
    for name in store.names if len(loose) <= _FEW else ():
        reader = _reader_of(name)
        if reader and not (loose and reader.yields_to_pictures):
            containers[name] = reader

    def size(names: Iterable[str]) -> int:
        return sum((path / name).stat().st_size for name in names if (path / name).exists())

    # A few pictures beside larger shards illustrate a README.
    if not containers or (loose and size(loose) >= size(containers)):
        return layouts.list_files(store, request.options, request.clips, request.texts)
    first = min(containers.values(), key=list(READERS.values()).index)
    files = [path / name for name, reader in containers.items() if reader is first]
    listing = _list_containers(path, files, request)
    reason = f"loose images, while the data is read from {files[0].name}"
    listing.findings.leave_out(map(store.where, loose), reason, Concern.MISSED)
    for finding in store.findings:
        listing.findings.leave_out([finding.path], finding.text, Concern.MISSED)
    name_leftovers(listing.findings, store)
    return listing


def _of_split(files: list[Path], origin: Path, asked: str | None) -> list[Path]:
    by_name = {file.name if file == origin else file.relative_to(origin).as_posix(): file for file in files}
    names = list(by_name)
    if asked == UNSEEN:
        return [by_name[name] for name in unseen(names, origin)] if len(files) > 1 else files
    words = [re.split(r"[/._ -]", name.lower()) for name in names]
    splits = [next((word for word in own if word in (*SPLITS, asked)), None) for own in words]
    return [by_name[name] for name in choose_split(names, splits, asked, origin)]


def _list_containers(origin: Path, files: list[Path], request: ListingRequest) -> Listing:
    reader = _reader_of(files[0].name)
    assert reader
    if reader is READERS["idx"]:  # Its files of labels go with their images, so it tells the splits itself.
        return reader.read(origin, files, request)
    chosen = sized = _of_nearest_size(files, request.config) if reader is READERS["zip"] else files
    holds_splits = reader is READERS["zip"] or files[0].suffix.lower() == ".npz"
    if len(sized) > 1 or not holds_splits:
        chosen = _of_split(sized, origin, request.options.split)
    listing = reader.read(origin, chosen, request)
    listing.findings.was_read(chosen)
    listing.findings.leave_out(sorted(set(sized) - set(chosen)), OTHER_SPLIT)
    listing.findings.leave_out(sorted(set(files) - set(sized)), "of another size; data.resolution chooses")
    return listing


def _read_numpy(origin: Path, files: list[Path], request: ListingRequest) -> Listing:
    if len(files) > 1:
        raise PosthocError(
            f"{origin} has {len(files):,} NumPy files. Give the one that holds all the images."
        )
    return arrays.list_numpy(files[0], request.options.split)


def _read_archives(
    kind: type[Zip | Tar], origin: Path, files: list[Path], request: ListingRequest
) -> Listing:
    parts: list[Store] = list(progress.each(map(kind, files), "Listing archives", len(files)))
    store = parts[0] if kind is Zip and len(parts) == 1 else Shards(origin, parts)
    if muse.has_token_members(store):
        return muse.list_token_members(store, request.texts)
    if any(name.endswith(INDEX) for name in store.names):
        return list_frame_zips(store, request.options, request.texts)
    if kind is Zip and len(parts) > 1:
        raise PosthocError(
            f"{origin} has {len(files):,} zip files. Give one, or in training name each under data.sets."
        )
    return layouts.list_files(store, request.options, request.clips, request.texts, files, origin)


READERS = {
    "idx": Reader(
        arrays.IDX_IMAGES.search, lambda _, files, request: arrays.list_idx(files, request.options.split)
    ),
    "tar": Reader(lambda name: name.endswith(TAR_ENDINGS), partial(_read_archives, Tar)),
    "parquet": Reader(
        # `datasets` leaves the results of `map` beside its own files.
        lambda name: name.endswith((".parquet", ".arrow")) and not name.startswith(("cache-", "metadata.")),
        lambda origin, files, request: list_columnar(origin, files, request.options),
    ),
    "zip": Reader(lambda name: name.endswith(".zip"), partial(_read_archives, Zip), yields_to_pictures=True),
    "numpy": Reader(
        lambda name: name.endswith((".npy", ".npz")) and not name.endswith("labels.npy"),
        _read_numpy,
        yields_to_pictures=True,
    ),
}
"""Of several kinds in one folder, the first is read. Loose files are read by `layouts`."""


def _reader_of(path: str) -> Reader | None:
    name = path.rpartition("/")[2].lower()
    return next((reader for reader in READERS.values() if reader.claims(name)), None)


def _of_nearest_size(files: list[Path], config: DataConfig) -> list[Path]:
    """LongVideoGAN keeps a folder `HHHHxWWWW` for each size: take the smallest that is large enough."""
    if not all(re.fullmatch(r"\d{4}x\d{4}", file.parent.name) for file in files):
        return files
    wanted = config.resolution if isinstance(config.resolution, tuple | int) else 0
    height, width = wanted if isinstance(wanted, tuple) else (wanted, wanted)
    sizes = sorted({file.parent.name for file in files})
    chosen = next((size for size in sizes if int(size[:4]) >= height and int(size[5:]) >= width), sizes[-1])
    return [file for file in files if file.parent.name == chosen]
