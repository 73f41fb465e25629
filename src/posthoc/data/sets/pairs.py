"""Data sets whose items come with a source: the picture that a model is to make them from."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from posthoc.data.config import SetConfig
from posthoc.data.files.decoding import Preparation, from_channels_first
from posthoc.data.sets.pairing import source_size
from posthoc.data.sets.views import View
from posthoc.data.types import Batch, Dataset
from posthoc.errors import PosthocError
from posthoc.seeding import Noise
from posthoc.storage.hashing import digest


def shrunk(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """uint8 (N, C, H, W) or (N, C, T, H, W) at `size`, by the filter that all data is resized with."""
    preparation = Preparation(pixels.shape[1], *size, fit="stretch")
    frames = pixels.movedim(1, -3)
    small = [preparation.apply(from_channels_first(frame)) for frame in frames.flatten(0, -4).cpu().numpy()]
    return torch.from_numpy(np.stack(small)).unflatten(0, frames.shape[:-3]).movedim(-3, 1).contiguous()


class Shrunk(View):
    """Each item's source is the item itself, smaller."""

    def __init__(self, base: Dataset, size: tuple[int, int]) -> None:
        super().__init__(base)
        self.size, self.spec = size, base.spec.replace(source=(base.spec.channels, *size))
        if self.loading == "inline":
            self.loading = "threads"

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        batch = self.base.load(indices, noise)
        return batch | {"source": shrunk(batch["image"], self.size)}

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), "shrunk", *self.size)


class Paired(View):
    """Item i of `sources` is the source of item i. One noise picks the frames and the background of both."""

    def __init__(self, base: Dataset, sources: Dataset) -> None:
        super().__init__(base)
        self.sources, own = sources, sources.spec
        self.spec = base.spec.replace(source=(own.channels, own.height, own.width))
        if self.loading == "inline":
            self.loading = sources.loading

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        return self.base.load(indices, noise) | {"source": self.sources.load(indices, noise)["image"]}

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), "paired", self.sources.fingerprint())


def with_shrunk_sources(dataset: Dataset, options: SetConfig) -> Dataset:
    """`dataset` as it is, unless `options` ask for sources that are made by shrinking."""
    spec, config = dataset.spec, options.source
    if config is None or config.path:
        return dataset
    if spec.kind != "pixels" or spec.source:
        held = "has sources of its own" if spec.source else f"holds {spec.kind}"
        raise PosthocError(
            f"data.source shrinks images or clips, and {options.target or options.path} {held}. "
            "Set data.source=null."
        )
    height, width = source_size(config, spec)
    if height > spec.height or width > spec.width:
        raise PosthocError(
            f"data.source.resolution is {height}x{width}, and the data is only {spec.height}x{spec.width}."
        )
    return Shrunk(dataset, (height, width))
