"""nanoGPT's `ckpt.pt`, and copies of it."""

from posthoc.ema.finding.facts import Facts, count
from posthoc.ema.finding.figures import figure
from posthoc.weights.contents import Contents


def facts(file: Contents) -> Facts | None:
    if not {"iter_num", "model_args"} <= file.top.keys():
        return None
    # Despite its name, this is set to the current loss before every save.
    score = figure("val_loss", file.top.get("best_val_loss"))
    return Facts("nanoGPT", count(file.top["iter_num"]), figure=score, weights="model")
