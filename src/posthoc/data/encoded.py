"""Data sets of latents, tokens, text features and a model's samples, from the cache.

An entry is keyed by the data's and the encoder's fingerprints, so a stale one is never found.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from posthoc import progress
from posthoc.data.cache import Encoded, Encodings, open_entry
from posthoc.data.parallel import chunks, in_order
from posthoc.data.sets.views import Joined, Subset, View
from posthoc.data.types import Batch, Dataset, DataSpec, mirrored
from posthoc.errors import PosthocError
from posthoc.seeding import Noise
from posthoc.storage.hashing import digest, weights_fingerprint

__all__ = ["Generated", "encode_captions", "encode_images", "weights_fingerprint"]

_IN_MEMORY = 2**30
_PIXELS_AT_ONCE = 2**20
"""Stable Diffusion's VAE needs about 2.5 GiB for these."""
_LARGEST_BATCH = 32


def _loaded(dataset: Dataset, parts: list[range]) -> Iterator[Batch]:
    return in_order(dataset.load, parts, None if dataset.loading == "threads" else 0)


class EncodedImages(Dataset):
    """Serves an entry's encodings in place of `image`."""

    def __init__(self, base: Dataset, entry: Encoded, fingerprint: str) -> None:
        self.entry, self.flips, self._length, self._fingerprint = entry, base.flips, len(base), fingerprint
        self.loading = "inline" if entry.size <= _IN_MEMORY else "threads"
        if "latent" in entry.arrays:
            channels, height, width = entry.arrays["latent"].shape[2:]
            self.spec = base.spec.replace(kind="latents", channels=channels // 2, height=height, width=width)
        elif "tokens" in entry.arrays:
            height, width = (1, *entry.arrays["tokens"].shape[2:])[-2:]
            self.spec = base.spec.replace(kind="tokens", channels=1, height=height, width=width)
        else:
            raise PosthocError(f"an image encoder gives 'latent' or 'tokens', not {', '.join(entry.arrays)}.")

    def __len__(self) -> int:
        return self._length

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        rows = np.asarray(indices, dtype=np.int64)
        sides = mirrored(noise).long().numpy() if self.flips and noise is not None else 0
        batch: Batch = {
            key: torch.from_numpy(array[rows] if key == "label" else array[rows, sides])
            for key, array in self.entry.arrays.items()
        }
        if self.spec.captioned:
            batch["caption"] = [self.entry.captions[row] for row in rows]
        return batch

    def fingerprint(self) -> str:
        return self._fingerprint

    def all_captions(self) -> list[str]:
        return self.entry.captions


def encode_images(
    dataset: Dataset, encoder: str, encode: Callable[[Tensor], Encodings], batch: int | None = None
) -> Dataset:
    """`dataset` with `encode(uint8 images)` in place of its images, computed once and cached.

    `encode` returns `latent` (N, 2C, H, W) or `tokens` (N, H, W), and `encoder` is a fingerprint of all
    that it depends on. Where the data flips, both sides are encoded: an encoding cannot be mirrored.
    Without `batch`, the size of the pictures decides how many are encoded at once.
    """
    # Held-out and training items share the entry of the set that they came from.
    if isinstance(dataset, Subset):
        return Subset(encode_images(dataset.base, encoder, encode, batch), dataset.indices)
    if isinstance(dataset, Joined):
        return Joined([encode_images(part, encoder, encode, batch) for part in dataset.parts])
    if isinstance(dataset, EncodedCaptions):
        return EncodedCaptions(
            encode_images(dataset.base, encoder, encode, batch), dataset.entry, dataset.encoder
        )
    if dataset.spec.kind != "pixels":
        raise PosthocError(f"this data holds {dataset.spec.kind} already, so it cannot be encoded.")
    if dataset.varies:
        raise PosthocError(
            "this data changes from epoch to epoch (clips, a random background or your own augmentation), "
            "so its encodings cannot be cached. Of random changes, only data.flip can be."
        )

    def encode_parts(parts: list[range]) -> Iterator[Encodings]:
        for loaded in _loaded(dataset, parts):
            images = loaded["image"]
            sides = [encode(side) for side in ([images, images.flip(-1)] if dataset.flips else [images])]
            both = {key: torch.stack([side[key] for side in sides], dim=1) for key in sides[0]}
            if "source" in loaded:
                both["source"] = torch.stack(
                    [loaded["source"], loaded["source"].flip(-1)][: len(sides)], dim=1
                )
            yield both | ({"label": loaded["label"]} if "label" in loaded else {})

    key = fingerprint = digest("images", dataset.fingerprint(), encoder)
    if dataset.loading == "processes":
        # The fingerprint of a user's data set samples its items; the cache has to answer for all of them.
        parts = chunks(len(dataset), 256)
        read = progress.each(_loaded(dataset, parts), "Reading images", len(parts))
        key = digest(key, *(digest(part["image"].numpy()) for part in read))
    spec = dataset.spec
    batch = batch or max(1, min(_LARGEST_BATCH, _PIXELS_AT_ONCE // (spec.height * spec.width)))
    captions = dataset.all_captions if spec.captioned else list
    entry = open_entry(key, len(dataset), batch, encode_parts, captions, "Encoding images")
    return EncodedImages(dataset, entry, fingerprint)


class EncodedCaptions(View):
    """Adds the features of each item's caption."""

    def __init__(self, base: Dataset, entry: Encoded, encoder: str) -> None:
        super().__init__(base)
        self.entry, self.encoder = entry, encoder
        self._rows = {caption: row for row, caption in enumerate(entry.captions)}
        if self.loading == "inline" and entry.size > _IN_MEMORY:
            self.loading = "threads"

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        batch = self.base.load(indices, noise)
        rows = [self._rows[caption] for caption in batch["caption"]]
        return batch | {key: torch.from_numpy(array[rows]) for key, array in self.entry.arrays.items()}

    def fingerprint(self) -> str:
        return digest("captions", self.base.fingerprint(), self.encoder)


def encode_captions(
    dataset: Dataset, encoder: str, encode: Callable[[list[str]], Encodings], batch: int = 64
) -> Dataset:
    """`dataset` with `encode(captions)` added to its batches. Each distinct caption is encoded once.

    `encode` pads to one length for all batches, and `encoder` is a fingerprint of all that it depends on.
    """
    if isinstance(dataset, Subset):
        return Subset(encode_captions(dataset.base, encoder, encode, batch), dataset.indices)
    if not dataset.spec.captioned:
        raise PosthocError(
            "this data has no captions. Add them, or set data.captions='a photo of a {class}'."
        )
    distinct = sorted(set(dataset.all_captions()))
    key = digest("captions", distinct, encoder)

    def encode_parts(parts: list[range]) -> Iterator[Encodings]:
        return (encode(distinct[part.start : part.stop]) for part in parts)

    entry = open_entry(key, len(distinct), batch, encode_parts, lambda: distinct, "Encoding captions")
    return EncodedCaptions(dataset, entry, encoder)


class Generated(Dataset):
    """Item i is what `generate` gave for the number i, once and for all ranks."""

    def __init__(
        self, spec: DataSpec, key: str, count: int, batch: int, generate: Callable[[range], Encodings]
    ) -> None:
        """`key` is a fingerprint of all that `generate` depends on."""
        self.spec, self._length, self._fingerprint = spec, count, digest("generated", key, count)
        self.entry = open_entry(self._fingerprint, count, batch, partial(map, generate), list, "Generating")
        self.loading = "inline" if self.entry.size <= _IN_MEMORY else "threads"

    def __len__(self) -> int:
        return self._length

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        rows = np.asarray(indices, dtype=np.int64)
        return {key: torch.from_numpy(array[rows]) for key, array in self.entry.arrays.items()}

    def fingerprint(self) -> str:
        return self._fingerprint


def entries_of(dataset: Dataset) -> list[Encoded]:
    """The cache entries that a set reads from."""
    own = [dataset.entry] if isinstance(dataset, EncodedImages | EncodedCaptions) else []
    return entries_of(dataset.base) + own if isinstance(dataset, View) else own
