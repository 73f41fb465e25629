"""Frames from video files, through PyAV."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from posthoc.data.files.decoding import Trait, check_pixels
from posthoc.data.files.stores import Store, Unusable
from posthoc.errors import PosthocError, require

# FFmpeg would also follow playlists, which can name any file or address.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegvideo,mpegts,ogg,asf,gif"}
_DECODED_IN_QUICK_CHECK = 2**24
_ROUNDED_TIMES = 0.02
"""How far the rounding of a container's times may move a short clip's mean rate."""
_HDR_CURVES = (16, 18)  # PQ and HLG, as ITU-T H.273 numbers transfer characteristics


@contextmanager
def _opened(store: Store, name: str) -> Iterator[tuple[Any, Any]]:
    av = require("av", "video", "Reading video files")
    with store.open(name) as file:
        if not file.read(1):
            raise Unusable("is empty")
        file.seek(0)
        try:
            with av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise Unusable("has no video stream that can be decoded")
                check_pixels(stream.width, stream.height)
                stream.codec_context.thread_count = 1
                yield container, stream
        except PosthocError:
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise Unusable(f"is truncated, damaged or not a video ({cause})") from None


def _timestamps(container: Any, stream: Any) -> list[int | None]:
    """Each frame's time, from the packets alone, in the order stored."""
    packets = [(p.pts, p.is_discard, p.is_corrupt) for p in container.demux(stream) if p.size]
    times = [time for time, discarded, _ in packets if not discarded]
    if not times:
        raise Unusable("has no frames")
    # An AVI also counts the frames that it dropped, and Matroska states only a duration.
    cut = "mov" in container.format.name and len(packets) < stream.frames and len(times) == len(packets)
    if "matroska" in container.format.name and container.duration and len(container.streams) == 1:
        last = float(max(time or 0 for time in times) * stream.time_base)
        cut = last + 3 * max(last / len(times), 0.04) < 0.9 * container.duration / 1e6 and len(times) > 1
    if cut or any(corrupt for _, _, corrupt in packets):
        raise Unusable(f"is truncated or damaged: only {len(times)} frames are there")
    return times


def _pixel_aspect(stream: Any, square: bool) -> Fraction:
    """The width of a pixel over its height. The container's word comes before the codec's."""
    stated = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio
    return Fraction(stated.numerator, stated.denominator) if stated and square else Fraction(1)


def _upright(frame: Any, aspect: Fraction) -> Image.Image:
    """As a player shows it."""
    pixels = frame.to_ndarray(format="rgb24")
    width = max(1, round(frame.width * aspect))
    if width != frame.width:
        check_pixels(width, frame.height)
        pixels = np.asarray(Image.fromarray(pixels).resize((width, frame.height), Image.Resampling.LANCZOS))
    return Image.fromarray(np.rot90(pixels, round(frame.rotation / 90)))


def _rate(stream: Any, times: Sequence[int | None]) -> float:
    """The stated frame rate if the frames' times bear it out, and else their mean rate; 0 with neither."""
    stated = [float(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate]
    known = [time for time in times if time is not None]
    if len(known) < len(times) or len(set(known)) < 2:
        return stated[0] if stated else 0.0
    mean = float((len(known) - 1) / ((max(known) - min(known)) * stream.time_base))
    return next((rate for rate in stated if math.isclose(rate, mean, rel_tol=_ROUNDED_TIMES)), mean)


def describe_video(
    store: Store, name: str, thorough: bool, square: bool
) -> tuple[int, int, int, int, int, float]:
    """Hash, upright height and width, frames, traits and frame rate.

    Large files are decoded only if `thorough`. With `square`, the width is that of square pixels.
    """
    with _opened(store, name) as (container, stream):
        times = _timestamps(container, stream)
        count, rate = len(times), _rate(stream, times)
    with _opened(store, name) as (container, stream):
        frames, aspect = container.decode(stream), _pixel_aspect(stream, square)
        first = next(frames, None)
        if first is None:
            raise Unusable("has no frames")
        width, height = _upright(first, aspect).size
        found = {
            Trait.ROTATED: round(first.rotation / 90) != 0,
            Trait.ANAMORPHIC: aspect != 1,
            Trait.HDR: stream.codec_context.color_trc in _HDR_CURVES,
        }
        traits = sum(trait for trait, present in found.items() if present)
        if thorough or count * first.height * first.width <= _DECODED_IN_QUICK_CHECK:
            count = 1 + sum(1 for _ in frames)
    with store.open(name) as file:
        content = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[call-overload]
    return int(content, 16), height, width, count, traits, rate


@lru_cache(maxsize=1024)
def _frame_times(store: Store, name: str) -> np.ndarray | None:
    with _opened(store, name) as (container, stream):
        times = _timestamps(container, stream)
    return None if None in times else np.sort(np.array(times))


def read_frames(store: Store, name: str, numbers: Sequence[int], square: bool) -> Iterator[Image.Image]:
    """The frames with these rising numbers, decoded from the key frame before the first."""
    done = 0
    if numbers[0] > 0 and (times := _frame_times(store, name)) is not None and numbers[-1] < len(times):
        with _opened(store, name) as (container, stream):
            container.seek(int(times[numbers[0]]), stream=stream)
            for frame in container.decode(stream):
                if frame.pts is None or frame.pts > times[numbers[done]]:
                    break  # This format cannot seek exactly; count from the start instead.
                if frame.pts == times[numbers[done]]:
                    yield _upright(frame, _pixel_aspect(stream, square))
                    done = done + 1
                    if done == len(numbers):
                        return
    with _opened(store, name) as (container, stream):
        for number, frame in enumerate(container.decode(stream)):
            if number == numbers[done]:
                yield _upright(frame, _pixel_aspect(stream, square))
                done = done + 1
                if done == len(numbers):
                    return
    raise Unusable(f"ends before frame {numbers[done]}")
