"""Objects of a few coloured cells, rendered exactly, and tiny multi-view runs on them."""

import numpy as np
from datafiles import encoded, write
from PIL import Image
from scipy.spatial.transform import Rotation
from tiny import LOOP

SIZE = 8
# Elevation and azimuth of front, left, below, back, right and above.
ANGLES = [(0, 0), (0, -90), (-90, 0), (0, 180), (0, 90), (90, 0)]
CRM_AXES = np.array([[-1, 0, 0], [0, 0, 1], [0, 1, 0]])


def cells(seed):
    """Centres, which are odd numbers from -5 to 5, and colours."""
    random = np.random.default_rng(seed)
    centres = np.unique(2 * random.integers(-3, 3, size=(40, 3)) + 1, axis=0)
    return centres, random.integers(256, size=(len(centres), 3))


def facing(centres, view):
    """The object turned so that this view's camera is the front one."""
    elevation, azimuth = ANGLES[view]
    return Rotation.from_euler("yx", [-azimuth, elevation], degrees=True).apply(centres).round().astype(int)


def render(centres, colours, axes=CRM_AXES):
    """(6, H, W, 4) views and (6, H, W, 3) maps."""
    views, maps = np.zeros((6, SIZE, SIZE, 4), np.uint8), np.full((6, SIZE, SIZE, 3), 127, np.uint8)
    for view in range(6):
        seen = facing(centres, view)
        for cell in seen[:, 2].argsort():
            place = view, (SIZE - 1 - seen[cell, 1]) // 2, (SIZE - 1 + seen[cell, 0]) // 2
            views[place], maps[place] = [*colours[cell], 255], 127 + 16 * axes @ centres[cell]
    return views, maps


def files(count=4, axes=CRM_AXES, views="", maps=""):
    """CRM's layout, with the views' and the maps' folders under these prefixes."""
    found = {"caption.csv": "id,caption\n" + "".join(f'o{seed},"thing, {seed}"\n' for seed in range(count))}
    for seed in range(count):
        for number, (view, coordinates) in enumerate(zip(*render(*cells(seed), axes), strict=True)):
            found[f"{views}o{seed}/{number:03d}.png"] = encoded(Image.fromarray(view))
            found[f"{maps}o{seed}/xyz_new_{number:03d}.png"] = encoded(Image.fromarray(coordinates))
    return found


def folder(runs):
    return runs.made("objects", lambda path: write(path, files(12)))


def stage(runs, recipe="objects"):
    data = [f"data.path={folder(runs)}", f"data.resolution={SIZE}", "data.holdout=4"]
    return [recipe, *LOOP, *data, "model.width=8", "model.heads=2", "model.depth=2", "sample.steps=2"]
