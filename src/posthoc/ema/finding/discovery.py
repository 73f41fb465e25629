"""Finding the snapshots of one run in a folder."""

from pathlib import Path

from posthoc.ema.finding.foreign import ReadOptions
from posthoc.ema.finding.found import LeftOut
from posthoc.ema.finding.survey import Members, Survey, survey_folder
from posthoc.ema.profiles import PowerProfile
from posthoc.ema.snapshots import Snapshot, check_alike
from posthoc.errors import PosthocError, suggestion, warn
from posthoc.weights.layout import DamagedFile

_MOST_NAMED = 12


def _describe(left_out: list[LeftOut]) -> str:
    by_reason: dict[str, list[str]] = {}
    for path, reason, _ in left_out[:_MOST_NAMED]:
        by_reason.setdefault(reason, []).append(path.name)
    text = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
    more = len(left_out) - _MOST_NAMED
    return text + (f"; and {more:,} more, which `posthoc inspect` lists." if more > 0 else ".")


def _choose_run(folder: Path, survey: Survey, options: ReadOptions) -> Members:
    runs, prefix = survey.runs, options.prefix
    if not runs:
        raise PosthocError(
            f"{folder} holds no snapshots: none of posthoc's, no EDM2 pickles and no numbered checkpoints."
            + (f" Left out: {_describe(survey.left_out)}" if survey.left_out else "")
        )
    if prefix is not None:
        if not runs.get(prefix):
            raise PosthocError(f"{folder} holds no run called '{prefix}'.{suggestion(prefix, runs)}")
        return runs[prefix]
    # What a callback tracked in a trainer's folder has seen every step, and the checkpoints only a few.
    inner = {
        name: run
        for name, run in runs.items()
        if any(isinstance(item, Snapshot) and item.path.parent != folder for item in run)
    }
    passed_over = sorted(runs.keys() - inner.keys()) if len(inner) == 1 else []
    for name in passed_over:
        warn(f"using snapshots/, not the checkpoints beside it. For those, use --inprefix (prefix=) {name}.")
    runs = inner or runs
    readable = survey.doubtful or any(isinstance(item, Snapshot) for run in runs.values() for item in run)
    if len(runs) > 1 and readable:
        listed = " and ".join(f"'{name}' ({len(run)} files)" for name, run in list(runs.items())[:6])
        cure = "Choose one with --inprefix."
        if options.skip_bad is None:
            cure = (
                "Move all but one away, or choose one with prefix= (the --inprefix of posthoc reconstruct)."
            )
        if all(len(run) == 1 for run in runs.values()):
            cure += " If they are one run, --step_pattern tells which number in a name is the step."
        raise PosthocError(f"{folder} holds {len(runs)} runs: {listed}. {cure}")
    return next(iter(runs.values()))


def leave_out(error: PosthocError, options: ReadOptions) -> None:
    """Go on without a damaged file if that is allowed, or else say how to allow it."""
    if not isinstance(error, DamagedFile):
        raise error
    if not options.skip_bad:
        cure = "Move it out of that folder" if options.skip_bad is None else "Use --skip-bad"
        raise PosthocError(f"{error} {cure} to go on without it.") from error
    warn(f"{error} Going on without it.")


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


def _with_stds(folder: Path, snapshots: list[Snapshot], stds: list[float]) -> list[Snapshot]:
    lengths = {item: item.profile.std for item in snapshots if isinstance(item.profile, PowerProfile)}
    for std in stds:
        if not any(abs(std - length) < 1e-9 for length in lengths.values()):
            found = ", ".join(map(str, sorted(set(lengths.values())))) or "none"
            raise PosthocError(f"{folder} holds no snapshot with std {std}. It has: {found}.")
    return [item for item, length in lengths.items() if any(abs(std - length) < 1e-9 for std in stds)]


def find_snapshots(folder: Path, options: ReadOptions) -> list[Snapshot]:
    """One run's snapshots in order of time, checked to be of one model."""
    survey, snapshots = survey_folder(folder, options), []
    for item in _choose_run(folder, survey, options):
        if isinstance(item, Snapshot):
            snapshots.append(item)
        else:
            leave_out(item, options)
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
    if unexpected := [item for item in survey.left_out if not item.expected]:
        warn(f"left out: {_describe(unexpected)}")
    last = snapshots[-1]
    for note in last.origin.notes if last.origin else ():
        warn(f"{last.path.name} and those like it: {note}.")
    return _without_twins(snapshots)
