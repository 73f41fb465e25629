"""How consistent the views and how right the maps of held-out objects are, and the docs' picture.

python -m benchmarks.data_sets.objects data/objects
posthoc train objects data.path=data/objects --out runs/views
posthoc train objects data.path=data/objects --out runs/apart model.across_views=false
posthoc train objects data.path=data/objects --out runs/plain \\
    'data.transforms=[{scale_subject: {factor: [0.8, 1]}}, {composite: {color: random_grey}}]'
posthoc train objects-maps data.path=data/objects --out runs/maps
python -m benchmarks.quality.multi_view runs/views --apart runs/apart --plain runs/plain --maps runs/maps

Every model is its run's last weights with the recipe's sampler, so that no sweep favours one. Run this
before sweeping them.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import posthoc
from benchmarks.data_sets.objects import ANGLES, MAP_AXES, camera
from posthoc.config.files import load_stored
from posthoc.data.config import DataConfig
from posthoc.data.sheets import VIEWS, ZERO, cut_out, point_cloud, to_tiles
from posthoc.data.sources import open_data
from posthoc.seeding import Noise

OUTLINES = {
    "no outline": [],
    "a contour as in training": [{"contour": {"width": [0.25, 1.25]}}],
    "a black outline behind the subject": [{"outline": {"color": "black", "width": 1}}],
}
SHOWN = 6


def held_out(run, **changes):
    """Each object once, at its full size on mid grey, and turned to a random reference."""
    config = DataConfig.parse(load_stored(run / "config.yaml")["data"] | {"transforms": []} | changes)
    items = open_data(config).held_out
    return items.load(range(len(items)), Noise.of(range(len(items)), "benchmark"))


def drawn(run, sources):
    return posthoc.load(run, std="plain").sample(range(len(sources)), image=sources)


def show(name, values):
    """The mean over objects, with its 95% interval."""
    print(f"  {name:<58} {values.mean():.3f} +- {1.96 * values.std() / len(values) ** 0.5:.3f}")


def silhouettes(sheets):
    return to_tiles(sheets)[:, :, 3] > 127


def iou(a, b):
    return (a & b).sum((-2, -1)) / (a | b).sum((-2, -1)).clamp(min=1)


def opposite_iou(masks, others):
    """(N, 3): front and back, left and right, below and above."""
    mirrored = torch.stack([others[:, 3].flip(-1), others[:, 4].flip(-1), others[:, 5].flip(-2)], dim=1)
    return iou(masks[:, :3], mirrored)


def consistency(name, sheets, true):
    masks = silhouettes(sheets)
    pairs = opposite_iou(masks, masks)
    print(name)
    show("1. IoU of the front with the reference", iou(masks[:, 0], silhouettes(true)[:, 0]))
    show("2. IoU of opposite views, mirrored", pairs.mean(1))
    for pair in range(3):
        show(f"   {VIEWS[pair]} and {VIEWS[pair + 3]}", pairs[:, pair])
    show("   the same between different objects", opposite_iou(masks, masks.roll(1, 0)).mean(1))
    show("   share of a view that the subject covers", masks.float().mean((1, 2, 3)))


def depths(maps):
    """(N, 6, H, W): each pixel's coordinate towards its camera."""
    toward = torch.tensor([(MAP_AXES @ camera(*angles)[2]).tolist() for angles in ANGLES]).float()
    return torch.einsum("nvchw,vc->nvhw", (to_tiles(maps).float() - ZERO) / ZERO, toward)


def depth_errors(maps, true):
    """Over the pixels that the subject fills. The baselines' means are those of these very objects."""
    real, inside = depths(true["image"]), to_tiles(true["source"])[:, :, 3] > 240
    guesses = {
        "the model": depths(maps),
        "the mean depth": real[inside].mean(),
        "each pixel's own mean depth": (real * inside).sum(0) / inside.sum(0).clamp(min=1),
    }
    print("3. Mean absolute error along the line of sight, in a cube from -1 to 1")
    for name, guess in guesses.items():
        show(name, ((guess - real).abs() * inside).sum((1, 2, 3)) / inside.sum((1, 2, 3)))


def outlined(with_contours, without, true):
    print("4. Root mean square error of the front and the back view, in levels")
    for name, steps in OUTLINES.items():
        sources = held_out(with_contours, transforms=steps)["source"]
        errors = []
        for run in (with_contours, without):
            difference = to_tiles(drawn(run, sources).float() - true)[:, [0, 3], :3]
            errors.append(difference.square().mean((2, 3, 4)).sqrt())
        for view, side in enumerate(("front", "back")):
            show(f"{name}, {side}, with contours", errors[0][:, view])
            show(f"{name}, {side}, without", errors[1][:, view])


def clouds(sheets, maps):
    return [
        point_cloud(cut_out(sheet[:3], sheet[3:]), cut_out(own, sheet[3:]))
        for sheet, own in zip(sheets, maps, strict=True)
    ]


def chamfer(ours, theirs):
    distances = (torch.cdist(a, b) for (a, _), (b, _) in zip(ours, theirs, strict=True))
    return torch.stack([(each.amin(0).mean() + each.amin(1).mean()) / 2 for each in distances])


def picture(sources, sheets, maps, points, path):
    figure = Figure(figsize=(9.6, 0.75 * SHOWN + 0.3), layout="constrained")
    grid = figure.add_gridspec(SHOWN, 4, width_ratios=(1, 6, 6, 1.4))
    for row in range(SHOWN):
        strips = [torch.cat([*to_tiles(each[row, None, :3])[0]], dim=2) for each in (sheets, maps)]
        panels = [figure.add_subplot(grid[row, column]) for column in range(4)]
        for panel, pixels in zip(panels, [sources[row], *strips], strict=False):
            panel.imshow(pixels.permute(1, 2, 0), interpolation="nearest")
        places, colours = points[row]
        seen = places @ torch.tensor(MAP_AXES @ camera(25, 35).T).float()
        order = seen[:, 2].argsort()
        panels[3].scatter(*seen[order, :2].T, c=colours[order] / 255, s=6, linewidths=0)
        panels[3].set(xlim=(-1, 1), ylim=(-1, 1), aspect="equal")
        for panel, title in zip(panels, ("given", ", ".join(VIEWS), "their maps", "cloud"), strict=True):
            panel.axis("off")
            panel.set_title(title if row == 0 else "", fontsize=10)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("views", "--apart", "--plain", "--maps", "--picture"):
        parser.add_argument(name, type=Path)
    runs = parser.parse_args()
    true = held_out(runs.views)
    sheets = drawn(runs.views, true["source"])
    consistency("The real views", true["image"], true["image"])
    consistency("With attention across views", sheets, true["image"])
    if runs.apart:
        consistency("Without it", drawn(runs.apart, true["source"]), true["image"])
    if runs.plain:
        outlined(runs.views, runs.plain, true["image"])
    if runs.maps:
        real = held_out(runs.maps)
        from_real, from_drawn = drawn(runs.maps, real["source"]), drawn(runs.maps, sheets)
        depth_errors(from_real, real)
        right, points = clouds(real["source"], real["image"]), clouds(sheets, from_drawn)
        print("5. Chamfer distance to the cloud of the real maps")
        show("from the six real views", chamfer(clouds(real["source"], from_real), right))
        show("from one picture, through both stages", chamfer(points, right))
        show("of another object", chamfer(right[1:] + right[:1], right))
        if runs.picture:
            picture(true["source"], sheets, from_drawn, points, runs.picture)


if __name__ == "__main__":
    main()
