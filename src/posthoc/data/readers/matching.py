"""Which items of two listings belong together, by their names."""

import os
import re
import unicodedata
from itertools import product

from posthoc.data.files.shards import Shards
from posthoc.data.files.stores import suffix_of
from posthoc.data.readers.layouts import MEDIA_SUFFIXES
from posthoc.data.readers.listing import Listing


def _stem(name: str) -> str:
    """Without its suffix. macOS stores accents apart from their letters, and other systems do not."""
    suffix = suffix_of(name)
    return unicodedata.normalize("NFC", name[: -len(suffix)] if suffix in MEDIA_SUFFIXES else name)


def _own_names(listing: Listing) -> list[str]:
    """Without the number of the shard, if the names differ anyway: two sets may be split otherwise."""
    names = list(listing.names)
    members = [name.partition("/")[2] for name in names]
    return members if isinstance(listing.store, Shards) and len(set(members)) == len(names) else names


def _unwrapped(stems: list[str]) -> list[list[str]]:
    """`stems` as they are, and then without each further folder that holds them all, as a zip's does."""
    wrappers = os.path.commonprefix(stems).count("/")  # noqa: RUF071 - only whole folders are counted
    return [[stem.split("/", depth)[-1] for stem in stems] for depth in range(wrappers + 1)]


def _shared(ours: list[str], theirs: list[str]) -> int:
    return len(set(map(str.casefold, ours)) & set(map(str.casefold, theirs)))


def _best_aligned(ours: list[str], theirs: list[str]) -> tuple[list[str], list[str]]:
    return max(product(_unwrapped(ours), _unwrapped(theirs)), key=lambda both: _shared(*both))


def _without_endings(stems: list[str], chosen: list[str]) -> list[list[str]]:
    """`stems` as they are, and then without each ending of whole words that all the `chosen` have."""
    common = os.path.commonprefix([stem[::-1] for stem in chosen])[::-1].rpartition("/")[2]  # noqa: RUF071
    # An ending starts at a separator or, as in `0001x4`, where the names' numbers end. It has a letter.
    starts = [0, *(separator.start() for separator in re.finditer(r"[-_. ]", common))]
    follows_numbers = all(stem.removesuffix(common)[-1:].isdecimal() for stem in chosen)
    endings = [common[start:] for start in starts[0 if follows_numbers else 1 :]]
    endings = [ending for ending in endings if any(map(str.isalpha, ending))]
    return [[stem.removesuffix(ending) for stem in stems] for ending in ["", *reversed(endings)]]


def partners(targets: Listing, sources: Listing, ending: str = "") -> list[list[int]]:
    """For each target, the places of the sources that have its name, whatever the suffix or the case.

    A source's name may go on with `ending`, and each side's with words that all its names end in.
    Of several sources, those that are spelt most alike are kept.
    """
    target_names, source_names = _own_names(targets), _own_names(sources)
    ours = [_stem(name) for name in target_names]
    theirs = [_stem(name).removesuffix(ending) for name in source_names]
    target_stems, source_stems = _best_aligned(ours, theirs)
    if not _shared(target_stems, source_stems):
        # Cityscapes pairs `a_leftImg8bit` with `a_gtFine_labelIds`, beside which lies `a_gtFine_color`.
        chosen = [stem.removesuffix(ending) for stem in map(_stem, source_names) if stem.endswith(ending)]
        options = product(_without_endings(ours, ours), _without_endings(theirs, chosen))
        aligned = (_best_aligned(*both) for both in options)
        target_stems, source_stems = max(aligned, key=lambda both: _shared(*both))
    places: dict[str, list[int]] = {}
    for place, stem in enumerate(source_stems):
        places.setdefault(stem.casefold(), []).append(place)
    found = []
    for name, stem in zip(target_names, target_stems, strict=True):
        similar = places.get(stem.casefold(), [])
        same_case = [place for place in similar if source_stems[place] == stem] or similar
        same_suffix = [place for place in same_case if suffix_of(source_names[place]) == suffix_of(name)]
        found.append(same_suffix or same_case)
    return found
