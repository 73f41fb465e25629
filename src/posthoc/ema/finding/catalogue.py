"""Every weight file of a folder, either placed in a run or left out for a reason."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from posthoc.ema.checkpoint import LeftOut
from posthoc.ema.finding import foreign
from posthoc.ema.finding.dating import arrange, undated
from posthoc.ema.finding.foreign import EDM2_NAME, EMA_PYTORCH_NAME, ReadOptions
from posthoc.ema.finding.found import Found
from posthoc.ema.finding.names import SEPARATORS, Name, split_suffix
from posthoc.ema.finding.opening import (
    SHARD,
    TRAINING_STATE,
    UNREAD_SUFFIXES,
    file_checkpoint,
    folder_checkpoint,
    holds_weights,
    is_made_by_posthoc,
    open_checkpoint,
)
from posthoc.ema.finding.runs import group, join_parts, mark_incomplete, misfits
from posthoc.ema.finding.trainers import read_name
from posthoc.ema.finding.trainings import tell_apart
from posthoc.ema.snapshots import (
    RESULT_FORMAT,
    RESULT_PREFIX,
    Snapshot,
    own_snapshot,
    parse_snapshot_name,
    record_of,
)
from posthoc.errors import PosthocError
from posthoc.weights.files import open_weight_file, read_contents, starts_like_weights
from posthoc.weights.layout import TensorFile

SNAPSHOTS = "snapshots"  # the subfolder in which runs and callbacks keep them
_UNREAD_SUFFIXES = (*UNREAD_SUFFIXES, ".npz")
_NO_STEP = "a folder whose name tells no step"
_AN_OUTPUT = "an average made from snapshots"

Members = list[Snapshot | PosthocError]  # with an error in place of each snapshot that cannot be read


@dataclass
class Catalogue:
    folder: Path | str  # as messages call it
    runs: dict[str, Members] = field(default_factory=lambda: defaultdict(list))
    left_out: list[LeftOut] = field(default_factory=list)
    unreadable: dict[str, list[LeftOut]] = field(default_factory=dict)  # the files behind each run's errors
    doubtful: set[str] = field(default_factory=set)  # runs whose files can be read, but not put in order
    spares: dict[str | None, list[Found]] = field(default_factory=lambda: defaultdict(list))
    """Models that tell no step, by their run. Under None are those that may be any run's."""
    overwritten: set[str] = field(default_factory=set)  # runs that a later one of the same name followed
    sign: str = ""  # by which those were told apart


def _reason_by_name(path: Path) -> LeftOut | None:
    is_a_winner = split_suffix(path)[0] == "best" and path.with_name("sweep.json").is_file()
    if is_a_winner or is_made_by_posthoc(path):
        return LeftOut(path, "posthoc put it there", expected=True)
    if path.is_dir():
        return None
    if path.name.endswith(_UNREAD_SUFFIXES):
        return LeftOut(path, "a format that is not read", expected=path.suffix == ".npz")
    if path.name.startswith("training-state-") or TRAINING_STATE.fullmatch(path.name):
        return LeftOut(path, "training state", expected=True)
    if SHARD.search(path.name):
        return LeftOut(path, "a shard of a model that tells no step")
    is_snapshot = parse_snapshot_name(path.name) or EDM2_NAME.fullmatch(path.name)
    if path.name.startswith(f"{RESULT_PREFIX}-") and not is_snapshot:
        return LeftOut(path, _AN_OUTPUT, expected=True)
    return None


def _may_hold_weights(path: Path, name: Name) -> bool:
    if path.name.startswith("."):
        return False
    if path.is_dir():
        return (name.numbered and "checkpoint" in name.run and not name.epoch) or holds_weights(path)
    if split_suffix(path)[1] or path.name.endswith(_UNREAD_SUFFIXES):
        return path.is_file() or not path.exists()  # A broken link is reported; a pipe would block.
    return path.is_file() and starts_like_weights(path)


def _name(path: Path, options: ReadOptions) -> Name:
    if own := parse_snapshot_name(path.name):
        return Name(own[0], step=own[1])
    if match := EDM2_NAME.fullmatch(path.name):
        return Name(match[1], step=int(match[2]))
    if match := EMA_PYTORCH_NAME.fullmatch(path.name):
        return Name("ema", step=int(match[2]))
    return read_name(split_suffix(path)[0], options.step_pattern)


def _open_file(path: Path, name: Name, options: ReadOptions) -> Snapshot | Found | LeftOut:
    if EDM2_NAME.fullmatch(path.name) and (file := open_weight_file(path, options.key)).kind == "edm2":
        return LeftOut(path, _AN_OUTPUT, True) if record_of(file) else foreign.edm2_snapshot(file, options)
    contents = read_contents(path)
    file = TensorFile(path, contents.kind, contents.sets.get("", {}), contents.metadata)
    if record := record_of(file):
        return LeftOut(path, _AN_OUTPUT, True) if record["format"] == RESULT_FORMAT else own_snapshot(file)
    match = EMA_PYTORCH_NAME.fullmatch(path.name)
    if match and "initted" in file.entries:
        return foreign.ema_pytorch_snapshot(file, int(match[1]), int(match[2]), options)
    if not contents.sets and (path.suffix == ".pkl" or not name.numbered):
        return LeftOut(path, "it holds no named tensors", expected=True)
    checkpoint = file_checkpoint(contents, options.key)
    if split_suffix(path)[1] in ("", ".pkl"):
        checkpoint.facts.aside = "the other checkpoints are of another kind of file"
    return Found(path, name, checkpoint)


def _open(path: Path, name: Name, options: ReadOptions) -> Snapshot | Found | LeftOut:
    try:
        if not path.is_dir():
            return _open_file(path, name, options)
        if name.numbered or name.marks or (path / "trainer_state.json").exists():
            return Found(path, name, folder_checkpoint(path, options.key, path.parent))
        return LeftOut(path, _NO_STEP)
    except PosthocError as error:
        return Found(path, name, error=error) if name.numbered else LeftOut(path, str(error).rstrip("."))


def snapshot_folder(path: Path) -> Path:
    """Where a run keeps its snapshots. Any other folder stands for itself."""
    return path / SNAPSHOTS if (path / SNAPSHOTS).is_dir() and (path / "config.yaml").is_file() else path


def _paths(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise PosthocError(f"{folder} is not a folder." if folder.exists() else f"{folder} does not exist.")
    paths = sorted(folder.iterdir())
    inner = sorted((folder / SNAPSHOTS).iterdir()) if (folder / SNAPSHOTS).is_dir() else []
    if any(parse_snapshot_name(path.name) for path in inner):
        return [path for path in paths if path.name != SNAPSHOTS] + inner
    return paths


def _groups(found: list[Found], prefix: str | None) -> dict[str, list[Found]]:
    groups = group(found, prefix)
    if prefix and prefix not in groups:  # The start of file names also chooses a run.
        starts = tuple(prefix + separator for separator in SEPARATORS)
        starts += (prefix,) if prefix.lower().endswith(("epoch", "ep")) else ()
        chosen = group([item for item in found if item.path.name.startswith(starts)])
        if len(chosen) == 1:
            return {prefix: chosen.popitem()[1]}
    return groups


def _trainings(catalogue: Catalogue, everything: list[Found], options: ReadOptions) -> dict[str, list[Found]]:
    """The files of each training, by the name that --inprefix takes."""
    everything, partial = join_parts(everything, options.prefix, options.step_pattern)
    catalogue.left_out += partial
    trainings: dict[str, list[Found]] = {}
    for run, members in _groups(everything, options.prefix).items():
        reasons = misfits(members)
        catalogue.left_out += [LeftOut(found.path, reason) for found, reason in reasons.items()]
        groups, sign = tell_apart([found for found in members if found not in reasons])
        names = [f"{run}-run{number}" for number in range(1, len(groups) + 1)] if sign else [run]
        catalogue.overwritten |= set(names[:-1])
        catalogue.sign = catalogue.sign or sign
        trainings |= dict(zip(names, groups, strict=True))
    return trainings


def _place(catalogue: Catalogue, everything: list[Found], options: ReadOptions) -> None:
    """Add other trainers' checkpoints to the runs."""
    dated, strays = [], []
    has_main = bool(catalogue.runs) or any(
        found.checkpoint and found.name.numbered and not found.facts.aside for found in everything
    )
    for run, members in _trainings(catalogue, everything, options).items():
        mark_incomplete(members)
        readable = [found for found in members if found.checkpoint]
        if has_main and run != options.prefix and readable and all(found.facts.aside for found in readable):
            catalogue.left_out += [LeftOut(found.path, readable[0].facts.aside or "") for found in members]
            continue
        items: Members = [found.error for found in members if found.error]
        try:
            by_pattern = bool(options.step_pattern)
            order = arrange(readable, by_pattern=by_pattern, is_alone=not has_main) if readable else None
        except PosthocError as error:
            catalogue.runs[run] += [error, *items]
            catalogue.doubtful.add(run)
            continue
        if order and not any(found.time is not None for found in readable):
            strays += readable
        elif order:
            items += [foreign.checkpoint_snapshot(found, run, order.unit) for found in order.checkpoints]
            catalogue.left_out += order.left_out
            catalogue.spares[run] += order.spares
            dated += order.checkpoints
        if items:
            catalogue.runs[run] += items
            errors = [LeftOut(found.path, str(found.error).rstrip(".")) for found in members if found.error]
            catalogue.unreadable[run] = errors
    catalogue.left_out += [undated(found, dated) for found in strays]
    catalogue.spares[None] += strays


def _drop_false_runs(catalogue: Catalogue, prefix: str | None) -> None:
    """Runs of which nothing can be read, and what EDM2's own tool wrote, do not compete with a real run."""
    runs = catalogue.runs
    if len(runs) > 1 and prefix != RESULT_PREFIX:
        outputs = [item for item in runs.pop(RESULT_PREFIX, []) if isinstance(item, Snapshot)]
        catalogue.left_out += [LeftOut(item.path, _AN_OUTPUT, expected=True) for item in outputs]
    readable = {name for name, run in runs.items() if any(isinstance(item, Snapshot) for item in run)}
    if readable or catalogue.doubtful:
        for name in catalogue.unreadable.keys() - readable - {prefix}:
            runs.pop(name, None)
            catalogue.left_out += catalogue.unreadable[name]


def _completed(catalogue: Catalogue, checkpoints: list[Found], options: ReadOptions) -> Catalogue:
    _place(catalogue, checkpoints, options)
    _drop_false_runs(catalogue, options.prefix)
    catalogue.runs = dict(catalogue.runs)
    catalogue.left_out.sort()
    return catalogue


def _top_models(folder: Path) -> list[Found]:
    """Trainers save the finished model in their output folder, around or above the checkpoints."""
    homes = [folder, folder.parent] if folder.name == "checkpoints" else [folder]
    signs = ("*config.json", "model_index.json", "*.safetensors.index.json", "model.safetensors")
    homes = [home for home in homes if any(any(home.glob(sign)) for sign in signs)]
    return [Found(home, Name(""), label=f"the model in {home.resolve().name}") for home in homes]


def catalogue_folder(folder: Path, options: ReadOptions) -> Catalogue:
    catalogue, checkpoints = Catalogue(folder), []
    for path in _paths(folder):
        name = _name(path, options)
        if not _may_hold_weights(path, name):
            continue
        tracked = parse_snapshot_name(path.name) or EDM2_NAME.fullmatch(path.name)
        if tracked and options.prefix not in (None, name.run):
            catalogue.runs.setdefault(name.run, [])  # Unread, but its name may be suggested.
            continue
        item = _reason_by_name(path) or _open(path, name, options)
        if isinstance(item, Found):
            checkpoints.append(item)
        elif isinstance(item, LeftOut):
            catalogue.left_out.append(item)
            catalogue.spares[None] += [Found(path, name)] if item.reason == _NO_STEP else []
        elif item.time > 0:
            catalogue.runs[item.prefix].append(item)
        else:
            catalogue.left_out.append(LeftOut(path, "saved before training", expected=True))
    if any(re.fullmatch(r"checkpoint[-_]\d+", found.path.name) for found in checkpoints):
        catalogue.spares[None][:0] = _top_models(folder)
    return _completed(catalogue, checkpoints, options)


def catalogue_revisions(name: str, revisions: dict[str, Path], options: ReadOptions) -> Catalogue:
    """Of a run on the Hub, whose files go by their revisions' names."""
    checkpoints = []
    for label, path in revisions.items():
        found = Found(path, read_name(label, options.step_pattern), label=label)
        try:
            found.checkpoint = open_checkpoint(path, options.key)
        except PosthocError as error:
            found.error = error
        checkpoints.append(found)
    return _completed(Catalogue(name), checkpoints, options)
