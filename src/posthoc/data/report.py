"""What `posthoc data check` finds."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

import posthoc
from posthoc.data.config import DataConfig
from posthoc.data.files.decoding import Trait
from posthoc.data.findings import Concern
from posthoc.data.readers.leftovers import UNREAD_TABLE
from posthoc.data.sets.inventory import Inventory, choose_shape
from posthoc.data.sets.pairing import Pairs, take_stock
from posthoc.data.sets.rates import clip_rates, frame_rate
from posthoc.data.types import DataSpec
from posthoc.storage.atomic import write_json
from posthoc.storage.cache import CacheEntry
from posthoc.storage.replacing import check_output, replacing
from posthoc.storage.text import read_json

_SHEET_MARK = "posthoc data check"
_SHEET, _SPEC = "sheet.png", "spec.json"


def check(config: DataConfig, sheet: Path | None = None) -> dict[str, Any]:
    """Read all of `config.path`, and report on it. The contact sheet goes to `sheet`, or to the cache."""
    if sheet:
        from posthoc.media.images import format_of

        format_of(sheet)
        check_output(sheet, _is_sheet, flag="--sheet")
    inventory = take_stock(config.named_sets()["main"], config, thorough=True)
    report = _report(inventory)
    if not len(inventory.usable):
        return report
    shape, note = choose_shape([inventory], config)
    fps, on_rates = frame_rate(clip_rates(inventory))
    report["notes"] += [*filter(None, [note]), *on_rates]
    report["conversions"] = _conversions(inventory, shape)
    served = _served(inventory, shape)
    spec = read_json(served / _SPEC)
    report["output"] = {key: spec[key] for key in ("channels", "height", "width", "frames")}
    if fps:
        report["output"]["fps"] = round(fps, 3)
    if "source" in spec:
        report["source"] = dict(zip(("channels", "height", "width"), spec["source"], strict=True))
    if (served / _SHEET).exists():
        report["sheet"] = str(sheet or served / _SHEET)
        if sheet:
            _copy_sheet(served / _SHEET, sheet)
    return report


def _report(inventory: Inventory) -> dict[str, Any]:
    listing, facts, findings = inventory.listing, inventory.facts, inventory.findings
    per_class: Counter[int] = Counter()
    if inventory.classes and listing.labels is not None:
        per_class.update(listing.labels[inventory.usable].tolist())
    sizes = Counter(zip(facts["height"].tolist(), facts["width"].tolist(), strict=True))
    problems = findings.of(Concern.UNUSABLE, Concern.FLAWED)
    problems += [finding for finding in findings.of(Concern.MISSED) if finding.text == UNREAD_TABLE]
    return {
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
        "problems": [
            {"path": path, "reason": text, "usable": kind != Concern.UNUSABLE}
            for kind, text, path in problems
        ],
        "unused": [{"path": finding.path, "reason": finding.text} for finding in findings.unused],
        "notes": [*inventory.warnings(), *inventory.notes()],
        "sheet": None,
    }


def _served(inventory: Inventory, shape: DataSpec) -> Path:
    """A folder in the cache with the items' spec and sheet. Making it loads torch, which takes seconds."""

    def write(folder: Path) -> None:
        from posthoc.data.contact_sheet import draw_sheet

        folder.mkdir()
        spec = draw_sheet(inventory, shape, folder / _SHEET)
        write_json(folder / _SPEC, spec.model_dump(mode="json"))

    sides = [inventory, inventory.sources] if isinstance(inventory, Pairs) else [inventory]
    contents = [side.facts["hash"] for side in sides]
    settings = inventory.listing.kind, inventory.options.model_dump(), shape.model_dump()
    return CacheEntry.of("sheets", posthoc.__version__, settings, *contents).made(write)


def _copy_sheet(drawn: Path, sheet: Path) -> None:
    from posthoc.media.images import format_of

    with Image.open(drawn) as picture, replacing(sheet, _is_sheet, flag="--sheet") as draft:
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = _SHEET_MARK
        picture.save(draft, format_of(sheet, picture), quality=95, exif=exif, comment=_SHEET_MARK)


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
