"""Finding the snapshots of one run in a folder."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from posthoc.ema.checkpoint import LeftOut, are_copies
from posthoc.ema.finding.catalogue import Catalogue, catalogue_folder, catalogue_revisions, snapshot_folder
from posthoc.ema.finding.foreign import ReadOptions
from posthoc.ema.finding.found import Found
from posthoc.ema.finding.revisions import fetch_revisions, names_revisions
from posthoc.ema.profiles import PowerProfile
from posthoc.ema.snapshots import Snapshot, check_alike
from posthoc.errors import PosthocError, suggestion, warn
from posthoc.storage.remote import localise
from posthoc.weights.layout import DamagedFile

_MOST_NAMED = 12


@dataclass
class Beside:
    """What lies beside a run's snapshots, or within them, and is in no average."""

    left_out: list[LeftOut] = field(default_factory=list)
    spares: list[Found] = field(default_factory=list)  # those of them that may be baselines


def read_catalogue(name: str | os.PathLike[str], options: ReadOptions) -> Catalogue:
    """Of a folder, one of our runs, a folder on the Hub, or a repository's revisions."""
    if names_revisions(name):
        return catalogue_revisions(str(name), fetch_revisions(str(name)), options)
    return catalogue_folder(snapshot_folder(localise(name)), options)


def shown_name(path: Path, folder: Path | str) -> str:
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name


def _describe(left_out: list[LeftOut], folder: Path | str) -> str:
    by_reason: dict[str, list[str]] = {}
    for path, reason, _ in left_out[:_MOST_NAMED]:
        by_reason.setdefault(reason, []).append(shown_name(path, folder))
    text = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
    more = len(left_out) - _MOST_NAMED
    return text + (f"; and {more:,} more, which `posthoc inspect` lists." if more > 0 else ".")


def _extent(catalogue: Catalogue, name: str) -> str:
    members = catalogue.runs[name]
    snapshots = [item for item in members if isinstance(item, Snapshot)]
    span = f", {snapshots[0].name} to {snapshots[-1].name}" if catalogue.sign and snapshots else ""
    return f"'{name}' ({len(members)} files{span})"


def _choose_run(catalogue: Catalogue, options: ReadOptions) -> str:
    folder, runs, prefix = catalogue.folder, catalogue.runs, options.prefix
    if not runs:
        raise PosthocError(
            f"{folder} holds no snapshots: none of posthoc's, no EDM2 pickles and no numbered checkpoints."
            + (f" Left out: {_describe(catalogue.left_out, folder)}" if catalogue.left_out else "")
        )
    if prefix is not None:
        if not runs.get(prefix):
            raise PosthocError(f"{folder} holds no run called '{prefix}'.{suggestion(prefix, runs)}")
        return prefix
    # What a callback tracked in a trainer's folder has seen every step, and the checkpoints only a few.
    inner = {
        name: run
        for name, run in runs.items()
        if any(isinstance(item, Snapshot) and not item.origin and item.path.parent != folder for item in run)
    }
    passed_over = sorted(runs.keys() - inner.keys()) if len(inner) == 1 else []
    for name in passed_over:
        warn(f"using snapshots/, not the checkpoints beside it. For those, use --inprefix (prefix=) {name}.")
    runs = inner or runs
    readable = catalogue.doubtful or any(isinstance(item, Snapshot) for run in runs.values() for item in run)
    if len(runs) > 1 and readable:
        listed = " and ".join(_extent(catalogue, name) for name in list(runs)[:6])
        cure = "Choose one with --inprefix."
        if options.skip_bad is None:
            cure = (
                "Move all but one away, or choose one with prefix= (the --inprefix of posthoc reconstruct)."
            )
        if catalogue.sign:
            cure = f"Several trainings saved under one name, the latest last: {catalogue.sign}. {cure}"
        elif all(len(run) == 1 for run in runs.values()):
            cure += " If they are one run, --step_pattern tells which number in a name is the step."
        raise PosthocError(f"{folder} holds {len(runs)} runs: {listed}. {cure}")
    return next(iter(runs))


def leave_out(error: PosthocError, options: ReadOptions) -> LeftOut:
    """Go on without a damaged file if that is allowed, or else say how to allow it."""
    if not isinstance(error, DamagedFile):
        raise error
    if not options.skip_bad:
        cure = "Move it out of that folder" if options.skip_bad is None else "Use --skip-bad"
        raise PosthocError(f"{error} {cure} to go on without it.") from error
    warn(f"{error} Going on without it.")
    return LeftOut(Path(str(error.path)), error.reason)


def _without_twins(snapshots: list[Snapshot]) -> list[Snapshot]:
    unique: dict[object, Snapshot] = {}
    for snapshot in sorted(snapshots, key=lambda item: (item.time, item.path.suffix != ".safetensors")):
        first = unique.setdefault((snapshot.time, snapshot.profile), snapshot)
        same_name = first.path.stem == snapshot.path.stem
        is_copy = first.checksum == snapshot.checksum if first.checksum else same_name
        if not is_copy:
            raise PosthocError(
                f"{first.path} and {snapshot.path} are both at {snapshot.time:,} {snapshot.unit}, so they "
                "seem to be of two runs. Move one run to another folder."
            )
    return list(unique.values())


def _with_stds(folder: Path | str, snapshots: list[Snapshot], stds: list[float]) -> list[Snapshot]:
    lengths = {item: item.profile.std for item in snapshots if isinstance(item.profile, PowerProfile)}
    for std in stds:
        if not any(abs(std - length) < 1e-9 for length in lengths.values()):
            found = ", ".join(map(str, sorted(set(lengths.values())))) or "none"
            raise PosthocError(f"{folder} holds no snapshot with std {std}. It has: {found}.")
    return [item for item, length in lengths.items() if any(abs(std - length) < 1e-9 for std in stds)]


def _spares(catalogue: Catalogue, run: str) -> list[Found]:
    """A model that may be any run's is not this one's if it was overwritten, or is a copy of another's."""
    others = [item for name, items in catalogue.runs.items() if name != run for item in items]
    foreign = [item.entries for item in others if isinstance(item, Snapshot) and item.origin]
    shared = [] if run in catalogue.overwritten else catalogue.spares[None]
    return catalogue.spares[run] + [
        found
        for found in shared
        if not (found.checkpoint and any(are_copies(found.checkpoint.entries, other) for other in foreign))
    ]


def find_snapshots(catalogue: Catalogue, options: ReadOptions) -> tuple[list[Snapshot], Beside]:
    """One run's snapshots in order of time, checked to be of one model."""
    folder, run = catalogue.folder, _choose_run(catalogue, options)
    snapshots = [item for item in catalogue.runs[run] if isinstance(item, Snapshot)]
    damaged = [leave_out(item, options) for item in catalogue.runs[run] if not isinstance(item, Snapshot)]
    if not snapshots:
        raise PosthocError(f"{folder} holds no snapshot that can be read.")
    if options.stds:
        snapshots = _with_stds(folder, snapshots, list(options.stds))
    first = snapshots[0]
    for other in snapshots:
        check_alike(first, other)
        if (other.kind, other.run) != (first.kind, first.run):
            raise PosthocError(
                f"{first.path} and {other.path} are of two runs with the same name. Move one away."
            )
    if unsure := [snapshot for snapshot in snapshots if not snapshot.certain]:
        batch = options.training_batch
        warn(
            f"the time of {len(unsure)} snapshots is known only to the thousand; {unsure[0].path.name} "
            f"is taken to be at {unsure[0].time:,} samples. "
            + (f"Several multiples of {batch} fit its name." if batch else "--training_batch may settle it.")
        )
    last = snapshots[-1]
    left_out = catalogue.left_out + (last.origin.left_out if last.origin else [])
    if unexpected := [item for item in left_out if not item.expected]:
        warn(f"left out: {_describe(unexpected, folder)}")
    for note in last.origin.notes if last.origin else ():
        warn(f"{last.name} and those like it: {note}.")
    return _without_twins(snapshots), Beside(left_out + damaged, _spares(catalogue, run))
