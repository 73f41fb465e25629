"""The clips that a user gives a model to enlarge, prepared as its training clips were."""

import os
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from posthoc.data.files.decoding import IMAGE_SUFFIXES, Preparation
from posthoc.data.files.stores import Folder, Unusable
from posthoc.data.files.video import describe_video, read_frames
from posthoc.data.readers.layouts import VIDEO_SUFFIXES
from posthoc.errors import PosthocError, warn
from posthoc.tasks.pictures import Picture, check_held, fitted, of_each_seed


def read_clips(clips: Sequence[Picture], shape: tuple[int, int, int]) -> Tensor:
    """uint8 (N, C, T, h, w) from video files or tensors (C, T, H, W). All are cut to the shortest."""
    distinct = {id(clip): clip for clip in clips}
    read = {key: _read(clip, Preparation(*shape), len(distinct)) for key, clip in distinct.items()}
    lengths = [clip.shape[1] for clip in read.values()]
    if len(read) == 1:
        return read[id(clips[0])].expand(len(clips), -1, -1, -1, -1)
    frames = min(lengths)
    if frames < max(lengths):
        warn(
            f"the clips have {frames:,} to {max(lengths):,} frames, and all are cut to the shortest. "
            "Give one at a time to keep them whole."
        )
    check_held(len(clips), frames * prod(shape))
    return torch.stack([read[id(clip)][:, :frames] for clip in clips])


def check_length(clips: Tensor, frames: int) -> None:
    if frames > clips.shape[2]:
        raise PosthocError(f"the clip to enlarge has {clips.shape[2]:,} frames, not {frames:,}.")


def frame_rate(given: Path, seed: int) -> float:
    """Of the video file that this seed takes from `given`, a file or a folder; 0 if it has none."""
    (clip,) = of_each_seed(given, [seed], "clip")
    assert isinstance(clip, Path)
    return describe_video(Folder(clip.parent, [clip.name]), clip.name, thorough=False, square=True)[5]


def _read(clip: Picture, preparation: Preparation, count: int) -> Tensor:
    """`count` such clips are to be held at once."""
    if isinstance(clip, Tensor):
        if clip.dtype != torch.uint8 or clip.ndim != 4 or not clip.numel():
            raise PosthocError(f"a clip is uint8 (C, T, H, W), not {clip.dtype} {tuple(clip.shape)}.")
        return torch.stack([fitted(frame, preparation)[0] for frame in clip.unbind(1)], 1)
    if not isinstance(clip, str | os.PathLike):
        raise PosthocError(f"a clip is a video file or a uint8 tensor, not {type(clip).__name__}.")
    path = Path(clip)
    if path.suffix.lower() in set(IMAGE_SUFFIXES) - set(VIDEO_SUFFIXES):
        raise PosthocError(f"{path} is an image, and this model enlarges clips. Give a video file.")
    store = Folder(path.parent, [path.name])
    try:
        length = describe_video(store, path.name, thorough=False, square=True)[3]
        check_held(count, length * prod(preparation.shape))
        frames = read_frames(store, path.name, range(length), square=True)
        return torch.from_numpy(np.stack([preparation.apply(frame) for frame in frames], 1))
    except Unusable as error:
        raise PosthocError(f"{path} {error}.") from None
