"""ai-toolkit: `NAME_000000100` and a last `NAME`, with the step in the JSON of `training_info`."""

import json

from posthoc.ema.finding.facts import Facts, at, count
from posthoc.weights.contents import Contents


def facts(file: Contents) -> Facts | None:
    try:
        step = count(at(json.loads(file.top["training_info"]), "step"))
    except (KeyError, TypeError, ValueError):
        return None
    return None if step is None else Facts("ai-toolkit", step, final=True)
