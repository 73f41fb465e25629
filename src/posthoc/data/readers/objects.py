"""CRM's layout: a folder for each object, with its six views and perhaps their coordinate maps."""

import re
from collections import defaultdict
from contextlib import suppress

from posthoc.data.config import SetConfig
from posthoc.data.files.decoding import IMAGE_SUFFIXES, Trait, describe
from posthoc.data.files.stores import Store, Unusable, suffix_of
from posthoc.data.files.tables import CAPTION_COLUMNS, as_caption, find_column, parse_table
from posthoc.data.files.texts import Texts
from posthoc.data.findings import Concern
from posthoc.data.readers.listing import Listing
from posthoc.errors import PosthocError

_VIEWS = 6
_MAP = "xyz_new_"
_NUMBERED = re.compile(rf"({_MAP})?([0-9]{{3}})\.\w+", re.IGNORECASE)
_CAPTIONS = ("caption.csv", "captions.csv")
_ID_COLUMNS = ("id", "uid", "object")

Folders = dict[str, dict[int, str]]
"""For each folder, its files by their numbers."""


def _numbered(store: Store) -> tuple[Folders, Folders]:
    """The views and the maps."""
    views: Folders = defaultdict(dict)
    maps: Folders = defaultdict(dict)
    for name in store.names:
        folder, _, base = name.rpartition("/")
        found = _NUMBERED.fullmatch(base)
        if found and suffix_of(base) in IMAGE_SUFFIXES:
            (maps if found[1] else views)[folder].setdefault(int(found[2]), name)
    return dict(views), dict(maps)


def _caption_tables(store: Store) -> list[str]:
    return [name for name in store.names if name.rpartition("/")[2].lower() in _CAPTIONS]


def holds_objects(store: Store, options: SetConfig) -> bool:
    """Classes may have six numbered pictures each too, so it takes maps, captions or transparency besides."""
    if options.objects is not None:
        return bool(options.objects)
    if not options.rules.finds_objects:
        return False
    views, maps = _numbered(store)
    if views and maps:
        return True
    whole = [files for folder, files in views.items() if folder and sorted(files) == list(range(_VIEWS))]
    pictures = sum(suffix_of(name) in IMAGE_SUFFIXES for name in store.names)
    if 2 * _VIEWS * len(whole) <= pictures or not whole:
        return False
    with suppress(Unusable):
        return bool(_caption_tables(store) or describe(store.read(whole[0][0]), False)[2] & Trait.TRANSPARENT)
    return False


def _own_name(folder: str) -> str:
    return folder.rpartition("/")[2]


def _map_folders(views: Folders, maps: Folders) -> dict[str, str]:
    """Each object's folder of maps: its own, or else the nearest one of its name that holds no views."""
    apart = defaultdict(list)
    for folder in sorted(maps.keys() - views.keys()):
        apart[_own_name(folder)].append(folder)
    found = {}
    for folder in views:
        if folder in maps:
            found[folder] = folder
        elif candidates := apart.get(_own_name(folder)):
            parts = set(folder.split("/"))
            found[folder] = max(candidates, key=lambda other: len(parts.intersection(other.split("/"))))
    return found


def _missing(files: dict[int, str], prefix: str = "") -> list[str]:
    return [f"{prefix}{number:03d}.png" for number in range(_VIEWS) if number not in files]


def find_objects(store: Store, options: SetConfig) -> Listing:
    """Each whole object's `frames` are its six views, and then its maps unless only views are asked for."""
    views, maps = _numbered(store)
    if not views or (options.objects == "maps" and not maps):
        wanted = f"coordinate maps, ID/{_MAP}000.png to {_MAP}" if views else "views, ID/000.png to "
        raise PosthocError(f"{store.path} has no objects' {wanted}005.png, which this training needs.")
    listing = Listing.of(store, kind="objects")
    if options.objects == "views":
        unread = (store.where(name) for files in maps.values() for name in files.values())
        listing.findings.leave_out(unread, "coordinate maps, for the second stage")
        maps = {}
    map_folders = _map_folders(views, maps)
    strays = maps.keys() - map_folders.values()
    for folder in sorted(views.keys() | strays):
        own_views, own_maps = views.get(folder, {}), maps.get(map_folders.get(folder, folder), {})
        groups = [own_views, own_maps] if maps else [own_views]
        files = [group[number] for group in groups for number in range(_VIEWS) if number in group]
        if missing := _missing(own_views) + (_missing(own_maps, _MAP) if maps else []):
            listing.findings.unusable(store.where(folder), f"lacks {', '.join(missing)}")
            listing.findings.leave_out(map(store.where, files), "of an object that is not whole")
        else:
            listing.frames[folder] = files
    listing.names = list(listing.frames)
    return listing


def _read_captions(store: Store, name: str, options: SetConfig, texts: Texts) -> dict[str, str | None]:
    text, where = texts.read(store, name), store.where(name)
    table = parse_table(text, where, _ID_COLUMNS, columns=("id", "caption"))
    key = find_column(table.columns, None, _ID_COLUMNS, where) or ""
    caption = find_column(table.columns, options.caption_column, CAPTION_COLUMNS, where) or ""
    return {row[key]: as_caption(row.get(caption)) for _, row in table.rows if key in row}


def finish_objects(listing: Listing, store: Store, options: SetConfig, texts: Texts) -> None:
    """Add the captions, and name the other pictures."""
    captions: dict[str, str | None] = {}
    for name in _caption_tables(store):
        captions |= _read_captions(store, name, options, texts)
    if _caption_tables(store):
        listing.captions = [captions.get(_own_name(name or store.path.name)) for name in listing.names]
    used = listing.files()
    others = (name for name in store.names if suffix_of(name) in IMAGE_SUFFIXES and name not in used)
    listing.findings.leave_out(map(store.where, others), "not one of an object's views", Concern.MISSED)
