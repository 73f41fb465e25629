"""Other tools' snapshots and plain checkpoints, as `Snapshot`s. A fact that no file holds is asked for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from posthoc.ema.profiles import PLAIN, PowerProfile
from posthoc.ema.snapshots import Snapshot
from posthoc.errors import PosthocError
from posthoc.storage.layout import DamagedFile, TensorFile
from posthoc.storage.text import read_json
from posthoc.storage.weight_files import INDEX, SUFFIXES, open_shards, open_weight_file

EDM2_NAME = re.compile(r"(.*)-(\d+)-(\d+\.\d+)\.pkl")
EMA_PYTORCH_NAME = re.compile(r"(\d+)\.(\d+)\.pt")
TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|sampler|scaler|rng_state|random_states|custom_checkpoint|training_args|trainer_state)"
    r"(_\d+)?\.\w+|global_step\d+|posthoc_averager\.safetensors"
)
_LABELLED_STEP = re.compile(r"(?:global_?)?(?:step|iter(?:ation)?)s?[=_-]?(\d+)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(?<![\d.])\.?(\d+)(k?)\D*$")
SHARD = re.compile(r"-\d{5}-of-\d{5}")


@dataclass(frozen=True)
class ReadOptions:
    prefix: str | None = None
    stds: Sequence[float] | None = None
    training_batch: int | None = None
    sigma_rels: Sequence[float] | None = None
    update_every: int | None = None
    key: str | None = None
    step_pattern: str | None = None
    skip_bad: bool = False


def edm2_time(path: Path, kimg: int, batch: int | None) -> tuple[int, bool]:
    """The samples that a file name's thousands stand for, and whether that is certain."""
    latest = (kimg * 1000 + 999) // (batch or 1024) * (batch or 1024)
    if latest // 1000 == kimg:
        return latest, batch is None or latest - batch < kimg * 1000
    if batch:
        raise PosthocError(f"{path}: no multiple of --training_batch {batch} lies in thousand {kimg:,}.")
    return kimg * 1000, False


def edm2_snapshot(file: TensorFile, options: ReadOptions) -> Snapshot:
    named = EDM2_NAME.fullmatch(file.path.name)
    if named is None:
        raise PosthocError(f"{file.path} is not named like PREFIX-KIMG-STD.pkl, so its length is unknown.")
    time, certain = file.metadata["nimg"], True
    if time is None:
        time, certain = edm2_time(file.path, int(named[2]), options.training_batch)
    try:
        profile = PowerProfile.from_std(float(named[3]))
    except PosthocError as error:
        raise PosthocError(f"{file.path}: {error}") from None
    copied = frozenset(file.metadata["buffers"])
    return Snapshot(
        file.path, "edm2", named[1], time, profile, file.entries, copied, files=[("", file)], certain=certain
    )


def ema_pytorch_snapshot(file: TensorFile, index: int, calls: int, options: ReadOptions) -> Snapshot:
    widths, every = options.sigma_rels, options.update_every
    if not widths or not every:
        raise PosthocError(
            f"{file.path.parent} holds ema-pytorch snapshots, which do not record how they were made. Give "
            "--sigma_rels, in their original order, and --update_every (100 if the training left it unset)."
        )
    if index >= len(widths):
        raise PosthocError(
            f"{file.path} is of average number {index + 1}, but --sigma_rels has {len(widths)}."
        )
    # ema-pytorch skips updates without adjusting its decay, so it tracks a longer average than was asked.
    exponent = (PowerProfile.from_std(widths[index]).exponent + 1) / every - 1
    if exponent <= -0.5:
        raise PosthocError(
            f"with update_every {every}, ema-pytorch's sigma_rel {widths[index]} tracked the exponent "
            f"{exponent:.2f}, which is mostly the first steps. Nothing can be reconstructed at -0.5 or below."
        )
    entries = {
        name.removeprefix("ema_model."): entry
        for name, entry in file.entries.items()
        if name.startswith("ema_model.")
    }
    # Updates fall on calls 1, every + 1, ..., and call n blends as if it were at time n + 1.
    end = (calls - 1) // every * every + 2
    profile = PowerProfile(exponent)
    return Snapshot(
        file.path, "ema-pytorch", "ema", calls, profile, entries, files=[("", file)], lead=end - calls
    )


def name_and_step(stem: str, options: ReadOptions) -> tuple[str, int | None]:
    """The run and the step that a checkpoint's name gives: `unet2-500` is step 500 of `unet2`."""
    if options.step_pattern:
        try:
            found = re.search(options.step_pattern, stem)
            step = int(found[1]) if found else None
        except (re.error, IndexError, TypeError, ValueError) as error:
            raise PosthocError(
                f"--step_pattern needs one group of digits, like 'it(\\d+)': {error}."
            ) from None
        run = stem[: found.start()] if found else stem
    elif found := _LABELLED_STEP.search(stem):
        run, step = stem[: found.start()], int(found[1])
    elif found := _LAST_NUMBER.search(stem):
        run, step = stem[: found.start()] + stem[found.end(2) :], int(found[1]) * (1000 if found[2] else 1)
    else:
        run, step = stem, None
    run = re.sub(r"(?i)(epoch[=_-]?\d+|[a-z_]+=[\d.]*)[_-]?", "", run)
    return run.strip("-_.= ") or "checkpoint", step


def checkpoint_file(file: TensorFile, run: str, named_step: int | None) -> Snapshot | None:
    stored = file.metadata.get("step" if file.kind == "torch" else "ss_steps")
    step = int(str(stored)) if str(stored).isdecimal() else named_step
    if step is None:
        return None
    return Snapshot(file.path, "checkpoint", run, step, PLAIN, file.entries, files=[("", file)])


def weight_paths(folder: Path) -> list[Path]:
    """The weight files and shard indexes in a model's folder and subfolders, safetensors by preference."""
    found = []
    # An average that the training kept beside the weights is not a plain checkpoint.
    parts = [path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.endswith("_ema")]
    for part in (path for path in [folder, *parts] if path is folder or _is_part_of_model(path)):
        paths = [path for path in sorted(part.iterdir()) if _is_part_of_model(path) and path.is_file()]
        weights = [path for path in paths if path.name.removesuffix(INDEX).endswith(SUFFIXES)]
        indexed = any(path.name.endswith(INDEX) for path in weights)
        weights = [path for path in weights if not (indexed and SHARD.search(path.name))]
        found += [path for path in weights if ".safetensors" in path.name] or weights
    return found


def _is_part_of_model(path: Path) -> bool:
    return not path.name.startswith(".") and not TRAINING_STATE.fullmatch(path.name)


def checkpoint_folder(folder: Path, run: str, step: int | None, options: ReadOptions) -> Snapshot | None:
    if (folder / "trainer_state.json").is_file():
        state = read_json(folder / "trainer_state.json")
        stored = state.get("global_step") if isinstance(state, dict) else None
        step = stored if type(stored) is int else step
    if step is None:
        return None
    paths, files = weight_paths(folder), []
    if not paths:
        raise DamagedFile(folder, "it holds no weights")
    for path in paths:
        prefix = f"{path.relative_to(folder).as_posix()}:" if len(paths) > 1 else ""
        parts = open_shards(path) if path.name.endswith(INDEX) else [open_weight_file(path, options.key)]
        files += [(prefix, file) for file in parts]
    entries = {prefix + name: entry for prefix, file in files for name, entry in file.entries.items()}
    return Snapshot(folder, "checkpoint", run, step, PLAIN, entries, files=files)
