"""What a run's owner would ship without posthoc: the trainer's best, its EMA, its finished file."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from posthoc.ema.checkpoint import Checkpoint, are_copies, entries_of
from posthoc.ema.finding.found import Found
from posthoc.ema.finding.opening import open_checkpoint
from posthoc.ema.ranking import worst_first
from posthoc.ema.snapshots import Snapshot
from posthoc.errors import PosthocError, quietly
from posthoc.weights.layout import Entry

BaselineRole = Literal["best", "ema", "finished"]
_EMA = re.compile(r"(?i)(?<![a-z])ema(?![a-z])")
_A_START = re.compile(
    r"(?i)(?<![a-z])(base|pretrain(ed)?|init(ial)?|orig(inal)?|ref|teacher|release)(?![a-z])"
)


class Baseline(NamedTuple):
    role: BaselineRole
    name: str
    snapshot: Snapshot
    """One of the run's own, or else one that has their tensors' names and gives outputs of their form."""


def _by_model(checkpoint: Checkpoint) -> dict[str, dict[str, Entry]]:
    models: dict[str, dict[str, Entry]] = defaultdict(dict)
    for prefix, file in checkpoint.files:
        models[prefix] |= file.entries
    return models


def _shapes(entries: dict[str, Entry]) -> dict[str, tuple[int, ...]]:
    return {name: entry.shape for name, entry in entries.items()}


def _kind(checkpoint: Checkpoint) -> str:
    return "folder" if checkpoint.places else checkpoint.path.suffix


def _in_form_of(last: Snapshot, other: Checkpoint) -> Snapshot | None:
    """`other` as one of the run's checkpoints, if it has all their models. A finished pipeline has more."""
    assert last.origin
    theirs, entries = _by_model(other), dict[str, Entry]()
    for prefix, ours in _by_model(last.origin).items():
        alike = [name for name in theirs if _shapes(theirs[name]) == _shapes(ours)]
        if not alike:
            return None
        twin = theirs.pop(prefix if prefix in alike else alike[0])
        entries |= {prefix + name: entry for name, entry in twin.items()}
    snapshot = replace(last, entries=entries, marks=frozenset(), figure=other.facts.figure, label="")
    is_whole = other.entries.keys() == entries.keys() and other.is_shared == last.origin.is_shared
    if is_whole and _kind(other) == _kind(last.origin):
        return replace(snapshot, path=other.path, files=other.files, origin=other)
    return replace(snapshot, path=other.files[0][1].path if other.is_shared else other.path)


def _role(found: Found, run: str) -> BaselineRole | None:
    name = found.path.name.replace(run, "")
    if "best" in found.name.marks:
        return "best"
    if found.label:  # The model at the top of the trainer's folder.
        return "finished"
    if _EMA.search(name):
        return "ema"
    return None if _A_START.search(name) else "finished"


def _of_spare(found: Found, snapshots: Sequence[Snapshot], key: str | None) -> Baseline | None:
    role, snapshot = _role(found, snapshots[-1].prefix), None
    with suppress(PosthocError):  # It is named as left out already.
        if role:
            snapshot = _in_form_of(snapshots[-1], found.checkpoint or open_checkpoint(found.path, key))
    if role is None or snapshot is None:
        return None
    original = next(
        (item for item in reversed(snapshots) if are_copies(item.entries, snapshot.entries)), None
    )
    return Baseline(role, found.label or found.path.name, original or snapshot)


def find_baselines(snapshots: Sequence[Snapshot], spares: Sequence[Found], key: str | None) -> list[Baseline]:
    """`spares` are the files beside the run that are not on its timeline. A model comes once in each role."""
    last = snapshots[-1]
    if last.origin is None:
        return []
    found = [Baseline("best", item.name, item) for item in snapshots if "best" in item.marks]
    found += filter(None, (_of_spare(spare, snapshots, key) for spare in spares))
    found += [Baseline("finished", item.name, item) for item in snapshots if "last" in item.marks]
    if not any(baseline.role == "best" for baseline in found):
        with suppress(PosthocError), quietly():  # No figures are stored, or they cannot be compared.
            best = worst_first(snapshots)[-1]
            found.insert(0, Baseline("best", best.name, best))
    for item in dict.fromkeys([*(baseline.snapshot for baseline in found), last]):
        if item.origin and item.origin.has_ema and item.origin.path == item.path:
            entries = item.entries | entries_of(item.origin.mirrors)
            ema = replace(item, entries=entries, label=f"the EMA in {item.name}")
            found.append(Baseline("ema", ema.name, ema))
    unique: list[Baseline] = []
    for baseline in found:
        peers = [other.snapshot for other in unique if other.role == baseline.role]
        if not any(are_copies(peer.entries, baseline.snapshot.entries) for peer in peers):
            unique.append(baseline)
    return unique
