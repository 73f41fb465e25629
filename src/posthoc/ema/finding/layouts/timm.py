"""timm: `checkpoint-EPOCH.pth.tar`, `last`, `model_best`, and `recovery-EPOCH-BATCH` within an epoch."""

from posthoc.ema.finding.facts import Facts, at
from posthoc.ema.finding.figures import figure
from posthoc.weights.contents import Contents


def facts(file: Contents) -> Facts | None:
    signs = {"arch", "state_dict_ema"} & file.top.keys() or file.path.name.endswith(".pth.tar")
    if not signs or "state_dict" not in file.sets:
        return None
    metric = at(file.top, "args", "eval_metric") or "top1"
    score = figure(metric, file.top.get("metric"), maximize=metric != "loss")
    aside = "saved within an epoch, to recover from" if file.path.name.startswith("recovery-") else None
    return Facts("timm", figure=score, aside=aside, weights="state_dict", ema="state_dict_ema")
