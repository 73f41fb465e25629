"""The check of `data.source.path`: every target has one source, of a size and a length that fit it."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from posthoc.data.config import DataConfig, SetConfig, SourceConfig
from posthoc.data.files.decoding import Trait
from posthoc.data.files.stores import suffix_of
from posthoc.data.findings import Findings
from posthoc.data.readers.layouts import MEDIA_SUFFIXES
from posthoc.data.readers.matching import partners
from posthoc.data.sets.inventory import Inventory, take_inventory
from posthoc.data.types import DataSpec
from posthoc.errors import PosthocError

_MOST_RATIOS_TRIED = 64
_UNEVEN = 1.1
"""Ratios of heights and of widths that differ by more than this factor are not just rounded otherwise."""

Ratio = tuple[float, float]
"""A target's height and width over its source's."""


def source_size(config: SourceConfig, spec: DataSpec, ratio: Ratio | None = None) -> tuple[int, int]:
    """The height and width that sources are served in, beside targets of `spec`. `ratio` is the files'."""
    if config.resolution:
        return config.resolution
    if config.shrink is None:
        assert ratio
        return max(1, round(spec.height / ratio[0])), max(1, round(spec.width / ratio[1]))
    if spec.height % config.shrink or spec.width % config.shrink:
        raise PosthocError(
            f"data.source.shrink={config.shrink} needs sides divisible by {config.shrink}, and the data is "
            f"{spec.height}x{spec.width}. Change it, or data.resolution."
        )
    return spec.height // config.shrink, spec.width // config.shrink


@dataclass
class Pairs(Inventory):
    """The targets of the whole pairs. Every other file of either side is among the `findings`."""

    sources: Inventory
    """In the targets' order."""
    config: SourceConfig
    ratio: Ratio

    def source_shape(self, targets: DataSpec) -> DataSpec:
        height, width = source_size(self.config, targets, self.ratio)
        # Cropping or padding to other proportions would leave another part of the scene than the target's.
        expected = (targets.height / self.ratio[0], targets.width / self.ratio[1])
        aligned = _in_proportion(np.array([expected]), np.array([(height, width)]))[0]
        if not aligned and self.options.fit != "stretch":
            raise PosthocError(
                f"sources of {height}x{width} would show another part of the picture than targets of "
                f"{targets.height}x{targets.width}. Give data.source.resolution the targets' proportions."
            )
        is_grey = (self.sources.facts["traits"] & Trait.GREY).all() and not self.options.transforms
        channels = self.config.channels or (1 if is_grey else max(3, targets.channels))
        return DataSpec(channels=channels, height=height, width=width, frames=targets.frames)


def _sizes(inventory: Inventory) -> np.ndarray:
    return np.stack([inventory.facts["height"], inventory.facts["width"]], axis=1).astype(np.float64)


def _fits(targets: np.ndarray, sources: np.ndarray, ratio: Ratio | np.ndarray) -> np.ndarray:
    """Whether each pair of (N, 2) sizes has `ratio`, with the smaller picture's sides rounded either way."""
    return np.asarray((np.abs(targets - sources * ratio) < np.maximum(ratio, 1)).all(axis=1))


def _in_proportion(targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Whether some one ratio fits both sides of each pair."""
    return _fits(targets, sources, targets.sum(1, keepdims=True) / sources.sum(1, keepdims=True))


def _usual_ratio(targets: np.ndarray, sources: np.ndarray) -> Ratio:
    """The one that most pairs fit. A whole number wins a tie, since sides may have been rounded."""
    ratios = [(down, across) for down, across in (targets / sources).tolist()]
    common = [ratio for ratio, _ in Counter(ratios).most_common(_MOST_RATIOS_TRIED)]
    whole = float(max(1, round(np.median(ratios))))
    return max([(whole, whole), *common], key=lambda ratio: _fits(targets, sources, ratio).sum())


def _kept(inventory: Inventory, rows: np.ndarray) -> Inventory:
    return replace(inventory, usable=inventory.usable[rows], facts=inventory.facts[rows])


def _by_name(
    targets: Inventory, sources: Inventory, config: SourceConfig, findings: Findings
) -> tuple[Inventory, Inventory]:
    """The usable items that have one usable partner, row for row. The others go into `findings`."""
    ours, theirs = targets.listing, sources.listing
    is_one_file = suffix_of(config.path or "") in MEDIA_SUFFIXES and len(ours.names) == len(theirs.names) == 1
    found = [[0]] if is_one_file else partners(ours, theirs, config.ending)
    lacking = f"has no source in {theirs.origin}"
    has_pairs = any(found)
    if theirs.names and not has_pairs:
        lacking += f", whose names are like {theirs.names[0]} (data.source.ending chooses by an ending)"
    source_rows = {place: row for row, place in enumerate(sources.usable.tolist())}
    rows = []
    for row, place in enumerate(targets.usable.tolist()):
        own = found[place]
        if len(own) != 1:
            several = " and ".join(theirs.where(theirs.names[other]) for other in own[:2])
            reason = f"has several sources, {several}" if own else lacking
            findings.unusable(ours.where(ours.names[place]), reason)
        elif own[0] in source_rows:
            rows.append((row, source_rows[own[0]]))
    for place in sorted(source_rows.keys() - {place for own in found for place in own}):
        name = theirs.names[place]
        if has_pairs and not name.rpartition(".")[0].endswith(config.ending):
            findings.leave_out([theirs.where(name)], f"does not end in {config.ending}, as sources do")
        else:
            findings.unusable(theirs.where(name), f"has no target in {ours.origin}")
    target_rows, partner_rows = np.array(rows, dtype=np.int64).reshape(-1, 2).T
    return _kept(targets, target_rows), _kept(sources, partner_rows)


def _misfits(targets: Inventory, sources: Inventory, config: SourceConfig) -> tuple[Ratio, dict[int, str]]:
    """The usual ratio of sizes, and what is wrong with the source in each row that is no match."""
    large, small = _sizes(targets), _sizes(sources)
    if not len(large):
        return (1, 1), {}
    ratio = _usual_ratio(large, small)
    fits = _fits(large, small, ratio)
    if config.shrink:
        stated = _fits(large, small, (config.shrink, config.shrink))
        if not stated.any():
            raise PosthocError(
                f"data.source.shrink is {config.shrink}, but the pictures of {targets.listing.origin} are "
                f"{ratio[0]:.3g} times as high and {ratio[1]:.3g} times as wide as their sources in "
                f"{sources.listing.origin}. Set data.source.shrink=null to take them as they are."
            )
        ratio, fits = (config.shrink, config.shrink), stated
    elif config.resolution and (proportional := _in_proportion(large, small)).sum() > fits.sum():
        ratio, fits = (ratio[0], ratio[0]), proportional
    reasons = {}
    for row in np.flatnonzero(~fits | (targets.facts["depth"] != sources.facts["depth"])).tolist():
        target = targets.listing.where(targets.listing.names[targets.usable[row]])
        if fits[row]:
            frames = [side.facts["depth"][row] for side in (sources, targets)]
            reasons[row] = f"has {frames[0]:,} frames, and its target {target} has {frames[1]:,}"
        else:
            own, other, right = (
                "{:.0f}x{:.0f}".format(*s) for s in (small[row], large[row], large[row] / ratio)
            )
            reasons[row] = f"is {own}, and its target {target} is {other}, which calls for {right}"
    return ratio, reasons


def _paired(targets: Inventory, sources: Inventory, config: SourceConfig) -> Pairs:
    ours, theirs = targets.listing, sources.listing
    if ours.kind != theirs.kind or ours.kind not in ("images", "clips"):
        raise PosthocError(
            f"{ours.origin} holds {ours.kind} and its source {theirs.origin} holds {theirs.kind}. "
            "Pairs are two images or two clips."
        )
    # One folder may be both sides, as when grey pictures are to be coloured.
    known = set(targets.findings.all)
    findings = Findings(targets.findings.all + [new for new in sources.findings.all if new not in known])
    targets, sources = _by_name(targets, sources, config, findings)
    ratio, reasons = _misfits(targets, sources, config)
    for row, reason in reasons.items():
        findings.unusable(theirs.where(theirs.names[sources.usable[row]]), reason)
    if max(ratio) > _UNEVEN * min(ratio):
        findings.warn(
            f"the targets are {ratio[0]:.3g} times as high as their sources in {theirs.origin}, but "
            f"{ratio[1]:.3g} times as wide. Each source is taken to show the whole of its target."
        )
    whole = np.delete(np.arange(len(targets.usable)), list(reasons))
    targets = replace(_kept(targets, whole), findings=findings)
    return Pairs(**vars(targets), sources=_kept(sources, whole), config=config, ratio=ratio)


def take_stock(options: SetConfig, config: DataConfig, *, thorough: bool = False) -> Inventory:
    """`take_inventory`, of pairs if the set reads its sources from files."""
    targets, source = take_inventory(options, config, thorough=thorough), options.source
    if not (source and source.path):
        return targets
    size = source.resolution
    if source.shrink and len(targets.facts):
        # Where a pack has several sizes, this chooses one.
        size = (
            int(targets.facts["height"][0]) // source.shrink,
            int(targets.facts["width"][0]) // source.shrink,
        )
    unannotated = {"labels": False, "captions": "", "label_column": None, "caption_column": None}
    sources = take_inventory(
        options.model_copy(update={"path": source.path, **unannotated}),
        config.model_copy(update={"resolution": size, "frames": targets.frames}),
        thorough=thorough,
    )
    return _paired(targets, sources, source)
