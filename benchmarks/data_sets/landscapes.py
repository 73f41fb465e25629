"""Clips in which new things keep entering: a camera pans over an endless strip of hills and trees.

    python -m benchmarks.data_sets.landscapes FOLDER

FOLDER/train and FOLDER/held-out get lossless 48x48 video files. The camera's speed changes slowly, and the
palette drifts along the strip.
"""

import sys
from pathlib import Path

import av
import numpy as np

EDGE, FRAMES, FPS = 48, 129, 30
COUNTS = {"train": 500, "held-out": 200}
SPEEDS = (0.5, 1.5)
"""In pixels a frame."""
FINE = 4
"""Samples to a pixel, each way."""
STRIP = EDGE + int(FRAMES * SPEEDS[1]) + 2
DRIFT = 110
"""The pixels over which a colour changes to an unrelated one."""
# The least and the most of each part's red, green and blue.
SKY = ((0.2, 0.35, 0.55), (0.95, 0.8, 1.0))
FAR = ((0.2, 0.2, 0.3), (0.6, 0.55, 0.7))
NEAR = ((0.15, 0.4, 0.05), (0.85, 0.8, 0.35))
LEAVES = ((0.0, 0.1, 0.0), (0.5, 0.35, 0.2))
TRUNK = (0.25, 0.15, 0.1)


def wander(rng, places, period, low, high):
    """A smooth curve between `low` and `high`, through a new random value every `period`."""
    knot, part = np.divmod(places / period + rng.random(), 1)
    knot, values = knot.astype(int), rng.uniform(low, high, (int(knot.max()) + 2, np.size(low)))
    eased = (part**2 * (3 - 2 * part))[:, None]
    return values[knot] * (1 - eased) + values[knot + 1] * eased


def strip_of(rng):
    """(EDGE, STRIP * FINE, 3) in [0, 1]."""
    across, down = ((np.arange(size * FINE) + 0.5) / FINE for size in (STRIP, EDGE))
    sky, far, near, leaves = (wander(rng, across, DRIFT, *part) for part in (SKY, FAR, NEAR, LEAVES))
    ridge = (wander(rng, across, 26, 9, 25) + wander(rng, across, 8, -1.5, 1.5))[:, 0]
    ground = wander(rng, across, 36, 28, 40)[:, 0]
    parts = (down[:, None] > ridge).astype(int) + (down[:, None] > ground)
    picture = np.stack([sky, far, near]).astype(np.float32)[parts, np.arange(len(across))]
    place = rng.uniform(0, 30)
    while place < STRIP:
        column = int(place * FINE)
        foot, height = ground[column] + rng.uniform(2, 6), rng.uniform(14, 24)
        near_it = slice(max(column - 9 * FINE, 0), column + 9 * FINE)
        aside, up = np.abs(across[near_it] - place), (foot - down[:, None]) / height
        picture[:, near_it][(aside < 1) & (up > 0) & (up < 0.5)] = TRUNK
        picture[:, near_it][(aside < 0.4 * height * (1 - up)) & (up > 0.2)] = leaves[column]
        place += rng.uniform(14, 50)
    return picture.reshape(EDGE, FINE, -1, 3).mean(1)


def clip_of(rng):
    """uint8 (FRAMES, EDGE, EDGE, 3)."""
    strip, speeds = strip_of(rng), wander(rng, np.arange(FRAMES), 64, *SPEEDS)[:, 0]
    pixels = np.lib.stride_tricks.sliding_window_view(strip, FINE, axis=1).mean(-1) * 255
    column, part = np.divmod((speeds.cumsum()[:, None] + np.arange(EDGE)) * FINE, 1)
    left, right = (pixels[:, column.astype(int) + step] for step in (0, 1))
    clip = (left + (right - left) * part[..., None].astype(np.float32)).round().astype(np.uint8)
    return clip.swapaxes(0, 1)


def write_clip(path, clip):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264rgb", FPS, {"qp": "0", "preset": "ultrafast"})
        stream.height, stream.width, stream.pix_fmt = *clip.shape[1:3], "rgb24"
        for frame in np.ascontiguousarray(clip):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())


def write_clips(folder):
    for seed, (name, count) in enumerate(COUNTS.items()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            write_clip(folder / name / f"{number:04d}.mp4", clip_of(np.random.default_rng([seed, number])))


if __name__ == "__main__":
    write_clips(Path(sys.argv[1]))
