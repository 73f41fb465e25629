"""LongVideoGAN's archives of frames, and what `posthoc data pack` adds to them."""

from typing import Any

from pydantic import PositiveFloat

from posthoc.data.config import SetConfig
from posthoc.data.files.decoding import IMAGE_SUFFIXES
from posthoc.data.files.stores import Store, inside_name, suffix_of
from posthoc.data.files.texts import Texts
from posthoc.data.readers.leftovers import name_leftovers
from posthoc.data.readers.listing import Listing
from posthoc.errors import PosthocError
from posthoc.schema import Section
from posthoc.storage.text import check_format

INDEX, RECORD = "frame_paths.json", "posthoc.json"
CLIPS_FORMAT, CLIPS_VERSION = "posthoc-clips", 1


class PackedClip(Section):
    fps: PositiveFloat | None = None
    label: Any = None
    caption: str | None = None


class ClipRecord(Section):
    """The `posthoc.json` beside an archive's index."""

    format: str = CLIPS_FORMAT
    version: int = CLIPS_VERSION
    classes: tuple[str, ...] = ()
    clips: dict[str, PackedClip]


def list_frame_zips(store: Store, options: SetConfig, texts: Texts) -> Listing:
    """Each archive has a frame_paths.json of {clip path: [frame names]}."""
    listing = Listing.of(store, kind="clips", prepared=True)
    members = set(store.names)
    records: dict[str, ClipRecord] = {}
    for index in (name for name in store.names if name.rpartition("/")[2].lower() == INDEX):
        folder = index[: -len(INDEX)]
        _add_clips(listing, index, texts.json(store, index), members)
        own = folder + RECORD
        if own in members:
            document = texts.json(store, own)
            check_format(document, CLIPS_FORMAT, CLIPS_VERSION, store.where(own))
            records[folder] = ClipRecord.parse(document, store.where(own))
    listing.names = sorted(listing.frames)
    _annotate(listing, records, options)
    used = listing.files()
    others = (name for name in store.names if suffix_of(name) in IMAGE_SUFFIXES and name not in used)
    listing.findings.leave_out(map(store.where, others), f"in no whole clip of {INDEX}")
    listing.findings.was_read(texts.paths)
    name_leftovers(listing.findings, store, used)
    return listing


def _add_clips(listing: Listing, index: str, document: Any, members: set[str]) -> None:
    if not isinstance(document, dict) or not all(isinstance(frames, list) for frames in document.values()):
        raise PosthocError(f"{listing.where(index)} should hold {{clip path: [frame names]}}.")
    root = index.rpartition("/")[0]
    for clip, written in document.items():
        name = f"{root}/{clip}" if root else clip
        frames = [inside_name(f"{clip or '.'}/{frame}", root) or "" for frame in written]
        missing = [frame for frame, member in zip(written, frames, strict=True) if member not in members]
        if missing or not frames:
            reason = f"lacks its frame {missing[0]}" if missing else "has no frames"
            listing.findings.unusable(listing.where(name), reason)
        else:
            listing.frames[name] = frames


def _annotate(listing: Listing, records: dict[str, ClipRecord], options: SetConfig) -> None:
    known = {folder + clip: about for folder, own in records.items() for clip, about in own.clips.items()}
    clips = {name: known.get(name, PackedClip()) for name in listing.names}
    listing.rates = {name: clip.fps for name, clip in clips.items() if clip.fps}
    if any(clip.caption for clip in clips.values()):
        listing.captions = [clip.caption for clip in clips.values()]
    if records and options.reads_labels:
        classes = {record.classes for record in records.values()}
        if len(classes) > 1:
            raise PosthocError(
                f"the archives of {listing.origin} have different classes, so they are not of one pack. "
                "Pack their videos together, or set data.labels=false."
            )
        listing.set_labels([clip.label for clip in clips.values()], classes.pop())
