"""OneTrainer: `PREFIX2026-01-05_10-11-12-save-STEP-EPOCH-STEP_IN_EPOCH`, as a file or a folder."""

import re

from posthoc.ema.finding.names import SEPARATORS, Name

_NAME = re.compile(r"(.*)\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d-(save|backup)-(\d+)-\d+-\d+")


def name(stem: str) -> Name | None:
    found = _NAME.fullmatch(stem)
    return Name(found[1].strip(SEPARATORS) or found[2], step=int(found[3])) if found else None
