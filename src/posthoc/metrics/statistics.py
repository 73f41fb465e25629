"""The real side of a score, and its files."""

import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import ConfigDict, Field, PositiveInt
from torch import Tensor

from posthoc.devices import Precision
from posthoc.errors import PosthocError
from posthoc.metrics.frechet import Moments
from posthoc.metrics.looks import RealPictures
from posthoc.schema import Section
from posthoc.storage.atomic import atomic_path
from posthoc.storage.replacing import Inputs, check_output, replacing
from posthoc.storage.text import check_format, parse_json
from posthoc.weights.pickles import load_inert

T = TypeVar("T")

STATISTICS_FORMAT, STATISTICS_VERSION = "posthoc-statistics", 1
KEPT_FEATURES = 100_000
"""Real images whose features are kept, beside the moments of all."""
PAIRED_FEATURES = 10_000
"""How many of those are compared pair by pair, at a cost that grows with the square."""
_FLAG = "--save-stats"
_ARRAYS = ("mu", "sigma", "posthoc", "features", "condition")
_EDM2_KEYS = {"inception": "fid", "dinov2": "fd_dinov2"}


class _Record(Section):
    """What a stored extractor's record must have, among whatever else its extractor put there."""

    model_config = ConfigDict(extra="allow")
    name: str | None = None
    image_shape: tuple[PositiveInt, ...] | None = Field(None, min_length=3)
    size: PositiveInt | None = None
    precision: Precision = "fp32"
    response: tuple[float, ...] = ()


class _About(Section):
    model_config = ConfigDict(extra="allow")
    count: PositiveInt | None = None
    extractor: _Record
    classes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Reference:
    moments: Moments
    count: int | None
    record: dict[str, Any]
    """What is known of the extractor. A foreign file tells little or nothing."""
    features: Tensor | None = None
    """In shuffled order, so that any prefix is a fair sample."""
    condition: Tensor | None = None
    """The class or embedding of each of the `paired` features."""
    classes: tuple[str, ...] = ()
    """The names of the class numbers."""
    device: torch.device | str = "cpu"
    """Where pairs are compared."""
    pictures: RealPictures | None = None
    """For what is measured on pictures themselves. A statistics file has none."""
    _kept: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def paired(self) -> Tensor:
        if self.features is None:
            raise PosthocError("KID needs the real images' features, and these statistics hold only moments.")
        return self.features[:PAIRED_FEATURES].to(self.device)

    def once(self, work: Callable[["Reference"], T]) -> T:
        """`work(self)`, computed the first time and then kept."""
        if work not in self._kept:
            self._kept[work] = work(self)
        return self._kept[work]

    def save(self, path: str | os.PathLike[str]) -> None:
        """An `.npz` with the usual `mu` and `sigma`, so other tools read it too."""
        about = {"format": STATISTICS_FORMAT, "version": STATISTICS_VERSION, "count": self.count}
        arrays: dict[str, Any] = {
            "mu": self.moments.mean.numpy(),
            "sigma": self.moments.covariance.numpy(),
            "posthoc": json.dumps({**about, "extractor": self.record, "classes": self.classes}),
        }
        if self.features is not None:
            arrays["features"] = self.features.numpy()
        if self.condition is not None:
            arrays["condition"] = self.condition.numpy()
        with atomic_path(path, durable=False) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)


def _is_ours(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return "posthoc.npy" in archive.namelist()


def check_statistics_path(path: Path, inputs: Inputs) -> None:
    """Refuse, before any work, a place where `save_statistics` would not write."""
    if path.suffix != ".npz":
        raise PosthocError(f"{_FLAG} writes an .npz file, and was given {path}.")
    check_output(path, _is_ours, inputs=inputs, flag=_FLAG)


def save_statistics(reference: Reference, path: Path) -> None:
    """To a path that the user chose, where only earlier statistics of ours are replaced."""
    with replacing(path, _is_ours, flag=_FLAG) as draft:
        reference.save(draft)


def read_statistics(path: str | os.PathLike[str], features: str = "auto") -> Reference:
    """Ours, any `.npz` with `mu` and `sigma`, or EDM2's `.pkl`, of which `features` picks the part."""
    path = Path(path)
    if not path.is_file():
        raise PosthocError(f"there is no file {path}.")
    return _read_edm2(path, features) if path.suffix.lower() == ".pkl" else _read_npz(path)


def _read_npz(path: Path) -> Reference:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {key: archive[key] for key in _ARRAYS if key in archive}
    except Exception as error:  # Zip, zlib and numpy each report damage in their own ways.
        raise PosthocError(f"{path} is not a readable .npz file: {error}.") from error
    moments = _moments(arrays, path)
    if "posthoc" not in arrays:
        return Reference(moments, None, {})
    about = parse_json(str(arrays["posthoc"]), path)
    check_format(about, STATISTICS_FORMAT, STATISTICS_VERSION, path)
    kept = _numbers(arrays, "features", path).float() if "features" in arrays else None
    checked = _About.parse(about, str(path))
    condition = _numbers(arrays, "condition", path) if "condition" in arrays else None
    if condition is not None:
        condition = condition.long() if condition.ndim == 1 else condition.float()
    paired = None if kept is None else kept[:PAIRED_FEATURES].shape[:1] if kept.ndim else ()
    wrong_features = kept is not None and kept.shape[1:] != moments.mean.shape
    wrong_condition = condition is not None and (condition.ndim > 2 or condition.shape[:1] != paired)
    if wrong_features or wrong_condition:
        raise PosthocError(f"{path} is damaged: its parts do not belong together.")
    return Reference(moments, checked.count, about["extractor"], kept, condition, checked.classes)


def _read_edm2(path: Path, features: str) -> Reference:
    content = load_inert(path)
    held = [name for name, key in _EDM2_KEYS.items() if isinstance(content, dict) and key in content]
    if not held:
        raise PosthocError(f"{path} holds no reference statistics: it has neither 'fid' nor 'fd_dinov2'.")
    name = held[0] if features == "auto" else features
    if name not in held:
        raise PosthocError(f"{path} holds statistics for {' and '.join(held)} features, not for '{name}'.")
    count = content.get("num_images")
    record = {"name": name, "size": 299 if name == "inception" else 224}
    return Reference(_moments(content[_EDM2_KEYS[name]], path), count if type(count) is int else None, record)


def _numbers(arrays: Any, key: str, path: Path) -> Tensor:
    array = arrays.get(key) if isinstance(arrays, dict) else None
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        raise PosthocError(f"{path} has no array '{key}' of numbers; statistics need 'mu' and 'sigma'.")
    if not np.isfinite(array).all():
        raise PosthocError(f"{path}: '{key}' holds NaN or infinity.")
    return torch.from_numpy(array.astype(np.float32 if key == "features" else np.float64))


def _moments(arrays: Any, path: Path) -> Moments:
    mean, covariance = _numbers(arrays, "mu", path), _numbers(arrays, "sigma", path)
    if mean.ndim != 1 or not len(mean) or covariance.shape != (len(mean), len(mean)):
        raise PosthocError(
            f"{path}: 'mu' has shape {tuple(mean.shape)} and 'sigma' {tuple(covariance.shape)}; "
            "they should be (d,) and (d, d)."
        )
    return Moments(mean, covariance)
