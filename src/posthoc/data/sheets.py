"""The six views of an object along its axes, as CRM has them (Wang et al. 2024), and their sheet.

The world's x points to the right in the front view, y up, and z at the front camera.
"""

import torch
from torch import Tensor

VIEWS = ("front", "left", "below", "back", "right", "above")
"""In the order of the files. Views three apart face each other, and share a column of the sheet."""
ROWS, COLUMNS = 2, 3
ZERO = 127
"""The level that stands for 0 in a coordinate map."""

CAMERAS = torch.tensor(
    [
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[0, 0, 1], [0, 1, 0], [-1, 0, 0]],
        [[1, 0, 0], [0, 0, 1], [0, -1, 0]],
        [[-1, 0, 0], [0, 1, 0], [0, 0, -1]],
        [[0, 0, -1], [0, 1, 0], [1, 0, 0]],
        [[1, 0, 0], [0, 0, -1], [0, 1, 0]],
    ],
    dtype=torch.float32,
    device="cpu",
)
"""For each view, the directions of its right, of its top and of its camera."""
CRM_AXES = torch.tensor([[-1, 0, 0], [0, 0, 1], [0, 1, 0]], dtype=torch.float32, device="cpu")
"""The directions in which a map's red, green and blue rise, as CRM's rotations of colours imply them."""

# With each view as the reference: which one becomes the front, the left and so on, and after how many
# quarter turns anticlockwise.
_REARRANGED = (
    ((0, 0), (1, 0), (2, 0), (3, 0), (4, 0), (5, 0)),
    ((1, 0), (3, 0), (2, -1), (4, 0), (0, 0), (5, 1)),
    ((2, 0), (1, 1), (3, 2), (5, 2), (4, -1), (0, 0)),
    ((3, 0), (4, 0), (2, 2), (0, 0), (1, 0), (5, 2)),
    ((4, 0), (0, 0), (2, 1), (1, 0), (3, 0), (5, -1)),
    ((5, 0), (1, -1), (0, 0), (2, 2), (4, 1), (3, 2)),
)
# Along its own axis, a channel of an orthographic map has a correlation of 1 with a pixel's place.
_CLEAR_CORRELATION = 0.8
_EMPTY = 16
"""A generated alpha this near to 0 or 255 stands for just that."""


def to_sheet(tiles: Tensor) -> Tensor:
    """(N, 6, C, h, w) to (N, C, 2h, 3w)."""
    count, _, channels, height, width = tiles.shape
    grid = tiles.reshape(count, ROWS, COLUMNS, channels, height, width)
    return grid.permute(0, 3, 1, 4, 2, 5).reshape(count, channels, ROWS * height, COLUMNS * width)


def to_tiles(sheets: Tensor) -> Tensor:
    """(N, C, 2h, 3w) to (N, 6, C, h, w)."""
    grid = sheets.unflatten(3, (COLUMNS, -1)).unflatten(2, (ROWS, -1))
    return grid.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def aligned(tiles: Tensor) -> Tensor:
    """(N, 6, C, h, w) with the last three views mirrored onto their opposites. It is its own inverse."""
    return torch.cat([tiles[:, :3], tiles[:, 3:5].flip(-1), tiles[:, 5:].flip(-2)], dim=1)


def rays(size: int) -> Tensor:
    """Where each pixel's line of sight enters the cube from -1 to 1: (6, 3, size, size)."""
    steps = (2 * torch.arange(size, device="cpu") + 1) / size - 1
    up, right = torch.meshgrid(-steps, steps, indexing="ij")
    return torch.einsum("vdc,dhw->vchw", CAMERAS, torch.stack([right, up, torch.ones_like(up)]))


def from_reference(tiles: Tensor, reference: int) -> Tensor:
    """The (6, ..., h, w) views of the object turned so that the view `reference` is its front."""
    return torch.stack([tiles[view].rot90(turns, (-2, -1)) for view, turns in _REARRANGED[reference]])


def rotated_coordinates(maps: Tensor, reference: int, axes: Tensor) -> Tensor:
    """The colours of uint8 (6, 3, h, w) maps after that same turn. `axes` is like `CRM_AXES`."""
    rotation = axes @ CAMERAS[reference] @ axes.T
    rotated = torch.einsum("ij,vjhw->vihw", rotation, maps.float() - ZERO)
    return (rotated + ZERO).clamp_(0, 255).byte()


def measured_axes(maps: Tensor) -> Tensor | None:
    """`CRM_AXES` as these uint8 (N, 6, 4, h, h) maps with alpha show them, or None if they do not."""
    places = rays(maps.shape[-1]).permute(0, 2, 3, 1).expand(len(maps), -1, -1, -1, -1)
    pixels = maps.permute(0, 1, 3, 4, 2).float()
    axes = torch.zeros(3, 3)
    for axis in range(3):
        sees_axis = CAMERAS[:, 2, axis] == 0
        chosen = (pixels[..., 3] > ZERO) & sees_axis[:, None, None]
        if chosen.sum() < len(VIEWS):
            return None
        columns = torch.cat([places[chosen][:, axis, None], pixels[chosen][:, :3]], dim=1)
        correlations = torch.corrcoef(columns.T)[0, 1:]
        axes[:, axis] = correlations.sign() * (correlations.abs() > _CLEAR_CORRELATION)
    return axes if torch.equal(axes @ axes.T, torch.eye(3)) else None


def cut_out(sheet: Tensor, alpha: Tensor) -> Tensor:
    """The uint8 (6, 4, h, h) tiles of a (3, 2h, 3h) sheet, without the background that edges are mixed with.

    `alpha` is (1, 2h, 3h). The background is whatever colour its empty pixels have.
    """
    colours, empty = sheet.float(), alpha[0] < _EMPTY
    if empty.any():
        background = colours[:, empty].median(dim=1).values.view(3, 1, 1)
        colours = background + (colours - background) * 255 / alpha.clamp(min=_EMPTY)
    alpha = alpha.where(~empty, 0).where(alpha <= 255 - _EMPTY, 255)
    return to_tiles(torch.cat([colours.round().clamp(0, 255).byte(), alpha])[None])[0]


def point_cloud(views: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """A point for each pixel of the subject, from cut-out tiles: float (N, 3) places and uint8 colours."""
    views, maps = views.movedim(1, -1), maps.movedim(1, -1)
    inside = views[..., 3] > ZERO
    return (maps[inside][:, :3].float() - ZERO) / ZERO, views[inside][:, :3]
