"""Writing a model in a form that other tools load, with its card."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from posthoc import progress
from posthoc.errors import PosthocError
from posthoc.families.pipelines import diffusers
from posthoc.models.card import is_untouched_card, model_card
from posthoc.models.local_paths import remove_paths, without_paths
from posthoc.models.program import ONNX, TORCH, Runtime, needs_second_file, program_usage, write_program
from posthoc.storage.atomic import write_text
from posthoc.storage.replacing import check_apart, replacing, replacing_together
from posthoc.tasks.capabilities import Scalable
from posthoc.tasks.model import Model
from posthoc.units import format_calls
from posthoc.weights.safetensors_file import open_safetensors
from posthoc.weights.tensors import read_tensors

_CARD = "README.md"
_NO_CHAINS = "only a folder from --to safetensors holds a chain. Export each stage alone."
_SEEDS = (
    "The program holds the sampler, the guide and the decoder, and takes a batch of any size. `noise_of` "
    "gives the noise of `posthoc sample --seeds`. A sweep's report shows and scores seeds 0, 1, 2 and so on, "
    "with the classes in turn. Its pictures differ by rounding if the model was swept in 16 bits."
)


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
    for config in list(folder.rglob("config.json")):
        remove_paths(config)
    if dtype != torch.float32:
        for file in list(folder.rglob("model.safetensors")):
            diffusers.write_weights(file, read_tensors(file), dtype)


FORMS = {
    "diffusers": Form(diffusers.pipeline_usage, diffusers.write_pipeline),
    "kohya": Form(diffusers.kohya_usage, None, diffusers.kohya_file),
    "lora": Form(diffusers.lora_usage, diffusers.write_lora_folder, diffusers.lora_file),
    "safetensors": Form(_own_usage, _write_model, lambda model: model.task.plain_state()),
}
PROGRAMS = {"torch": TORCH, "onnx": ONNX}


def _is_export(path: Path) -> bool:
    """Once its card has been edited, an export is the user's."""
    if path.is_dir():
        return is_untouched_card(path / _CARD)
    if _is_file(path):
        return json.loads(open_safetensors(path).metadata["posthoc"])["format"] == diffusers.RECORD_FORMAT
    return is_untouched_card(path)


def export(
    model: Model, form: str, out: Path, dtype: torch.dtype | None = None, source: str | None = None
) -> Path:
    """Write the folder `out`, or one file if that ends in .safetensors. Returns where the card is.

    An earlier export there is replaced, unless it is the model's `source` or its base.
    """
    dtype = dtype or diffusers.usual_dtype(model)
    if form in PROGRAMS:
        return _export_program(model, PROGRAMS[form], out, dtype, source)
    chosen, task, place = FORMS[form], model.task, out.resolve()
    keeps_settings = chosen.write_folder is _write_model and not _is_file(out)
    if model.then and not keeps_settings:
        raise PosthocError(_NO_CHAINS)
    usage = chosen.usage(model, place)
    if model.guide and not task.takes_guide:
        raise PosthocError("this kind of model cannot be guided by another.")
    model.check_weights()
    for needed in filter(None, (source, model.blueprint["model"].get("base"))):
        if Path(str(needed)).resolve().is_relative_to(place):
            check_apart(out, [str(needed)])
    title = place.stem if _is_file(out) else place.name
    remark = diffusers.on_seeds(model) if form in ("diffusers", "lora") else ""
    card = model_card(model, title, usage, *diffusers.about(model, form), remark)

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
                file, chosen.tensors(model), dtype, posthoc=json.dumps(without_paths(diffusers.record(model)))
            )
            write_text(card_file, card)
        return out.with_suffix(".md")


def _export_program(
    model: Model, runtime: Runtime, out: Path, dtype: torch.dtype, source: str | None
) -> Path:
    if model.then:
        raise PosthocError(_NO_CHAINS)
    usage = program_usage(runtime, model, out)
    if out.suffix != runtime.suffix:
        raise PosthocError(
            f"this export is one file, and {out} is not named so. Give --out NAME{runtime.suffix}."
        )
    if dtype != torch.float32:
        raise PosthocError("a program computes in float32. Leave out --dtype.")
    model.check_weights()
    card = out.with_name(f"{out.name}.md")
    weights = [out.with_name(f"{out.name}.data")] if runtime is ONNX and needs_second_file(model) else []

    def is_ours(path: Path) -> bool:
        return is_untouched_card(path) if path == card else runtime.is_ours(out)

    progress.message(f"Writing out {format_calls(model.calls)} of the network. Each takes a few seconds.")
    inputs = [source] if source and Path(source).is_file() else []
    with replacing_together([out, card, *weights], is_ours, inputs=inputs) as (file, card_file, *_):
        apart = write_program(runtime, model, file, usage)
        rows = {"Network calls a picture": model.calls, "Precision": "float32"}
        write_text(card_file, model_card(model, out.stem, usage, {}, rows, _SEEDS))
    progress.message(f"Checked in a Python without posthoc: no pixel differs by more than {apart} of 255.")
    return card
