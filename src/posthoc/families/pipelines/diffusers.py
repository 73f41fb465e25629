"""A pipeline or a fine-tune of one, as diffusers and peft store it."""

import json
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.families.pipelines import exporting
from posthoc.families.pipelines.adapters.files import DIFFUSERS_LORA, PEFT_LORA
from posthoc.families.pipelines.adapters.original_names import kohya_factors
from posthoc.families.pipelines.adapters.task import AdapterTask
from posthoc.families.pipelines.adapters.trained import portable_factors
from posthoc.families.pipelines.files import INDEX, TEXT_FILES, PipelineFiles, library
from posthoc.families.pipelines.finetune import Finetune
from posthoc.families.pipelines.kinds.flows import StableDiffusion3
from posthoc.families.pipelines.kinds.unets import PixelUNet, StableDiffusion
from posthoc.families.pipelines.task import PipelineTask
from posthoc.storage.atomic import write_json, write_text
from posthoc.storage.copying import copy_inside
from posthoc.storage.text import read_text
from posthoc.tasks.model import Model
from posthoc.weights.adapters import ADAPTER_CONFIG
from posthoc.weights.tensors import write_tensors

RECORD, RECORD_FORMAT, RECORD_VERSION = "posthoc.json", "posthoc-export", 2
_FIRST_SETTINGS = {"scheduler", "steps", "guidance", "negative_prompt", "prompts"}
"""A record with no others, in float32, is written as version 1."""


def on_seeds(model: Model) -> str:
    """The card's word on how to draw the pictures of a report."""
    same = (
        "Seed s of `posthoc sample` and of a sweep's report is `torch.Generator().manual_seed(s)`, on the "
        "CPU whatever device draws."
    )
    if not model.task.takes_prompts:
        return f"{same} For a batch, give `batch_size` and a list of as many generators."
    return (
        f"{same} For a batch, give a list of prompts and a list of as many generators. Several prompts take "
        "turns: seed s has prompt s modulo their number."
    )


def write_weights(path: Path, tensors: dict[str, Tensor], dtype: torch.dtype, **metadata: str) -> None:
    stored = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }
    write_tensors(path, stored, {"format": "pt", **metadata})


def record(model: Model) -> dict[str, Any]:
    """What other tools' files have no place for. A LoRA's scale is left out: it is in the weights."""
    settings = model.settings.model_dump(mode="json", exclude={"lora_scale"})
    size = [model.task.spec.height, model.task.spec.width]
    precision = model.precision if isinstance(model.task, PipelineTask) else "fp32"
    return {
        "format": RECORD_FORMAT,
        "version": 1 if settings.keys() <= _FIRST_SETTINGS and precision == "fp32" else RECORD_VERSION,
        "precision": precision,
        "sample": settings,
        "size": size,
        "origin": model.origin,
    }


def _refuse_adapter(model: Model) -> None:
    if isinstance(model.task, AdapterTask):
        raise PosthocError(f"{model.task.model.adapter} is in its trainer's form already. Use it as it is.")


def _finetune(model: Model) -> Finetune:
    _refuse_adapter(model)
    if isinstance(model.task, PipelineTask):
        raise PosthocError("this model has no LoRA of its own: it is a whole pipeline. Use --to diffusers.")
    if not isinstance(model.task, Finetune):
        raise PosthocError(
            "diffusers loads only its own pipelines and their fine-tunes. "
            "Use --to torch, --to onnx or --to safetensors for this model."
        )
    return model.task


def usual_dtype(model: Model) -> torch.dtype:
    """A pipeline is written as it was stored."""
    return model.task.opened.dtype if isinstance(model.task, PipelineTask) else torch.float32


def write_pipeline(model: Model, folder: Path, dtype: torch.dtype) -> None:
    _refuse_adapter(model)
    if not isinstance(model.task, PipelineTask):
        _write_finetune(model, folder, dtype)
        _check_finetune(model, folder, dtype)
        return
    write_json(folder / RECORD, record(model))
    drawer = model.task.drawer
    exporting.write_parts(drawer, cast(Any, model.settings), model.precision, folder, dtype)
    drawer.widen()
    placing = exporting.placing_on(drawer.device, drawer.offloads)
    code = exporting.usage(drawer, model, folder.name, drawer.main.dtype, placing)
    exporting.check_export(model, code, folder, dtype == drawer.main.dtype == torch.float32)


def _check_finetune(model: Model, folder: Path, dtype: torch.dtype) -> None:
    task = _finetune(model)
    if task.text and task.spec.channels == 1:
        return  # The pipeline decodes to colour, so there is nothing to compare.
    frozen = getattr(torch, task.model.frozen_dtype)
    # A fine-tune's own samples pass no safety checker.
    options = f", torch_dtype={frozen}" + ", safety_checker=None" * ("safety_checker" in task.pipeline.parts)
    placing = exporting.placing_on(task.device, offloads=task.device.type == "cuda")
    code = _usage(model, folder.name, [], [f"pipe.{placing}"], options)
    # The LoRA's scale is already applied.
    exporting.check_export(model.with_settings(lora_scale=1), code, folder, dtype == frozen == torch.float32)


def _write_finetune(model: Model, folder: Path, dtype: torch.dtype) -> None:
    """The base with our network in it, any LoRA merged. The other parts are copied as they are."""
    task = _finetune(model)
    write_json(folder / RECORD, record(model))
    pipeline, (_, height, width) = task.pipeline, task.shape
    network, config = task.family.network, json.loads(cast(Any, task.main).to_json_string())
    # The other pipelines take only a square here, or derive their position embeddings from it.
    if isinstance(task.family, PixelUNet | StableDiffusion):
        config["sample_size"] = height if height == width else [height, width]
    write_json(folder / network / "config.json", exporting.portable(config))
    write_weights(folder / network / "diffusion_pytorch_model.safetensors", task.plain_state(), dtype)
    version = {"_diffusers_version": library("diffusers").__version__}
    write_json(folder / INDEX, exporting.portable(pipeline.index) | version)
    exporting.write_scheduler(folder, task.scheduler(task.completed(model.settings)))
    others = sorted(pipeline.parts.keys() - {network, "scheduler"})
    for part in others:
        _copy_part(pipeline, part, folder / part)


def _copy_part(pipeline: PipelineFiles, part: str, target: Path) -> None:
    """A variant's weights get the plain name, which diffusers opens unasked."""
    tag, source = f".{pipeline.variant(part)}", pipeline.folder / part
    target.mkdir()
    for file in [*pipeline.weight_files(part), *(file for kind in TEXT_FILES for file in source.glob(kind))]:
        if ".index" not in file.name:
            copy_inside(file, target / file.name.replace(tag, ""), source)
        elif tag in file.name or not pipeline.variant(part):
            write_text(target / file.name.replace(tag, ""), read_text(file).replace(tag, ""))


def lora_file(model: Model) -> dict[str, Tensor]:
    """For `load_lora_weights`. Pixel pipelines lack that method, so theirs has the names that peft takes."""
    task = _finetune(model)
    prefix = f"{task.family.network}." if task.text else ""
    return {prefix + name: tensor for name, tensor in portable_factors(task.main).items()}


def kohya_file(model: Model) -> dict[str, Tensor]:
    task = _finetune(model)
    return kohya_factors(task.main, portable_factors(task.main), not isinstance(task.family, StableDiffusion))


def write_lora_folder(model: Model, folder: Path, dtype: torch.dtype) -> None:
    task = _finetune(model)
    write_json(folder / RECORD, record(model))
    factors = portable_factors(task.main)
    layers = [name.removesuffix(".lora_A.weight") for name in factors if name.endswith(".lora_A.weight")]
    rank = len(factors[f"{layers[0]}.lora_A.weight"])
    # Only the keys that every version of peft knows.
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": layers}
    write_json(folder / ADAPTER_CONFIG, config | {"base_model_name_or_path": task.pipeline.hub_name})
    write_weights(folder / PEFT_LORA, {f"base_model.model.{k}": v for k, v in factors.items()}, dtype)
    if task.text:
        write_weights(folder / DIFFUSERS_LORA, lora_file(model), dtype)


def base_name(task: Finetune) -> str:
    return task.pipeline.hub_name or Path(task.model.base).name


def about(model: Model, form: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """For a fine-tune's card: the Hub's metadata, and rows for the table of settings."""
    task = model.task
    if isinstance(task, PipelineTask):
        files = task.opened.files
        header: dict[str, Any] = {
            "base_model": files.hub_name,
            "license": files.licence,
            "library_name": "diffusers",
        }
        rows: dict[str, Any] = {
            "Base": files.hub_name or Path(task.model.base).name,
            "Base's revision": files.revision,
        }
        return {key: value for key, value in header.items() if value}, rows | {
            "Network calls a picture": model.calls
        }
    if not isinstance(task, Finetune):
        return {}, {}
    header = {
        "base_model": task.pipeline.hub_name,
        "license": task.pipeline.licence,
        "library_name": None if form == "safetensors" else "diffusers",
        "pipeline_tag": "text-to-image" if task.text else "unconditional-image-generation",
        "tags": ["lora"] if form in ("lora", "kohya") else None,
    }
    rows = {
        "Base": base_name(task),
        "Base's revision": task.pipeline.revision,
        "Prediction": task.family.prediction,
        "LoRA rank": task.model.lora and task.model.lora.rank,
    }
    return {key: value for key, value in header.items() if value}, rows


def pipeline_usage(model: Model, out: Path) -> str:
    if isinstance(model.task, PipelineTask):
        return exporting.usage(model.task.drawer, model, out.name, usual_dtype(model))
    return _usage(model, out.name, [], [])


def lora_usage(model: Model, out: Path) -> str:
    task = _finetune(model)
    if not task.model.lora:
        raise PosthocError("this model has no LoRA: its whole network was trained. Use --to diffusers.")
    return _usage(model, base_name(task), *_lora_lines(task, out))


def kohya_usage(model: Model, out: Path) -> str:
    task, usage = _finetune(model), lora_usage(model, out)
    if not task.text:
        raise PosthocError(
            "kohya's names are for text-to-image models, and this one takes no text. Use --to lora."
        )
    where = f"# For ComfyUI, put {out.name!r} in models/loras, and load it at strength 1."
    if isinstance(task.family, StableDiffusion3):
        return f"{where}\n# diffusers does not read these names for SD3. For it, export with --to lora."
    return f"{where}\n{usage}"


def _usage(model: Model, source: str, imports: list[str], lines: list[str], options: str = "") -> str:
    """Python that samples the pipeline `source` with the chosen settings, and needs no posthoc."""
    task = _finetune(model)
    settings = task.completed(model.settings)
    kind = task.pipeline.kind if task.text else "DDPMPipeline"
    scheduler = type(task.scheduler(settings)).__name__
    arguments = f"num_inference_steps={settings.steps}"
    if task.text:
        prompt = settings.prompts[0] if settings.prompts else "a photo"
        arguments = f"{prompt!r}, {arguments}, guidance_scale={settings.guidance}"
        arguments += f", height={task.spec.height}, width={task.spec.width}"
        arguments += f", negative_prompt={settings.negative_prompt!r}" if settings.negative_prompt else ""
    absent = [part for part in task.family.parts if part not in task.pipeline.weighted]
    without = "".join(f", {part}=None, {part.replace('text_encoder', 'tokenizer')}=None" for part in absent)
    repair = ", clip_sample=False" if task.family.scheduler_repairs and lines else ""
    return "\n".join(
        [
            "import torch",
            f"from diffusers import {', '.join(sorted([kind, scheduler]))}",
            *imports,
            "",
            f"pipe = {kind}.from_pretrained({source!r}{without}{options})",
            *lines,
            f"pipe.scheduler = {scheduler}.from_config(pipe.scheduler.config{repair})",
            f"image = pipe({arguments}, generator=torch.Generator().manual_seed(0)).images[0]",
        ]
    )


def _lora_lines(task: Finetune, out: Path) -> tuple[list[str], list[str]]:
    """Imports, and the lines that put the adapter into `pipe`."""
    one_file = out.suffix == ".safetensors"
    if task.text:
        folder, file = (".", out.name) if one_file else (out.name, DIFFUSERS_LORA)
        return [], [f"pipe.load_lora_weights({folder!r}, weight_name={file!r})"]
    if not one_file:
        line = f"pipe.unet = PeftModel.from_pretrained(pipe.unet, {out.name!r}).merge_and_unload()"
        return ["from peft import PeftModel"], [line]
    rank = task.model.lora and task.model.lora.rank
    return [
        "from peft import LoraConfig, inject_adapter_in_model, set_peft_model_state_dict",
        "from safetensors.torch import load_file",
    ], [
        f"factors = load_file({out.name!r})",
        "layers = {name.partition('.lora_')[0] for name in factors}",
        f"inject_adapter_in_model(LoraConfig(r={rank}, lora_alpha={rank}, target_modules=layers), pipe.unet)",
        "set_peft_model_state_dict(pipe.unet, factors)",
    ]
