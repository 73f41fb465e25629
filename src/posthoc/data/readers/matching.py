"""Which items of two listings belong together, by their names."""

import os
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


def partners(targets: Listing, sources: Listing, ending: str = "") -> list[list[int]]:
    """For each target, the places of the sources that have its name, whatever the suffix or the case.

    A source's name may go on with `ending`. Of several sources, those that are spelt most alike are kept.
    """
    target_names, source_names = _own_names(targets), _own_names(sources)
    target_stems, source_stems = max(
        product(
            _unwrapped([_stem(name) for name in target_names]),
            _unwrapped([_stem(name).removesuffix(ending) for name in source_names]),
        ),
        key=lambda both: len(set(map(str.casefold, both[0])) & set(map(str.casefold, both[1]))),
    )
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
