"""What every data source looks like from outside."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from posthoc.limits import FASTEST_FPS, SLOWEST_FPS
from posthoc.schema import Extended, Section

if TYPE_CHECKING:  # A check of unchanged data is over before torch would have loaded.
    from torch import Tensor

    from posthoc.seeding import Noise

Batch = dict[str, Any]
"""Tensors or lists with one entry per sample. The usual keys:

- `image`: uint8 (N, C, H, W), or (N, C, T, H, W) for clips
- `latent`: float32 (N, 2C, H, W), means then standard deviations, in place of `image`
- `source`: uint8 (N, C, h, w) or (N, C, T, h, w), the picture that each `image` is to be made from
- `label`: int64 (N,), or float32 (N, label_dim) where the labels are vectors
- `caption`: list of str
- `position`: int64 (N,), each sample's place in the stream
"""


FrameRate = Annotated[float, Field(ge=SLOWEST_FPS, le=FASTEST_FPS)]
Loading = Literal["inline", "threads", "processes"]
"""Where batches are made: on the spot (mere indexing), ahead in threads, or, for code that uses the
global random generators, never in a thread."""


class ObjectSpec(Section):
    """Of data whose images are sheets of an object's six views, or of their coordinate maps."""

    target: Literal["views", "maps"]
    background: tuple[int, int, int]
    """What a cut-out is put on outside training."""


class DataSpec(Extended):
    """The shape of the data: all that a network needs to know. It is stored with a model."""

    added: ClassVar[tuple[str, ...]] = ("source", "objects", "fps")

    channels: int
    height: int
    width: int
    frames: int | None = None
    kind: Literal["pixels", "latents", "tokens"] = "pixels"
    classes: tuple[str, ...] = ()
    label_dim: int = 0
    """The length of vector labels; 0 for classes or no labels."""
    captioned: bool = False
    source: tuple[int, int, int] | None = None
    """The channels, height and width of each item's `source`, if it has one."""
    objects: ObjectSpec | None = None
    fps: FrameRate | None = None
    """The frames a second at which clips move as their videos did, where that is known."""

    @property
    def label_width(self) -> int:
        """The length of a label as a vector: classes are one-hot."""
        return len(self.classes) or self.label_dim

    @property
    def contents(self) -> str:
        """`clips of 36x64`. Messages give the height first, as `data.resolution` takes it."""
        kind = "clips" if self.frames else "objects' sheets" if self.objects else "images"
        return f"{kind} of {self.height}x{self.width}"


class Dataset(ABC):
    """Numbered items of one shape."""

    spec: DataSpec
    loading: Loading = "threads"
    flips: bool = False
    """Whether `load` mirrors the items that `mirrored(noise)` picks."""
    varies: bool = False
    """Whether `noise` changes the items in any other way, which a cache could not hold."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, indices: Sequence[int], noise: "Noise | None" = None) -> Batch:
        """These items, augmented by `noise` (one stream an item), or not augmented without it."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the items or their preprocessing, but not when the data is moved or copied."""

    def window_counts(self) -> np.ndarray:
        """For each item, how many clips it holds end to end, of which `noise` picks one."""
        return np.ones(len(self), dtype=np.int64)

    def origin(self, index: int) -> "tuple[Dataset, int]":
        """The data set that reads this item's pixels, and the item's number there."""
        return self, index

    def all_captions(self) -> list[str]:
        """Every item's caption. Data sets that know them without reading images say so here."""
        return [self.load([index])["caption"][0] for index in range(len(self))]


def mirrored(noise: "Noise") -> "Tensor":
    """Which items of a batch a data set that `flips` shows mirrored."""
    return noise.uniform("flip") < 0.5
