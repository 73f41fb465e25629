"""mmengine: `epoch_3.pth`, `iter_500.pth`, `best_METRIC_epoch_3.pth`.

Its EMA hook swaps the two sets before saving: `state_dict` is the average, `ema_state_dict` the weights.
"""

import re

from posthoc.ema.finding.facts import Facts, at, count
from posthoc.ema.finding.names import DEFAULT_RUN
from posthoc.weights.contents import Contents

_NAME = re.compile(r"(best_.+_)?(epoch|iter)_\d+\.pth")


def facts(file: Contents) -> Facts | None:
    step = count(at(file.top, "meta", "iter"))
    if step is None or "state_dict" not in file.sets:
        return None
    run = DEFAULT_RUN if _NAME.fullmatch(file.path.name) else None
    found = Facts("mmengine", step, run=run, weights="state_dict")
    plain = {name.removeprefix("module."): item for name, item in file.sets.get("ema_state_dict", {}).items()}
    if plain.keys() >= file.sets["state_dict"].keys():
        file.sets["ema_state_dict"] = {name: plain[name] for name in file.sets["state_dict"]}
        found.weights, found.ema = "ema_state_dict", "state_dict"
    return found
