"""A StyleDrop feedback round: an adapter's best samples become the next adapter's references."""

from collections.abc import Sequence
from pathlib import Path

from posthoc import media
from posthoc.errors import PosthocError
from posthoc.families.masked.style import Style
from posthoc.storage.atomic import atomic_path, write_json
from posthoc.storage.copying import copy_inside
from posthoc.storage.replacing import replacing
from posthoc.storage.text import check_format, read_json
from posthoc.tasks.model import Model
from posthoc.tasks.request import SampleRequest

_FORMAT, _VERSION = "posthoc-feedback", 1
_SCORES = "scores.json"
_BATCH = 32


def write_candidates(model: Model, prompts: Sequence[str], each: int, folder: Path) -> None:
    """`each` images a prompt, with the prompt in a .txt file beside each, and their scores."""
    task = model.task
    assert isinstance(task, Style)
    seeds, rows = range(each * len(prompts)), []
    with atomic_path(folder) as partial:
        _, condition = SampleRequest(seeds, prompt=prompts).for_task(model.task, model.settings)
        for part, images in model.batches(seeds, condition, _BATCH):
            asked = [prompts[seed % len(prompts)] for seed in part]
            scores = task.alignment(images, asked)
            for seed, image, prompt, score in zip(part, images, asked, scores, strict=True):
                path = partial / f"{seed:06d}.png"
                media.save_image(image, path)
                path.with_suffix(".txt").write_text(prompt, encoding="utf-8")
                rows.append({"file": path.name, "prompt": prompt, "score": float(score)})
        write_json(partial / _SCORES, {"format": _FORMAT, "version": _VERSION, "candidates": rows})


def select(candidates: Path, keep: int | None, folder: Path) -> int:
    """Copy the candidates that are still there, or `keep` of them, and return how many.

    Each prompt's best comes before any prompt's second best: scores compare only within a prompt.
    """
    record = read_json(candidates / _SCORES)
    check_format(record, _FORMAT, _VERSION, candidates / _SCORES)
    present = {path.name for path in candidates.glob("*.png")}
    rows = [row for row in record["candidates"] if row["file"] in present]
    rows.sort(key=lambda row: -row["score"])
    if not rows:
        raise PosthocError(f"no candidate is left in {candidates}. Delete the folder to draw them again.")
    taken: dict[str, int] = {}
    for row in rows:
        row["turn"] = taken[row["prompt"]] = taken.get(row["prompt"], 0) + 1
    chosen = sorted(rows, key=lambda row: row["turn"])[:keep]
    with replacing(folder, flag=None) as partial:
        partial.mkdir()
        for row in chosen:
            image = candidates / row["file"]
            copy_inside(image, partial / image.name, candidates)
            if image.with_suffix(".txt").is_file():
                copy_inside(image.with_suffix(".txt"), (partial / image.name).with_suffix(".txt"), candidates)
            else:
                (partial / image.name).with_suffix(".txt").write_text(row["prompt"], encoding="utf-8")
    return len(chosen)
