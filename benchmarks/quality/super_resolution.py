"""Fashion-MNIST from 7 to 28 px, on test images, against bicubic enlargement.

    python -m benchmarks.quality.super_resolution FOLDER [--chain]

Runs that FOLDER lacks are trained through the `posthoc` command and timed. The picture goes into FOLDER.
The inputs are other test images than those that the judges compare with. `--chain` also trains a 7 px base.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import posthoc
from benchmarks.quality.judging import FRESH_SEEDS, REAL_IMAGES, Judges, fashion, save_rows, train
from posthoc.cli.terminal import say_table

SMALL, LARGE, SHOWN = 7, 28, 12
OTHER_FILTERS, FOR_OTHER_FILTERS = ("BICUBIC", "BOX"), 200
BASE = ["fashion-mnist", "data.resolution=7", "model.channels=32", "model.multipliers=[1]", "model.blocks=1"]
BASE += ["train.samples=64k", "train.batch=64", "sweep.enabled=false", "sample.sigma_min=0.02"]


def resized(images, edge, method="LANCZOS"):
    pictures = (Image.fromarray(image[0].numpy()) for image in images)
    pixels = [picture.resize((edge, edge), Image.Resampling[method]) for picture in pictures]
    return torch.from_numpy(np.stack(pixels))[:, None]


def psnr(first, second):
    """Of the mean squared error over all images, which is lower than the mean of each image's PSNR."""
    error = float((first.double() - second.double()).square().mean())
    return f"{10 * math.log10(255**2 / error):.1f}" if error else "exact"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--chain", action="store_true")
    arguments = parser.parse_args()
    folder = arguments.folder
    train(folder / "enlarger", "fashion-super-resolution")
    model, judges = posthoc.load(folder / "enlarger"), Judges(folder / "judges")
    real, labels = (part[REAL_IMAGES:][: len(FRESH_SEEDS)] for part in fashion("test"))
    small = resized(real, SMALL)
    sets = {
        "bicubic": (resized(small, LARGE, "BICUBIC"), small, labels),
        "enlarger": (model.sample(FRESH_SEEDS, image=small), small, labels),
        "originals": (real, small, labels),
    }
    rows = [resized(small, LARGE, "NEAREST"), *(images for images, _, _ in sets.values())]
    if arguments.chain:
        if not (folder / "base").exists():
            train(folder / "base", *BASE)
        drawn = posthoc.load(folder / "base").sample(FRESH_SEEDS)
        chained = posthoc.load(folder / "base", then=folder / "enlarger").sample(FRESH_SEEDS)
        in_turn = torch.tensor(FRESH_SEEDS) % 10
        sets["base, then bicubic"] = resized(drawn, LARGE, "BICUBIC"), drawn, in_turn
        sets["base, then enlarger"] = chained, drawn, in_turn
        rows += [resized(drawn, LARGE, "NEAREST"), chained]
    save_rows([row[:SHOWN] for row in rows], folder / "super-resolution.png")

    table = []
    for name, (images, inputs, classes) in sets.items():
        found = judges(images, classes)
        scores = [f"{found['dinov2']:.0f}", f"{found['resnet']:.0f}", f"{found['right']:.1%}"]
        against_original = psnr(images, real) if inputs is small else ""
        table.append([name, *scores, psnr(resized(images, SMALL), inputs), against_original])
    say_table(["", "DINOv2", "ResNet", "right class", "dB, shrunk again", "dB, against the original"], table)
    print(f"{model.calls} calls, std {model.origin['std']} at {model.origin['samples']}: {model.settings!r}")
    for method in OTHER_FILTERS:
        inputs = resized(real[:FOR_OTHER_FILTERS], SMALL, method)
        again = resized(model.sample(FRESH_SEEDS[:FOR_OTHER_FILTERS], image=inputs), SMALL, method)
        print(f"shrunk both times by {method.lower()}, which training never saw: {psnr(again, inputs)} dB")


if __name__ == "__main__":
    main()
