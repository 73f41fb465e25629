"""Grids of clips, written frame by frame so that memory does not grow with their length."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import GifImagePlugin, Image
from torch import Tensor

from posthoc import distributed
from posthoc.errors import PosthocError, require
from posthoc.media.images import MARK, ValueRange, check_layout, first_samples, tile, to_uint8
from posthoc.storage.atomic import staged, write_errors

PREVIEW_FPS = 8
"""For the short clips of previews and reports, if the data has no rate of its own."""
FASTEST_GIF = 50
"""Browsers slow down a GIF that asks for more frames a second."""
WriteFrame = Callable[[np.ndarray], None]


def save_video_grid(
    clips: Tensor | Iterable[Tensor],
    path: str | os.PathLike[str],
    fps: float = 30,
    rows: int | None = None,
    *,
    max_samples: int | None = None,
    gather: bool = False,
    padding: int = 0,
    value_range: ValueRange = (-1.0, 1.0),
) -> None:
    """Write clips side by side as H.264 `.mp4` or as `.gif`.

    `clips` is (N, C, T, H, W), or any iterable of such segments that follow each other in time; only
    one is held at once. With `gather`, every rank calls this with as many segments, and rank 0 writes.
    """
    open_writer = _writer_for(Path(path), fps)
    segments: Any = [clips] if isinstance(clips, Tensor | np.ndarray) else clips
    # Rank 0's failure to write must reach the others before they wait for it at the next segment.
    on_writer = distributed.on_rank0 if gather else lambda work: work()
    writers: list[WriteFrame] = []
    shape, frames = None, 0

    def start() -> None:
        (draft,) = stack.enter_context(staged(Path(path).parent, [Path(path).name], durable=False))
        writers.append(stack.enter_context(open_writer(draft)))

    def write(grid: Tensor) -> None:
        with write_errors(path):
            for frame in grid.unbind(1):
                writers[0](_rgb(frame))

    # Not `atomic_path`, which would report an OSError in the caller's generator as a failure to write.
    with ExitStack() as stack:
        on_writer(start)
        for segment in segments:
            segment = to_uint8(segment, value_range)
            check_layout(segment, "NCTHW")
            segment = first_samples(segment, max_samples, gather)
            found = (*segment.shape[:2], *segment.shape[3:])
            shape = shape or found
            if found != shape:
                raise PosthocError(f"the segment at frame {frames} has (N, C, H, W) = {found}, not {shape}.")
            on_writer(partial(write, tile(segment, rows, padding)))
            frames += segment.shape[2]
        if frames == 0:
            raise PosthocError(f"there are no frames to write to {path}.")
        on_writer(stack.close)


def preview_rate(fps: float | None) -> float:
    """For a GIF of clips whose own rate is `fps`."""
    return min(fps or PREVIEW_FPS, FASTEST_GIF)


def _writer_for(path: Path, fps: float) -> Callable[[Path], Any]:
    if not 0.01 <= fps <= 1000:
        raise PosthocError(f"the frame rate is {fps}, but it should be between 0.01 and 1000.")
    if path.suffix.lower() == ".mp4":
        return partial(_mp4_writer, require("av", "video", "Writing MP4"), fps)
    if path.suffix.lower() != ".gif":
        raise PosthocError(f"cannot tell a video format from {path}. End it in .mp4 or .gif.")
    if fps > FASTEST_GIF:
        raise PosthocError(
            f"browsers play a GIF at up to {FASTEST_GIF} frames a second, not {fps}. Write an .mp4."
        )
    return partial(_gif_writer, fps)


def _rgb(frame: Tensor) -> np.ndarray:
    """(C, H, W) as (H, W, 3); transparency goes over black, like the grid's blank cells."""
    if len(frame) == 4:
        frame = (frame[:3] * (frame[3:] / 255)).round().to(torch.uint8)
    return frame.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()


@contextmanager
def _mp4_writer(av: Any, fps: float, path: Path) -> Iterator[WriteFrame]:
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        container.metadata["comment"] = MARK
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate=rate, options={"crf": "16", "preset": "fast"})
        # The one pixel format that every browser plays. It needs even edges.
        stream.pix_fmt = "yuv420p"
        # Untagged video is read as BT.601 or BT.709 depending on its size; the conversion here is BT.601.
        stream.codec_context.colorspace = 6
        written = 0

        def write(pixels: np.ndarray) -> None:
            nonlocal written
            pixels = np.pad(pixels, ((0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)))
            if written == 0:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = written, 1 / rate
            container.mux(stream.encode(frame))
            written += 1

        yield write
        container.mux(stream.encode())


@contextmanager
def _gif_writer(fps: float, path: Path) -> Iterator[WriteFrame]:
    # Pillow's `save_all` keeps every frame in memory and merges equal ones, so frames go out one by one.
    with path.open("wb") as file:
        written = 0

        def write(pixels: np.ndarray) -> None:
            nonlocal written
            frame = Image.fromarray(pixels).quantize(256)
            if written == 0:
                file.writelines(GifImagePlugin.getheader(frame.copy(), info={"loop": 0, "comment": MARK})[0])
            # Delays are whole hundredths of a second; rounding the running time keeps the mean rate exact.
            hundredths = round((written + 1) * 100 / fps) - round(written * 100 / fps)
            file.writelines(GifImagePlugin.getdata(frame, duration=10 * hundredths, include_color_table=True))
            written += 1

        yield write
        file.write(b";")
