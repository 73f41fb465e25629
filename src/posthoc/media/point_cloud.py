"""Coloured points as a PLY file."""

import os

import numpy as np
from torch import Tensor

from posthoc.media.images import MARK
from posthoc.storage.atomic import atomic_path

_VERTEX = np.dtype([("position", "<f4", 3), ("colour", "u1", 3)])


def save_point_cloud(points: Tensor, colours: Tensor, path: str | os.PathLike[str]) -> None:
    """Float (N, 3) points with uint8 (N, 3) colours."""
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment {MARK}",
        f"element vertex {len(points)}",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        "end_header\n",
    ]
    vertices = np.empty(len(points), _VERTEX)
    vertices["position"], vertices["colour"] = points.cpu().numpy(), colours.cpu().numpy()
    with atomic_path(path, durable=False) as partial:
        partial.write_bytes("\n".join(header).encode() + vertices.tobytes())
