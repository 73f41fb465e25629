"""The share of a training step that is spent waiting for data, in the shipped recipes.

python -m benchmarks.speed.data_wait ["RECIPE key=value ..." ...]

Each recipe trains briefly through the real command, and the figures are those of its metrics.jsonl.
PHOTOS stands for a folder of 640x427 JPEGs and CLIPS for one of small MP4 files, both made here. The
runs end within their first epoch on PHOTOS, so every image is decoded. The first step is listed apart.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from posthoc.data.config import BUILT_IN, DataConfig
from posthoc.data.sources import open_data
from posthoc.data.stream import Stream

RUNS = [
    "digits train.samples=4096",
    "fashion-mnist train.samples=2048",
    "diffusion data.path=PHOTOS train.samples=320",
    "fashion-gan train.samples=4096",
    "digits-video-gan data.path=CLIPS train.samples=2048",
    "video-gan data.path=CLIPS train.samples=512",
]
QUIET = ["sweep.enabled=false", "preview.every=0", "log.every=1"]


def write_photos(folder, count=512):
    photos = load_sample_images().images
    for number in range(count):
        Image.fromarray(np.roll(photos[number % 2], number, 1)).save(folder / f"{number}.jpg", quality=90)


def write_clips(folder, count=256):
    import av

    photo = load_sample_images().images[0]
    for number in range(count):
        with av.open(str(folder / f"{number}.mp4"), "w") as container:
            stream = container.add_stream("libx264", rate=10, width=32, height=32)
            for left in range(32):
                frame = np.ascontiguousarray(photo[number : number + 32, left : left + 32])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())


def measure(run, scratch):
    arguments = run
    for name, write in (("PHOTOS", write_photos), ("CLIPS", write_clips)):
        if name in run:
            (scratch / name).mkdir()
            write(scratch / name)
            arguments = arguments.replace(name, shlex.quote(str(scratch / name)))
    command = [sys.executable, "-m", "posthoc", "train", *shlex.split(arguments), *QUIET]
    subprocess.run([*command, "--out", scratch / "run"], check=True, stdout=subprocess.DEVNULL)
    rows = map(json.loads, (scratch / "run/metrics.jsonl").read_text().splitlines())
    times = np.array([(row["data_time"], row["step_time"]) for row in rows if "data_time" in row]) * 1e3
    waiting, stepping = times[1:].mean(0)
    print(
        f"{run}: waits {waiting:.2f} ms in a step of {stepping:.0f} ms, {waiting / stepping:.2%}; "
        f"the first batch took {times[0, 0]:.0f} ms"
    )


def serving_cost(name):
    """CPU time for a flipped batch of 128 from memory, which no step hides."""
    batches = Stream(open_data(DataConfig(path=name, flip=True))).batches(0, 128)
    began = time.process_time()
    for _ in range(1000):
        next(batches)
    print(f"{name}: a batch of 128 costs {time.process_time() - began:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=RUNS)
    runs = parser.parse_args().runs
    for name in BUILT_IN:
        serving_cost(name)
    for run in runs:
        with tempfile.TemporaryDirectory() as scratch:
            measure(run, Path(scratch))


if __name__ == "__main__":
    main()
