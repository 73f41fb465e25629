"""Large JPEGs to 64 px batches: posthoc's Stream against plain Pillow in a DataLoader.

python -m benchmarks.speed.data_loading [--workers 2] [--folder MY_PHOTOS]

Both crop the centre and use the same number of workers. The plain loader resizes bilinearly, which is
torchvision's default and cheaper than the Stream's Lanczos filter. The Stream's cache of decoded images
is off, so that each sample is decoded. Workers are started and warm before timing. With
--workers 0 all runs in this process, and the time is CPU time.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.data.stream import Stream

BATCH = 2


class PlainFolder(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.files = sorted(folder.glob("*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = ImageOps.fit(
            Image.open(self.files[index]).convert("RGB"), (64, 64), Image.Resampling.BILINEAR
        )
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def write_photos(folder, size, count=16):
    """scikit-learn's two photographs, enlarged, with grain so that the files are as large as a camera's."""
    random = np.random.default_rng(0)
    for number, photo in enumerate(load_sample_images().images):
        large = np.asarray(Image.fromarray(photo).resize(size, Image.Resampling.BICUBIC))
        grainy = (large + random.normal(0, 4, (*size[::-1], 1))).clip(0, 255).astype(np.uint8)
        for copy in range(count // 2):
            Image.fromarray(np.roll(grainy, 97 * copy, 1)).save(folder / f"{number}-{copy}.jpg", quality=90)


def rate(batches, seconds, clock):
    """Images a second, once the batches that were prefetched during start-up are used up."""
    list(itertools.islice(batches, 6))
    began, count = clock(), 0
    while clock() - began < seconds:
        next(batches)
        count += BATCH
    return count / (clock() - began)


def compare(folder, workers, seconds, rounds):
    plain = PlainFolder(folder)
    began = time.perf_counter()
    data = open_data(DataConfig(path=folder, resolution=64, memory=0, workers=workers))
    checking = (time.perf_counter() - began) / len(plain)
    rates, clock = [], time.perf_counter if workers else time.process_time
    for _ in range(rounds):
        order = itertools.cycle(range(len(plain)))
        baseline = rate(
            iter(torch.utils.data.DataLoader(plain, BATCH, sampler=order, num_workers=workers)),
            seconds,
            clock,
        )
        rates.append((baseline, rate(Stream(data).batches(0, BATCH), seconds, clock)))
    theirs, ours = map(statistics.median, zip(*rates, strict=True))
    difference = (data.reference.load([0])["image"][0].float() - plain[0]).abs().mean()
    size = statistics.mean(file.stat().st_size for file in plain.files) / 1e6
    print(
        f"{'x'.join(map(str, Image.open(plain.files[0]).size))}, {size:.1f} MB: plain {theirs:.0f}/s, "
        f"posthoc {ours:.0f}/s, {ours / theirs:.1f} times; pixels differ by {difference:.2f} of 255; "
        f"first check {checking * 1e3:.1f} ms a file"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="a flat folder of .jpg files")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for size in [None] if options.folder else [(1600, 1200), (4000, 3000)]:
        with tempfile.TemporaryDirectory() as scratch:
            if size:
                write_photos(Path(scratch), size)
            compare(options.folder or Path(scratch), options.workers, options.seconds, options.rounds)


if __name__ == "__main__":
    main()
