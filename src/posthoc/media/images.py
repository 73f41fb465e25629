"""Images and grids of them."""

import math
import mmap
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import ExifTags, Image
from torch import Tensor

from posthoc import distributed
from posthoc.errors import PosthocError
from posthoc.storage.atomic import atomic_path

ValueRange = tuple[float, float]
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP", ".gif": "GIF"}
MARK = "Drawn with posthoc"
"""In the metadata of every picture and video, so that a later command can tell them from the user's own."""


def is_marked(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(MARK.encode()) >= 0


def to_uint8(pixels: Tensor, value_range: ValueRange = (-1.0, 1.0)) -> Tensor:
    """uint8 stays as it is; floats are mapped from `value_range`, rounded and clipped."""
    pixels = torch.as_tensor(pixels).detach()
    if pixels.dtype == torch.uint8:
        return pixels
    if not pixels.is_floating_point():
        raise PosthocError(f"pixels are {pixels.dtype}, but they should be uint8 or floating point.")
    low, high = value_range
    if not low < high:
        raise PosthocError(f"value_range is {value_range}, but it should be (lowest, highest).")
    return ((pixels.float() - low) * (255 / (high - low))).nan_to_num_(0).round_().clamp_(0, 255).byte()


def check_layout(pixels: Tensor, layout: str) -> None:
    """`layout` names the dimensions, such as "NCHW"."""
    if pixels.ndim != len(layout) or pixels.shape[layout.index("C")] not in (1, 3, 4):
        raise PosthocError(
            f"expected a tensor of shape ({', '.join(layout)}) with 1, 3 or 4 channels, "
            f"but got {tuple(pixels.shape)}."
        )


def shown_like(pictures: Tensor, others: Tensor) -> Tensor:
    """Images or clips in the channels and size of `others`, to be shown beside them. Pixels stay blocks."""
    channels, (height, width) = others.shape[1], others.shape[-2:]
    if pictures.shape[1] != channels:
        colours = pictures[:, :3] if channels > 1 else pictures[:, :3].float().mean(1, keepdim=True).byte()
        opaque = torch.full_like(colours[:, :1], 255)
        pictures = torch.cat([colours.expand(-1, min(channels, 3), *colours.shape[2:]), opaque], 1)[
            :, :channels
        ]
    zoom = min(height / pictures.shape[-2], width / pictures.shape[-1])
    size = [max(1, round(edge * zoom)) for edge in pictures.shape[-2:]]
    zoomed = F.interpolate(pictures.float(), (*pictures.shape[2:-2], *size), mode="nearest-exact").byte()
    return F.pad(zoomed, (0, width - size[1], 0, height - size[0]))


def tile(items: Tensor, rows: int | None, padding: int) -> Tensor:
    """(N, ..., H, W) as one (..., H', W'), filled row by row. Spare cells and gaps are zero."""
    count, height, width = len(items), *items.shape[-2:]
    if count == 0:
        raise PosthocError("a grid needs at least one sample.")
    if (rows is not None and rows < 1) or padding < 0:
        raise PosthocError(f"a grid needs rows >= 1 and padding >= 0, but got {rows} and {padding}.")
    columns = math.ceil(count / rows) if rows else math.ceil(math.sqrt(count))
    rows = min(rows, count) if rows else math.ceil(count / columns)
    down, across = height + padding, width + padding
    grid = items.new_zeros(*items.shape[1:-2], rows * down - padding, columns * across - padding)
    for index, item in enumerate(items):
        top, left = index // columns * down, index % columns * across
        grid[..., top : top + height, left : left + width] = item
    return grid


def first_samples(samples: Tensor, max_samples: int | None, gather: bool) -> Tensor:
    """The first `max_samples`, on the CPU; with `gather`, of all ranks' samples in rank order."""
    if max_samples is not None and max_samples < 1:
        raise PosthocError(f"max_samples is {max_samples}, but it should be at least 1.")
    samples = samples[:max_samples]
    return (distributed.gather(samples)[:max_samples] if gather else samples).cpu()


def image_grid(
    images: Tensor, rows: int | None = None, *, padding: int = 0, value_range: ValueRange = (-1.0, 1.0)
) -> Tensor:
    """(N, C, H, W) as one uint8 (C, H', W'), near-square unless `rows` is given."""
    images = to_uint8(images, value_range)
    check_layout(images, "NCHW")
    return tile(images, rows, padding)


def to_pil(image: Tensor) -> Image.Image:
    """uint8 (C, H, W) as a grey, RGB or RGBA image."""
    check_layout(image, "CHW")
    return Image.fromarray(image.cpu().permute(1, 2, 0).squeeze(2).contiguous().numpy())


def format_of(path: str | os.PathLike[str], picture: Image.Image | None = None) -> str:
    """Pillow's name for the format that the suffix names, which must be able to hold `picture`."""
    kind = _FORMATS.get(Path(path).suffix.lower())
    if kind is None:
        raise PosthocError(f"cannot tell an image format from {path}. End it in {', '.join(_FORMATS)}.")
    if kind == "JPEG" and picture and picture.mode == "RGBA":
        raise PosthocError(f"{path}: JPEG cannot hold 4 channels. Write a .png.")
    return kind


def save_image(image: Tensor, path: str | os.PathLike[str], *, value_range: ValueRange = (-1.0, 1.0)) -> None:
    """Write (C, H, W) in the format that the suffix names."""
    picture = to_pil(to_uint8(image, value_range))
    kind = format_of(path, picture)
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = MARK
    with atomic_path(path, durable=False) as partial, partial.open("wb") as file:
        picture.save(file, kind, quality=95, exif=exif, comment=MARK)
        if kind == "BMP":  # It has no metadata, and its readers stop after the pixels.
            file.write(MARK.encode())


def save_image_grid(
    images: Tensor,
    path: str | os.PathLike[str],
    rows: int | None = None,
    *,
    max_samples: int | None = None,
    gather: bool = False,
    padding: int = 0,
    value_range: ValueRange = (-1.0, 1.0),
) -> None:
    """Write (N, C, H, W) as one picture. With `gather`, every rank calls this and rank 0 writes."""
    images = first_samples(to_uint8(images, value_range), max_samples, gather)
    grid = image_grid(images, rows, padding=padding)
    if gather:
        distributed.on_rank0(lambda: save_image(grid, path))
    else:
        save_image(grid, path)
