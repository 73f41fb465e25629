"""The runs that a sweep's paths hold, and the checkpoint whose form a callback's snapshots end in."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.catalogue import SNAPSHOTS
from posthoc.ema.finding.foreign import ReadOptions
from posthoc.ema.finding.opening import holds_weights
from posthoc.ema.snapshots import FOLDER_RECORD, check_alike, parse_snapshot_name
from posthoc.errors import PosthocError, warn
from posthoc.search.checkpoints.names import Naming, shapes_only
from posthoc.storage.text import config_in
from posthoc.weights.adapters import ADAPTER_CONFIG

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""How the names of BatchNorm's buffers end."""
_ADAPTER_SCALE = ("peft_type", "lora_alpha", "use_rslora", "alpha_pattern")


def open_run(name: str | os.PathLike[str], options: ReadOptions) -> SnapshotSet:
    """Of a trainer's folder, what a callback tracked in it. `find_form` then finds its checkpoints."""
    inner = Path(name, SNAPSHOTS)
    tracked = options.prefix is None and any(parse_snapshot_name(file.name) for file in inner.glob("*"))
    return SnapshotSet.open(inner if tracked else name, **asdict(options))


def one_model(path: Path, options: ReadOptions) -> SnapshotSet:
    return SnapshotSet.of_model(path, **asdict(options))


def _checkpoint_runs(folder: Path, options: ReadOptions) -> list[SnapshotSet]:
    return SnapshotSet.open_all(folder, **asdict(options))


def _runs_in(path: Path, options: ReadOptions) -> list[SnapshotSet]:
    if path.is_dir() and (runs := _checkpoint_runs(path, options)):
        return runs
    if not path.is_dir() or (holds_weights(path) and any(path.glob("*config.json"))):
        return [one_model(path, options)]
    inner = [part for part in sorted(path.iterdir()) if part.is_dir() and holds_weights(part)]
    return [run for part in inner if not _is_result(part) for run in _runs_in(part, options)]


def _is_result(folder: Path) -> bool:
    return folder.name.startswith(".") or any(
        (folder / name).exists() for name in ("sweep.json", FOLDER_RECORD)
    )


def open_soup(paths: Sequence[Path], options: ReadOptions) -> list[SnapshotSet]:
    """Each path is a run, a single model, or a folder of several runs."""
    runs = [run for path in paths for run in _runs_in(path, options)]
    if len(runs) < 2:
        raise PosthocError(
            f"a soup needs the checkpoints of at least two runs, and {', '.join(map(str, paths))} "
            f"holds {len(runs)}. Name each run's folder."
        )
    first, *others = (run.snapshots[-1] for run in runs)
    for other in others:
        check_alike(first, other)
        configs = [config_in(item.path, ADAPTER_CONFIG) for item in (first, other)]
        if key := next((key for key in _ADAPTER_SCALE if configs[0].get(key) != configs[1].get(key)), None):
            raise PosthocError(
                f"{first.path} and {other.path} differ in their {key}, so no one config fits their soup. "
                "Sweep them apart."
            )
    return runs


def _saved_in(folder: Path, options: ReadOptions) -> Iterator[SnapshotSet]:
    """The model that `save_pretrained` left among a folder's subfolders."""
    if any(folder.glob("*config.json")) and any(folder.glob("*model*.safetensors")):
        yield one_model(folder, options)


def _forms(tracked: SnapshotSet, base: Path | None) -> Iterator[SnapshotSet]:
    home, options = tracked.folder.resolve().parent, replace(tracked.options, prefix=None, stds=None)
    logged = sorted(home.glob("lightning_logs/*/checkpoints"), key=lambda path: -path.stat().st_mtime)
    for folder in filter(Path.is_dir, [home, home / "checkpoints", *logged]):
        with suppress(PosthocError):  # Whatever else lies there is not the sweep's concern.
            yield from _checkpoint_runs(folder, options)
    yield from _saved_in(home, options)
    if base:
        yield from _saved_in(base, options) if base.is_dir() else [one_model(base, options)]


def find_form(tracked: SnapshotSet, base: Path | None) -> SnapshotSet | None:
    """Checkpoints beside a callback's snapshots, or else the base, with a place for each of their tensors."""
    ours = tracked.snapshots[-1]
    needed = {name for name in ours.entries if ours.is_averaged(name) and not name.endswith(STATISTICS)}
    for form in _forms(tracked, base):
        theirs = form.snapshots[-1]
        in_model = Naming(theirs).to_model(shapes_only(theirs.entries))
        shapes = {name: tuple(tensor.shape) for name, tensor in in_model.items()}
        if all(shapes.get(name) == ours.entries[name].shape for name in needed):
            return form
    warn(
        f"no checkpoint of the same model lies beside {tracked.folder}, so the result is a plain state dict. "
        "For the model's own form, name a saved copy of it with --base."
    )
    return None
