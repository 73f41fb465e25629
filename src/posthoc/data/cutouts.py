"""Cut-out objects: RGBA renders on a transparent canvas.

Each function takes a Pillow image or a uint8 (H, W, 4) array, returns a new one of the same kind,
and leaves its input alone.
"""

import math
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from posthoc.data.config import Transform, parse_color
from posthoc.errors import PosthocError

__all__ = ["composite", "contour", "gaussian_blob", "outline", "scale_subject"]

Picture = TypeVar("Picture", Image.Image, np.ndarray)
_SUBPIXELS = 4
"""A contour is drawn this many times finer, so that its width may be a fraction of a pixel."""


def _rgba(picture: Image.Image | np.ndarray) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture.convert("RGBA")
    if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 4:
        raise PosthocError(f"a cut-out is a uint8 (H, W, 4) array, not {picture.dtype} {picture.shape}.")
    return Image.fromarray(picture)


def _like(original: Picture, result: Image.Image) -> Picture:
    if isinstance(original, Image.Image):
        return result
    return np.array(result)


def _color(value: Any) -> tuple[int, int, int]:
    try:
        return parse_color(value)
    except ValueError as error:
        raise PosthocError(str(error)) from None


def scale_subject(picture: Picture, factor: float) -> Picture:
    """Scale about the centre of a canvas whose size stays; what is uncovered is transparent."""
    if not 0 < factor < math.inf:
        raise PosthocError(f"the scale factor is {factor}, but it should be above 0.")
    image = _rgba(picture)
    width, height = image.size
    if factor > 1:
        across, down = width * (1 - 1 / factor) / 2, height * (1 - 1 / factor) / 2
        box = (across, down, width - across, height - down)
        return _like(picture, image.resize(image.size, Image.Resampling.LANCZOS, box))
    size = (max(1, round(width * factor)), max(1, round(height * factor)))
    return _like(picture, centred(image.resize(size, Image.Resampling.LANCZOS), image.size))


def zoom(image: Image.Image, factor: float) -> Image.Image:
    """`scale_subject` without rounding to whole pixels, which would move an object's views apart."""
    if factor >= 1:
        return scale_subject(image, factor) if factor > 1 else image
    factor = max(factor, 1 / max(image.size))
    # The subject's new box in whole pixels, with equal margins, and how far that reaches past the canvas.
    width, height = (side - 2 * math.floor(side * (1 - factor) / 2) for side in image.size)
    across, down = (width / factor - image.width) / 2, (height / factor - image.height) / 2
    margin = math.ceil(max(across, down)) + 1
    canvas = centred(image, (image.width + 2 * margin, image.height + 2 * margin))
    box = (margin - across, margin - down, margin + image.width + across, margin + image.height + down)
    return centred(canvas.resize((width, height), Image.Resampling.LANCZOS, box), image.size)


def centred(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """`image` in the middle of a transparent canvas."""
    canvas = Image.new("RGBA", size)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas


def outline(picture: Picture, color: Any = "black", width: int = 1) -> Picture:
    """Draw a line `width` pixels wide around the silhouette, behind the subject."""
    if width < 0:
        raise PosthocError(f"the outline's width is {width}, but it should be 0 or more.")
    image = _rgba(picture)
    line = Image.new("RGBA", image.size, _color(color))
    line.putalpha(Image.fromarray(_dilated(np.asarray(image.getchannel("A")), width)) if width else 0)
    return _like(picture, Image.alpha_composite(line, image) if width else image)


def contour(picture: Picture, color: Any = "black", width: float = 1) -> Picture:
    """Paint a line centred on every edge of the silhouette, those of holes too, over the subject."""
    if not 0 <= width < math.inf:
        raise PosthocError(f"the contour's width is {width}, but it should be 0 or more.")
    image = _rgba(picture)
    fine = image.getchannel("A").resize(
        (image.width * _SUBPIXELS, image.height * _SUBPIXELS), Image.Resampling.BILINEAR
    )
    inside, steps = np.asarray(fine) > 127, round(width * _SUBPIXELS)
    band = _dilated(inside, (steps + 1) // 2) & _dilated(~inside, steps // 2)
    line = Image.new("RGBA", image.size, _color(color))
    line.putalpha(Image.fromarray(band).convert("L").reduce(_SUBPIXELS))
    return _like(picture, Image.alpha_composite(image, line))


def _dilated(alpha: np.ndarray, radius: int) -> np.ndarray:
    """The maximum over a disc, as rows of growing reach, so that the cost is linear in the radius."""
    height, width = alpha.shape
    padded = np.pad(alpha, radius)
    row_maximum = padded[:, radius : radius + width].copy()
    result, reach = np.zeros_like(alpha), 0
    for rise in range(radius, -1, -1):
        while reach < math.isqrt(radius**2 - rise**2):
            reach += 1
            for left in (radius - reach, radius + reach):
                np.maximum(row_maximum, padded[:, left : left + width], out=row_maximum)
        for top in (radius - rise, radius + rise):
            np.maximum(result, row_maximum[top : top + height], out=result)
    return result


def composite(picture: Picture, background: Any = "white", *, seed: int | None = None) -> Picture:
    """RGB: the subject over a colour, a picture of its size, or a `"random"` colour drawn from `seed`."""
    image = _rgba(picture)
    if isinstance(background, np.ndarray):
        background = Image.fromarray(background)
    if isinstance(background, Image.Image):
        if background.size != image.size:
            raise PosthocError(f"the background is {background.size}, but the subject is {image.size}.")
        canvas = background.convert("RGB")
    else:
        if background == "random":
            background = np.random.default_rng(seed).integers(256, size=3).tolist()
        canvas = Image.new("RGB", image.size, _color(background))
    canvas.paste(image, mask=image)
    return _like(picture, canvas)


def gaussian_blob(height: int, width: int, sigma: float = 0.2) -> np.ndarray:
    """uint8 (H, W), dark in the middle: 255 (1 - exp(-r^2 / (2 sigma^2 H W))), r from the centre."""
    if not sigma > 0 or min(height, width) < 1:
        raise PosthocError(f"a blob needs a size and a sigma above 0, not {height}x{width} and {sigma}.")
    down, across = (np.arange(side) - (side - 1) / 2 for side in (height, width))
    squared = down[:, None] ** 2 + across**2
    return np.rint(-255 * np.expm1(-squared / (2 * sigma**2 * height * width))).astype(np.uint8)


def apply_transform(image: Image.Image, step: Transform) -> Image.Image:
    """A step that involves no chance."""
    if step.scale_subject:
        assert not isinstance(step.scale_subject.factor, tuple)
        return scale_subject(image, step.scale_subject.factor)
    if step.contour:
        assert not isinstance(step.contour.width, tuple)
        return contour(image, step.contour.color, step.contour.width)
    if step.outline:
        return outline(image, step.outline.color, step.outline.width)
    if step.composite:
        return composite(image, step.composite.color)
    assert step.blob
    blob = Image.fromarray(gaussian_blob(image.height, image.width, step.blob.sigma))
    return composite(image, blob) if step.blob.keep_subject else blob
