"""What sampling may be given: a source or an image, the mask of what to redraw, a strength and a noise."""

import os
from collections.abc import Callable, Collection, Sequence
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.data.files.decoding import IMAGE_SUFFIXES, Preparation, describe, from_channels_first
from posthoc.data.files.stores import Unusable, check_size
from posthoc.data.readers.layouts import VIDEO_SUFFIXES
from posthoc.data.readers.listing import natural
from posthoc.data.types import Batch
from posthoc.errors import PosthocError, warn
from posthoc.limits import MAX_IMAGE_BYTES
from posthoc.methods.editing import Edit, hide
from posthoc.tasks.base import Task
from posthoc.tasks.capabilities import HasTeacher, ReadsSources, SizedBySettings

Picture = str | os.PathLike[str] | Tensor
"""A file, or uint8 (C, H, W). A mask may also be bool (H, W)."""
Pictures = Picture | Sequence[Picture]
"""One for all seeds, a list or a stack with one for each, or a folder whose files the seeds take in turn."""
DEFAULT_STRENGTH = 0.5
"""Without a mask. With one it is 1."""
_MOST_HELD = 2**32
_WHITE = 240


def picture_task(task: Task) -> Any:
    """The task that may read sources and write samples in its own way."""
    return task.picture_task if isinstance(task, HasTeacher) else task


def picture_shape(task: Task, settings: Any) -> tuple[int, int, int] | None:
    return task.picture_shape(settings) if isinstance(task, SizedBySettings) else task.image_shape


def check_held(count: int, size: int) -> None:
    """Refuse `count` inputs of `size` bytes each, if that is more than should be in memory at once."""
    if count * size > _MOST_HELD:
        raise PosthocError(
            f"{count:,} pictures with an input each would hold over {_MOST_HELD // 2**30} GiB. "
            f"Draw at most {_MOST_HELD // size:,} at a time."
        )


def fitted(picture: Picture, preparation: Preparation) -> tuple[Tensor, tuple[int, ...]]:
    """The picture cropped and resized as training data is, and its own height and width."""
    if isinstance(picture, Tensor):
        pixels = picture[None].byte() * 255 if picture.dtype == torch.bool else picture
        if pixels.dtype != torch.uint8 or pixels.ndim != 3 or len(pixels) not in (1, 3, 4):
            raise PosthocError(f"a picture is uint8 (C, H, W), not {picture.dtype} {tuple(picture.shape)}.")
        return torch.tensor(preparation.apply(from_channels_first(pixels.cpu().numpy()))), tuple(
            pixels.shape[1:]
        )
    if not isinstance(picture, str | os.PathLike):
        raise PosthocError(f"a picture is a file or a uint8 tensor, not {type(picture).__name__}.")
    if Path(picture).suffix.lower() in VIDEO_SUFFIXES:
        raise PosthocError(f"{picture} is a video, and this model takes an image.")
    try:
        check_size(Path(picture).stat().st_size, MAX_IMAGE_BYTES)
        data = Path(picture).read_bytes()
        return torch.tensor(preparation.read(data)), describe(data, False)[:2]
    except Unusable as error:
        raise PosthocError(f"{picture} {error}.") from None
    except OSError as error:
        raise PosthocError(f"cannot read {picture}: {error.strerror}.") from None


def _is_folder(given: Pictures | None) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).is_dir()


def _files(folder: Any, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    try:
        paths = sorted(Path(folder).iterdir(), key=lambda path: natural(path.name))
    except OSError as error:
        raise PosthocError(f"cannot read {folder}: {error.strerror}.") from None
    paths = [path for path in paths if not path.name.startswith(".")]
    files = [path for path in paths if path.suffix.lower() in suffixes]
    if not files:
        raise PosthocError(
            f"there are no {'images' if suffixes is IMAGE_SUFFIXES else 'videos'} directly in {folder}."
        )
    return files


def count_of(folder: Path, task: Task) -> int:
    """How many pictures or clips a folder holds for this task."""
    return len(_files(folder, VIDEO_SUFFIXES if task.spec.frames else IMAGE_SUFFIXES))


def of_each_seed(given: Any, seeds: Sequence[int], kind: str) -> list[Picture]:
    if _is_folder(given):
        files = _files(given, VIDEO_SUFFIXES if kind == "clip" else IMAGE_SUFFIXES)
        return [files[seed % len(files)] for seed in seeds]
    single = not isinstance(given, list | tuple)
    if isinstance(given, Tensor):
        picture_axes = 2 if given.dtype == torch.bool else 3
        single = given.ndim <= (4 if kind == "clip" else picture_axes)
    if single:
        return [given] * len(seeds)
    if len(given) != len(seeds):
        raise PosthocError(f"there are {len(given)} {kind}s for {len(seeds)} seeds. Give one, or one a seed.")
    return list(given)


def _masks_by_name(folder: Any, images: list[Any]) -> list[Picture]:
    masks = {path.stem: path for path in _files(folder)}
    if lacking := next((image for image in images if image.stem not in masks), None):
        raise PosthocError(f"{folder} has no mask for {lacking}. Give each mask the name of its image.")
    return [masks[image.stem] for image in images]


def stacked(pictures: list[Picture], preparation: Preparation) -> tuple[Tensor, list[tuple[int, ...]]]:
    """The pictures, each read only once, and their own sizes."""
    distinct = {id(picture): picture for picture in pictures}
    if len(distinct) == 1:
        pixels, size = fitted(pictures[0], preparation)
        return pixels.expand(len(pictures), -1, -1, -1), [size] * len(pictures)
    check_held(len(pictures), prod(preparation.shape))
    read = {key: fitted(picture, preparation) for key, picture in distinct.items()}
    return torch.stack([read[id(one)][0] for one in pictures]), [read[id(one)][1] for one in pictures]


def _called(mask: Picture) -> str:
    return "the mask" if isinstance(mask, Tensor) else f"the mask {mask}"


def _marked(mask: Picture, image_size: tuple[int, ...], shape: tuple[int, int, int]) -> Tensor:
    """bool (H, W) at the model's size: the part that a mask asks to redraw."""
    size = fitted(mask, Preparation(1, 1, 1))[1]
    if size != image_size:
        raise PosthocError("{} is {}x{}, and its image is {}x{}.".format(_called(mask), *size, *image_size))
    colours, alpha = fitted(mask, Preparation(4, size[0], size[1]))[0].tensor_split([3])
    is_clear, is_white = alpha[0] < 128, colours.float().mean(0) >= 128
    painted = colours[:, ~is_clear]
    if not is_clear.any():
        marked = is_white
    elif painted.numel() and (painted >= _WHITE).all():
        marked = ~is_clear  # White strokes on an empty layer.
    else:
        marked = is_clear  # A picture with a hole erased in it.
    if not marked.any():
        raise PosthocError(f"{_called(mask)} marks nothing. Paint the part to fill in white, or erase it.")
    # A pixel is redrawn if any of it is marked, so a thin stroke outlives the shrinking.
    height, width = shape[1:]
    scale = min(size[0] / height, size[1] / width)
    kept_height, kept_width = round(height * scale), round(width * scale)
    top, left = (size[0] - kept_height) // 2, (size[1] - kept_width) // 2
    middle = marked[None, top : top + kept_height, left : left + kept_width]
    if not middle.any():
        raise PosthocError(f"{_called(mask)} marks only a part that is cropped off at this model's size.")
    return F.adaptive_max_pool2d(middle.float(), (height, width))[0] > 0


def _pictures(
    shape: tuple[int, int, int], seeds: Sequence[int], image: Pictures, mask: Pictures | None
) -> Batch:
    images = of_each_seed(image, seeds, "image")
    pixels, sizes = stacked(images, Preparation(*shape))
    if mask is None:
        return {"image": pixels}
    by_name = _is_folder(image) and _is_folder(mask)
    masks = _masks_by_name(mask, images) if by_name else of_each_seed(mask, seeds, "mask")
    distinct = {(id(one), size): one for one, size in zip(masks, sizes, strict=True)}
    marked = {key: _marked(one, key[1], shape) for key, one in distinct.items()}
    if len(marked) == 1:
        # One mask for all seeds stays one in memory.
        return {"image": pixels, "mask": next(iter(marked.values())).expand(len(seeds), -1, -1)}
    chosen = [marked[id(one), size] for one, size in zip(masks, sizes, strict=True)]
    return {"image": pixels, "mask": torch.stack(chosen)}


def _sources(task: Task, seeds: Sequence[int], image: Pictures | None) -> Tensor:
    assert task.source_shape
    kind = "clip" if task.spec.frames else "image"
    if image is None:
        raise PosthocError(
            f"this model draws from a given {kind}. Give one as --image, or put a model before it: "
            "posthoc sample FIRST --then THIS."
        )
    pictures = of_each_seed(image, seeds, kind)
    reader = picture_task(task)
    if isinstance(reader, ReadsSources):
        return reader.read_sources(pictures)
    sources, sizes = stacked(pictures, Preparation(*task.source_shape))
    _check_not_shrunk(task, pictures, sizes)
    return sources


def _check_not_shrunk(task: Task, pictures: Sequence[Picture], sizes: Sequence[tuple[int, ...]]) -> None:
    """An enlarger works at one size. A larger picture loses detail on the way in."""
    assert task.source_shape
    taken = task.source_shape[1:]
    larger = {
        size: one
        for one, size in zip(pictures, sizes, strict=True)
        if size[0] > taken[0] and size[1] > taken[1]
    }
    if not larger:
        return
    size = max(larger)
    name = "a given picture" if isinstance(larger[size], Tensor) else larger[size]
    warn(
        f"{name} is {size[0]}x{size[1]}, and this model takes {taken[0]}x{taken[1]}. It is cropped and "
        "shrunk to that first, so the result holds less of its detail."
    )


def _noise(shape: tuple[int, ...], count: int, noise: Tensor) -> Tensor:
    noise = torch.as_tensor(noise)
    if not noise.is_floating_point() or noise.shape not in (shape, (count, *shape)):
        raise PosthocError(
            f"noise is {noise.dtype} {tuple(noise.shape)}, but it should be floating point {shape}, "
            f"or {(count, *shape)} with one for each seed."
        )
    if not noise.isfinite().all():
        raise PosthocError("the noise holds NaN or infinity.")
    return noise.float().cpu().expand(count, *shape)


def start_condition(
    task: Task,
    settings: Any,
    seeds: Sequence[int],
    image: Pictures | None = None,
    mask: Pictures | None = None,
    strength: float | None = None,
    noise: Tensor | None = None,
) -> Batch:
    """Those four for each seed, checked. The mask is white where samples are to differ from the image."""
    if task.noise_shape is None and (strength is not None or noise is not None):
        raise PosthocError("only a denoising model takes a strength or a starting noise.")
    condition = {}
    if task.noise_shape and noise is not None:
        condition["start"] = _noise(task.noise_shape, len(seeds), noise)
    if task.source_shape:
        if mask is not None or strength is not None:
            raise PosthocError("this model draws anew from its image, so it takes no mask and no strength.")
        return condition | {"source": _sources(task, seeds, image)}
    if image is None and mask is None and strength is None:
        return condition
    shape = picture_shape(task, settings)
    if shape is None:
        raise PosthocError("this kind of model cannot start from an image.")
    if image is None:
        raise PosthocError(f"a {'strength' if mask is None else 'mask'} needs the image that it belongs to.")
    if strength is None:
        strength = DEFAULT_STRENGTH if mask is None else 1.0
    if not 0 < strength <= 1:
        raise PosthocError(f"the strength is {strength}, but it should be above 0 and at most 1.")
    if task.noise_shape:
        condition["strength"] = torch.tensor(strength, dtype=torch.float64).expand(len(seeds))
    return condition | _pictures(shape, seeds, image, mask)


def edit_of(condition: Batch, encode: Callable[[Tensor], Tensor], device: torch.device) -> Edit | None:
    """What a denoiser's sampler needs of the condition. `encode` takes uint8 images to its space."""
    if "image" not in condition:
        return None
    image, strength = condition["image"].to(device), float(condition["strength"][0])
    if "mask" not in condition:
        return Edit(encode(image), strength) if strength < 1 else None
    mask = condition["mask"].to(device)
    clean = encode(hide(image, mask) if strength == 1 else image)
    # A latent is redrawn if any of its pixels is.
    cell = image.shape[-1] // clean.shape[-1]
    return Edit(clean, strength, F.max_pool2d(mask[:, None].float(), cell) > 0)


def pasted(drawn: Tensor, condition: Batch) -> Tensor:
    """With the image's own pixels outside the mask, if there is one."""
    if "mask" not in condition:
        return drawn
    image, mask = (condition[key].to(drawn.device) for key in ("image", "mask"))
    return torch.where(mask[:, None], drawn, image)
