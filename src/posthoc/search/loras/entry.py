"""`posthoc.sweep_loras`: from a trainer's folder of LoRAs to the one with the best pictures."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from posthoc import distributed, invocation, progress
from posthoc.config.scoring import find_features
from posthoc.config.targets import Importer
from posthoc.ema.collection import SnapshotSet
from posthoc.errors import PosthocError, quietly
from posthoc.families.pipelines.adapters.files import is_adapter
from posthoc.families.pipelines.opening import opens_as_pipeline
from posthoc.metrics.features.table import FeatureChoice
from posthoc.search.checkpoints.sweep import open_runs
from posthoc.search.driver import drive
from posthoc.search.loras.files import DrawnByPipeline, DrawnByProgram
from posthoc.search.loras.finalists import FOLDER
from posthoc.search.loras.sources import LoraSource
from posthoc.search.loras.subject import Name, Subject
from posthoc.search.loras.sweep import LoraSweep
from posthoc.storage.replacing import check_apart
from posthoc.units import parse_count, parse_seconds


@invocation.noted
def sweep_loras(
    loras: Name,
    out: Name,
    *,
    data: Name,
    base: Name | None = None,
    draw: str | None = None,
    prompts: Name | Sequence[str] | None = None,
    trigger: str | None = None,
    caption: str | None = None,
    held_out: Name | None = None,
    budget: int | str | None = None,
    time_limit: float | str | None = None,
    settings: Mapping[str, Any] | None = None,
    features: str | Callable[..., Any] = "auto",
    feature_size: int | None = None,
    timeout: float | str | None = None,
    device: str = "auto",
    show: bool = True,
    **reading: Any,
) -> dict[str, Any]:
    """Write the LoRA with the best pictures into `out`, in the inputs' own form. Returns `sweep.json`.

    Give `base` or `draw`. A stopped sweep resumes in `out`.

    Args:
        loras: A trainer's folder of checkpoints.
        data: The pictures that they were trained on.
        base: A diffusers pipeline: a folder, a name on the Hub, or a single file.
        draw: A program that draws with the LoRA at `{}` into the folder `{out}`, within `timeout` seconds.
            `{prompts}`, if it is there, becomes a JSON file that lists each picture's prompt, seed and file.
        prompts: A file, or a list. By default, the `trigger` words in eight new settings.
        trigger: By default the words that the captions share, or that the trainer noted.
        caption: One for all the pictures.
        held_out: Pictures that training never saw. The checkpoints with the worst loss are not drawn.
        budget: The pictures that may be drawn in all. By default 240.
        time_limit: Seconds, or a time such as "30m". The budget is then what fits.
        settings: How the pipeline draws, as for `Model.sample`: `steps`, `guidance`, `height` and so on.
        features: What likeness is measured in, as for `evaluate`.
        reading: How to read the folder, as for `reconstruct`: `prefix`, `step_pattern` and so on.
    """
    if (base is None) == (draw is None):
        raise PosthocError(
            "a sweep of LoRAs needs one way to draw: --base PIPELINE, or --draw 'CMD {} {out}'."
        )
    if draw is not None and (settings or held_out):
        flag = "--held-out" if held_out else "a setting such as --steps"
        raise PosthocError(f"{flag} goes with --base, not with --draw.")
    if draw is None and timeout is not None:
        raise PosthocError("--timeout goes with --draw, not with --base.")
    check_apart(Path(out) / FOLDER, [data, held_out])  # Or what is drawn would count as theirs next time.
    place = distributed.choose_device(device)
    choice = FeatureChoice(find_features(features, Importer([Path.cwd()])), feature_size, device=place)
    pictures = None if budget is None else parse_count(budget)
    seconds = None if time_limit is None else parse_seconds(time_limit)
    with progress.shown(show):
        run, subject = _open_run(loras, reading), Subject.open(data, caption)
        source: LoraSource
        if draw is not None:
            source = DrawnByProgram(run, draw, None if timeout is None else parse_seconds(timeout))
        else:
            unseen = None if held_out is None else os.fspath(held_out)
            source = DrawnByPipeline(run, os.fspath(base or ""), settings or {}, unseen, caption, place)
        sweep = LoraSweep(source, subject, choice, prompts, trigger, pictures, seconds)
        return drive(sweep, Path(out)).dump()


def _open_run(loras: Name, reading: dict[str, Any]) -> SnapshotSet:
    """Of a single file, only the strength is searched."""
    if Path(loras).is_file():
        return SnapshotSet.of_model(Path(loras), **reading)
    return open_runs(loras, False, reading)[0]


def holds_adapters(folder: Name, base: str, reading: dict[str, Any]) -> bool:
    """Whether these checkpoints are adapters in a trainer's form, and `base` is a pipeline."""
    # A single file that is missing or of no known model is then refused as such.
    if not (base.endswith(".safetensors") or opens_as_pipeline(base)):
        return False
    with quietly():
        latest = _open_run(folder, reading).snapshots[-1]
    return latest.kind == "checkpoint" and is_adapter(latest.path)
