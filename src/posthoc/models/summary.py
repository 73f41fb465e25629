"""What `posthoc inspect` tells of a run, a folder of snapshots or one weight file, as plain values."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.catalogue import Catalogue
from posthoc.ema.finding.discovery import read_catalogue, shown_name
from posthoc.ema.finding.foreign import ReadOptions
from posthoc.ema.finding.opening import holds_weights
from posthoc.ema.finding.revisions import names_revisions
from posthoc.ema.summary import describe_model, describe_snapshots
from posthoc.errors import PosthocError
from posthoc.families.pipelines.settings import DrawSettings
from posthoc.storage.remote import localise
from posthoc.storage.text import config_in
from posthoc.training.folder import RunFolder
from posthoc.training.summary import RUN_FORMAT, summarise_run


def describe(name: str, **options: Any) -> dict[str, Any]:
    """`options` are those of `SnapshotSet.open`."""
    how = ReadOptions(**options)
    if names_revisions(name):
        return _runs(read_catalogue(name, how), how)
    path = localise(name)
    if not path.is_dir():
        return {"model": describe_model(path, how)}
    for config in (config_in(path), config_in(RunFolder(path).best)):
        if config.get("task") == "pipeline":  # It holds only a sampler, for weights that lie elsewhere.
            return {"model": _sampler_of_pipeline(config)}
    is_ours = config_in(path, RunFolder(path).blueprint.name).get("format") == RUN_FORMAT
    catalogue = read_catalogue(path, how)
    if is_ours:
        return {"run": summarise_run(path), **_runs(catalogue, how)}
    if catalogue.runs or how.prefix:
        return _runs(catalogue, how)
    if not holds_weights(path):
        raise PosthocError(f"{path} holds no run, no snapshots and no weights.")
    return {"model": _model_folder(path, how)}


def _sampler_of_pipeline(config: dict[str, Any]) -> dict[str, Any]:
    settings = DrawSettings.parse(config.get("sample", {}), "sample")
    sampler = settings.model_dump(mode="json", exclude={"fitted", "wiring", "prompts"}, exclude_defaults=True)
    fitted = settings.fitted and str(settings.fitted)
    return {"task": "pipeline", "model": config.get("model"), "fitted": fitted, "sample": sampler}


def _runs(catalogue: Catalogue, how: ReadOptions) -> dict[str, Any]:
    prefixes = [how.prefix] if how.prefix else list(catalogue.runs)
    runs = [SnapshotSet.in_catalogue(catalogue, replace(how, prefix=prefix)) for prefix in prefixes]
    described = [run.despite_damage(partial(describe_snapshots, run)) for run in runs]
    left_out = dict.fromkeys([*catalogue.left_out, *(item for run in runs for item in run.left_out)])
    named = [{"name": shown_name(path, catalogue.folder), "reason": reason} for path, reason, _ in left_out]
    return {"left_out": named, "snapshot_sets": described}


def _model_folder(path: Path, how: ReadOptions) -> dict[str, Any]:
    """A chain's next stage is described as `then`."""
    config = config_in(path)
    then = _model_folder(path / "then", how) if config.get("has_then") else None
    return {"task": config.get("task"), **describe_model(path, how), "then": then}
