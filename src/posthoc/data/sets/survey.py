"""One pass over every item: is it whole, how large is it, and what is its content's hash."""

import statistics
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from posthoc import progress
from posthoc.data.files import decoding
from posthoc.data.files.decoding import Trait
from posthoc.data.files.stores import Store, Unusable
from posthoc.data.files.video import describe_video
from posthoc.data.parallel import chunks, in_order
from posthoc.data.readers.arrays import load_npy
from posthoc.data.readers.listing import Listing
from posthoc.errors import PosthocError
from posthoc.migrations import DataRules
from posthoc.storage.cache import CacheEntry
from posthoc.storage.hashing import digest

_FACTS = np.dtype(
    [("stamp", "<u8"), ("hash", "<u8")]
    + [(key, "<u4") for key in ("height", "width", "depth", "traits")]
    + [("rate", "<f8"), ("thorough", "?")]
)
_WORTH_SAVING = 256
_MOST_NAMED = 6
_VERSION = 4
"""Raise it when the facts of an unchanged file would change."""

Facts = tuple[int, int, int, int, int, float]
"""Hash, height, width, depth (a clip's frames, or a latent's channels), traits, and frame rate or 0."""


class Scrutiny(NamedTuple):
    thorough: bool
    """Whether every picture and frame is decoded."""
    rules: DataRules


@dataclass
class Survey:
    facts: np.ndarray
    """A row for each item of the listing."""
    faults: dict[int, str]


def read_latent(store: Store, name: str) -> np.ndarray:
    data = store.read(name)
    try:
        latent = load_npy(data)
    except ValueError as error:
        raise Unusable(str(error)) from None
    if latent.dtype.kind != "f" or latent.ndim != 3 or len(latent) % 2 or not latent.size:
        raise Unusable(f"is {latent.dtype} {latent.shape}, not float means and deviations (2C, H, W)")
    if not np.isfinite(latent).all():
        raise Unusable("holds NaN or infinity")
    return latent.astype(np.float32, copy=False)


def _image_facts(store: Store, name: str, how: Scrutiny) -> Facts:
    data = store.read(name)
    height, width, traits = decoding.describe(data, how.thorough, how.rules.decodes_pngs)
    return xxhash.xxh3_64_intdigest(data), height, width, 1, traits, 0


def _frame_folder_facts(store: Store, frames: list[str], how: Scrutiny, part: str) -> Facts:
    """Of a clip or an object, whose files are each a `part`."""
    found = []
    for frame in frames:
        try:
            found.append(_image_facts(store, frame, how))
        except Unusable as error:
            raise Unusable(f"has a {part}, {frame.rpartition('/')[2]}, that {error}") from None
    hashes, heights, widths, _, traits, _ = zip(*found, strict=True)
    sizes = [f"{height}x{width}" for height, width in zip(heights, widths, strict=True)]
    usual = statistics.mode(sizes)
    if odd := [
        f"{f.rpartition('/')[2]} is {size}" for f, size in zip(frames, sizes, strict=True) if size != usual
    ]:
        raise Unusable(
            f"has {part}s of different sizes: {', '.join(odd[:_MOST_NAMED])}, and most are {usual}"
        )
    grey = int(np.bitwise_and.reduce(traits)) & Trait.GREY
    others = int(np.bitwise_or.reduce(traits)) & ~int(Trait.GREY)
    return int(digest(hashes)[:16], 16), heights[0], widths[0], len(frames), grey | others, 0


def _examine(listing: Listing, store: Store, name: str, how: Scrutiny) -> Facts:
    if listing.kind == "images":
        return _image_facts(store, name, how)
    if listing.kind == "latents":
        latent = read_latent(store, name)
        depth, height, width = latent.shape
        return xxhash.xxh3_64_intdigest(latent.tobytes()), height, width, depth, 0, 0
    if name in listing.frames:
        return _frame_folder_facts(
            store, listing.frames[name], how, "picture" if listing.kind == "objects" else "frame"
        )
    return describe_video(store, name, how.thorough, square=how.rules.squares_pixels)


def _stamp(listing: Listing, store: Store, name: str) -> int:
    text = "\0".join([f"{file}\0{store.stamp(file)}" for file in listing.frames.get(name, (name,))])
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))


def _complete(
    listing: Listing, store: Store, known: np.ndarray, how: Scrutiny, workers: int | None
) -> Survey:
    """Examine the items whose stamps are not among the `known` rows."""
    names = listing.names
    facts = np.zeros(len(names), _FACTS)
    facts["stamp"] = np.fromiter((_stamp(listing, store, name) for name in names), np.uint64, len(names))
    _, here, there = np.intersect1d(facts["stamp"], known["stamp"], return_indices=True)
    facts[here] = known[there]
    if how.thorough:
        facts["height"][~facts["thorough"]] = 0
    missing = np.flatnonzero(facts["height"] == 0).tolist()
    faults: dict[int, str] = {}

    def examine(part: range) -> int:
        for index in missing[part.start : part.stop]:
            try:
                facts[index] = (
                    facts["stamp"][index],
                    *_examine(listing, store, names[index], how),
                    how.thorough,
                )
            except Unusable as error:
                faults[index] = str(error)
        return len(part)

    parts = chunks(len(missing), 4 if listing.kind == "clips" else 64)
    with progress.bar("Checking the data", len(missing)) as bar:
        for count in in_order(examine, parts, workers):
            bar.advance(count)
    return Survey(facts, dict(sorted(faults.items())))


def _survey_array(array: np.ndarray) -> Survey:
    facts = np.zeros(len(array), _FACTS)
    facts["hash"] = [xxhash.xxh3_64_intdigest(image.tobytes()) for image in array]
    facts["height"], facts["width"], facts["depth"] = *array.shape[2:], 1
    facts["traits"] = {1: Trait.GREY, 4: Trait.TRANSPARENT}.get(array.shape[1], 0)
    return Survey(facts, {})


def survey(listing: Listing, how: Scrutiny, workers: int | None = None) -> Survey:
    """The facts of every item. What is remembered of a file that has not changed is trusted."""
    if listing.array is not None:
        return _survey_array(listing.array)
    assert listing.store
    nothing = np.zeros(0, _FACTS)
    if not listing.names or (len(listing.names) < _WORTH_SAVING and listing.kind != "clips"):
        return _complete(listing, listing.store, nothing, how, workers)
    entry = CacheEntry.of(
        "surveys",
        _VERSION,
        str(listing.store.path.resolve()),
        listing.kind,
        listing.names[:1],
        listing.frames.get(listing.names[0]) if listing.kind == "objects" else None,  # With maps or without.
        how.rules,
        # Decoding may count other frames than a video's packets do, and a check must not change a run.
        how.thorough and listing.kind == "clips",
        suffix=".npy",
    )
    with entry.locked():
        known = np.load(entry.path) if entry.is_whole() else nothing
        result = _complete(listing, listing.store, known, how, workers)
        whole = result.facts[result.facts["height"] > 0]
        if not np.array_equal(whole, known):
            with suppress(PosthocError), entry.writing() as draft:  # The cache may be read-only.
                np.save(draft, whole)
        return result
