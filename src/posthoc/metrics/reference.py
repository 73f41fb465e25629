"""The real side of a score: computed from a data set, cached, or read from a statistics file."""

import json
import math
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.data.types import Dataset
from posthoc.devices import widest_float
from posthoc.errors import PosthocError, warn
from posthoc.metrics.condition import ConditionKey, condition_of
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.features.own import OWN
from posthoc.metrics.features.pretrained import BY_SIZE
from posthoc.metrics.features.table import FeatureChoice, names_code, spec_of
from posthoc.metrics.frechet import Moments
from posthoc.metrics.statistics import (
    KEPT_FEATURES,
    PAIRED_FEATURES,
    STATISTICS_VERSION,
    Reference,
    read_statistics,
)
from posthoc.seeding import Noise
from posthoc.storage.cache import CacheEntry

_CHUNK = 10_000
_ITEMS_CHECKED = 4
_ROUNDING = {"fp32": 1e-3, "bf16": 0.05, "fp16": 0.05}
"""How far, as a share of their length, features may move with the device and the batch size."""


def shuffled(count: int) -> list[int]:
    return Noise.of(range(count), "reference").keys.argsort().tolist()


def reference_of(
    images: Dataset,
    extractor: Extractor,
    limit: int | None = None,
    *,
    condition: ConditionKey | None = None,
) -> Reference:
    """The statistics of `images`, or of `limit` of them. They are computed once and then cached.

    `condition` says whether the items' labels or their captions are kept too, if they have them.
    """
    count = min(len(images), limit or len(images))
    if count < 2:
        raise PosthocError(f"a score needs at least 2 reference images, and there is {count}.")
    identity = [STATISTICS_VERSION, images.fingerprint(), count, extractor.record]
    if condition and condition in images.load([0]):
        identity.append(condition)
    else:
        condition = None
    entry = CacheEntry.of("statistics", json.dumps(identity, sort_keys=True), suffix=".npz")
    reference = _cached(entry, images, extractor, count, condition)
    if not all(distributed.gather_objects(reference is not None)) or reference is None:
        reference = _compute(images, extractor, count, condition)
        if distributed.rank() == 0:
            try:
                with entry.writing() as draft:
                    reference.save(draft)
            except PosthocError as error:
                warn(f"the reference statistics are not cached: {error}")
    classes = images.spec.classes if condition == "label" else ()
    return replace(reference, classes=classes, device=extractor.device)


def _cached(
    entry: CacheEntry, images: Dataset, extractor: Extractor, count: int, key: ConditionKey | None
) -> Reference | None:
    """None unless the entry is whole and its first rows come out again: the user's code may differ."""
    if not entry.is_whole():
        return None
    found = read_statistics(entry.path)
    batch = images.load(shuffled(len(images))[: min(count, _ITEMS_CHECKED)])
    if not _starts_with(found.features, extractor(batch["image"]), _ROUNDING[extractor.precision]):
        return None
    if key and not _starts_with(found.condition, condition_of(batch, key), _ROUNDING["fp32"]):
        return None
    return found


def _starts_with(stored: Tensor | None, rows: Tensor | None, rounding: float) -> bool:
    if stored is None or rows is None or stored[: len(rows)].shape != rows.shape:
        return False
    return bool((stored[: len(rows)] - rows).double().norm() <= rounding * rows.double().norm())


def features_of(
    images: Dataset,
    items: Sequence[int],
    extractor: Callable[[Tensor], Tensor],
    key: ConditionKey | None,
    label: str,
    batch: int = 128,
) -> tuple[Tensor, Tensor | None]:
    """These items' features, and their `key` if they have one. Every rank calls this, and does a part."""

    def work(part: Sequence[int]) -> Tensor:
        loaded = images.load(part)
        features = extractor(loaded["image"])
        if not features.isfinite().all():
            raise PosthocError(f"the features of the {label} hold NaN or infinity.")
        if key is None or (condition := condition_of(loaded, key)) is None:
            return features
        # The condition travels between ranks as more columns. float32 holds class numbers exactly.
        return torch.cat([features, condition.reshape(len(part), -1).float()], 1)

    rows = distributed.spread(items, work, batch, label)
    if key is None or (like := condition_of(images.load(items[:1]), key)) is None:
        return rows, None
    features, condition = rows.tensor_split([-like.numel()], 1)
    return features, condition.reshape(-1, *like.shape[1:]).to(like.dtype)


def _compute(images: Dataset, extractor: Extractor, count: int, key: ConditionKey | None) -> Reference:
    order = shuffled(len(images))[:count]
    kept: list[Tensor] = []
    conditions: list[Tensor] = []
    total: Any = 0
    scatter: Any = 0
    for start in range(0, count, _CHUNK):
        part = f", part {start // _CHUNK + 1} of {math.ceil(count / _CHUNK)}" if count > _CHUNK else ""
        features, condition = features_of(
            images, order[start : start + _CHUNK], extractor, key, f"real images{part}"
        )
        if condition is not None and start < PAIRED_FEATURES:
            conditions.append(condition)
        if start == 0:
            # Sums about a point near the mean lose no digits when the mean is taken out.
            origin = features.double().mean(0)
        if start < KEPT_FEATURES:
            kept.append(features[: KEPT_FEATURES - start])
        rows = features[distributed.rank() :: distributed.world_size()].double() - origin
        if widest_float(extractor.device) == torch.float64:
            rows = rows.to(extractor.device)
        total, scatter = total + rows.sum(0), scatter + rows.T @ rows
    offset = distributed.total(total.cpu()) / count
    covariance = (distributed.total(scatter.cpu()) - count * offset.outer(offset)) / (count - 1)
    paired = torch.cat(conditions)[:PAIRED_FEATURES] if conditions else None
    return Reference(Moments(origin + offset, covariance), count, extractor.record, torch.cat(kept), paired)


def is_statistics(name: str) -> bool:
    """An `.npz` may also hold images."""
    suffix = Path(name).suffix.lower()
    if suffix == ".npz":
        with (
            suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile),
            zipfile.ZipFile(name) as archive,
        ):
            return bool({"mu.npy", "sigma.npy"} & set(archive.namelist()))
    return suffix in (".npz", ".pkl")


def stored_reference(path: str, choice: FeatureChoice, samples: Tensor) -> tuple[Extractor, Reference]:
    """Statistics from a file, and the extractor that makes the like from `samples`.

    What `choice` leaves open follows the file. What contradicts the file is refused.
    """
    reference = read_statistics(path, choice.name if isinstance(choice.name, str) else "your own")
    record, width = reference.record, len(reference.moments.mean)
    name = choice.name
    if name == "auto":
        name = record.get("name") or ("inception" if width == 2048 else "auto")
        if name.startswith(OWN) or names_code(name):
            raise PosthocError(
                f"{path} was made with the features '{name}'. Name their code, as FILE.py:NAME."
            )
    size = choice.size or (record.get("size") if name == record.get("name") else None)
    # Our records of DINOv2 name the published protocol where they follow it. Foreign files follow it unsaid.
    positions = record.get("positions", BY_SIZE if "weights_hash" in record else None)
    choice = replace(
        choice, name=name, size=size, precision=record.get("precision", "fp32"), positions=positions
    )
    channels = (record.get("image_shape") or samples.shape[1:])[0]
    extractor = choice.extractor(spec_of([channels, *samples.shape[2:]]))
    for key, value in record.items():
        if not _same(key, value, ours := extractor.record.get(key)):
            what = "features" if key == "name" else key.replace("_", " ")
            raise PosthocError(
                f"{path} was made with {what} {value!r}, and the samples would use {ours!r}. "
                "Such scores mean nothing: use the same extractor and resizing, or give the reference images."
            )
    ours = extractor(samples[:1]).shape[1]
    if ours != width:
        raise PosthocError(
            f"{path} has {width} features and '{extractor.name}' gives {ours}: another extractor made it."
        )
    if not record:
        warn(f"{path} does not say which extractor made it; it is taken to be '{extractor.name}'.")
    return extractor, replace(reference, device=extractor.device)


def _same(key: str, stored: Any, ours: Any) -> bool:
    if key == "response" and ours:
        return _starts_with(
            torch.tensor([float(value) for value in stored]), torch.tensor(ours), _ROUNDING["fp32"]
        )
    return bool(stored == ours)
