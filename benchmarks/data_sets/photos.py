"""A small set of colour photographs: 32 px crops of a folder of large ones, with a class for each.

    python -m benchmarks.data_sets.photos OUT [--source FOLDER]

The default source is the nature photographs of Debian's package mate-backgrounds (see its
copyright file for the photographers). It writes OUT/train/CLASS/*.png and OUT/test/CLASS/*.png.
"""

import argparse
import random
from pathlib import Path

from PIL import Image

SOURCE = Path("/usr/share/backgrounds/mate/nature")
EDGE = 32
CROPS_A_PHOTO = {"train": 400, "test": 160}
SHARES_OF_THE_HEIGHT = (0.25, 0.7)


def write_crops(source, out):
    generator = random.Random(0)
    for path in sorted(source.glob("*.jpg")):
        photo = Image.open(path).convert("RGB")
        photo.thumbnail((512, 512))
        for split, count in CROPS_A_PHOTO.items():
            folder = out / split / path.stem
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                edge = generator.uniform(*SHARES_OF_THE_HEIGHT) * photo.height
                left, top = (generator.uniform(0, size - edge) for size in photo.size)
                crop = photo.resize((EDGE, EDGE), Image.LANCZOS, (left, top, left + edge, top + edge))
                crop.save(folder / f"{number}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--source", type=Path, default=SOURCE)
    arguments = parser.parse_args()
    write_crops(arguments.source, arguments.out)
