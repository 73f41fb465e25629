"""Megatron-LM: `iter_0000100/mp_rank_00/model_optim_rng.pt`. Each rank's file is averaged with its like."""

import re

from posthoc.ema.finding.facts import Facts, count
from posthoc.weights.contents import Contents

_STAGE = re.compile(r"model\d*(\..+)?")  # Virtual pipeline stages are model0, model1, ...


def facts(file: Contents) -> Facts | None:
    if file.path.name != "model_optim_rng.pt":
        return None
    # Older models nest their state dicts. Transformer Engine's `_extra_state` is a pickle in a tensor.
    nested = {key: entries for key, entries in file.sets.items() if _STAGE.fullmatch(key)}
    file.sets["model"] = {
        f"{key}.{name}".removeprefix("model."): entry
        for key, entries in nested.items()
        for name, entry in entries.items()
        if not name.endswith("_extra_state")
    }
    return Facts("Megatron-LM", count(file.top.get("iteration")), weights="model")
