"""WebDataset's samples: the members `KEY.PART` that share a key are the parts of one."""

import re
from collections.abc import Sequence

from posthoc.data.files.stores import Store
from posthoc.data.findings import Concern
from posthoc.data.readers.listing import Listing
from posthoc.errors import PosthocError, suggestion

_USUAL_PICTURES = ("", "image", "img", "input", "rgb", "color", "video")
_DERIVED = re.compile("seg|mask|depth|label|normal|edge|canny|pose|thumb")
# Not `cat.1.jpg` or `a.rf.3f9c.jpg`, which are plain files with dots in their names.
_PART = re.compile(r"(?:[A-Za-z][\w-]*\.)?\w+")


def key_and_part(name: str) -> tuple[str, str]:
    """`a/1.input.jpg` is the part `input.jpg` of `a/1`."""
    folder, slash, base = name.rpartition("/")
    key, _, part = base.partition(".")
    return folder + slash + key, part


def is_part(name: str, column: str) -> bool:
    """`input.jpg`, `input` and `jpg` all name `1.input.jpg`."""
    name, column = name.lower(), column.lower()
    return name.endswith(f".{column}") or name.rpartition(".")[0].endswith(f".{column}")


def _preference(name: str) -> tuple[bool, bool, str]:
    part = key_and_part(name)[1].lower()
    return part.rpartition(".")[0] not in _USUAL_PICTURES, bool(_DERIVED.search(part)), part


def one_for_each_key(names: Sequence[str], column: str | None, listing: Listing, store: Store) -> list[str]:
    """Of each sample's pictures or videos, the part `column`, or else the likeliest."""
    if column:
        chosen = {name for name in names if is_part(name, column)}
        if not chosen:
            parts = {key_and_part(name)[1] for name in names[:1000]}
            raise PosthocError(f"{store.path} has no part '{column}'.{suggestion(column, parts)}")
        names, others = [n for n in names if n in chosen], [n for n in names if n not in chosen]
        listing.findings.leave_out(map(store.where, others), "not the part in data.image_column")
    samples: dict[str, list[str]] = {}
    for name in names:
        key, part = key_and_part(name)
        samples.setdefault(key if _PART.fullmatch(part) else name, []).append(name)
    chosen = {min(members, key=_preference) for members in samples.values()}
    reason = "a further picture of its sample; data.image_column chooses the part"
    listing.findings.leave_out(
        (store.where(name) for name in names if name not in chosen), reason, Concern.MISSED
    )
    return [name for name in names if name in chosen]
