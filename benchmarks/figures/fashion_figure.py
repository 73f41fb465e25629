"""The README's picture, from a sweep of Fashion-MNIST: the tracked average and the sweep's models.

python -m benchmarks.figures.fashion_figure RUN SWEEP docs/images/fashion-mnist.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

import posthoc
from posthoc.media import image_grid
from posthoc.models.open import open_run

SEEDS = range(100_000, 100_020)


def main(run, sweep, out):
    record, stored = json.loads(Path(sweep, "sweep.json").read_text()), open_run(run)
    tracked = next(row for row in record["final"] if any(role.startswith("tracked") for role in row["roles"]))
    models = {
        "The ordinary moving average": stored.model(stored.point(tracked["std"]), **tracked["settings"]),
        "The sweep's winner": posthoc.load(sweep),
        "Its fitted sampler": posthoc.load(sweep, calls=4),
    }
    figure = Figure(figsize=(9.6, 4.2), layout="constrained")
    panels = figure.subplot_mosaic([[place, "curve"] for place in range(len(models))], width_ratios=(3, 2))
    for place, (title, model) in enumerate(models.items()):
        panels[place].imshow(image_grid(model.sample(SEEDS), rows=2)[0], cmap="gray")
        panels[place].set_title(f"{title}, {model.calls} network calls", loc="left", fontsize=10)
        panels[place].axis("off")
    calls, scores = zip(*((row["calls"], row["score"]) for row in record["curve"]), strict=True)
    curve = panels["curve"]
    curve.plot(calls, scores, "o-", label="the sweep's best")
    curve.plot(tracked["calls"], tracked["score"], "s", label="the ordinary moving average")
    curve.set_xscale("log", base=2)
    curve.set_xticks((2, 4, 8, 16), ("2", "4", "8", "16"))
    curve.set(xlabel="network calls a picture", ylabel="distance from real images (MMD)", ylim=(0, None))
    curve.spines[["top", "right"]].set_visible(False)
    curve.legend(frameon=False, fontsize=9)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
