"""How many planted copies the copy check finds, and how many new pictures it takes for copies.

python -m benchmarks.quality.copies CIFAR_FOLDER [--classes dog ship]

The check's constants were chosen on airplane, automobile and cat, and on Fashion-MNIST.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.metrics.copies import CopyCheck

PLANTED = 200
random = np.random.default_rng(0)


def grain(pictures):
    return pictures + random.normal(0, 20, pictures.shape)


def blur(pictures):
    return gaussian_filter(pictures, (0, 0, 1, 1))


def shift(pictures):
    return np.stack([np.roll(picture, random.integers(-2, 3, 2), (1, 2)) for picture in pictures])


DISGUISES = {
    "grain": grain,
    "blur": blur,
    "mirror and shift": lambda pictures: shift(pictures[..., ::-1]),
    "all": lambda pictures: grain(shift(blur(pictures)[..., ::-1])),
}


def read(path, count):
    data = open_data(DataConfig(path=str(path))).reference
    return data.load(range(min(count, len(data))))["image"]


def shares(originals, new):
    check = CopyCheck(originals)
    planted = originals[torch.arange(PLANTED) % len(originals)].double().numpy()
    disguised = [torch.from_numpy(one(planted).clip(0, 255).round()).byte() for one in DISGUISES.values()]
    return [float(check.match(pictures).copied.double().mean()) for pictures in (*disguised, new)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--classes", nargs="+", default=["deer", "dog", "frog", "horse", "ship", "truck"])
    options = parser.parse_args()
    photographs = [
        (read(options.folder / "train" / name, 800), read(options.folder / "test" / name, 400))
        for name in options.classes
    ]
    clothes = read("fashion-mnist", 1200).split(800)
    print("| Data | Pictures |", " | ".join(DISGUISES), "| new pictures |")
    for name, sets in (("CIFAR-10", photographs), ("Fashion-MNIST", [clothes])):
        for count in (20, 100, 800):
            means = np.mean([shares(originals[:count], new) for originals, new in sets], 0)
            print(f"| {name} | {count} |", " | ".join(f"{share:.1%}" for share in means), "|")


if __name__ == "__main__":
    main()
