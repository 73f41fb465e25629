"""What a model gets from a data set: the shape of its items, and a picture of some."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from posthoc.data.sets.inventory import Inventory
from posthoc.data.sets.pairs import with_shrunk_sources
from posthoc.data.sets.serving import serve
from posthoc.data.types import Dataset, DataSpec
from posthoc.media.images import image_grid, shown_like, to_pil
from posthoc.seeding import Noise

_ON_SHEET = 64
_SHEET_CLIPS, _SHEET_FRAMES = 8, 8


def draw_sheet(inventory: Inventory, shape: DataSpec, path: Path) -> DataSpec:
    """Write a PNG, unless the items are no pictures. Returns their spec."""
    dataset = with_shrunk_sources(serve(inventory, shape, inventory.classes, memory=0), inventory.options)
    spec = dataset.spec
    if spec.kind == "pixels":
        samples = _samples(dataset)
        rows = len(samples) // min(spec.frames, _SHEET_FRAMES) if spec.frames else None
        to_pil(image_grid(samples, rows, padding=1)).save(path)
    return spec


def _spread(count: int, among: int) -> list[int]:
    return np.linspace(0, among - 1, min(count, among)).round().astype(int).tolist()


def _samples(dataset: Dataset) -> Tensor:
    """uint8 (N, C, H, W). A clip gives a row of its frames, and a picture follows its source."""
    spec = dataset.spec
    count = _SHEET_CLIPS if spec.frames else _ON_SHEET
    chosen = _spread(count // 2 if spec.source else count, len(dataset))
    batch = dataset.load(chosen, Noise.of(chosen, "sheet"))
    images = batch["image"]
    if spec.source:
        images = torch.stack([shown_like(batch["source"], images), images], dim=1).flatten(0, 1)
    if spec.frames:
        return images[:, :, _spread(_SHEET_FRAMES, spec.frames)].transpose(1, 2).flatten(0, 1)
    return images
