"""Image files as a viewer shows them: upright, in 8 bits, with transparency honoured."""

import enum
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from posthoc.data import cutouts
from posthoc.data.config import Transform
from posthoc.data.files.stores import Unusable
from posthoc.limits import MAX_PIXELS, MAX_PROFILE_BYTES

IMAGE_SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .avif .heic .heif .jxl".split()  # noqa: SIM905
)
# Pillow would also open formats such as EPS, whose reader starts another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
Region = tuple[float, float, float, float]
"""Left, top, width and height."""
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_PILLOWS_PROFILE_BYTES = 2**20

# Pillow refuses a colour profile or a comment above 1 MB, and printers' profiles are larger.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PROFILE_BYTES)


class Trait(enum.IntFlag):
    """What sets a file apart from upright 8-bit RGB."""

    GREY = enum.auto()
    ROTATED = enum.auto()
    DEEP = enum.auto()
    TRANSPARENT = enum.auto()
    CMYK = enum.auto()
    PALETTE = enum.auto()
    ANAMORPHIC = enum.auto()
    HDR = enum.auto()


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Unusable(f"has {height}x{width} pixels; the limit is {MAX_PIXELS:,} in all")


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    if not data:
        raise Unusable("is empty")
    try:
        with Image.open(io.BytesIO(data), formats=_formats()) as image:
            check_pixels(*image.size)
            yield image
    except Unusable:
        raise
    except UnidentifiedImageError:
        if data.startswith(b"version https://git-lfs"):
            raise Unusable("is a Git LFS pointer, not the image; run `git lfs pull`") from None
        is_heic = data[4:12] in _HEIC_BRANDS
        if is_heic or data.startswith(_JPEG_XL):
            kind, suffix = ("HEIC", "heic") if is_heic else ("JPEG XL", "jxl")
            raise Unusable(
                f"is a {kind} picture, which is not read. Convert it to JPEG or PNG, "
                f"as ImageMagick's `mogrify -format jpg *.{suffix}` does"
            ) from None
        raise Unusable(f"is damaged, or not an image in a known format ({', '.join(_formats())})") from None
    except Image.DecompressionBombError:
        raise Unusable(f"has too many pixels; the limit is {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders report damage with many types of exception.
        raise Unusable(f"is truncated or damaged ({error})") from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    # Asking a PNG for EXIF data that its header lacks would decode it; Pillow turns a TIFF itself.
    if image.format == "TIFF" or not image.info.keys() & {"exif", "xmp", "Raw profile type exif"}:
        return None
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture whose EXIF block is broken, and so do we.
        return None


def _swaps_sides(turn: Image.Transpose | None) -> bool:
    return turn is not None and turn in (_UPRIGHT[5], _UPRIGHT[6], _UPRIGHT[7], _UPRIGHT[8])


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def describe(data: bytes, thorough: bool, decodes_png: bool = True) -> tuple[int, int, Trait]:
    """Upright height, width and traits of a whole file. Unless `thorough`, a JPEG is not decoded."""
    with _opened(data) as image:
        turn = _turn(image)
        width, height = image.size[::-1] if _swaps_sides(turn) else image.size
        found = {
            Trait.GREY: image.mode in ("1", "L", "LA") or _is_deep(image),
            Trait.ROTATED: turn is not None,
            Trait.DEEP: _is_deep(image),
            Trait.TRANSPARENT: image.has_transparency_data,
            Trait.CMYK: image.mode == "CMYK",
            Trait.PALETTE: image.mode in ("P", "PA"),
        }
        is_png = image.format == "PNG"
        if is_png and not decodes_png and len(image.info.get("icc_profile") or b"") > _PILLOWS_PROFILE_BYTES:
            raise Unusable("has a colour profile of more than 1 MB")
        if is_png:
            image.verify()  # The decoder passes over checksums, and they do not vouch for the stream.
        looks_whole = (is_png and not decodes_png) or (image.format == "JPEG" and data.endswith(b"\xff\xd9"))
        if thorough or not looks_whole:
            decode(data, (1, 1))
    return height, width, Trait(sum(trait for trait, present in found.items() if present))


def decode(data: bytes, least: tuple[int, int]) -> tuple[Image.Image, Region]:
    """An upright L, RGB or RGBA image, and the region of it that the picture fills.

    A JPEG may come smaller, but not below `least` (height, width). Its last pixels are then part filled.
    """
    with _opened(data) as image:
        turn = _turn(image)
        # libjpeg can scale by 1/2, 1/4 or 1/8 inside the inverse DCT, which skips most of the work.
        drafted = image.draft(None, least if _swaps_sides(turn) else least[::-1])
        image.load()
        width, height = drafted[1][2:] if drafted else image.size
        plain = in_eight_bits(image)
        if turn is None:
            return plain, (0, 0, width, height)
        plain = plain.transpose(turn)
        width, height = (height, width) if _swaps_sides(turn) else (width, height)
        left = plain.width - width if turn in map(_UPRIGHT.get, (2, 3, 6, 7)) else 0
        top = plain.height - height if turn in map(_UPRIGHT.get, (3, 4, 7, 8)) else 0
        return plain, (left, top, width, height)


def in_eight_bits(image: Image.Image) -> Image.Image:
    """`image` in mode L, RGB or RGBA."""
    if _is_deep(image):
        values = np.asarray(image)
        top = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= top):
            raise Unusable(f"has values outside 0 to {top}, so its white level is unknown")
        grey = Image.fromarray(np.rint(values * np.float32(255 / top)).astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(values != image.info["transparency"]))
        image = grey
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def from_channels_first(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


@dataclass(frozen=True)
class Preparation:
    """Everything that turns a picture into the model's input and involves no chance."""

    channels: int
    height: int
    width: int
    fit: str = "crop"
    background: tuple[int, int, int] = (255, 255, 255)
    transforms: tuple[Transform, ...] = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def settings(self) -> tuple[object, ...]:
        """Plain values for fingerprints, which stored runs depend on."""
        steps = [step.model_dump(exclude_none=True) for step in self.transforms]
        return *self.shape, self.fit, self.background, steps

    def read(self, data: bytes) -> np.ndarray:
        # Twice the size leaves the last halving to the Lanczos filter, which antialiases better.
        return self.apply(*decode(data, (2 * self.height, 2 * self.width)))

    def apply(self, image: Image.Image, region: Region | None = None) -> np.ndarray:
        """uint8 (C, H, W) from an L, RGB or RGBA image."""
        image = self._fitted(image, region or (0, 0, *image.size))
        for step in self.transforms:
            image = cutouts.apply_transform(image, step)
        if image.mode == "RGBA" and self.channels != 4:
            image = cutouts.composite(image, self.background)
        if image.mode != _MODES[self.channels]:
            image = image.convert(_MODES[self.channels])
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def _fitted(self, image: Image.Image, region: Region) -> Image.Image:
        size = inner = (self.width, self.height)
        if image.size == size:
            return image
        left, top, across, down = region
        scales = (self.width / across, self.height / down)
        if self.fit == "pad":
            inner = (max(1, round(across * min(scales))), max(1, round(down * min(scales))))
        elif self.fit == "crop":
            # A picture that needs no scaling is cut at whole pixels, so that it stays sharp.
            spare = (max(0, across - self.width / max(scales)), max(0, down - self.height / max(scales)))
            shift = [side // 2 if max(scales) == 1 else side / 2 for side in spare]
            left, top, across, down = left + shift[0], top + shift[1], across - spare[0], down - spare[1]
        box = (left, top, min(image.width, left + across), min(image.height, top + down))
        image = image.resize(inner, Image.Resampling.LANCZOS, box, reducing_gap=3.0)
        return image if inner == size else cutouts.centred(image, size)
