"""Telling two trainings apart that were saved under one name, as when an output folder is used twice."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from posthoc.ema.checkpoint import Facts, Session
from posthoc.ema.finding.found import Found

Groups = list[list[Found]]  # the earliest training first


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


_SIGNS: dict[str, Callable[[list[Found]], Groups]] = {
    "their ss_session_id differs": _by_session,
    "their trainer_state.json tells another history": _by_log,
    "their dates rise where their steps fall": _by_date,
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
