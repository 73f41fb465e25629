"""A round of feedback for a style: draw candidates, select the best, and make them the next run's data."""

import json
from pathlib import Path

from posthoc import distributed, progress
from posthoc.data.prompts import read_prompts
from posthoc.errors import PosthocError
from posthoc.families.masked.feedback import select, write_candidates
from posthoc.limits import MAX_HELD, check_count
from posthoc.models.open import load, open_run
from posthoc.training.folder import RunFolder


def next_round(
    run: Path, prompts: Path, out: Path, each: int, keep: int | None, pause: bool
) -> list[str] | None:
    """The overrides that train `run`'s config on the selection. None if it `pause`s after drawing."""
    earlier, texts = open_run(run), read_prompts(prompts)
    if earlier.config.task != "style":
        raise PosthocError(f"{run} is not a run of `posthoc train style`.")
    check_count("the number of candidates, --each for each prompt,", each * len(texts), MAX_HELD)
    candidates, selected, device = out / "candidates", out / "selected", earlier.config.train.device
    distributed.start(device)
    if not distributed.on_rank0(candidates.exists):
        distributed.on_rank0(lambda: write_candidates(load(run, device=device), texts, each, candidates))
        progress.message(f"Wrote {each * len(texts):,} candidates to {candidates}")
        if pause:
            return None
    # Once training has begun, its data must stay as it is.
    if not distributed.on_rank0(RunFolder(out / "run").blueprint.exists):
        count = distributed.on_rank0(lambda: select(candidates, keep, selected))
        progress.message(f"Selected {count:,} into {selected}")
    # The candidates are finished images with captions of their own, so nothing else of `data:` applies.
    data = {"path": str(selected.resolve()), "labels": False, "flip": earlier.config.data.flip}
    return ["data=null", f"data={json.dumps(data, ensure_ascii=False)}"]
