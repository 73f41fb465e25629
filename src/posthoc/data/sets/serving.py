"""From an inventory to the data set that serves its items."""

import numpy as np

from posthoc.data.files.decoding import Preparation
from posthoc.data.sets.augmented import with_transforms
from posthoc.data.sets.clips import Clips
from posthoc.data.sets.images import Images, Latents, TokenArray
from posthoc.data.sets.inventory import Inventory
from posthoc.data.sets.objects import Objects
from posthoc.data.sets.pairing import Pairs
from posthoc.data.sets.pairs import Paired
from posthoc.data.sets.views import Annotated, Flipped
from posthoc.data.types import Dataset, DataSpec
from posthoc.errors import PosthocError


def serve(inventory: Inventory, shape: DataSpec, classes: tuple[str, ...], memory: int) -> Dataset:
    """The usable items in `shape`, with class numbers that index `classes`."""
    labels = inventory.listing.labels if inventory.options.labels else None
    if labels is not None:
        labels = labels[inventory.usable]
        if inventory.classes and inventory.classes != classes:
            numbers = {name: number for number, name in enumerate(classes)}
            labels = np.array([numbers[name] for name in inventory.classes], dtype=np.int64)[labels]
    if isinstance(inventory, Pairs):
        items = _pairs(inventory, shape, memory)
    else:
        items = _items(inventory, shape, memory)
    dataset = Annotated(items, labels, classes, inventory.captions())
    return Flipped(dataset) if inventory.options.flip else dataset


def _pairs(pairs: Pairs, shape: DataSpec, memory: int) -> Dataset:
    source_shape = pairs.source_shape(shape)
    target_size, source_size = (one.channels * one.height * one.width for one in (shape, source_shape))
    share = memory * target_size // (target_size + source_size)
    return Paired(_items(pairs, shape, share), _items(pairs.sources, source_shape, memory - share))


def _items(inventory: Inventory, shape: DataSpec, memory: int) -> Dataset:
    listing, options = inventory.listing, inventory.options
    items = listing, inventory.usable, inventory.facts["hash"]
    if listing.kind in ("latents", "tokens"):
        if options.flip or options.transforms:
            raise PosthocError(
                f"{listing.origin} holds {listing.kind}, which cannot be flipped or transformed. "
                "Set data.flip=false and no data.transforms."
            )
        return (Latents if listing.kind == "latents" else TokenArray)(*items, shape)
    if listing.kind == "objects":
        return Objects(*items, options, shape.height, memory)

    def pixels(preparation: Preparation) -> Dataset:
        if not inventory.frames:
            return Images(*items, preparation, memory)
        window = inventory.frames, options.frame_spacing
        return Clips(listing, inventory.usable, inventory.facts, preparation, memory, *window)

    return with_transforms(pixels, (shape.channels, shape.height, shape.width), options)
