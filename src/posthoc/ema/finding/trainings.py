"""Telling two trainings apart that were saved under one name, as when an output folder is used twice."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np

from posthoc.ema.checkpoint import Facts, Session
from posthoc.ema.finding.found import Found
from posthoc.ema.summing import floats
from posthoc.weights.layout import FLOATS, Entry, Files, sample

Groups = list[list[Found]]  # the earliest training first
_JUMP = 1.5  # times the distance between the checkpoints on either side


def _training(found: Found) -> Session:
    return found.facts.training or Session()


def _position(found: Found) -> int:
    return found.position or 0


def _resumes(earlier: list[Found], later: list[Found]) -> bool:
    """Whether a session took up where the one before had stopped."""
    first, second = _training(earlier[0]), _training(later[0])
    is_later = first.started is not None and second.started is not None and first.started < second.started
    goes_on = max(map(_position, earlier)) < min(map(_position, later))
    return is_later and goes_on and first.settings == second.settings


def _by_session(members: list[Found]) -> Groups:
    sessions = defaultdict(list)
    for found in members:
        if _training(found).session:
            sessions[_training(found).session].append(found)
    # Where no start is stored, the session that got furthest came first: it would have overwritten the other.
    ordered = sorted(sessions.values(), key=lambda files: -max(map(_position, files)))
    groups: Groups = []
    for files in sorted(ordered, key=lambda files: _training(files[0]).started or 0):
        if groups and _resumes(groups[-1][::-1], files):
            groups[-1] += files
        else:
            groups.append(files)
    return groups


def _contradicts(earlier: Facts, later: Facts) -> bool:
    """A later checkpoint repeats the log of an earlier one of its own training."""
    compared = 0
    for name in earlier.log.keys() & later.log.keys():
        (steps, values), (later_steps, later_values) = earlier.log[name], later.log[name]
        _, here, there = np.intersect1d(steps, later_steps, return_indices=True)
        if not np.array_equal(values[here], later_values[there], equal_nan=True):
            return True
        compared += len(here)
    # Before anything is logged: other settings, and the earlier step was written afterwards.
    first, second = earlier.training or Session(), later.training or Session()
    return not compared and first.settings != second.settings and (first.written or 0) > (second.written or 0)


def _by_log(members: list[Found]) -> Groups:
    groups: Groups = []
    logged = [found for found in members if _training(found).written]
    for found in sorted(logged, key=_position, reverse=True):
        fitting = [group for group in groups if not _contradicts(found.facts, group[-1].facts)]
        if fitting:
            fitting[-1].append(found)
        else:
            groups.append([found])
    return groups


def _date(found: Found) -> str:
    return found.name.date or found.facts.date or ""


def _by_date(members: list[Found]) -> Groups:
    """A new training begins where the date rises and the step does not."""
    dated = [found for found in members if _date(found) and found.name.numbered and not found.name.marks]
    if len({(found.facts.step is None, found.name.step is None) for found in dated}) > 1:
        dated = [
            found for found in dated if found.facts.step is not None
        ]  # Steps do not compare with epochs.
    groups: Groups = []
    for found in sorted(dated, key=lambda found: (_date(found), _position(found))):
        before = groups[-1][-1] if groups else None
        if before and (_position(found) > _position(before) or found.is_copy_of(before)):
            groups[-1].append(found)
        else:
            groups.append([found])
    return groups


def _distance(first: Found, second: Found) -> float:
    """Between two checkpoints' weights, judged by a part of every tensor."""
    if not (first.checkpoint and second.checkpoint and first.is_like(second)):
        return math.inf
    squares, theirs = 0.0, second.checkpoint.entries
    with Files() as files, np.errstate(all="ignore"):
        for name, entry in first.checkpoint.entries.items():
            if {entry.dtype, theirs[name].dtype} <= set(FLOATS) and not name.endswith("running_var"):
                ours, other = (_sampled(item, files) for item in (entry, theirs[name]))
                squares += float(np.nansum(np.square(ours - other)))
    return math.sqrt(squares)


def _sampled(entry: Entry, files: Files) -> np.ndarray:
    bits = np.frombuffer(sample(entry, files), floats.bits_type(entry.dtype))
    return floats.decode(bits, entry.dtype).astype(float)


def _file_time(found: Found) -> float:
    assert found.checkpoint
    with suppress(OSError):
        return found.checkpoint.files[0][1].path.stat().st_mtime
    return 0.0


def _by_jump(members: list[Found]) -> Groups:
    """For trainers that store no sign: the early steps were written last, and the weights jump after them.

    Neither counts alone. Copies have file times in any order, and weights jump where the rate is raised.
    """
    files = [found for found in members if found.checkpoint and found.name.numbered and not found.name.marks]
    if any(found.facts.log or _training(found).session for found in files):
        return []
    files.sort(key=_position)
    falls = [at for at in range(1, len(files)) if _file_time(files[at]) < _file_time(files[at - 1])]
    if len(falls) != 1 or not 2 <= falls[0] <= len(files) - 2:
        return []
    before, across, after = pairwise(files[falls[0] - 2 : falls[0] + 2])
    for usual in (before, after):
        longer = (_position(across[1]) - _position(across[0])) / max(
            1, _position(usual[1]) - _position(usual[0])
        )
        if _distance(*across) <= _JUMP * max(1, longer) * _distance(*usual):
            return []
    return [files[falls[0] :], files[: falls[0]]]


def follow_versions(members: list[Found]) -> None:
    """Give all files of Lightning's second training in a folder the `-v1` that only clashing ones get."""
    if not all(found.facts.trainer == "Lightning" for found in members):
        return
    by_step: dict[int, dict[str, Found]] = defaultdict(dict)
    for found in members:
        if found.name.numbered and re.fullmatch(r"(v\d+)?", found.name.variant):
            by_step[_position(found)][found.name.variant] = found
    clash = max(by_step.values(), key=len, default={})
    if len(clash) < 2 or any(first.is_copy_of(second) for first, second in pairwise(clash.values())):
        return
    trainings = {version: [found] for version, found in clash.items()}
    start = _position(next(iter(clash.values())))

    def distance(found: Found, version: str) -> float:
        nearest = min(trainings[version], key=lambda other: abs(_position(other) - _position(found)))
        return _distance(found, nearest)

    for found in sorted(members, key=lambda found: abs(_position(found) - start)):
        if found not in clash.values():
            found.name.variant = min(trainings, key=partial(distance, found))
            trainings[found.name.variant].append(found)


_SIGNS: dict[str, Callable[[list[Found]], Groups]] = {
    "their ss_session_id differs": _by_session,
    "their trainer_state.json tells another history": _by_log,
    "their dates rise where their steps fall": _by_date,
    "the early steps were written last, and the weights jump after them": _by_jump,
}


def tell_apart(members: list[Found]) -> tuple[Groups, str]:
    """The trainings that one run's files are of, and how that shows."""
    for sign, split in _SIGNS.items():
        groups = split(members)
        if len(groups) < 2:
            continue
        placed = {found for group in groups for found in group}
        begins = [min(map(_date, group)) for group in groups]
        # A file that shows no sign, such as the finished one, is of the last training to begin before it.
        for found in (found for found in members if found not in placed):
            before = [
                group for group, begin in zip(groups, begins, strict=True) if "" < begin <= _date(found)
            ]
            (before or groups)[-1].append(found)
        return groups, sign
    return [members], ""
