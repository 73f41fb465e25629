"""Lightning's `.ckpt`. Its weight-averaging callbacks move the weights to `current_model_state`."""

from pathlib import PureWindowsPath

from posthoc.ema.finding.facts import Facts, at, count
from posthoc.ema.finding.figures import figure
from posthoc.weights.contents import Contents


def _file_name(path: object) -> str:
    return PureWindowsPath(str(path)).name  # It splits at either kind of slash.


def facts(file: Contents) -> Facts | None:
    if "pytorch-lightning_version" not in file.top or "state_dict" not in file.sets:
        return None
    found = Facts("Lightning", count(file.top.get("global_step")), weights="state_dict")
    if "current_model_state" in file.sets:
        found.weights, found.ema = "current_model_state", "state_dict"
    callbacks = file.top.get("callbacks")
    for key, state in callbacks.items() if isinstance(callbacks, dict) else ():
        if found.figure or not at(state, "monitor") or "best_model_path" not in state:
            continue
        # `current_score` is stale in files that this callback did not rank, such as last.ckpt.
        ranked = state.get("best_k_models", {file.path.name: state.get("current_score")})
        scores = {_file_name(path): score for path, score in ranked.items()}
        maximize = "'mode': 'max'" in str(key) if "'mode'" in str(key) else None
        found.figure = figure(state["monitor"], scores.get(file.path.name), maximize)
        found.best = _file_name(state["best_model_path"])
    return found
