"""The transforms that involve chance, which therefore run for each sample, after any caching."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from posthoc.data import cutouts
from posthoc.data.config import Composite, Contour, SetConfig, Transform
from posthoc.data.files.decoding import Preparation
from posthoc.data.sets.views import View
from posthoc.data.types import Batch, Dataset
from posthoc.errors import PosthocError
from posthoc.seeding import Noise
from posthoc.storage.hashing import digest

_DRAWS = 5
"""The most that a step needs: a size, a chance and three levels of colour."""


def _between(ends: float | tuple[float, float], draw: float) -> float:
    return ends[0] + draw * (ends[1] - ends[0]) if isinstance(ends, tuple) else ends


def _with_contour(image: Image.Image, step: Contour, draws: list[float]) -> Image.Image:
    size, chance, *levels = draws
    if chance >= step.probability:
        return image
    color = [int(256 * level) for level in levels] if step.color == "random" else step.color
    return cutouts.contour(image, color, _between(step.width, size))


def _after_step(image: Image.Image, step: Transform, draws: list[float] | None) -> Image.Image:
    """Without draws, a subject has its largest size and no random contour."""
    if step.scale_subject:
        return cutouts.zoom(image, _between(step.scale_subject.factor, draws[0] if draws else 1))
    if step.contour and step.is_random:
        return _with_contour(image, step.contour, draws) if draws else image
    return cutouts.apply_transform(image, step).convert("RGBA")


def transformed(
    groups: Tensor, steps: Sequence[Transform], noise: Noise | None, applies: Callable[[Transform], bool]
) -> Tensor:
    """uint8 (N, V, 4, H, W) cut-outs after those `steps` that `applies` picks.

    All V pictures of a sample get the same draws, and so do other pictures given the same noise.
    """
    chosen = [number for number, step in enumerate(steps) if applies(step)]
    if not chosen:
        return groups
    draws = None if noise is None else noise.uniform("transforms", len(steps), _DRAWS).tolist()
    pictures = groups.permute(0, 1, 3, 4, 2).numpy().copy()
    for sample, view in np.ndindex(pictures.shape[:2]):
        image = Image.fromarray(pictures[sample, view])
        for number in chosen:
            image = _after_step(image, steps[number], draws[sample][number] if draws else None)
        pictures[sample, view] = np.asarray(image)
    return torch.from_numpy(pictures).permute(0, 1, 4, 2, 3)


def backgrounds(step: Composite, plain: tuple[int, int, int], noise: Noise | None) -> Tensor:
    """Each sample's colour, (N, 3), or (1, 3) for all. A random one is `plain` when there is no noise."""
    if isinstance(step.color, tuple):
        return torch.tensor([step.color])
    if noise is None:
        return torch.tensor([plain])
    return noise.integers("background", 256, 3 if step.color == "random" else 1).expand(-1, 3)


def on_background(pictures: Tensor, colors: Tensor) -> Tensor:
    """uint8 (N, 4, ...) over (N, 3) colours, as float (N, 3, ...) from 0 to 255."""
    subject, alpha = pictures.float().split([3, 1], dim=1)
    return torch.lerp(colors.float().view(-1, 3, *[1] * (subject.ndim - 2)), subject, alpha / 255)


class Transformed(View):
    """RGBA images or clips after `steps`. A clip's frames share their draws."""

    def __init__(self, base: Dataset, steps: Sequence[Transform]) -> None:
        super().__init__(base)
        self.steps, self.varies = steps, True

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        batch = self.base.load(indices, noise)
        images = batch["image"]
        groups = images.transpose(1, 2) if self.spec.frames else images[:, None]
        groups = transformed(groups, self.steps, noise, lambda _: True)
        return {**batch, "image": groups.transpose(1, 2).reshape(images.shape).contiguous()}

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), [step.model_dump(exclude_none=True) for step in self.steps])


class OnBackground(View):
    """Puts RGBA items on the colour that `step` gives each sample."""

    def __init__(self, base: Dataset, channels: int, step: Composite, plain: tuple[int, int, int]) -> None:
        super().__init__(base)
        self.spec, self.varies = base.spec.replace(channels=channels), True
        self.step, self.plain = step, plain

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        batch = self.base.load(indices, noise)
        images = on_background(batch["image"], backgrounds(self.step, self.plain, noise))
        if self.spec.channels == 1:
            # ITU-R 601 luma, which Pillow uses too.
            luma = torch.tensor([0.299, 0.587, 0.114]).view(1, 3, *[1] * (images.ndim - 2))
            images = (images * luma).sum(1, keepdim=True)
        elif self.spec.channels == 4:
            images = torch.cat([images, torch.full_like(images[:, :1], 255)], dim=1)
        return {**batch, "image": images.round().byte()}

    def fingerprint(self) -> str:
        return digest(
            self.base.fingerprint(), f"{self.step.color} background", self.spec.channels, self.plain
        )


def with_transforms(
    pixels: Callable[[Preparation], Dataset], shape: tuple[int, int, int], options: SetConfig
) -> Dataset:
    """`pixels(preparation)` for these options. Its preparation has the steps before the first random one."""
    steps = options.transforms
    if options.references or any(step.contour and step.contour.reference_only for step in steps):
        key = "data.references" if options.references else "a contour's reference_only"
        raise PosthocError(f"{key} is for objects with six views, and this data holds single pictures.")
    first = next((number for number, step in enumerate(steps) if step.is_random), None)
    if first is None:
        return pixels(Preparation(*shape, options.fit, options.background, steps))
    dataset = pixels(Preparation(4, *shape[1:], options.fit, options.background, steps[:first]))
    composite = steps[-1].composite
    if drawn := steps[first : -1 if composite else None]:
        dataset = Transformed(dataset, drawn)
    if shape[0] == 4 and not composite:
        return dataset
    return OnBackground(
        dataset, shape[0], composite or Composite(color=options.background), options.background
    )
