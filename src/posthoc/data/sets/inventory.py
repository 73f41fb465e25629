"""One set, listed and checked: which items are usable, and the shape that they are served in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from posthoc.data.config import BUILT_IN, DataConfig, SetConfig
from posthoc.data.files.decoding import Trait
from posthoc.data.findings import Concern, Finding, Findings
from posthoc.data.readers.listing import Listing
from posthoc.data.readers.locate import list_path
from posthoc.data.sets.survey import Scrutiny, Survey, survey
from posthoc.data.types import DataSpec
from posthoc.errors import PosthocError

_LARGEST_KEPT = 128
_DEFAULT_RESOLUTION = 64
_DEFAULT_FRAMES = 16


@dataclass
class Inventory:
    options: SetConfig
    listing: Listing
    usable: np.ndarray
    """Places in the listing."""
    facts: np.ndarray
    """The survey's row for each usable item."""
    findings: Findings
    frames: int | None

    @property
    def classes(self) -> tuple[str, ...]:
        return self.listing.classes if self.options.labels else ()

    def warnings(self) -> list[str]:
        """What may not be as the user meant it, beside what is unusable or flawed."""
        return self.findings.warnings(self._root)

    def notes(self) -> list[str]:
        if self.options.path in BUILT_IN:  # Its files are not the user's, so none is missed.
            return []
        return self.findings.notes(self._root)

    @property
    def _root(self) -> str:
        return self.options.path or self.listing.origin

    def captions(self) -> list[str] | None:
        return write_captions(self.listing, self.usable.tolist(), self.options.captions)


def write_captions(listing: Listing, places: Sequence[int], template: str | None) -> list[str] | None:
    """The items' own captions, or `template` with `{class}` and `{caption}` filled in."""
    fields: dict[str, list[str]] = {}
    if listing.captions:
        fields["caption"] = [listing.captions[place] or "" for place in places]
    if template is None:
        return fields.get("caption")
    if listing.classes and listing.labels is not None:
        fields["class"] = [listing.classes[listing.labels[place]].replace("_", " ") for place in places]
    parts = re.split(r"\{(\w*)\}", template)
    for field in parts[1::2]:
        if field not in ("class", "caption"):
            raise PosthocError(f"data.captions holds {{{field}}}; it may hold {{class}} and {{caption}}.")
        if field not in fields:
            raise PosthocError(
                f"data.captions holds {{{field}}}, but the items of {listing.origin} have none."
            )
    columns = [fields[part] if number % 2 else [part] * len(places) for number, part in enumerate(parts)]
    return ["".join(pieces).strip() for pieces in zip(*columns, strict=True)]


def take_inventory(options: SetConfig, config: DataConfig, *, thorough: bool = False) -> Inventory:
    listing = list_path(options, config)
    found = survey(listing, Scrutiny(thorough, options.rules), config.workers)
    frames = _drop_short_clips(listing, found, config.frames, options.frame_spacing[0])
    if listing.kind == "latents":
        _drop_odd_latents(found)
    findings = listing.findings
    for index, reason in sorted(found.faults.items()):
        findings.unusable(listing.where(listing.names[index]), reason)
    places = _usable_places(listing)
    if listing.captions and (options.captions is None or "{caption}" in options.captions):
        bare = [listing.where(listing.names[place]) for place in places if listing.captions[place] is None]
        findings.all += [Finding(Concern.FLAWED, "has no caption, while others do", path) for path in bare]
    _warn_of_traits(listing, places, found.facts["traits"][places])
    return Inventory(options, listing, places, found.facts[places], findings, frames)


def _usable_places(listing: Listing) -> np.ndarray:
    unusable = listing.findings.unusable_paths
    if not unusable:
        return np.arange(len(listing.names), dtype=np.int64)
    return np.flatnonzero([listing.where(name) not in unusable for name in listing.names]).astype(np.int64)


def _warn_of_traits(listing: Listing, places: np.ndarray, traits: np.ndarray) -> None:
    hdr, opaque = places[traits & Trait.HDR > 0], places[traits & Trait.TRANSPARENT == 0]
    if len(hdr):
        listing.findings.warn(
            f"{len(hdr):,} of the videos, such as {listing.where(listing.names[hdr[0]])}, are HDR (PQ or "
            "HLG). They are read without tone mapping, and look dull. Convert them to SDR first."
        )
    if listing.kind == "objects" and len(opaque):
        listing.findings.warn(
            f"{len(opaque):,} of the objects, such as {listing.where(listing.names[opaque[0]])}, have no "
            "transparency, so their silhouettes fill their views. Render them as RGBA."
        )


def _drop_short_clips(listing: Listing, found: Survey, frames: int | None, spacing: int) -> int | None:
    if listing.kind != "clips":
        return None
    lengths = found.facts["depth"].astype(np.int64)
    if frames is None:
        typical = int(np.median(lengths[lengths > 0])) if lengths.any() else 1
        frames = min(_DEFAULT_FRAMES, (typical - 1) // spacing + 1)
    needed = (frames - 1) * spacing + 1
    for index in np.flatnonzero(lengths < needed).tolist():
        found.faults.setdefault(
            index, f"is too short: it has {lengths[index]} frames, and {needed} are needed"
        )
    return frames


def _drop_odd_latents(found: Survey) -> None:
    shapes = found.facts[["depth", "height", "width"]]
    whole = shapes["depth"] > 0
    if whole.any():
        distinct, counts = np.unique(shapes[whole], return_counts=True)
        usual = distinct[counts.argmax()]
        for index in np.flatnonzero(shapes != usual).tolist():
            found.faults.setdefault(index, f"has shape {shapes[index]}, while most have {usual}")


def _view_shape(height: int, width: int, config: DataConfig, origins: str) -> DataSpec:
    if height != width:
        raise PosthocError(
            f"the views of {origins} would be {height}x{width}, but they are turned, so they must be square. "
            "Set data.resolution to the side of one view."
        )
    if config.channels:
        raise PosthocError(f"{origins} holds objects, whose channels are fixed. Leave data.channels unset.")
    return DataSpec(channels=4, height=height, width=width)


def choose_shape(inventories: list[Inventory], config: DataConfig) -> tuple[DataSpec, str | None]:
    """The one shape that all sets are served in, and a note if it was a guess."""
    origins = " and ".join(inventory.listing.origin for inventory in inventories)
    if len({(inventory.listing.kind, inventory.frames) for inventory in inventories}) > 1:
        raise PosthocError(f"{origins} differ in kind (images, latents, clips, objects) or in data.frames.")
    facts = np.concatenate([inventory.facts for inventory in inventories])
    height, width = int(facts["height"][0]), int(facts["width"][0])
    uniform = bool((facts["height"] == height).all() and (facts["width"] == width).all())
    if inventories[0].listing.kind == "tokens":
        if not uniform:
            raise PosthocError(f"the tokens of {origins} differ in shape.")
        return DataSpec(channels=1, height=height, width=width, kind="tokens"), None
    if inventories[0].listing.kind == "latents":
        if not uniform or len(set(facts["depth"])) > 1:
            raise PosthocError(f"the latents of {origins} differ in shape.")
        return DataSpec(
            channels=int(facts["depth"][0]) // 2, height=height, width=width, kind="latents"
        ), None
    note = None
    keeps = max(height, width) <= _LARGEST_KEPT or all(i.listing.prepared for i in inventories)
    if config.resolution == "native":
        if not uniform:
            raise PosthocError(f"the images of {origins} differ in size. Choose a resolution.")
    elif isinstance(config.resolution, tuple):
        height, width = config.resolution
    elif config.resolution:
        height = width = config.resolution
    elif not (uniform and keeps):
        typical = int(np.median(np.minimum(facts["height"], facts["width"])))
        height = width = min(_DEFAULT_RESOLUTION, 2 ** (typical.bit_length() - 1))
        cause = "are large" if uniform else "differ in size"
        note = f"the images of {origins} {cause}; using {height}x{width}. Set data.resolution to choose."
    if inventories[0].listing.kind == "objects":
        return _view_shape(height, width, config, origins), note
    all_grey = (facts["traits"] & Trait.GREY).all() and not any(i.options.transforms for i in inventories)
    channels = config.channels or (1 if all_grey else 3)
    return DataSpec(channels=channels, height=height, width=width, frames=inventories[0].frames), note
