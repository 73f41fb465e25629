"""fairseq: `checkpointEPOCH.pt`, `checkpoint_EPOCH_STEP.pt`, `checkpoint_best.pt`, `checkpoint_last.pt`."""

from posthoc.ema.finding.facts import Facts, at, count
from posthoc.ema.finding.figures import figure
from posthoc.ema.finding.names import DEFAULT_RUN
from posthoc.weights.contents import Contents


def facts(file: Contents) -> Facts | None:
    step = count(at(file.top, "optimizer_history", -1, "num_updates"))
    if step is None:
        return None
    # `val_loss` holds whichever metric chooses the best checkpoint.
    settings = at(file.top, "cfg", "checkpoint") or file.top.get("args")
    metric = at(settings, "best_checkpoint_metric") or "loss"
    maximize = at(settings, "maximize_best_checkpoint_metric") is True
    score = figure(metric, at(file.top, "extra_state", "val_loss"), maximize)
    run = DEFAULT_RUN if file.path.name.startswith("checkpoint") else None
    return Facts("fairseq", step, figure=score, run=run, weights="model")
