"""Data sets that are one array: the built-in ones, IDX files and NumPy files."""

import gzip
import hashlib
import io
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import IO, Any

import numpy as np

from posthoc.data.readers.listing import Listing
from posthoc.data.readers.muse import is_token_array, list_token_array
from posthoc.data.readers.splits import OTHER_SPLIT, UNSEEN, unseen
from posthoc.errors import PosthocError, suggestion
from posthoc.limits import MAX_ARRAY_BYTES
from posthoc.storage.atomic import atomic_path
from posthoc.storage.cache import cache_folder

IDX_IMAGES = re.compile(r"images[-._]idx3[-._]ubyte(\.gz)?$", re.IGNORECASE)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGE_KEYS = ("images", "image", "x", "x_train", "train_images", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "y_train", "train_labels", "target", "targets", "arr_1")


@dataclass(frozen=True)
class Published:
    """Where a data set's files are found."""

    installed: Path
    url: str
    checksums: Mapping[str, str]
    """SHA-256 of the values in each file, which holds however a mirror has compressed them."""


# Fashion-MNIST: Xiao, Rasul and Vollgraf 2017, Zalando SE, MIT licence.
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
FASHION = Published(
    Path("/usr/share/datasets/fashion-mnist"),
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    {
        "train-labels-idx1-ubyte.gz": "657fbd221bfc9f4198cc14b5619cc33ec57c58dd0e47af4d99d6650759e869a7",
        "train-images-idx3-ubyte.gz": "2e487a6c89124f78f2d7521542223cafe96f7123c3ca13d447772ac6ecbb3012",
        "t10k-labels-idx1-ubyte.gz": "3d0e6c6ea990b53b6f8f500a41cac93881d981b315f84578b7d915342ade01e9",
        "t10k-images-idx3-ubyte.gz": "c867c93ff95360594e8ec3287995350b824dd110b11595c0e13d5423f621867a",
    },
)


def level_range(values: np.ndarray, name: object) -> tuple[int, int]:
    """Black and white: of 8- or 16-bit levels, or of floats in [0, 1], [-1, 1] or [0, 255]."""
    if values.dtype.kind not in "biuf":
        raise PosthocError(f"{name} holds {values.dtype} values, not pixels.")
    low, high = float(values.min()), float(values.max())
    ranges = [(0, 1), (-1, 1), (0, 255)] if values.dtype.kind in "bf" else [(0, 255)]
    if values.dtype.kind == "u" and values.dtype.itemsize == 2 and high > 255:
        ranges = [(0, 65535)]
    for black, white in ranges:
        if black - 1e-3 <= low and high <= white + 1e-3:
            return black, white
    raise PosthocError(
        f"{name} has values from {low:g} to {high:g}. Pixels run from 0 to 255, 0 to 1 or -1 to 1."
    )


def to_levels(values: np.ndarray, black: float, white: float) -> np.ndarray:
    result = np.empty(values.shape, np.uint8)
    for start in range(0, len(values), 1024):
        part = values[start : start + 1024].astype(np.float32)
        result[start : start + 1024] = np.rint((part - black) * (255 / (white - black))).clip(0, 255)
    return result


def _channels_first(images: np.ndarray, name: object) -> np.ndarray:
    if images.size and images.ndim == 3:
        return images[:, None]
    if images.size and images.ndim == 4 and images.shape[3] in (1, 3, 4) and images.shape[1] not in (1, 3):
        return images.transpose(0, 3, 1, 2)
    if images.size and images.ndim == 4 and images.shape[1] in (1, 3, 4):
        return images
    raise PosthocError(
        f"{name} has shape {images.shape}. Images are (N, H, W), (N, H, W, C) or (N, C, H, W), "
        "with N above 0 and 1, 3 or 4 channels."
    )


def list_array(
    origin: object, images: np.ndarray, labels: np.ndarray | None = None, classes: Sequence[str] = ()
) -> Listing:
    pixels = _channels_first(images, origin)
    if pixels.dtype != np.uint8:
        pixels = to_levels(pixels, *level_range(pixels, origin))
    listing = Listing(str(origin), list(map(str, range(len(pixels)))), array=pixels, prepared=True)
    if labels is not None:
        if labels.shape[:1] != (len(pixels),):
            raise PosthocError(f"{origin} has {len(pixels)} images, but labels of shape {labels.shape}.")
        listing.set_labels((labels.ravel() if labels.size == len(pixels) else labels).tolist(), classes)
    return listing


def list_digits() -> Listing:
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak), from 17 levels to 256."""
    # Importing scikit-learn would take longer than all the rest of opening the digits.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), delimiter=",")
    return list_array("digits", to_levels(rows[:, :-1].reshape(-1, 8, 8), 0, 16), rows[:, -1].astype(int))


def _checksum(values: np.ndarray) -> str:
    return hashlib.sha256(values.data).hexdigest()


def fashion_folder(split: str | None, source: Published = FASHION) -> Path:
    """Debian's package if it is installed, or else a checked download."""
    names = [
        name for name in source.checksums if name.startswith("t10k" if split in ("test", UNSEEN) else "train")
    ]
    if all((source.installed / name).is_file() for name in names):
        return source.installed
    folder = cache_folder("fashion-mnist")
    for name in (name for name in names if not (folder / name).is_file()):
        from posthoc.storage.remote import download

        try:
            with atomic_path(folder / name) as partial:
                download(f"{source.url}/{name}", partial)
                if _checksum(read_idx(partial)) != source.checksums[name]:
                    raise PosthocError(f"{source.url}/{name} does not match its checksum.")
        except PosthocError as error:
            raise PosthocError(
                f"{error} For Fashion-MNIST without a download, install Debian's dataset-fashion-mnist, "
                "or set data.path to a folder with its IDX files."
            ) from error
    return folder


def parse_idx(file: IO[bytes] | gzip.GzipFile, name: object) -> np.ndarray:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not 1 <= magic[3] <= 4:
        raise PosthocError(f"{name} is not an IDX file.")
    sides = file.read(4 * magic[3])
    if len(sides) < 4 * magic[3]:
        raise PosthocError(f"{name} is truncated inside its header.")
    shape, dtype = struct.unpack(f">{magic[3]}I", sides), np.dtype(_IDX_TYPES[magic[2]])
    size = math.prod(shape) * dtype.itemsize
    if not 0 < size <= MAX_ARRAY_BYTES:
        raise PosthocError(f"{name} declares {size:,} bytes; from 1 to the limit of {MAX_ARRAY_BYTES:,} fit.")
    # Grown piece by piece, so that a false header allocates nothing.
    content = bytearray()
    while len(content) <= size and (piece := file.read(2**24)):
        content += piece
    if len(content) != size:
        fault = "is truncated" if len(content) < size else "is too long"
        raise PosthocError(f"{name} {fault}: its header declares {size:,} bytes for the shape {shape}.")
    return np.frombuffer(content, dtype).reshape(shape)


def read_idx(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            return parse_idx(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file, path)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise PosthocError(f"{path} is truncated or damaged ({error}).") from None


def _idx_labels(path: Path) -> list[Path]:
    own = path.name.removesuffix(".gz")
    stem = own.replace("images", "labels").replace("idx3", "idx1")
    return [
        file
        for file in (path.with_name(stem), path.with_name(stem + ".gz"))
        if stem != own and file.is_file()
    ]


def list_idx(files: Sequence[Path], split: str | None) -> Listing:
    """One split among the image files of a folder, with the labels that lie beside it."""
    by_split = {IDX_IMAGES.sub("", file.name).strip("-_.").replace("t10k", "test"): file for file in files}
    chosen = [name for name in by_split if name.endswith(split or "train")]
    if split == UNSEEN:
        chosen = unseen(list(by_split), files[0].parent)
    if not split and len(by_split) == 1:
        chosen = list(by_split)
    if len(chosen) != 1:
        raise PosthocError(
            f"{files[0].parent} has no single split '{split or 'train'}'; set data.split."
            + suggestion(split or "", by_split)
        )
    path = by_split[chosen[0]]
    beside = _idx_labels(path)
    labels = read_idx(beside[0]) if beside else None
    # MNIST's files have the same names, so the labels themselves tell the two apart.
    is_fashion = labels is not None and _checksum(labels) in FASHION.checksums.values()
    listing = list_array(path, read_idx(path), labels, FASHION_CLASSES if is_fashion else ())
    listing.findings.was_read(map(str, [path, *beside[:1]]))
    for other in (file for name, file in by_split.items() if name != chosen[0]):
        listing.findings.leave_out([other, *_idx_labels(other)], OTHER_SPLIT)
    return listing


def load_npy(source: Path | bytes) -> np.ndarray:
    """A mapped file, or an array from a file's bytes. Never unpickles. Raises ValueError."""
    try:
        if isinstance(source, Path):
            return np.lib.format.open_memmap(source, mode="r")
        return np.lib.format.read_array(io.BytesIO(source), allow_pickle=False)
    except Exception as error:  # A damaged header fails in NumPy's parser in many ways.
        raise ValueError(f"is not a whole NumPy file of numbers ({error})") from None


def list_numpy(path: Path, split: str | None) -> Listing:
    """An .npz of images and labels, or an .npy with `labels.npy` or `NAME_labels.npy` beside it."""
    if path.suffix.lower() == ".npz":
        return _list_npz(path, split)
    names = (f"{path.stem}_labels.npy", path.name.replace("images", "labels"), "labels.npy")
    beside = [file for name in names if name != path.name and (file := path.with_name(name)).is_file()]
    arrays = []
    for file in (path, *beside[:1]):
        try:
            arrays.append(load_npy(file))
        except ValueError as error:
            raise PosthocError(f"{file} {error}.") from None
    if is_token_array(arrays[0]) and not beside:
        return list_token_array(path, arrays[0])
    listing = list_array(path, arrays[0], arrays[1] if beside else None)
    listing.findings.was_read(map(str, beside[:1]))
    return listing


def _keys_of(path: Path, split: str | None, held: Collection[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The names that the images and the labels may have. Keras writes `x_train` beside `x_test`."""
    for name in ("val", "valid", "validation", "test") if split == UNSEEN else filter(None, [split]):
        images = [key.replace("train", name) for key in _IMAGE_KEYS if "train" in key]
        if not set(images).isdisjoint(held) and name != "train":
            return images, [key.replace("train", name) for key in _LABEL_KEYS if "train" in key]
    if split not in (None, "train", UNSEEN) and split not in path.stem.lower():
        raise PosthocError(f"{path} has no split '{split}'.")
    return list(held) if len(held) == 1 else _IMAGE_KEYS, _LABEL_KEYS


def _list_npz(path: Path, split: str | None) -> Listing:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy").lower(): member for member in archive.infolist()}
            unread = dict(members)

            def first(keys: Sequence[str]) -> Any:
                member = next((unread.pop(key) for key in keys if key in unread), None)
                if member is None:
                    return None
                if member.file_size > MAX_ARRAY_BYTES:
                    raise ValueError(f"is past the limit of {MAX_ARRAY_BYTES:,} bytes; save it as .npy")
                return load_npy(archive.read(member))

            image_keys, label_keys = _keys_of(path, split, members)
            images, labels = first(image_keys), first(label_keys)
    except PosthocError:
        raise
    except ValueError as error:
        raise PosthocError(f"{path} {error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise PosthocError(f"{path} is truncated or damaged ({error}).") from None
    if images is None:
        raise PosthocError(f"{path} holds {', '.join(members) or 'nothing'}. Name the images 'images'.")
    listing = list_array(path, images, labels)
    reason = "an array that is neither the images nor their labels"
    listing.findings.leave_out((f"{path}/{member.filename}" for member in unread.values()), reason)
    return listing
