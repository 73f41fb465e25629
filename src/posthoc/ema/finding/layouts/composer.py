"""Composer and LLM Foundry: `epEPOCH-baSTEP-rank0.pt`, with the weights under `state.model`."""

import re

from posthoc.ema.finding.names import DEFAULT_RUN, Name

_NAME = re.compile(r"ep\d+-ba(\d+)(?:-rank0)?")


def name(stem: str) -> Name | None:
    found = _NAME.fullmatch(stem)
    return Name(DEFAULT_RUN, step=int(found[1])) if found else None
