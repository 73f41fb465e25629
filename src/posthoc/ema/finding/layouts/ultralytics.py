"""Ultralytics and YOLOv5: `epoch3.pt`, `last.pt` and `best.pt` hold pickled modules, often the EMA alone."""

from posthoc.ema.finding.facts import Facts, at
from posthoc.ema.finding.figures import figure
from posthoc.weights.contents import Contents


def facts(file: Contents) -> Facts | None:
    if "best_fitness" not in file.top:
        return None
    score = figure("fitness", at(file.top, "train_metrics", "fitness"))
    return Facts("Ultralytics", figure=score, weights="model", ema="ema")
