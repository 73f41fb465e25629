"""From a config to data that is checked and ready to train on."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from posthoc import progress
from posthoc.data.config import DataConfig, SetConfig
from posthoc.data.findings import Concern, Finding, Findings
from posthoc.data.readers.listing import ordered_classes
from posthoc.data.readers.splits import UNSEEN
from posthoc.data.sets.custom import open_target
from posthoc.data.sets.inventory import Inventory, choose_shape
from posthoc.data.sets.pairing import take_stock
from posthoc.data.sets.pairs import with_shrunk_sources
from posthoc.data.sets.rates import clip_rates, frame_rate
from posthoc.data.sets.serving import serve
from posthoc.data.sets.views import Forgiving, Subset, join
from posthoc.data.types import Dataset, DataSpec
from posthoc.errors import PosthocError, warn
from posthoc.migrations import data_rules
from posthoc.seeding import Noise
from posthoc.storage.hashing import digest

__all__ = ["Data", "open_data"]

Build = Callable[[str, dict[str, Any]], Any]
_MOST_LISTED = 200
_ADVISES_A_KEY = re.compile(r"(?<![\w/.-])data\.(skip_bad|split|subset|encoding|frames|labels|\w+_column)\b")


@dataclass(frozen=True)
class Data:
    """The sets of one run. They share one spec, and `weights` are their shares of the stream."""

    train: dict[str, Dataset]
    weights: dict[str, float]
    held_out: Dataset | None = None
    workers: int | None = None
    prefetch: int = 2

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        return cls({"main": dataset}, {"main": 1.0})

    @property
    def spec(self) -> DataSpec:
        return self.reference.spec

    @cached_property
    def reference(self) -> Dataset:
        """All training sets, end to end."""
        return join(list(self.train.values()))

    def fingerprint(self) -> str:
        """Changes with whatever changes the stream."""
        return digest(
            [(part.fingerprint(), round(self.weights[name], 9)) for name, part in self.train.items()]
        )

    def map(self, change: Callable[[Dataset], Dataset]) -> Self:
        """The same data with every set, the held-out one too, passed through `change`."""
        held_out = None if self.held_out is None else change(self.held_out)
        return replace(
            self, train={name: change(part) for name, part in self.train.items()}, held_out=held_out
        )


def open_data(
    config: DataConfig, build: Build | None = None, *, release: str | None = None, adjustable: bool = True
) -> Data:
    """List and quickly check every set. `build(target, params)` constructs those that name a target.

    `release` is the one that began the run that the data belongs to. `adjustable` is False where the user
    cannot give `data.` keys.
    """

    def worded(message: str) -> str:
        if adjustable or not _ADVISES_A_KEY.search(message):
            return message
        return f"{message} Here, give such keys to `posthoc data pack`, and name what it writes."

    sets = {name: own.under(data_rules(release)) for name, own in _checked_sets(config).items()}
    told = Findings()
    try:
        data = _read(sets, config, build, told)
    except PosthocError as error:
        if adjustable:
            raise
        raise PosthocError(worded(str(error))) from error
    for finding in told.of(Concern.WARNING):
        warn(worded(finding.text))
    for finding in told.of(Concern.NOTE):
        progress.message(f"note: {worded(finding.text)}")
    return data


def _read(sets: dict[str, SetConfig], config: DataConfig, build: Build | None, told: Findings) -> Data:
    held_sets = _held_out_splits(sets, config.holdout)
    every = sets | held_sets
    inventories = {name: take_stock(own, config) for name, own in every.items() if not own.target}
    for name, inventory in inventories.items():
        for warning in settle_problems(inventory):
            told.warn(warning)
        for note in inventory.notes() if name in sets else ():
            told.note(note)
    datasets = _datasets(inventories, config, told)
    for name in [name for name in sets if name not in inventories]:
        datasets[name] = open_target(sets[name], config, build, next(iter(datasets.values()), None))
    datasets = {name: with_shrunk_sources(dataset, every[name]) for name, dataset in datasets.items()}
    for warning in _share_frame_rate(datasets, every, inventories):
        told.warn(warning)
    _check_alike(datasets)
    forgiving = {name for name in inventories if every[name].skip_bad}
    holdout = 0 if isinstance(config.holdout, str) else config.holdout
    if config.holdout == "auto":
        holdout = _usual_holdout(datasets.values())
    train, held_out = _hold_out({name: datasets[name] for name in sets}, holdout, forgiving)
    if held_sets:
        held_out = join([datasets[name] for name in held_sets])
    weights = {name: own.weight or len(train[name]) for name, own in sets.items()}
    shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    return Data(train, shares, held_out, config.workers, config.prefetch)


def _held_out_splits(sets: dict[str, SetConfig], holdout: float | str) -> dict[str, SetConfig]:
    """The sets that are read beside these if `data.holdout` names a split."""
    if not isinstance(holdout, str) or holdout == "auto":
        return {}
    for own in sets.values():
        if own.target or own.split in (holdout, UNSEEN):
            raise PosthocError(
                f"data.holdout={holdout} needs a path with that split, and another to train on. Give a share."
            )
    return {f"{name}, {holdout}": own.model_copy(update={"split": holdout}) for name, own in sets.items()}


def _checked_sets(config: DataConfig) -> dict[str, SetConfig]:
    sets = config.named_sets()
    for name, own in sets.items():
        if not own.path and not own.target:
            key = f"data.sets.{name}.path" if config.sets else "data.path"
            raise PosthocError(f"'{key}' is not set. Point it at your images, as {key}=FOLDER.")
    unweighted = [name for name, own in sets.items() if own.weight is None]
    if 0 < len(unweighted) < len(sets):
        raise PosthocError(
            f"data.sets.{unweighted[0]} has no weight, while other sets do. Weigh all of them, or none "
            "to show every item equally often."
        )
    return sets


def _list(findings: Sequence[Finding], most: int) -> str:
    lines = [f"\n  {finding.path}: {finding.text}" for finding in findings[:most]]
    return "".join(lines) + (f"\n  ... and {len(findings) - most:,} more" if len(findings) > most else "")


def settle_problems(inventory: Inventory) -> list[str]:
    """Refuse unusable files, all in one message, unless they may be skipped. Returns the warnings."""
    origin = inventory.listing.origin
    unusable, flawed = inventory.findings.of(Concern.UNUSABLE), inventory.findings.of(Concern.FLAWED)
    if not len(inventory.usable):
        raise PosthocError(f"{origin} has nothing usable:{_list(unusable, _MOST_LISTED)}")
    count = f"{len(unusable):,} unusable file{'s' * (len(unusable) != 1)}"
    if unusable and not inventory.options.skip_bad:
        raise PosthocError(
            f"{origin} has {count}:{_list(unusable, _MOST_LISTED)}\n"
            f"Mend or remove them, or skip them: data.skip_bad=true."
        )
    warnings = [f"skipping {count} in {origin}:{_list(unusable, 10)}"] if unusable else []
    if flawed:
        warnings.append(f"{origin} is used as it is, but:{_list(flawed, 10)}")
    return warnings + inventory.warnings()


def _datasets(inventories: dict[str, Inventory], config: DataConfig, told: Findings) -> dict[str, Dataset]:
    if not inventories:
        return {}
    shape, note = choose_shape(list(inventories.values()), config)
    if note:
        told.warn(note)
    each = {inventory.classes for inventory in inventories.values()} - {()}
    classes = next(iter(each)) if len(each) == 1 else ordered_classes(name for own in each for name in own)
    items = sum(len(inventory.usable) for inventory in inventories.values())
    return {
        name: serve(own, shape, classes if own.classes else (), config.memory * len(own.usable) // items)
        for name, own in inventories.items()
    }


def _share_frame_rate(
    datasets: dict[str, Dataset], sets: dict[str, SetConfig], inventories: dict[str, Inventory]
) -> list[str]:
    """Give every set's spec the one rate of them all. It is in no fingerprint. Returns the warnings."""
    rates = [rate for inventory in inventories.values() for rate in clip_rates(inventory)]
    for name, dataset in datasets.items():
        if sets[name].fps and not dataset.spec.frames:
            raise PosthocError("data.fps is for clips. To read folders of frames as clips, set data.frames.")
        if name not in inventories and (own := sets[name].fps or dataset.spec.fps):
            rates += [own] * len(dataset)
    fps, warnings = frame_rate(rates)
    for dataset in datasets.values():
        if dataset.spec.fps != fps:
            dataset.spec = dataset.spec.replace(fps=fps)
    return warnings


def _check_alike(datasets: dict[str, Dataset]) -> None:
    (first_name, first), *others = datasets.items()
    hints = {
        "classes": " Set data.labels=false to ignore classes.",
        "captioned": " Give one `captions`.",
        "source": " Give each a `source` of the same channels and size.",
    }
    for name, other in others:
        for key, value in first.spec:
            if value != getattr(other.spec, key):
                raise PosthocError(
                    f"the sets '{first_name}' and '{name}' differ in {key}: {value!s:.80} against "
                    f"{getattr(other.spec, key)!s:.80}.{hints.get(key, '')}"
                )


def _usual_holdout(datasets: Collection[Dataset]) -> int:
    """A fifth, then 80 items, a tenth from 800 on, and at most 2,000. Stored runs rely on this rule."""
    count = sum(map(len, datasets))
    if count < 10 or min(map(len, datasets)) < 2:
        return 0
    return min(count // 5, max(80, count // 10), 2000)


def _hold_out(
    datasets: dict[str, Dataset], holdout: float, forgiving: set[str]
) -> tuple[dict[str, Dataset], Dataset | None]:
    """Take the same share from every set. The choice does not depend on the run's seed.

    In the `forgiving` sets, a training item stands in for one that turns out to be damaged.
    """
    share = holdout if holdout < 1 else holdout / sum(map(len, datasets.values()))
    train: dict[str, Dataset] = {}
    held: list[Dataset] = []
    for name, dataset in datasets.items():
        if not holdout:
            train[name] = Forgiving(dataset, np.arange(len(dataset))) if name in forgiving else dataset
            continue
        count = max(1, round(share * len(dataset)))
        if count >= len(dataset):
            raise PosthocError(f"data.holdout={holdout:g} leaves none of {len(dataset):,} items to train on.")
        order = Noise.of(range(len(dataset)), "holdout").keys.argsort().numpy()
        whole = Forgiving(dataset, np.sort(order[count:])) if name in forgiving else dataset
        train[name] = Subset(whole, np.sort(order[count:]))
        held.append(Subset(whole, np.sort(order[:count])))
    return train, join(held) if held else None
