"""Users' own map-style data sets, adapted to `Dataset`."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from posthoc.data.config import DataConfig, SetConfig
from posthoc.data.files.decoding import Preparation, from_channels_first, in_eight_bits
from posthoc.data.files.tables import CAPTION_COLUMNS, LABEL_COLUMNS, as_caption, find_column
from posthoc.data.findings import Concern
from posthoc.data.readers.arrays import level_range, to_levels
from posthoc.data.readers.listing import Listing
from posthoc.data.sets.augmented import with_transforms
from posthoc.data.sets.inventory import write_captions
from posthoc.data.sets.views import Annotated, Flipped
from posthoc.data.types import Batch, Dataset, DataSpec
from posthoc.errors import PosthocError
from posthoc.seeding import Noise
from posthoc.storage.hashing import digest

_IMAGE_KEYS = ("image", "img", "pixel_values", "video", "clip")
_PROBED = 64


@contextmanager
def _borrowed_generators() -> Iterator[Callable[[int], None]]:
    """Yield a function that seeds the global generators, and put their states back afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def seed(number: int) -> None:
        random.seed(number)
        np.random.seed(number % 2**32)
        torch.default_generator.manual_seed(number)

    try:
        yield seed
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@dataclass
class _Item:
    pixels: np.ndarray
    """(C, H, W), or (C, T, H, W) for a clip, in the user's own type and range."""
    label: Any
    caption: str | None


class _Reader:
    """Takes apart the items of a user's data set: images, (image, label or caption) pairs, or dicts."""

    def __init__(self, items: Any, options: SetConfig) -> None:
        self.items, self.options, self.name = items, options, str(options.target)

    def read(self, indices: Sequence[int], seeds: Sequence[int] | None = None) -> Iterator[_Item]:
        """The items, with whatever augmentation they do made a function of `seeds`."""
        for start in range(0, len(indices), 256):
            part = []
            with _borrowed_generators() as seed:
                for place in range(start, min(start + 256, len(indices))):
                    seed((seeds or indices)[place])
                    part.append(self._split(self.items[indices[place]], indices[place]))
            yield from part

    def _split(self, item: Any, index: int) -> _Item:
        options, caption = self.options, None
        label: Any = None
        if isinstance(item, Mapping):
            key = find_column(item, options.image_column, _IMAGE_KEYS, self.name)
            if not key:
                raise PosthocError(f"item {index} of {self.name} has no 'image', only {', '.join(item)}.")
            label = item.get(find_column(item, options.label_column, LABEL_COLUMNS, self.name))
            caption = item.get(find_column(item, options.caption_column, CAPTION_COLUMNS, self.name))
            item = item[key]
        elif isinstance(item, tuple | list) and item:
            item, *rest = item
            caption = next((part for part in rest if isinstance(part, str)), None)
            label = next((part for part in rest if not isinstance(part, str)), None)
        label = label.tolist() if hasattr(label, "tolist") else label
        label = label[0] if isinstance(label, list) and len(label) == 1 else label
        return _Item(self._pixels(item, index), label if options.reads_labels else None, as_caption(caption))

    def _pixels(self, image: Any, index: int) -> np.ndarray:
        if isinstance(image, Image.Image):
            return np.atleast_3d(np.asarray(in_eight_bits(ImageOps.exif_transpose(image)))).transpose(2, 0, 1)
        if isinstance(image, torch.Tensor):
            image = (image.float() if image.is_floating_point() else image).detach().cpu().numpy()
        if isinstance(image, np.ndarray) and image.size and image.ndim == 2:
            return image[None]
        if isinstance(image, np.ndarray) and image.size and image.ndim in (3, 4):
            if image.shape[-1] in (1, 3, 4) and image.shape[0] not in (1, 3):
                return np.moveaxis(image, -1, 0)
            if image.shape[0] in (1, 3, 4):
                return image
        found = f"of shape {image.shape}" if isinstance(image, np.ndarray) else f"a {type(image).__name__}"
        raise PosthocError(
            f"item {index} of {self.name} is {found}. It should be a Pillow image, or a tensor or array "
            "(H, W), (C, H, W), (H, W, C) or (C, T, H, W) with 1, 3 or 4 channels."
        )


class _UserPixels(Dataset):
    loading = "processes"

    def __init__(self, reader: _Reader, probed: Sequence[int], preparation: Preparation) -> None:
        self.reader, self.preparation = reader, preparation
        probes = [item.pixels for item in reader.read(probed)]
        again = reader.read(probed[:8], [index + 1 for index in probed[:8]])
        self.varies = any(not np.array_equal(a, b.pixels) for a, b in zip(probes, again, strict=False))
        extremes = np.array([[pixels.min(), pixels.max()] for pixels in probes], dtype=probes[0].dtype)
        self.levels = level_range(extremes, reader.name)
        channels, height, width = preparation.shape
        frames = probes[0].shape[1] if probes[0].ndim == 4 else None
        self.spec = DataSpec(channels=channels, height=height, width=width, frames=frames)
        # Floats that the user's code computes may differ in their last bit from machine to machine.
        self._fingerprint = digest(len(self), preparation.settings(), *map(self._in_bytes, probes))

    def __len__(self) -> int:
        return len(self.reader.items)

    def fingerprint(self) -> str:
        return self._fingerprint

    def _in_bytes(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype == np.uint8:
            return pixels
        black, white = self.levels
        slack = (white - black) / 10
        if not black - slack <= pixels.min() <= pixels.max() <= white + slack:
            raise PosthocError(
                f"{self.reader.name} gave values from {pixels.min():g} to {pixels.max():g}, but its first "
                f"items ran from {black} to {white}. Return uint8 to leave no doubt."
            )
        return to_levels(pixels, black, white)

    def _prepare(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.ndim == 4:
            return np.stack([self._prepare(frame) for frame in pixels.swapaxes(0, 1)], axis=1)
        if pixels.shape == self.preparation.shape and not self.preparation.transforms:
            return pixels
        return self.preparation.apply(from_channels_first(pixels))

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        seeds = None if noise is None else (noise.keys & (2**63 - 1)).tolist()
        images = []
        for index, item in zip(indices, self.reader.read(indices, seeds), strict=True):
            if (item.pixels.shape[1] if item.pixels.ndim == 4 else None) != self.spec.frames:
                raise PosthocError(
                    f"item {index} of {self.reader.name} differs from the first in its frames."
                )
            images.append(self._prepare(self._in_bytes(item.pixels)))
        return {"image": torch.from_numpy(np.stack(images))}


def _annotations(reader: _Reader, first: _Item) -> Listing:
    """All labels and captions: from torchvision's `targets` if that agrees, or else by reading each item."""
    items = reader.items
    listing = Listing(reader.name, list(map(str, range(len(items)))))
    if first.label is None and first.caption is None:
        return listing
    labels = np.asarray(getattr(items, "targets", ())).tolist()
    remapped = getattr(items, "target_transform", None) is not None
    if first.caption is not None or remapped or len(labels) != len(items) or labels[0] != first.label:
        labels, captions = zip(*((i.label, i.caption) for i in reader.read(range(len(items)))), strict=True)
        listing.captions = list(captions) if any(captions) else None
    features = getattr(items, "features", None)
    features = features if isinstance(features, Mapping) else {}
    feature = features.get(
        find_column(features, None, [reader.options.label_column or "", *LABEL_COLUMNS], "")
    )
    classes = getattr(feature, "names", None) or (() if remapped else getattr(items, "classes", ()))
    listing.set_labels(labels, list(map(str, classes)))
    if unusable := listing.findings.of(Concern.UNUSABLE):
        raise PosthocError(f"the item {unusable[0].path} {unusable[0].text}.")
    return listing


def _shape(probes: list[_Item], config: DataConfig, like: Dataset | None, name: str) -> tuple[int, int, int]:
    if like is not None:
        return like.spec.channels, like.spec.height, like.spec.width
    channels = config.channels or (1 if all(len(item.pixels) == 1 for item in probes) else 3)
    if isinstance(config.resolution, int):
        return channels, config.resolution, config.resolution
    if isinstance(config.resolution, tuple):
        return channels, *config.resolution
    sizes = {item.pixels.shape[-2:] for item in probes}
    if len(sizes) > 1:
        raise PosthocError(f"the images of {name} differ in size. Set data.resolution.")
    height, width = sizes.pop()
    return channels, height, width


def open_target(
    options: SetConfig, config: DataConfig, build: Callable[[str, dict], Any] | None, like: Dataset | None
) -> Dataset:
    """The data set that `options.target` names, in the shape of `like` if there are other sets."""
    if build is None or options.target is None:
        raise PosthocError(f"the data target '{options.target}' can be built only from your own config.")
    items = build(options.target, dict(options.params))
    if isinstance(items, Dataset):
        return Flipped(items) if options.flip else items
    if isinstance(items, Mapping) or not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise PosthocError(
            f"{options.target} gave a {type(items).__name__}, but a data set has __len__ and numbered items."
        )
    if not len(items):
        raise PosthocError(f"{options.target} gave a data set with no items.")
    reader = _Reader(items, options)
    probed = sorted({int(index) for index in np.linspace(0, len(items) - 1, _PROBED)})
    probes = list(reader.read(probed))
    shape = _shape(probes, config, like, reader.name)
    pixels = with_transforms(lambda preparation: _UserPixels(reader, probed, preparation), shape, options)
    listing = _annotations(reader, probes[0])
    captions = write_captions(listing, range(len(items)), options.captions)
    labels, classes = (listing.labels, listing.classes) if options.labels else (None, ())
    dataset = Annotated(pixels, labels, classes, captions)
    return Flipped(dataset) if options.flip else dataset
