"""The pictures that a LoRA was trained on, and the words that go with them."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from posthoc.data.config import DataConfig
from posthoc.data.readers.layouts import VIDEO_SUFFIXES
from posthoc.data.sources import open_data
from posthoc.data.types import Dataset
from posthoc.errors import PosthocError, quietly
from posthoc.search.loras.prompts import given_prompts, new_settings, trigger_of

Name = str | os.PathLike[str]
_FEWEST_PICTURES = 2
_LISTED_AT = 8
"""A size that no picture is enlarged to."""
_KOHYA_FOLDER = re.compile(r"\d+_(.+)")
"""REPEATS_CAPTION, for pictures without a caption of their own."""


def stills(samples: Tensor) -> Tensor:
    """Pictures as they are, and of clips the middle frame."""
    return samples[:, :, samples.shape[2] // 2] if samples.ndim == 5 else samples


def open_pictures(name: str, size: int | tuple[int, int], caption: str | None = None) -> Dataset:
    """The middle of each picture, in colour. Videos may have any lengths, since each gives one frame."""
    has_videos = any(file.suffix.lower() in VIDEO_SUFFIXES for file in Path(name).rglob("*"))
    shape = {"resolution": size, "channels": 3, "frames": 1 if has_videos else None}
    config = DataConfig.parse({"path": name, "captions": caption, "labels": False, "memory": 0} | shape)
    return open_data(config, adjustable=False).reference


@dataclass(frozen=True)
class Subject:
    name: str
    listed: Dataset
    """At any size: for their number, captions and fingerprint."""
    at_size: Callable[[int], Dataset]

    @classmethod
    def open(cls, name: Name, caption: str | None = None) -> Self:
        name = os.fspath(name)

        def at_size(edge: int) -> Dataset:
            with quietly():  # What there is to say was said when they were listed.
                return open_pictures(name, edge, caption)

        return cls(name, open_pictures(name, _LISTED_AT, caption), at_size)

    def __post_init__(self) -> None:
        if len(self.listed) < _FEWEST_PICTURES:
            raise PosthocError(f"{self.name} holds 1 picture. Give all that the LoRA was trained on.")

    @property
    def captions(self) -> list[str]:
        if self.listed.spec.captioned:
            return [caption for caption in self.listed.all_captions() if caption.strip()]
        folder = Path(self.name).absolute()
        folders = [folder, *sorted(filter(Path.is_dir, folder.glob("*")))]
        return [match[1] for one in folders if (match := _KOHYA_FOLDER.fullmatch(one.name))]

    def trigger(self, noted: str | None) -> str | None:
        """`noted` is the trainer's own word, which it may have added to the captions unseen."""
        shared = trigger_of([caption.replace("[trigger]", noted or "") for caption in self.captions])
        return shared if shared and (noted or "") in shared else noted

    def prompts(self, given: Name | Sequence[str] | None, trigger: str | None) -> list[str]:
        if given is not None:
            return given_prompts(given, trigger)
        if trigger is None and not self.captions:
            raise PosthocError(
                f"{self.name} has no captions, so no trigger word is known. Give --trigger WORDS, or "
                "--prompts FILE with a prompt on each line."
            )
        return new_settings(trigger, self.captions)
