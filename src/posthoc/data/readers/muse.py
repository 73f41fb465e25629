"""Tokens that MUSE-Pytorch extracted: one array with labels, or tar shards with captions."""

import math
from collections.abc import Sequence

import numpy as np

from posthoc import progress
from posthoc.data.files.stores import Store, Unusable
from posthoc.data.files.texts import Texts
from posthoc.data.findings import Findings
from posthoc.data.readers.leftovers import name_leftovers
from posthoc.data.readers.listing import Listing
from posthoc.errors import PosthocError
from posthoc.limits import MAX_CAPTION_BYTES

_TOKENS, _CAPTION = ".image.npy", ".text.npy"
_MOST_CODES = 2**16
_TEXT_LENGTH = 77
_FEATURE_BYTES = _TEXT_LENGTH * 2
_NARROWEST = 8


def _edge(count: int) -> int:
    """The side of a square grid of `count` tokens, or 0 if there is none."""
    edge = math.isqrt(max(count, 0))
    return edge if edge**2 == count else 0


def _listing(origin: object, names: Sequence[str], rows: np.ndarray) -> Listing:
    edge = _edge(rows.shape[1])
    return Listing(str(origin), names, array=rows.reshape(-1, 1, edge, edge), kind="tokens")


def is_token_array(array: np.ndarray) -> bool:
    """Rows of a label and then a square grid. Bytes are more likely flattened pixels."""
    integers = array.dtype.kind in "iu" and array.dtype.itemsize > 1
    return integers and array.ndim == 2 and len(array) > 0 and _edge(array.shape[1] - 1) > 1


def list_token_array(origin: object, array: np.ndarray) -> Listing:
    lowest = array.min()
    if lowest < 0:
        raise PosthocError(f"{origin} holds {lowest}, and labels and tokens count from 0.")
    listing = _listing(origin, list(map(str, range(len(array)))), array[:, 1:])
    listing.set_labels(array[:, 0].tolist())
    return listing


def has_token_members(store: Store) -> bool:
    return any(name.endswith(_TOKENS) for name in store.names)


def _raw_tokens(data: bytes) -> np.ndarray:
    """The member is bare integers, of a width that it does not state: a wrong one gives huge values."""
    for size in (8, 4, 2):
        if len(data) % size == 0 and _edge(len(data) // size) > 1:
            tokens = np.frombuffer(data, f"<u{size}")
            if tokens.max() < _MOST_CODES and not data.startswith(b"\x93NUMPY"):
                return tokens.astype(np.uint16)
    raise Unusable("is not the raw bytes of a square grid of tokens")


def read_text_features(store: Store, name: str) -> np.ndarray:
    """(77, width) from the raw float16 of OpenCLIP's features."""
    features = np.frombuffer(store.read(name), "<f2").reshape(_TEXT_LENGTH, -1)
    if not np.isfinite(features).all():
        raise Unusable("has text features that are NaN or infinite")
    return features


def _feature_size(store: Store, texts: Sequence[str]) -> int | None:
    """The size of each member in `texts`, if the first that could be features is no caption."""
    for name in texts[:100]:
        size = store.size(name)
        if size % _FEATURE_BYTES == 0 and size >= _NARROWEST * _FEATURE_BYTES:
            text = store.read(name).decode(errors="replace")
            return size if "\0" in text or "\ufffd" in text else None
    return None


def list_token_members(store: Store, reader: Texts) -> Listing:
    """`KEY.image.npy` holds raw tokens, and `KEY.text.npy` a caption or its raw features: no NumPy file."""
    texts = [name for name in store.names if name.endswith(_CAPTION)]
    members, findings, feature_size = set(texts), Findings(store.findings), _feature_size(store, texts)
    items = {name: name.removesuffix(_TOKENS) + _CAPTION for name in store.names if name.endswith(_TOKENS)}
    rows: dict[str, np.ndarray] = {}
    captions: list[str | None] = []
    for name, beside in progress.each(items.items(), "Reading tokens", len(items)):
        try:
            tokens = _raw_tokens(store.read(name))
            if rows and len(tokens) != (usual := len(next(iter(rows.values())))):
                raise Unusable(f"has {len(tokens)} tokens, and the first item has {usual}")
            if feature_size and (beside not in members or store.size(beside) != feature_size):
                raise Unusable(f"has no text features of {feature_size:,} bytes, while others do")
            has_caption = beside in members and not feature_size
            caption = reader.read(store, beside, MAX_CAPTION_BYTES).strip() if has_caption else None
            captions.append(caption or None)
            rows[name] = tokens
        except PosthocError as error:
            findings.unusable(store.where(name), str(error))
    if not rows:
        raise PosthocError(
            f"{store.path} has no usable tokens: {findings.all[0].path} {findings.all[0].text}."
        )
    listing = _listing(store.path, list(rows), np.stack(list(rows.values())))
    listing.captions, listing.findings = captions if any(captions) else None, findings
    if feature_size:
        listing.store, listing.text_features = store, [items[name] for name in rows]
        listing.captions = [""] * len(rows)
        listing.findings.note(
            f"{store.path} holds text features and no captions. Give sample.prompts for previews, "
            "and score by sweep.metric=loss with data.holdout."
        )
    name_leftovers(listing.findings, store, {*items, *items.values()})
    return listing
