"""Tell what kind of data a path holds, and hand it to its reader."""

import glob
import os
import re
from pathlib import Path

from posthoc import progress
from posthoc.data.account import HELD_OUT, OTHER_SPLIT, Reason, split_meant
from posthoc.data.config import BUILT_IN, DataConfig, SetConfig
from posthoc.data.files.shards import TAR_ENDINGS, Shards, Tar
from posthoc.data.files.stores import Folder, Store, Zip, suffix_of
from posthoc.data.readers import arrays, layouts, muse
from posthoc.data.readers.columnar import list_columnar
from posthoc.data.readers.frame_zips import list_frame_zips
from posthoc.data.readers.listing import Listing
from posthoc.data.readers.subsets import keep_subset
from posthoc.errors import PosthocError, suggestion, warn
from posthoc.storage.remote import from_hub

_HUB = "hf://datasets/"
_FEW = 16


def list_path(options: SetConfig, config: DataConfig) -> Listing:
    assert options.path
    listing = _list(options.path, options, config)
    if config.frames is not None and listing.kind != "clips":
        raise PosthocError(f"data.frames asks for clips, but {listing.origin} holds {listing.kind}.")
    if options.objects and listing.kind != "objects":
        raise PosthocError(
            f"this training needs objects, each a folder of the views 000.png to 005.png, but "
            f"{listing.origin} holds {listing.kind}."
        )
    for key, found in (("caption_column", listing.captions), ("label_column", listing.labels)):
        if getattr(options, key) and found is None and (key == "caption_column" or options.reads_labels):
            listing.notes.append(f"data.{key} is set, but nothing in {listing.origin} has such a column.")
    return listing


def _list(written: str, options: SetConfig, config: DataConfig) -> Listing:
    if written in BUILT_IN and Path(written).exists():
        warn(f"'{written}' is the built-in data set. For the folder of that name, write ./{written}.")
    if written == "digits":
        if options.split not in (None, "train", HELD_OUT):
            raise PosthocError(
                f"digits has no split '{options.split}'. In training, data.holdout sets one aside."
            )
        return arrays.list_digits()
    if written == "fashion-mnist":
        path = arrays.fashion_folder(split_meant(options.split, ["test"]))
    else:
        path = from_hub(written) if written.startswith(_HUB) else Path(written)
    if path.is_dir():
        return _list_folder(path, options, config)
    if options.subset:
        raise PosthocError(f"data.subset is set, but {path} is not a folder whose README.md has subsets.")
    if path.is_file():
        return _list_file(path, options, config)
    files = _expand(path)
    return _list_containers(Path(os.path.commonpath(files)), files, options, config)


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
    if not all(_container_kind(file.name) for file in files):
        raise PosthocError(f"{path} matches more than tar, zip or Parquet shards. Give a folder instead.")
    return files


def _container_kind(name: str) -> str | None:
    lowered = name.lower()
    if lowered.endswith(TAR_ENDINGS):
        return "tar"
    if lowered.endswith((".parquet", ".arrow")):
        # `datasets` leaves the results of `map` beside its own files.
        return None if lowered.rpartition("/")[2].startswith(("cache-", "metadata.")) else "table"
    if lowered.endswith((".npy", ".npz")):
        return None if lowered.endswith("labels.npy") else "array"
    if lowered.endswith(".zip"):
        return "zip"
    return "idx" if "ubyte" in lowered and arrays.IDX_IMAGES.search(name) else None


def _list_file(path: Path, options: SetConfig, config: DataConfig) -> Listing:
    if _container_kind(path.name):
        return _list_containers(path, [path], options, config)
    if suffix_of(path.name) in layouts.MEDIA_SUFFIXES:
        return layouts.list_one_file(path, options, config.frames is not None)
    if suffix_of(path.name) in (".csv", ".tsv", ".jsonl", ".json"):
        return layouts.list_from_table(path, options, config.frames is not None)
    raise PosthocError(
        f"{path} is not a kind of data that can be read. Give a folder, an image or video, or a file "
        "ending in .zip, .tar, .parquet, .npy, .npz, .csv, .jsonl, .json or images-idx3-ubyte."
    )


def _list_folder(path: Path, options: SetConfig, config: DataConfig) -> Listing:
    store = Folder(path)
    if not options.as_released:
        options = keep_subset(store, options)
    loose = [name for name in store.names if suffix_of(name) in layouts.MEDIA_SUFFIXES]
    loose = loose or layouts.latent_names(store)
    # Zips and arrays beside loose images were most likely made from them.
    kinds = ("idx", "tar", "table") if loose else ("idx", "tar", "table", "zip", "array")
    containers = (
        [name for name in store.names if _container_kind(name) in kinds] if len(loose) <= _FEW else []
    )

    def size(names: list[str]) -> int:
        return sum((path / name).stat().st_size for name in names if (path / name).exists())

    # A few pictures beside larger shards illustrate a README.
    if not containers or (loose and size(loose) >= size(containers)):
        return layouts.list_files(store, options, config.frames is not None)
    kind = min(map(_container_kind, containers), key=kinds.index)
    files = [path / name for name in containers if _container_kind(name) == kind]
    listing = _list_containers(path, files, options, config)
    reason = Reason(f"loose images, while the data is read from {files[0].name}", warns=True)
    listing.account.leave_out(map(store.where, loose), reason)
    for problem in store.problems:
        listing.account.leave_out([problem.path], Reason(problem.reason, warns=True))
    listing.account.close(store)
    return listing


def _split_of(file: Path, origin: Path, asked: str | None) -> str | None:
    words = re.split(
        r"[/._ -]", (file.name if file == origin else file.relative_to(origin).as_posix()).lower()
    )
    return next((word for word in words if word in (*layouts.SPLITS, asked)), None)


def _list_containers(origin: Path, files: list[Path], options: SetConfig, config: DataConfig) -> Listing:
    kind = _container_kind(files[0].name)
    if kind == "idx":
        return arrays.list_idx(files, options.split)
    chosen = sized = _of_nearest_size(files, config) if kind == "zip" else files
    if kind != "zip" or len(sized) > 1:
        splits = [_split_of(file, origin, options.split) for file in sized]
        chosen = list(map(Path, layouts.choose_split(list(map(str, sized)), splits, options.split, origin)))
    listing = _list_chosen(origin, chosen, options, config)
    listing.account.used.update(map(str, chosen))
    listing.account.leave_out(sorted(set(sized) - set(chosen)), OTHER_SPLIT)
    listing.account.leave_out(
        sorted(set(files) - set(sized)), Reason("of another size; data.resolution chooses")
    )
    return listing


def _list_chosen(origin: Path, files: list[Path], options: SetConfig, config: DataConfig) -> Listing:
    kind = _container_kind(files[0].name)
    if kind == "table":
        return list_columnar(origin, files, options)
    if kind == "array":
        if len(files) > 1:
            raise PosthocError(
                f"{origin} has {len(files):,} NumPy files. Give the one that holds all the images."
            )
        return arrays.list_numpy(files[0])
    opened = (Zip(file) if kind == "zip" else Tar(file) for file in files)
    parts: list[Store] = list(progress.each(opened, "Listing archives", len(files)))
    store = parts[0] if kind == "zip" and len(parts) == 1 else Shards(origin, parts)
    if muse.has_token_members(store):
        return muse.list_token_members(store)
    if any(name.endswith("frame_paths.json") for name in store.names):
        return list_frame_zips(store, options)
    if kind == "zip" and len(parts) > 1:
        raise PosthocError(
            f"{origin} has {len(files):,} zip files. Give one, or in training name each under data.sets."
        )
    return layouts.list_files(store, options, config.frames is not None, files, origin)


def _of_nearest_size(files: list[Path], config: DataConfig) -> list[Path]:
    """LongVideoGAN keeps a folder `HHHHxWWWW` for each size: take the smallest that is large enough."""
    if not all(re.fullmatch(r"\d{4}x\d{4}", file.parent.name) for file in files):
        return files
    wanted = config.resolution if isinstance(config.resolution, tuple | int) else 0
    height, width = wanted if isinstance(wanted, tuple) else (wanted, wanted)
    sizes = sorted({file.parent.name for file in files})
    chosen = next((size for size in sizes if int(size[:4]) >= height and int(size[5:]) >= width), sizes[-1])
    return [file for file in files if file.parent.name == chosen]
