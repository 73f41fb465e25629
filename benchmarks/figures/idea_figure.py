"""The picture and the table of docs/idea.md. Nothing is trained: they follow from the profiles alone.

python -m benchmarks.figures.idea_figure docs/images/idea.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from posthoc.ema.profiles import PowerProfile

STDS = (0.01, 0.025, 0.05, 0.10, 0.15, 0.20, 0.25)
TRACKED, WANTED, SNAPSHOTS = (0.05, 0.10), 0.15, 8
TIMES = np.linspace(0, 1, 2001)


def tail(std, end=1.0):
    """The share of the average at `end` that lies after each time."""
    return PowerProfile.from_std(std).tail(TIMES, end)


def density(shares):
    return -np.diff(shares) / np.diff(TIMES)


def nearest_even_mean(std):
    """The share of the run whose even mean is nearest, for weights that drift like a random walk."""
    windows = TIMES[1:]
    even = np.minimum((1 - TIMES) / windows[:, None], 1)
    return windows[np.square(even - tail(std)).sum(1).argmin()]


def draw_lengths(axes):
    for std, colour in zip((0.05, 0.10, 0.20), ("C0", "C1", "C2"), strict=True):
        axes.plot(TIMES[1:], density(tail(std)), color=colour, label=f"std {std:.2f}")
    window = nearest_even_mean(0.10)
    label = f"even mean of the last {window:.0%}"
    axes.fill_between([1 - window, 1], 1 / window, color="C1", alpha=0.2, linewidth=0, label=label)
    axes.set(title="A longer average reaches further back", ylabel="how much each moment counts")


def draw_reconstruction(axes):
    ends = np.arange(1, SNAPSHOTS + 1) / SNAPSHOTS
    stored = np.array([tail(std, end) for end in ends for std in TRACKED])
    coefficients = np.linalg.lstsq(stored.T, tail(WANTED), rcond=None)[0]
    label = f"2 averages, saved {SNAPSHOTS} times (scaled down)"
    for shares in stored:
        curve = density(shares)
        axes.fill_between(TIMES[1:], curve / curve.max(), color="grey", alpha=0.25, linewidth=0, label=label)
        label = None
    axes.plot(TIMES[1:], density(coefficients @ stored), color="C3", label="a weighted sum of them")
    axes.plot(TIMES[1:], density(tail(WANTED)), "k--", linewidth=1, label=f"std {WANTED}, never tracked")
    axes.set(title="Snapshots add up to any other length")


def main(out):
    print(
        "| std | 90% of it comes from the last | Of 100 checkpoints, it is most like the mean of the last |"
    )
    for std in STDS:
        reach = 1 - TIMES[tail(std) >= 0.9].max()
        print(f"| {std:g} | {reach:.0%} | {100 * nearest_even_mean(std):.0f} |")
    figure = Figure(figsize=(9.6, 3.2), layout="constrained")
    for axes, draw in zip(figure.subplots(1, 2), (draw_lengths, draw_reconstruction), strict=True):
        draw(axes)
        axes.set(xlim=(0, 1.01), ylim=(0, None), yticks=[], xlabel="training time")
        axes.set_xticks([0, 0.5, 1], ["start", "half way", "end"])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
    figure.savefig(out, dpi=120)


if __name__ == "__main__":
    main(sys.argv[1])
