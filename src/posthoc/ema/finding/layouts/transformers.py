"""The `Trainer` of transformers: `checkpoint-500/trainer_state.json` has the step and every evaluation."""

from pathlib import Path, PureWindowsPath
from typing import Any

from posthoc.ema.finding.facts import Facts, at, count
from posthoc.ema.finding.figures import direction, figure
from posthoc.errors import PosthocError
from posthoc.storage.text import read_json
from posthoc.weights.layout import DamagedFile


def _metric(evaluations: list[dict[str, Any]], best: object) -> tuple[str, bool | None]:
    """The state holds the best value but not its name, so look for the metric that had that value."""
    for name in (name for row in evaluations for name, value in row.items() if value == best):
        values = [row[name] for row in evaluations if isinstance(row.get(name), int | float)]
        if name.startswith("eval_") and best in (min(values, default=0), max(values, default=0)):
            return name, best == max(values) if min(values) < max(values) else direction(name)
    return "eval_loss", False


def facts_of_folder(folder: Path) -> Facts | None:
    path = folder / "trainer_state.json"
    if not path.is_file():
        return None
    try:
        state = read_json(path)
    except PosthocError as error:
        raise DamagedFile(path, "it is not valid JSON") from error
    step, history = count(at(state, "global_step")), at(state, "log_history")
    rows = [row for row in history if isinstance(row, dict)] if isinstance(history, list) else []
    evaluations = [row for row in rows if any(name.startswith("eval_") for name in row)]
    metric, maximize = _metric(evaluations, at(state, "best_metric"))
    figures = ((count(row.get("step")), figure(metric, row.get(metric), maximize)) for row in evaluations)
    by_step = {when: score for when, score in figures if when is not None and score}
    best = PureWindowsPath(str(at(state, "best_model_checkpoint") or "")).name
    return Facts("transformers", step, figure=by_step.get(step or 0), history=by_step, best=best or None)
