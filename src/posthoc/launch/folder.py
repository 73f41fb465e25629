"""Naming, claiming and first writing a run's folder."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from posthoc import distributed
from posthoc.config.files import Overrides, as_texts
from posthoc.config.run import RunConfig
from posthoc.devices import whole
from posthoc.errors import PosthocError
from posthoc.storage.atomic import write_json, write_text
from posthoc.tasks.model import Model
from posthoc.training.folder import RunFolder
from posthoc.training.summary import read_run_record
from posthoc.weights.tensors import write_tensors


def run_name(recipe: str | os.PathLike[str], overrides: Overrides) -> str:
    """`digits-batch=64-path=cats`: the recipe, then the last part of each override's key and value."""
    texts = (
        [f"{k}={v}" for k, v in overrides.items()] if isinstance(overrides, Mapping) else as_texts(overrides)
    )
    pairs = (text.partition("=") for text in texts)
    parts = [f"{key.rpartition('.')[2]}={Path(value).name}" for key, _, value in pairs]
    return re.sub(r"[^\w.=-]+", "_", "-".join([Path(recipe).stem, *parts]), flags=re.ASCII)[:72].rstrip(".")


def claim_new(out: Path | None, name: str, lock: Callable[[RunFolder], None]) -> RunFolder:
    run = RunFolder(out) if out else RunFolder.numbered(Path("runs"), name)
    lock(run)
    if run.blueprint.exists():
        raise PosthocError(f"another process has just started a run in {run.path}.")
    return run


def claim_existing(out: Path | None, lock: Callable[[RunFolder], None]) -> bool:
    if out is None or not out.exists():
        return False
    if not out.is_dir() or (not RunFolder(out).blueprint.exists() and any(out.glob("[!.]*"))):
        raise PosthocError(f"{out} holds something other than a run. Choose a new or empty folder for --out.")
    run = RunFolder(out)
    lock(run)
    if run.snapshot_files() and not run.checkpoint_folders():
        raise PosthocError(
            f"{out} has snapshots but no checkpoint, so it cannot be resumed. "
            "Sweep or sample it as it is, or train in another --out."
        )
    return True


def store_frozen(run: RunFolder, model: Model) -> None:
    for name in model.task.networks:
        frozen = {k: whole(t) for k, t in model.task.frozen_state(name).items()}
        if frozen and distributed.rank() == 0:
            write_tensors(run.frozen / f"{name}.safetensors", frozen)


def store_length(run: RunFolder, config: RunConfig) -> None:
    """Store a config whose length has changed while it trains."""
    write_text(run.config, config.to_yaml())
    write_json(run.blueprint, read_run_record(run) | {"planned_samples": config.train.samples})
