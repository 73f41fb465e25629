"""Render objects of boxes and balls in CRM's layout, for the multi-view recipes.

python -m benchmarks.data_sets.objects data/objects
"""

import argparse
import colorsys
from pathlib import Path

import numpy as np
from PIL import Image

# Elevation and azimuth in degrees: front, left, below, back, right, above.
ANGLES = [(0, 0), (0, -90), (-90, 0), (0, 180), (0, 90), (90, 0)]
# A map's red rises towards the left view, its green towards the front, and its blue upwards.
MAP_AXES = np.array([[-1, 0, 0], [0, 0, 1], [0, 1, 0]])
REACH = 0.9


def parts_of(seed):
    """A body and one to three limbs on it, each in the middle or a pair of mirror images.

    A part is (is_ball, centre, half sizes, colour).
    """
    random = np.random.default_rng(seed)
    parts = []
    for number in range(random.integers(2, 5)):
        is_ball = random.random() < 0.5
        half = random.uniform(*((0.18, 0.4) if number else (0.3, 0.6)), 3)
        half = np.full(3, half.mean()) if is_ball else half
        direction = random.normal(size=3) * [random.random() < 0.5, 1, 1]
        on_body = direction / np.linalg.norm(direction) * (parts[0][2] + half / 2) if number else np.zeros(3)
        centre = np.clip(on_body, half - REACH, REACH - half)
        colour = 255 * np.array(colorsys.hsv_to_rgb(random.random(), 0.8, 0.95))
        parts += [(is_ball, centre * [side, 1, 1], half, colour) for side in (1, -1)[: 1 + bool(centre[0])]]
    return parts


def camera(elevation, azimuth):
    """Rows: the picture's right, its top, and the way to the camera."""
    e, a = np.radians([elevation, azimuth])
    toward = np.array([np.cos(e) * np.sin(a), np.sin(e), np.cos(e) * np.cos(a)])
    right = np.array([np.cos(a), 0, -np.sin(a)])
    return np.stack([right, np.cross(toward, right), toward]).round(9)


def render(parts, angles, size):
    """An orthographic RGBA view and its RGB coordinate map."""
    axes, steps = camera(*angles), (2 * np.arange(size) + 1) / size - 1
    right, up = np.meshgrid(steps, -steps)
    nearest, view = np.full((size, size), -np.inf), np.zeros((size, size, 4), np.uint8)
    for is_ball, centre, half, colour in parts:
        (x, y, z), (wide, high, deep) = axes @ centre, np.abs(axes @ half)
        if is_ball:
            room = deep**2 - (right - x) ** 2 - (up - y) ** 2
            depth = np.where(room > 0, z + np.sqrt(np.abs(room)), -np.inf)
        else:
            depth = np.where((np.abs(right - x) < wide) & (np.abs(up - y) < high), z + deep, -np.inf)
        view[depth > nearest] = [*colour, 255]
        nearest = np.maximum(nearest, depth)
    inside = view[..., 3:] > 0
    points = np.stack([right, up, nearest.clip(-1)], axis=-1) @ axes @ MAP_AXES.T
    return view, np.where(inside, np.rint(127 + 127 * points), 127).astype(np.uint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=4000)
    parser.add_argument("--size", type=int, default=64)
    options = parser.parse_args()
    rows = ["id,caption"]
    for seed in range(options.count):
        folder, parts = options.out / f"{seed:05d}", parts_of(seed)
        folder.mkdir(parents=True)
        for number, angles in enumerate(ANGLES):
            view, coordinates = render(parts, angles, options.size)
            Image.fromarray(view).save(folder / f"{number:03d}.png", compress_level=1)
            Image.fromarray(coordinates).save(folder / f"xyz_new_{number:03d}.png", compress_level=1)
        rows.append(f"{folder.name},an object of {len(parts)} parts")
    (options.out / "caption.csv").write_text("\n".join(rows) + "\n")


if __name__ == "__main__":
    main()
