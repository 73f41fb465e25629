"""A run at a glance."""

from pathlib import Path
from typing import Any

from posthoc.migrations import upgraded_run
from posthoc.storage.text import check_format, config_in, read_json
from posthoc.training.folder import RunFolder

RUN_FORMAT, RUN_VERSION = "posthoc-run", 1


def read_run_record(run: RunFolder) -> dict[str, Any]:
    record = read_json(run.blueprint)
    check_format(record, RUN_FORMAT, RUN_VERSION, run.blueprint)
    return upgraded_run(record, run.path)


def summarise_run(path: Path) -> dict[str, Any]:
    run = RunFolder(Path(path))
    record = read_run_record(run)
    rows = run.read_metrics()
    checkpoints = [int(folder.name) for folder in run.checkpoint_folders()]
    seen = max([0, *checkpoints, *(row["samples"] for row in rows)])
    task = record["blueprint"]["task"]
    return {
        "task": task if isinstance(task, str) else task["target"],
        "samples": seen,
        "planned_samples": record["planned_samples"],
        "finished": seen >= record["planned_samples"],
        "checkpoints": checkpoints,
        "latest": {name: value for row in rows for name, value in row.items()},
        "best": config_in(run.best).get("origin"),
    }
