"""The README's picture, from a swept run of the fashion-mnist recipe: samples, and score against length.

python benchmarks/fashion_figure.py RUN docs/images/fashion-mnist.png
"""

import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

import posthoc
from posthoc.media import image_grid

STDS = (0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25)


def score(run, *flags):
    """1,000 samples against 10,000 real images, by `posthoc eval`."""
    command = [sys.executable, "-m", "posthoc", "eval", run, "--ref", "fashion-mnist", "--ref-images", "10k"]
    return json.loads(subprocess.check_output([*command, "--json", *flags]))["frechet"]


def main(run, out):
    sweep = json.loads(Path(run, "sweep.json").read_text())
    plain, *curve = (score(run, "--std", str(std)) for std in ("plain", *STDS))
    winner = score(run)
    print("plain", plain, "winner", winner, dict(zip(STDS, curve, strict=True)))
    figure = Figure(figsize=(9.6, 3), layout="constrained")
    samples, scores = figure.subplots(1, 2, width_ratios=(3, 2))
    samples.imshow(image_grid(posthoc.load(run).sample(range(50)), rows=5)[0], cmap="gray")
    samples.axis("off")
    scores.axhline(plain, color="grey", linestyle="--", label="plain weights")
    scores.plot(STDS, curve, "o-", label="averages")
    scores.plot(sweep["winner"]["std"], winner, "*", markersize=13, label="winner, guided")
    scores.set(xlabel="EMA length (std)", ylabel=sweep["metric"]["title"])
    scores.spines[["top", "right"]].set_visible(False)
    scores.legend(frameon=False, loc="lower left", fontsize=9)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
