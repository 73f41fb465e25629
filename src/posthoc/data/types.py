"""What every data source looks like from outside."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from posthoc.schema import Section
from posthoc.seeding import Noise

Batch = dict[str, Any]
"""Tensors or lists with one entry per sample. The usual keys:

- `image`: uint8 (N, C, H, W), or (N, C, T, H, W) for clips
- `latent`: float32 (N, 2C, H, W), means then standard deviations, in place of `image`
- `label`: int64 (N,), or float32 (N, label_dim) where the labels are vectors
- `caption`: list of str
- `position`: int64 (N,), each sample's place in the stream
"""


class DataSpec(Section):
    """The shape of the data: all that a network needs to know. It is stored with a model."""

    channels: int
    height: int
    width: int
    frames: int | None = None
    kind: Literal["pixels", "latents", "tokens"] = "pixels"
    classes: tuple[str, ...] = ()
    label_dim: int = 0
    """The length of vector labels; 0 for classes or no labels."""
    captioned: bool = False


class Dataset(ABC):
    """Numbered items of one shape."""

    spec: DataSpec

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        """These items, augmented by `noise` (one stream an item), or not augmented without it."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the items or their preprocessing, but not when the data is moved or copied."""
