"""What only some tasks can do. A task declares each by deriving from its class here, beside `Task`.

docs/own-task.md lists them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import Tensor

from posthoc.data.types import Batch


class LeadsClips(ABC):
    """A first stage that hands on its clips before they are clamped and rounded."""

    @abstractmethod
    def raw_segments(
        self, seeds: Sequence[int], condition: Batch, settings: Any, frames: int
    ) -> Iterator[Tensor]:
        """Like `Task.segments`, in [-1, 1]."""


class FollowsClips(ABC):
    """A later stage for clips of any length."""

    @property
    @abstractmethod
    def source_context(self) -> int:
        """The frames that it looks ahead, and back."""

    @abstractmethod
    def follow(
        self, seeds: Sequence[int], condition: Batch, settings: Any, pieces: Iterator[Tensor]
    ) -> Iterator[Tensor]:
        """uint8 pieces from the source's, which are uint8 or in [-1, 1], and longer by the context."""


class ReadsSources(ABC):
    """A task whose sources are not prepared as training images are, such as cut-outs or clips."""

    @abstractmethod
    def read_sources(self, pictures: Sequence[Any]) -> Tensor:
        """uint8 sources, stacked, from one file or tensor for each seed."""


class HasOwnFiles(ABC):
    """A task whose sample is several files, as an object's views are, and whose real data is too."""

    @abstractmethod
    def reference_options(self) -> dict[str, Any]:
        """The `data:` keys that read a folder as this model's data was read."""

    @property
    @abstractmethod
    def file_endings(self) -> Sequence[str]:
        """What `write_files` adds to the stem, such as `-front.png`."""

    @abstractmethod
    def write_files(self, sample: Tensor, source: Tensor | None, stem: Path) -> None:
        """Write one sample as its files."""


class HasTeacher(ABC):
    """A student, which takes its data, its sources and its kind of files from its teacher."""

    @classmethod
    @abstractmethod
    def data_run(cls, model: Any) -> str:
        """The run whose `data:` section stands in, if the config names no data."""

    @property
    @abstractmethod
    def picture_task(self) -> Any:
        """The teacher's task."""


class SizedBySettings(ABC):
    """A task whose `image_shape` depends on its sampler's settings, as on a VAE that they name."""

    @abstractmethod
    def picture_shape(self, settings: Any) -> tuple[int, int, int]:
        """The channels, height and width of a sample."""


class DrawsOwnNoise(ABC):
    """A task whose seeds do not start from `task.noise(seeds).normal("start", ...)`."""

    @abstractmethod
    def start_noise(self, seeds: Sequence[int]) -> Tensor:
        """The unit noise that these seeds start from."""


class DrawsFromNoise(ABC):
    """A task whose picture follows from one draw of noise, so that it can be exported as one program."""

    @abstractmethod
    def first_noise(self) -> tuple[str, tuple[int, ...]]:
        """The name and the shape of that draw from `task.noise(seeds).normal`."""

    @abstractmethod
    def from_noise(self, start: Tensor, condition: Batch, settings: Any) -> Tensor:
        """uint8 pictures, by tensor operations alone and at any batch size."""


class Scalable(ABC):
    """A task with a sampler setting that changes its weights, as a LoRA's scale does."""

    @abstractmethod
    def scaled(self, settings: Any) -> AbstractContextManager[None]:
        """Inside, the weights are as these settings make them."""
