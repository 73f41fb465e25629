"""What each reader finds, before any pixel is decoded."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from posthoc.data.files.stores import Store
from posthoc.data.findings import Concern, Finding, Findings
from posthoc.errors import PosthocError
from posthoc.migrations import DataRules

MAX_CLASSES = 1_000_000


@dataclass
class Listing:
    """Named items in a `store`, or the rows of one uint8 (N, C, H, W) `array`, and what is known of them."""

    origin: str
    names: Sequence[str]
    store: Store | None = None
    array: np.ndarray | None = None
    kind: Literal["images", "latents", "clips", "tokens", "objects"] = "images"
    frames: dict[str, list[str]] = field(default_factory=dict)
    """The members of each clip that is a folder of frames, or of each object."""
    rates: dict[str, float] = field(default_factory=dict)
    """The frame rates that a pack gives for its clips."""
    prepared: bool = False
    """Someone chose this size for training, so it is kept however large it is."""
    labels: np.ndarray | None = None
    classes: tuple[str, ...] = ()
    captions: list[str | None] | None = None
    findings: Findings = field(default_factory=Findings)
    text_features: list[str] | None = None
    """The member that holds each item's features, which stand in for its caption."""

    @classmethod
    def of(cls, store: Store, **known: Any) -> Self:
        """With no items yet, and with what went wrong in listing the store."""
        return cls(str(store.path), [], store, findings=Findings(store.findings), **known)

    def files(self) -> set[str]:
        """The members that the items are made of."""
        return {file for name in self.names for file in self.frames.get(name, [name])}

    def where(self, name: str) -> str:
        return self.store.where(name) if self.store else f"{self.origin}[{name}]"

    def set_labels(self, values: Sequence[Any], classes: Sequence[str] = ()) -> None:
        """Take one label an item: class numbers, names or vectors, with None for a missing one."""
        given = [value for value in values if value is not None]
        if not given:
            return
        for name, value in zip(self.names, values, strict=True):
            if value is None:
                self.findings.unusable(self.where(name), "has no label, while others do")
        filled = [given[0] if value is None else value for value in values]
        if all(type(value) is int for value in given):
            self._set_numbers(filled, classes)
        elif all(isinstance(value, str | bool | int) for value in given):
            self.classes = ordered_classes(map(str, given))
            self._name_lookalikes()
            numbers = {name: number for number, name in enumerate(self.classes)}
            self.labels = np.array([numbers[str(value)] for value in filled], dtype=np.int64)
        else:
            self._set_vectors(filled)

    def set_column(self, values: Sequence[Any], classes: Sequence[str], rules: DataRules) -> None:
        """`set_labels` for a table, whose whole numbers may be names, such as years, and not positions."""
        numbers = {value for value in values if type(value) is int}
        only_numbers = numbers and all(value is None or type(value) is int for value in values)
        is_sparse = only_numbers and (min(numbers) < 0 or 2 * len(numbers) <= max(numbers))
        if is_sparse and not classes and rules.names_sparse_labels:
            places = {number: place for place, number in enumerate(sorted(numbers))}
            values, classes = [places.get(value) for value in values], list(map(str, places))
        self.set_labels(values, classes)

    def _name_lookalikes(self) -> None:
        """Classes such as `shoe` and `SHOE` are more likely a slip than meant. Letters, as of a font, are."""
        spellings: dict[str, list[str]] = {}
        for name in self.classes:
            plain = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()
            spellings.setdefault(plain, []).append(name)
        for plain, names in spellings.items():
            if len(names) > 1 and len(plain) > 1:
                alike = " and ".join(f"'{name}'" for name in names)
                reason = f"has the classes {alike}, which are kept apart. If they are one, spell them alike"
                self.findings.all.append(Finding(Concern.FLAWED, reason, self.origin))

    def _set_numbers(self, numbers: list[int], classes: Sequence[str]) -> None:
        limit = len(classes) or MAX_CLASSES
        wrong = next((n for n in numbers if not 0 <= n < limit), None)
        if wrong is not None:
            raise PosthocError(f"{self.origin} has the label {wrong}; classes count from 0 to {limit - 1:,}.")
        self.labels = np.array(numbers, dtype=np.int64)
        self.classes = tuple(classes) or tuple(map(str, range(max(numbers) + 1)))
        if not classes and (empty := len(self.classes) - len(set(numbers))):
            self.findings.note(
                f"the labels of {self.origin} count from 0 to {max(numbers):,}, "
                f"and {empty:,} of those classes have no items."
            )

    def _set_vectors(self, values: list[Any]) -> None:
        try:
            with np.errstate(over="ignore"):  # Infinity is refused below.
                vectors = np.array(values, dtype=np.float32)
        except (TypeError, ValueError, OverflowError):
            vectors = np.empty(0, np.float32)
        if vectors.ndim not in (1, 2) or not vectors.size or not np.isfinite(vectors).all():
            raise PosthocError(
                f"the labels of {self.origin} are neither all classes nor all vectors of one length."
            )
        if vectors.ndim == 1 and (vectors == vectors.round()).all():
            self._set_numbers([int(value) for value in vectors], ())
        else:
            self.labels = vectors.reshape(len(vectors), -1)


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key under which `frame9` comes before `frame10`."""
    parts = re.split("([0-9]{1,30})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def ordered_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Alphabetical, as torchvision numbers them; by value where all are numbers."""
    distinct = set(names)
    return tuple(sorted(distinct, key=natural if all(map(str.isdecimal, distinct)) else str))
