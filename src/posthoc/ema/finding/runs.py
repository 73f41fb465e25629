"""Which checkpoints of a folder belong to one run."""

import re
from collections import defaultdict

from posthoc.ema.finding.found import Found
from posthoc.ema.finding.names import DEFAULT_RUN, MARK, SEPARATORS, Name, split_suffix

Runs = dict[str, list[Found]]
_SERIES = 3  # Two files may well be what is left of two runs.


def _unmarked(text: str) -> str:
    """`model_best` belongs to `model`. Lightning calls a second last.ckpt last-v1."""
    text = re.sub(r"^last-v\d*$", "", text)
    return MARK.sub("", text).strip(SEPARATORS)


def _position(found: Found) -> int | None:
    numbers = (found.facts.step, found.name.step, found.name.epoch, found.name.number)
    return next((number for number in numbers if number is not None), None)


def _by_variant(run: str, members: list[Found]) -> Runs:
    """`a-step100` and `a-step100-ema` are of two runs, but a date or a loss in a name changes within one."""
    variants: Runs = defaultdict(list)
    for found in members:
        variants[found.name.variant].append(found)
    series = sum(len(files) > 1 for files in variants.values())
    positions = [position for files in variants.values() for position in set(map(_position, files))]
    overlap = len(set(positions)) < len(positions)
    mostly_series = series > 0 and len(variants) <= len(members) / 2 + 1
    if len(variants) > 1 and (series == len(variants) or (overlap and mostly_series)):
        return {f"{run}-{variant}".rstrip("-"): files for variant, files in variants.items()}
    return {run: members}


def _owner_run(run: str, members: list[Found], runs: Runs) -> str | None:
    """The run that a trainer's best or last files belong to."""
    if not MARK.search(run):
        return None
    rest = _unmarked(run)
    if rest in runs:
        return rest
    usable = [name for name in runs if any(item.checkpoint and not item.facts.aside for item in runs[name])]
    others = [name for name in usable or runs if not MARK.search(name)]
    if len(others) != 1 or (rest and len(members) > 1 and members[0].name.numbered):
        return None
    alike = any(members[0].is_like(other) for other in runs[others[0]])
    return others[0] if alike or not rest else None


def _join_singles(runs: Runs) -> None:
    """`e1_s100`, `e2_s200`, ... differ only in numbers. They are one run if each has a step that is sure."""
    by_outline = defaultdict(list)
    for run, (found, *more) in runs.items():
        if not more and (found.facts.step is not None or found.name.step is not None):
            by_outline[re.sub(r"\d+", "", run).strip(SEPARATORS) or DEFAULT_RUN].append(run)
    for outline, singles in by_outline.items():
        if len(singles) >= _SERIES and outline not in runs:
            runs[outline] = [found for run in singles for found in runs.pop(run)]


def group(everything: list[Found], chosen: str | None = None) -> Runs:
    """`chosen` is a run that was asked for by name, and so is not merged into another."""
    series = {found.facts.run or found.name.run for found in everything if found.name.numbered}
    runs: Runs = defaultdict(list)
    for found in everything:
        stem = split_suffix(found.path)[0]
        if _unmarked(stem) in series - {DEFAULT_RUN} and not found.facts.run:
            # The 2 in `style_v2` is no step if `style_v2-000001` lies beside it.
            found.name = Name(stem, marks=found.name.marks)
        runs[found.facts.run or found.name.run].append(found)
    if chosen not in runs:
        _join_singles(runs)
    for run in [run for run in runs if run != chosen]:
        if (owner := _owner_run(run, runs[run], runs)) is not None:
            for found in runs[run]:
                found.name.variant = ""
            runs[owner] += runs.pop(run)
    return {name: files for run, members in runs.items() for name, files in _by_variant(run, members).items()}
