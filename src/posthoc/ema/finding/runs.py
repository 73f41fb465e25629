"""Which checkpoints of a folder belong to one run."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from posthoc.ema.checkpoint import LeftOut
from posthoc.ema.finding.found import Found
from posthoc.ema.finding.names import DEFAULT_RUN, MARK, SEPARATORS, Name, split_part, split_suffix
from posthoc.ema.finding.opening import joined_parts
from posthoc.ema.finding.trainers import read_name
from posthoc.ema.finding.trainings import follow_versions
from posthoc.weights.layout import DamagedFile

Runs = dict[str, list[Found]]
_SERIES = 3  # Two files may well be what is left of two runs.
_ENDS_IN_A_NUMBER = re.compile(r"(?i).*[-_=](step|epoch)?\d+", re.DOTALL)
_WRITTEN_LAST = (
    "trainer_state.json",
    "random_states_0.pkl",
    ".metadata",
    "config.json",
    "adapter_config.json",
)


def _unmarked(text: str) -> str:
    """`model_best` belongs to `model`. Lightning calls a second last.ckpt last-v1."""
    text = re.sub(r"^last-v\d*$", "", text)
    return MARK.sub("", text).strip(SEPARATORS)


def _by_variant(run: str, members: list[Found]) -> Runs:
    """`a-step100` and `a-step100-ema` are of two runs, but a date or a loss in a name changes within one."""
    follow_versions(members)
    variants: Runs = defaultdict(list)
    for found in members:
        variants[found.name.variant].append(found)
    series = sum(len(files) > 1 for files in variants.values())
    positions = [position for files in variants.values() for position in {found.position for found in files}]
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
        owner = _owner_run(run, runs[run], runs)
        if owner is not None:
            for found in runs[run]:
                found.name.variant = ""
            runs[owner] += runs.pop(run)
    # A trainer that keeps only its best and its last has no series for them to join.
    outlines = {_unmarked(run) if MARK.search(run) else None for run in runs}
    if len(runs) > 1 and len(outlines) == 1 and not series and chosen not in runs and None not in outlines:
        return {outlines.pop() or DEFAULT_RUN: everything}
    return {name: files for run, members in runs.items() for name, files in _by_variant(run, members).items()}


def _saves_in_parts(everything: list[Found], pattern: str | None) -> dict[str, dict[str, dict[str, Found]]]:
    """Files by their run, the stem that one save's files share, and their part."""
    by_stem = {split_suffix(found.path)[0]: found for found in everything if not found.path.is_dir()}
    whole = [found for found in everything if not split_part(split_suffix(found.path)[0])[1]]
    series = {found.facts.run or found.name.run for found in whole if found.name.numbered}
    saves: dict[str, dict[str, Found]] = defaultdict(dict)
    for stem, found in by_stem.items():
        shared, part = split_part(stem)
        if part and stem not in series:
            saves[shared][part] = found
    numbered = {stem: read_name(stem, pattern).run for stem in saves if _ENDS_IN_A_NUMBER.fullmatch(stem)}
    runs: dict[str, dict[str, dict[str, Found]]] = defaultdict(dict)
    for stem, parts in saves.items():
        run = stem if stem in numbered.values() else numbered.get(stem)
        if run:
            runs[run][stem] = ({"": by_stem[stem]} if stem in by_stem else {}) | parts
    return runs


def join_parts(
    everything: list[Found], chosen: str | None, pattern: str | None
) -> tuple[list[Found], list[LeftOut]]:
    """Make one checkpoint of `NAME_250_high_noise` and `NAME_250_low_noise`. `chosen` may ask for one."""
    joined, left_out, used = [], [], set()
    for run, saves in _saves_in_parts(everything, pattern).items():
        wanted = {part for parts in saves.values() for part in parts}
        are_apart = len(wanted) == 1 or chosen in [f"{run}_{part}" for part in wanted]
        for stem, parts in saves.items():
            used |= set(parts.values())
            name = Name(run) if stem == run else read_name(stem, pattern)
            if are_apart:
                for part, found in parts.items():
                    found.name, found.facts.run = replace(name, run=f"{run}_{part}".rstrip("_")), None
                    joined.append(found)
            elif missing := wanted - parts.keys():
                reason = f"its {min(missing) or 'main'} part is missing"
                left_out += [LeftOut(found.path, reason) for found in parts.values()]
            elif broken := next((found for found in parts.values() if found.error), None):
                joined.append(Found(broken.path, name, error=broken.error))
                whole = [found for found in parts.values() if found is not broken]
                left_out += [LeftOut(found.path, f"it goes with {broken.path.name}") for found in whole]
            else:
                files = {part: found.checkpoint for part, found in parts.items() if found.checkpoint}
                checkpoint = joined_parts(files, run)
                checkpoint.facts.run = None
                joined.append(Found(checkpoint.path, name, checkpoint, label=stem))
    return [found for found in everything if found not in used] + joined, left_out


def _is_deepspeeds(found: Found) -> bool:
    return any(found.path.glob("*model_states.pt"))


def _is_in_pieces(found: Found) -> bool:
    return bool(found.checkpoint and found.checkpoint.files[0][1].kind == "sharded")


def _averaged_files(found: Found) -> frozenset[Path]:
    checkpoint = found.checkpoint
    if checkpoint is None or not checkpoint.places:
        return frozenset()
    return frozenset(checkpoint.places[file.path] for _, file in checkpoint.files)


def _states_beside_models(folders: list[Found]) -> dict[Found, str]:
    """diffusion-pipe saves the model in `epochN/`, and DeepSpeed's state in `global_stepN/`."""
    states = list(filter(_is_deepspeeds, folders))
    has_models = any(found.checkpoint and found not in states for found in folders)
    return dict.fromkeys(states, "DeepSpeed's state, to resume from") if has_models else {}


def _exports(folders: list[Found]) -> dict[Found, str]:
    """torchtitan can write its last step whole, and under transformers' names."""
    usual = list(filter(_is_in_pieces, folders))
    others = [found for found in folders if found.checkpoint and found not in usual]
    if len(others) > len(usual):
        usual, others = others, usual
    return {
        found: f"an export, whose tensors have other names than those of {usual[0].path.name}"
        for found in others
        if not found.is_like(usual[0])
    }


def _unfinished(folders: list[Found]) -> dict[Found, str]:
    """The newest folder, if it lacks a file that all the others got last."""
    if len(folders) < 2:
        return {}
    *earlier, newest = sorted(folders, key=lambda found: found.position or 0)
    for name in _WRITTEN_LAST:
        if not (newest.path / name).exists() and all((found.path / name).exists() for found in earlier):
            return {newest: f"it has no {name} yet, so its trainer may still be writing it"}
    return {}


def misfits(members: list[Found]) -> dict[Found, str]:
    """Those of a run's folders that are no checkpoints like the others, each with the reason."""
    folders = [found for found in members if found.name.numbered and found.path.is_dir()]
    reasons: dict[Found, str] = {}
    for find in (_states_beside_models, _exports, _unfinished):
        reasons |= find([found for found in folders if found not in reasons])
    return reasons


def mark_incomplete(members: list[Found]) -> None:
    """A folder that lacks a model which most of the others have is being written or deleted."""
    counts = Counter(filter(None, map(_averaged_files, members)))
    usual = max(counts, key=lambda files: (counts[files], len(files)), default=frozenset())
    for found in members:
        own = _averaged_files(found)
        if found.name.numbered and own and own < usual:
            found.checkpoint, found.error = None, DamagedFile(found.path, f"it lacks {min(usual - own)}")
