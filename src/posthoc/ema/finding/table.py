"""Every trainer's layout that is known. To add one, write its module and list it here.

Each function answers None for what is not its trainer's, and the first answer counts.
"""

from collections.abc import Callable
from pathlib import Path

from posthoc.ema.finding.facts import Facts
from posthoc.ema.finding.layouts import (
    ai_toolkit,
    composer,
    deepspeed,
    distcp,
    fairseq,
    kohya,
    lightning,
    megatron,
    mmengine,
    muse,
    nanogpt,
    onetrainer,
    timm,
    transformers,
    ultralytics,
)
from posthoc.ema.finding.names import Name
from posthoc.weights.contents import Contents

BY_FOLDER: tuple[Callable[[Path], Facts | None], ...] = (
    transformers.facts_of_folder,
    muse.facts_of_folder,
    kohya.facts_of_folder,
)
BY_NAME: tuple[Callable[[str], Name | None], ...] = (composer.name, onetrainer.name)
BY_CONTENTS: tuple[Callable[[Contents], Facts | None], ...] = (
    deepspeed.facts,
    lightning.facts,
    ai_toolkit.facts,
    kohya.facts,
    fairseq.facts,
    megatron.facts,
    mmengine.facts,
    nanogpt.facts,
    ultralytics.facts,
    timm.facts,
)
# Folders in which ranks have saved pieces of one model.
SHARDED: tuple[Callable[[Path], Contents | None], ...] = (distcp.open_sharded, deepspeed.open_sharded)
