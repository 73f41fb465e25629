"""What `posthoc inspect` tells of a run, a folder of snapshots or one weight file, as plain values."""

from functools import partial
from pathlib import Path
from typing import Any

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.foreign import ReadOptions
from posthoc.ema.finding.opening import holds_weights
from posthoc.ema.finding.survey import snapshot_folder, survey_folder
from posthoc.ema.summary import describe_model, describe_snapshots
from posthoc.errors import PosthocError
from posthoc.storage.remote import localise
from posthoc.storage.text import config_in
from posthoc.training.folder import RunFolder
from posthoc.training.summary import RUN_FORMAT, summarise_run


def describe(name: str, **options: Any) -> dict[str, Any]:
    """`options` are those of `SnapshotSet.open`."""
    path, how = localise(name), ReadOptions(**options)
    if not path.is_dir():
        return {"model": describe_model(path, how)}
    is_ours = config_in(path, RunFolder(path).blueprint.name).get("format") == RUN_FORMAT
    facts: dict[str, Any] = {"run": summarise_run(path)} if is_ours else {}
    survey = survey_folder(snapshot_folder(path), how)
    prefixes = [how.prefix] if how.prefix else list(survey.runs)
    if not prefixes and not facts:
        if not holds_weights(path):
            raise PosthocError(f"{path} holds no run, no snapshots and no weights.")
        return {"model": _model_folder(path, how)}
    sets = [SnapshotSet.open(path, **options | {"prefix": prefix}) for prefix in prefixes]
    facts["left_out"] = [{"name": item.path.name, "reason": item.reason} for item in survey.left_out]
    return facts | {"snapshot_sets": [one.despite_damage(partial(describe_snapshots, one)) for one in sets]}


def _model_folder(path: Path, how: ReadOptions) -> dict[str, Any]:
    """A chain's next stage is described as `then`."""
    config = config_in(path)
    then = _model_folder(path / "then", how) if config.get("has_then") else None
    return {"task": config.get("task"), **describe_model(path, how), "then": then}
