"""kohya's sd-scripts: `NAME-000001` counts epochs, `NAME-step00000500` steps, and `NAME` is the last."""

import re
from pathlib import Path

from posthoc.ema.finding.facts import Facts, count
from posthoc.ema.finding.names import DEFAULT_RUN, split_suffix
from posthoc.weights.contents import Contents

_NAME = re.compile(r"(.+?)(?:-(\d{6})|-step(\d{8}))?", re.DOTALL)
_UNNAMED = ("epoch", "at")  # its NAMEs for epochs and steps when it is given none


def facts(file: Contents) -> Facts | None:
    name = _NAME.fullmatch(split_suffix(file.path)[0])
    its_tensors = any(tensor.startswith(("lora_unet_", "lora_te")) for tensor in file.sets.get("", ()))
    if name is None or not ("ss_steps" in file.top or its_tensors):
        return None
    found = Facts("kohya", count(file.top.get("ss_steps")), epoch=count(name[2] or file.top.get("ss_epoch")))
    if name[2] or name[3]:
        found.run = DEFAULT_RUN if name[1] in _UNNAMED else name[1]
    else:
        found.final = True
    return found


def facts_of_folder(folder: Path) -> Facts | None:
    if not folder.name.endswith("-state"):
        return None
    return Facts("kohya", aside="a state to resume from")
