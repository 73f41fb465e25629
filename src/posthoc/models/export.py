"""Writing a model in a form that other tools load, with its card."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.families.pipelines import diffusers
from posthoc.models.card import is_untouched_card, model_card
from posthoc.storage.atomic import write_text
from posthoc.storage.replacing import check_apart, replacing, replacing_together
from posthoc.tasks.capabilities import Scalable
from posthoc.tasks.model import Model
from posthoc.weights.safetensors_file import open_safetensors
from posthoc.weights.tensors import read_tensors

_CARD = "README.md"


@dataclass(frozen=True)
class Form:
    """One value of `--to`."""

    usage: Callable[[Model, Path], str]
    """The card's Python, which loads the export. It raises for a model that this form cannot hold."""
    write_folder: Callable[[Model, Path, torch.dtype], None] | None
    tensors: Callable[[Model], dict[str, Tensor]] | None = None
    """What a single file holds, if one can."""


def _is_file(out: Path) -> bool:
    return out.suffix == ".safetensors"


def _own_usage(model: Model, out: Path) -> str:
    if not _is_file(out):
        prompt = ', prompt="a photo"' if model.task.takes_prompts else ""
        prompt += ', image="picture.png"' if model.task.source_shape else ""
        return (
            f"import posthoc\n\nmodel = posthoc.load({out.name!r})\nimages = model.sample(range(4){prompt})"
        )
    usage = f"from safetensors.torch import load_file\n\nweights = load_file({out.name!r})"
    if model.guide or len(model.task.sampled_names) > 1:
        usage += "\n# This is the main network alone. Export to a folder for all that sampling needs."
    return usage


def _write_model(model: Model, folder: Path, dtype: torch.dtype) -> None:
    model.save(folder)
    if dtype != torch.float32:
        for file in list(folder.rglob("model.safetensors")):
            diffusers.write_weights(file, read_tensors(file), dtype)


FORMS = {
    "diffusers": Form(diffusers.pipeline_usage, diffusers.write_pipeline),
    "kohya": Form(diffusers.kohya_usage, None, diffusers.kohya_file),
    "lora": Form(diffusers.lora_usage, diffusers.write_lora_folder, diffusers.lora_file),
    "safetensors": Form(_own_usage, _write_model, lambda model: model.task.plain_state()),
}


def _is_export(path: Path) -> bool:
    """Once its card has been edited, an export is the user's."""
    if path.is_dir():
        return is_untouched_card(path / _CARD)
    if _is_file(path):
        return json.loads(open_safetensors(path).metadata["posthoc"])["format"] == diffusers.RECORD_FORMAT
    return is_untouched_card(path)


def export(
    model: Model, form: str, out: Path, dtype: torch.dtype = torch.float32, source: str | None = None
) -> Path:
    """Write the folder `out`, or one file if that ends in .safetensors. Returns where the card is.

    An earlier export there is replaced, unless it is the model's `source` or its base.
    """
    chosen, task, place = FORMS[form], model.task, out.resolve()
    keeps_settings = chosen.write_folder is _write_model and not _is_file(out)
    if model.then and not keeps_settings:
        raise PosthocError("only a folder from --to safetensors holds a chain. Export each stage alone.")
    usage = chosen.usage(model, place)
    if model.guide and not task.takes_guide:
        raise PosthocError("this kind of model cannot be guided by another.")
    model.check_weights()
    for needed in filter(None, (source, model.blueprint["model"].get("base"))):
        if Path(str(needed)).resolve().is_relative_to(place):
            check_apart(out, [str(needed)])
    card = model_card(
        model, place.stem if _is_file(out) else place.name, usage, *diffusers.about(model, form)
    )

    # A model folder keeps its settings, and so its weights as they are. The other forms have them applied.
    with task.scaled(model.settings) if isinstance(task, Scalable) and not keeps_settings else nullcontext():
        if not _is_file(out):
            if chosen.write_folder is None:
                raise PosthocError(f"what --to {form} writes is one file. Give --out {out}.safetensors.")
            with replacing(out, _is_export) as folder:
                chosen.write_folder(model, folder, dtype)
                write_text(folder / _CARD, card)
            return out / _CARD
        if chosen.tensors is None:
            raise PosthocError(
                f"what --to {form} writes is a folder, and {out} names a file. Drop the suffix."
            )
        with replacing_together([out, out.with_suffix(".md")], _is_export) as (file, card_file):
            diffusers.write_weights(
                file, chosen.tensors(model), dtype, posthoc=json.dumps(diffusers.record(model))
            )
            write_text(card_file, card)
        return out.with_suffix(".md")
