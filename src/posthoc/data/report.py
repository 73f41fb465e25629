"""What `posthoc data check` finds."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from posthoc.data.account import UNREAD_METADATA
from posthoc.data.config import DataConfig
from posthoc.data.files.decoding import Trait
from posthoc.data.sets.inventory import Inventory, choose_shape
from posthoc.data.sets.pairing import take_stock
from posthoc.data.sets.pairs import with_shrunk_sources
from posthoc.data.sets.rates import clip_rates, frame_rate
from posthoc.data.types import Dataset, DataSpec, Problem
from posthoc.media.images import format_of, image_grid, shown_like, to_pil
from posthoc.seeding import Noise
from posthoc.storage.atomic import atomic_path
from posthoc.storage.cache import cache_folder
from posthoc.storage.hashing import digest
from posthoc.storage.replacing import check_output, replacing

__all__ = ["check", "check_with_sheet"]

_ON_SHEET = 64
_SHEET_CLIPS, _SHEET_FRAMES = 8, 8
_SHEET_MARK = "posthoc data check"


def check(config: DataConfig) -> tuple[dict[str, Any], Tensor | None]:
    """Read all of `config.path`. Returns the report, and uint8 (N, C, H, W) samples as a model gets them."""
    inventory = take_stock(config.named_sets()["main"], config, thorough=True)
    listing, facts = inventory.listing, inventory.facts
    labels = (
        listing.labels[inventory.usable].tolist() if inventory.classes and listing.labels is not None else []
    )
    per_class = Counter(labels)
    sizes = Counter(zip(facts["height"].tolist(), facts["width"].tolist(), strict=True))
    unused, notes = listing.account.unused, [*inventory.warnings(), *inventory.remarks()]
    unread = [Problem(path, why.text, usable=True) for path, why in unused.items() if why == UNREAD_METADATA]
    report = {
        "format": "posthoc-data-check",
        "version": 1,
        "path": listing.origin,
        "kind": listing.kind,
        "images": len(inventory.usable),
        "classes": list(inventory.classes),
        "class_counts": [per_class[number] for number in range(len(inventory.classes))],
        "captions": sum(map(bool, inventory.captions() or ())) if len(facts) else 0,
        "sizes": [{"height": h, "width": w, "count": count} for (h, w), count in sizes.most_common()],
        "output": None,
        "conversions": {},
        "duplicates": _duplicates(inventory),
        "problems": [asdict(problem) for problem in [*inventory.problems, *unread]],
        "unused": [{"path": path, "reason": reason.text} for path, reason in unused.items()],
        "notes": notes,
    }
    if not len(facts):
        return report, None
    shape, note = choose_shape([inventory], config)
    report["conversions"] = _conversions(inventory, shape)
    fps, on_rates = frame_rate(clip_rates(inventory))
    report["notes"] = [*notes, *([note] if note else []), *on_rates]
    dataset = with_shrunk_sources(inventory.dataset(shape, inventory.classes, memory=0), inventory.options)
    output = dataset.spec.model_dump(include={"channels", "height", "width", "frames"})
    report["output"] = output | ({"fps": round(fps, 3)} if fps else {})
    if source := dataset.spec.source:
        report["source"] = dict(zip(("channels", "height", "width"), source, strict=True))
    return report, _samples(dataset)


def check_with_sheet(config: DataConfig, sheet: Path | None = None) -> dict[str, Any]:
    """The report of `check`, whose `sheet` is where the samples were drawn: by default in the cache."""
    if sheet:
        format_of(sheet)
        check_output(sheet, _is_sheet, flag="--sheet")
    report, samples = check(config)
    if samples is None:
        return report | {"sheet": None}
    frames = report["output"]["frames"]
    picture = to_pil(
        image_grid(samples, len(samples) // min(frames, _SHEET_FRAMES) if frames else None, padding=1)
    )
    picture.getexif()[ExifTags.Base.Software] = _SHEET_MARK
    # Not in the working folder, which may be the data set itself.
    path = sheet or cache_folder("sheets") / f"{digest(str(Path(config.path or '').resolve()))[:12]}.png"
    with replacing(path, _is_sheet, flag="--sheet") if sheet else atomic_path(path) as draft:
        picture.save(draft, format_of(path, picture), quality=95, exif=picture.getexif(), comment=_SHEET_MARK)
    return report | {"sheet": str(path)}


def _is_sheet(path: Path) -> bool:
    with Image.open(path, formats=("PNG", "JPEG", "WEBP", "GIF")) as image:
        marks = image.getexif().get(ExifTags.Base.Software), image.info.get("comment", b"").decode()
    return _SHEET_MARK in marks


def _duplicates(inventory: Inventory) -> list[list[str]]:
    """Groups of items with the same bytes."""
    _, groups, counts = np.unique(inventory.facts["hash"], return_inverse=True, return_counts=True)
    listing = inventory.listing
    found: dict[int, list[str]] = {}
    for place in np.flatnonzero(counts[groups] > 1):
        found.setdefault(groups[place], []).append(listing.where(listing.names[inventory.usable[place]]))
    return list(found.values())


def _conversions(inventory: Inventory, shape: DataSpec) -> dict[str, int]:
    if shape.kind != "pixels":
        return {}
    facts, options = inventory.facts, inventory.options
    heights, widths = facts["height"].astype(np.int64), facts["width"].astype(np.int64)
    has = {trait: facts["traits"] & trait > 0 for trait in Trait}
    background = "#{:02x}{:02x}{:02x}".format(*options.background)
    if any(step.composite or step.blob for step in options.transforms):
        background = "the transforms' background"
    fitted = {"crop": "cropped at the centre", "pad": "padded", "stretch": "stretched"}[options.fit]
    changed = {
        "turned upright": has[Trait.ROTATED],
        "to square pixels": has[Trait.ANAMORPHIC],
        "scaled to 8 bits": has[Trait.DEEP],
        f"transparency composited on {background}": has[Trait.TRANSPARENT] & (shape.channels != 4),
        "CMYK to RGB": has[Trait.CMYK],
        "palette to RGB": has[Trait.PALETTE],
        "grey to colour": has[Trait.GREY] & (shape.channels > 1),
        "colour to grey": ~has[Trait.GREY] & (shape.channels == 1),
        fitted: heights * shape.width != widths * shape.height,
        "shrunk": (heights > shape.height) & (widths > shape.width),
        "enlarged": (heights < shape.height) | (widths < shape.width),
    }
    return {change: int(items.sum()) for change, items in changed.items() if items.any()}


def _samples(dataset: Dataset) -> Tensor | None:
    shape = dataset.spec
    if shape.kind != "pixels":
        return None
    count = min(len(dataset), (_SHEET_CLIPS if shape.frames else _ON_SHEET) // (2 if shape.source else 1))
    chosen = np.linspace(0, len(dataset) - 1, count).round().astype(int).tolist()
    batch = dataset.load(chosen, Noise.of(chosen, "sheet"))
    images = batch["image"]
    if shape.source:
        # Each picture follows its source.
        images = torch.stack([shown_like(batch["source"], images), images], dim=1).flatten(0, 1)
    if shape.frames:
        shown = (
            np.linspace(0, shape.frames - 1, min(shape.frames, _SHEET_FRAMES)).round().astype(int).tolist()
        )
        return images[:, :, shown].transpose(1, 2).flatten(0, 1)
    return images
