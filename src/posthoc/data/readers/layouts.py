"""How loose files are laid out in a folder or an archive: splits, classes, clips and metadata."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from posthoc.data.config import SetConfig
from posthoc.data.files.decoding import IMAGE_SUFFIXES
from posthoc.data.files.shards import Shards
from posthoc.data.files.stores import Folder, Store, suffix_of
from posthoc.data.files.texts import Texts
from posthoc.data.findings import Concern
from posthoc.data.readers.annotations import Annotations, folder_names
from posthoc.data.readers.entries import (
    Mention,
    edm2_entries,
    is_style_json,
    style_entries,
    table_entries,
)
from posthoc.data.readers.leftovers import TABLE_NAMES, name_leftovers
from posthoc.data.readers.listing import Listing, natural
from posthoc.data.readers.objects import find_objects, finish_objects, holds_objects
from posthoc.data.readers.samples import one_for_each_key
from posthoc.data.readers.splits import OTHER_SPLIT, SPLITS, UNSEEN, choose_split, unseen
from posthoc.errors import PosthocError
from posthoc.limits import MAX_CAPTION_BYTES

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ogv", ".wmv"})
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_WRAPPERS = (*SPLITS, "images", "data", "videos")
_MASK = re.compile(r"-(mask|cond)label\.png$")
_EDM2_ITEM = re.compile(r"(^|/)\d{5}/img(-mean-std-)?\d{8}\.(png|npy)$")


def _base(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _without_masks(images: list[str], has_videos: bool, listing: Listing) -> list[str]:
    """OneTrainer keeps `a-masklabel.png` and `a-condlabel.png` beside `a.png`."""
    pictures = [name for name in images if not _MASK.search(name)]
    if not pictures and not has_videos:
        return images
    reason = "OneTrainer's mask or condition for another picture"
    listing.findings.leave_out(map(listing.where, filter(_MASK.search, images)), reason, Concern.MISSED)
    return pictures


def _find_items(store: Store, options: SetConfig, clips: bool) -> Listing:
    images = [name for name in store.names if suffix_of(name) in IMAGE_SUFFIXES]
    videos = [name for name in store.names if suffix_of(name) in VIDEO_SUFFIXES]
    listing = Listing.of(store)
    if options.rules.leaves_out_masks:
        images = _without_masks(images, bool(videos), listing)
    if isinstance(store, Shards) and options.image_column and not options.rules.groups_parts:
        images = [name for name in images if name.endswith("." + options.image_column)]
    listing.names = images
    if clips and not videos and all(suffix_of(name) == ".gif" for name in images):
        images, videos = [], images
    if videos and (clips or len(videos) >= len(images)):
        listing.kind, listing.names = "clips", videos
    elif clips:
        listing.kind, listing.frames = "clips", _frame_folders(images)
        listing.names = list(listing.frames)
    elif not images:
        listing.kind, listing.names = "latents", latent_names(store)
    if images and videos:
        is_clips = listing.kind == "clips"
        reason = "images beside videos" if is_clips else "videos beside images; data.frames chooses clips"
        listing.findings.leave_out(map(store.where, images if is_clips else videos), reason, Concern.MISSED)
    if isinstance(store, Shards) and listing.names and not listing.frames and options.rules.groups_parts:
        listing.names = one_for_each_key(listing.names, options.image_column, listing, store)
    if not listing.names:
        found = sorted({suffix_of(name) or name for name in store.names})
        cause = f"it has only {', '.join(found[:8])} files" if found else "it is empty"
        if unusable := listing.findings.of(Concern.UNUSABLE):
            cause = f"{unusable[0].path} {unusable[0].text}"
        raise PosthocError(f"{store.path} has no images or clips: {cause}.")
    return listing


def latent_names(store: Store) -> list[str]:
    declared = any(_base(name) == "dataset.json" for name in store.names)
    return [
        name for name in store.names if suffix_of(name) == ".npy" and (declared or _EDM2_ITEM.search(name))
    ]


def _frame_folders(images: list[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for name in sorted(images, key=natural):
        folders.setdefault(name.rpartition("/")[0], []).append(name)
    return folders


def _top_folders(store: Store, names: Sequence[str]) -> list[str | None]:
    """Each item's first folder, below any that merely wrap them all; None for an item in no folder."""
    folders = [name.rpartition("/")[0] for name in names]
    paths = {
        folder: folder.split("/")[isinstance(store, Shards) :] if folder else [] for folder in set(folders)
    }
    depth = len(os.path.commonprefix(list(paths.values())))  # noqa: RUF071 - of lists of parts
    if (
        len(paths) == 1
        and isinstance(store, Folder)
        and depth
        and folders[0].rpartition("/")[2] not in _WRAPPERS
    ):
        depth -= 1
    tops = {folder: parts[depth] if len(parts) > depth else None for folder, parts in paths.items()}
    return [tops[folder] for folder in folders]


def _in_split(names: Sequence[str], store: Store, asked: str | None) -> Sequence[str]:
    if asked == UNSEEN:
        return unseen(names, store.path, by_folder=True)
    if asked and all(asked in name.split("/") for name in names):
        return names
    tops = [top and top.lower() for top in _top_folders(store, names)]
    if asked or set(tops) <= set(SPLITS):
        return choose_split(names, tops, asked, store.path)
    return names


def _keep_split(listing: Listing, store: Store, asked: str | None) -> None:
    kept = _in_split(listing.names, store, asked)
    if len(kept) < len(listing.names):
        everything = listing.files()
        listing.names = kept
        listing.findings.leave_out(map(store.where, sorted(everything - listing.files())), OTHER_SPLIT)


def _classes_from_folders(listing: Listing, store: Store) -> None:
    tops = _top_folders(store, listing.names)
    if None not in tops:
        listing.set_labels(tops)
        if {"train"} < set(SPLITS).intersection(map(str.lower, listing.classes)):
            listing.findings.warn(
                f"{store.path} has other folders beside its splits, so all are taken as classes. "
                "To read one split, set data.split=train."
            )
    elif any(tops):
        stray = listing.where(listing.names[tops.index(None)])
        listing.findings.warn(
            f"{stray} is in no subfolder, so subfolders are not taken as classes. "
            "Move such files into a class, or set data.labels=false."
        )


def _style_entries_in(store: Store, texts: Texts) -> list[Mention]:
    """A lone JSON file at the top, if it is StyleDrop's and names images."""
    candidates = [name for name in store.names if suffix_of(name) == ".json" and "/" not in name]
    if len(candidates) == 1:
        with suppress(PosthocError):
            document = texts.json(store, candidates[0], MAX_CAPTION_BYTES)
            if is_style_json(document) and all(suffix_of(key) in IMAGE_SUFFIXES for key in document):
                return list(style_entries(candidates[0], document))
        if candidates[0].lower() != "dataset.json":
            texts.paths.discard(store.where(candidates[0]))
    return []


def _tables_beside(origin: Path, archives: Sequence[Path]) -> list[Path]:
    folders = {archive.parent for archive in archives} | ({origin} if origin.is_dir() else set())
    return sorted(path for folder in folders for path in folder.glob("*") if path.name.lower() in TABLE_NAMES)


def list_files(
    store: Store,
    options: SetConfig,
    clips: bool,
    texts: Texts,
    archives: Sequence[Path] = (),
    origin: Path | None = None,
) -> Listing:
    """The images, latents, clips or objects of a store, with whatever labels and captions accompany them.

    A store of `archives`, which were found at `origin`, may also be described by a table beside them.
    """
    if not clips and holds_objects(store, options):
        listing = find_objects(store, options)
        _keep_split(listing, store, options.split)
        finish_objects(listing, store, options, texts)
        listing.findings.was_read(texts.paths)
        name_leftovers(listing.findings, store, listing.files())
        return listing
    listing = _find_items(store, options, clips)
    if not isinstance(store, Shards) or options.split == UNSEEN:
        _keep_split(listing, store, options.split)
    folders = {"", *(name.rpartition("/")[0] for name in listing.names)}
    said = Annotations(listing, store, options, texts)
    classes: list[str] = []
    listing.prepared = all(map(_EDM2_ITEM.search, listing.names))
    for name in (name for name in store.names if _base(name) in ("dataset.json", *TABLE_NAMES)):
        own_folder = name[: -len(_base(name))]
        if not any(f"{folder}/".startswith(own_folder) for folder in folders):
            if any(other.path.startswith(store.where(own_folder)) for other in listing.findings.unused):
                listing.findings.leave_out([store.where(name)], OTHER_SPLIT)
        elif _base(name) == "dataset.json":
            entries, classes = edm2_entries(store, name, texts)
            said.add(entries)
            listing.prepared = True
        else:
            said.add(list(table_entries(store, name, options, texts, listing.findings)))
    if origin and options.rules.searches_for_tables:
        for table in _tables_beside(origin, archives):
            said.add_from_beside(table, archives, in_set=origin.is_dir())
    said.add(_style_entries_in(store, texts))
    said.add_sidecars(webdataset=isinstance(store, Shards))
    said.apply(classes)
    if options.reads_labels and listing.labels is None and not listing.prepared:
        _classes_from_folders(listing, store)
    listing.findings.was_read(texts.paths)
    name_leftovers(listing.findings, store, listing.files())
    return listing


def list_one_file(path: Path, options: SetConfig, clips: bool, texts: Texts) -> Listing:
    captions = [f"{path.stem}.txt"] if path.with_suffix(".txt").is_file() else []
    return list_files(Folder(path.parent, [path.name, *captions]), options, clips, texts)


def list_from_table(path: Path, options: SetConfig, clips: bool, texts: Texts) -> Listing:
    """Only the files that a table or StyleDrop's JSON names."""
    store = Folder(path.parent, [path.name])
    if path.name.lower() == "dataset.json":
        return list_files(Folder(path.parent), options, clips, texts)
    listing = Listing(str(path), [], store)
    said = Annotations(listing, store, options, texts)
    if path.suffix.lower() != ".json":
        entries = list(table_entries(store, path.name, options, texts, listing.findings))
    elif is_style_json(document := texts.json(store, path.name)):
        entries = list(style_entries(path.name, document))
    else:
        raise PosthocError(f'{path} should hold {{"image.jpg": ["object", "style"], ...}}.')
    if not entries:
        raise PosthocError(f"{path} names no files.")
    folders = folder_names(path.parent)
    store.names = Folder(
        path.parent, only={"", *(n for entry in entries for n in entry.names(folders))}
    ).names
    said.add(entries)
    listing.names = sorted(said.mentioned)
    if any(suffix_of(name) in VIDEO_SUFFIXES for name in listing.names):
        listing.kind = "clips"
    said.apply([])
    others = (
        name for name in store.names if suffix_of(name) in MEDIA_SUFFIXES and name not in said.mentioned
    )
    listing.findings.leave_out(map(store.where, others), f"not named in {path.name}")
    return listing
