"""A pipeline written with its sampler, and the Python that draws with it."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from posthoc import progress
from posthoc.devices import DTYPES, Precision, quickest_precision
from posthoc.families.pipelines import scheduler
from posthoc.families.pipelines.drawing import Drawer
from posthoc.families.pipelines.files import FITTED_PREFIX, INDEX, library
from posthoc.families.pipelines.settings import DrawSettings
from posthoc.families.pipelines.stock import Stock
from posthoc.methods.fitting import steps
from posthoc.storage.atomic import write_json, write_text
from posthoc.storage.text import read_json
from posthoc.tasks.model import Model
from posthoc.tasks.standalone import ROUNDING, check_alone
from posthoc.weights.guard import EXPORTED_CODE
from posthoc.weights.pretrained import quiet

_ROUNDING_IN_16_BITS = 8.0
_ANY_DEVICE = '"cuda" if torch.cuda.is_available() else "cpu"'
_AS_ARRAY = """
import numpy
frames = numpy.asarray(image)
frames = frames if frames.dtype == numpy.uint8 else (frames * 255).round()
pictures = numpy.moveaxis(numpy.atleast_3d(frames), -1, 0)[None].astype(int)
"""


def portable(config: dict[str, Any]) -> dict[str, Any]:
    """Without this machine's paths, and without the code module that early pipelines name."""
    return {key: value for key, value in config.items() if key.lstrip("_") not in ("name_or_path", "module")}


def _write_config(path: Path, config: dict[str, Any]) -> None:
    """As diffusers writes it, with -Infinity where a scheduler has no limit."""
    write_text(path, json.dumps(portable(config), indent=2) + "\n")


def write_scheduler(folder: Path, chosen: Any) -> None:
    """Make `chosen` the scheduler of the pipeline in `folder`."""
    _write_config(folder / "scheduler/scheduler_config.json", json.loads(chosen.to_json_string()))
    index = portable(read_json(folder / INDEX)) | {"scheduler": ["diffusers", type(chosen).__name__]}
    if index["_class_name"] == "DDIMPipeline":  # It would put DDIM back.
        index["_class_name"] = "DDPMPipeline"
    write_json(folder / INDEX, index)


def write_parts(
    drawer: Drawer, settings: DrawSettings, precision: Precision, folder: Path, dtype: torch.dtype
) -> None:
    """All the pipeline's parts in `dtype`, with the sampler of these settings."""
    pipe, diffusers = drawer.pipe, library("diffusers")
    with quiet(diffusers), quiet(library("transformers")):
        for name, part in pipe.components.items():
            if isinstance(part, nn.Module):
                _save_as(part, folder / name, dtype)
            elif hasattr(part, "save_pretrained"):
                part.save_pretrained(folder / name)
        pipe.save_config(folder)
    for config in [*folder.glob("*/*config.json"), folder / INDEX]:
        _write_config(config, read_json(config))
    if "height" not in drawer.parameters:
        config = folder / next(iter(drawer.networks)) / "config.json"
        height, width = drawer.size(settings)
        write_json(
            config, read_json(config) | {"sample_size": height if height == width else [height, width]}
        )
    if not settings.fitted:
        write_scheduler(folder, drawer.stock(settings).build(pipe.scheduler))
        return
    kind = type(pipe).__name__
    write_text(folder / f"{EXPORTED_CODE}.py", _sampler_module(drawer, settings, precision))
    write_json(
        folder / INDEX, read_json(folder / INDEX) | {"_class_name": [EXPORTED_CODE, FITTED_PREFIX + kind]}
    )


def _save_as(part: Any, folder: Path, dtype: torch.dtype) -> None:
    """The part itself keeps its weights as they are."""
    cast = [tensor for tensor in part.parameters() if tensor.is_floating_point() and part.dtype != dtype]
    originals = [tensor.data for tensor in cast]
    try:
        for tensor in cast:
            tensor.data = tensor.data.to("cpu", dtype)
        part.save_pretrained(folder)
    finally:
        for tensor, original in zip(cast, originals, strict=True):
            tensor.data = original


def _sampler_module(drawer: Drawer, settings: DrawSettings, precision: Precision) -> str:
    """One file with our own code for the sampler, its numbers, and the pipeline's class that uses them."""
    kind = type(drawer.pipe).__name__
    stored = settings.model_dump(mode="json", include={"fitted", "wiring"})
    stored |= {"arguments": drawer.arguments(settings), "in_16_bits": precision != "fp32"}
    sources = [inspect.getsource(code) for code in (steps, scheduler, quickest_precision)]
    return "\n\n".join(
        [
            f'"""A {kind} with a sampler that posthoc fitted to it. It needs no posthoc."""',
            f"from __future__ import annotations\n\nimport json\n\nfrom diffusers import {kind}",
            *(re.sub(r'(?ms)\A""".*?"""\n|^from posthoc[^\n]*\n', "", source) for source in sources),
            f"STORED = json.loads({json.dumps(stored, separators=(',', ':'))!r})\n",
            f"class {FITTED_PREFIX}{kind}({kind}):\n    __call__ = fitted_call({kind}.__call__, STORED)\n",
        ]
    )


def scheduler_lines(stock: Stock) -> list[str]:
    """Python that puts a stock scheduler into `pipe`."""
    changes = "".join(f", {key}={value!r}" for key, value in stock.changes.items())
    return [f"pipe.scheduler = diffusers.{stock.kind}.from_config(pipe.scheduler.config{changes})"]


def call_lines(drawer: Drawer, settings: DrawSettings, precision: Precision = "fp32") -> list[str]:
    """Python that draws seed 0 as `image`, with a `pipe` that has the scheduler."""
    arguments: dict[str, Any] = {"prompt": first_prompt(settings)} if drawer.takes_prompts else {}
    lines = ["generator = torch.Generator().manual_seed(0)"]
    if not settings.fitted:
        arguments |= drawer.arguments(settings)
        stock = drawer.stock(settings)
        timetable = stock.timetable
        if drawer.must_drop_generator(stock.build(drawer.pipe.scheduler)):
            lines += [
                "step = pipe.scheduler.step  # This pipeline passes a generator, which it does not take.",
                "pipe.scheduler.step = lambda *given, generator: step(*given)",
            ]
        if timetable.keys() <= drawer.parameters.keys():
            arguments |= timetable
        else:
            ((name, values),) = timetable.items()
            lines += [
                "set_steps = pipe.scheduler.set_timesteps  # This pipeline takes no list of levels itself.",
                f"levels = dict({name}={values})",
                "pipe.scheduler.set_timesteps = lambda *_, device=None: set_steps(device=device, **levels)",
            ]
    listed = "".join(f"{key}={value!r}, " for key, value in arguments.items())
    call = f"image = pipe({listed}generator=generator).{'frames' if drawer.frames(settings) else 'images'}[0]"
    if settings.fitted or precision == "fp32":
        return [*lines, call]
    return [*lines, f"with torch.autocast(pipe.device.type, {DTYPES[precision]}):", f"    {call}"]


def first_prompt(settings: Any) -> str:
    return settings.prompts[0] if settings.prompts else "a photo"


def usage(
    drawer: Drawer, model: Model, name: str, dtype: torch.dtype, placing: str = f"to({_ANY_DEVICE})"
) -> str:
    """The card's Python, for an export in the folder `name`."""
    settings: Any = model.settings
    options = f", torch_dtype={dtype}" if dtype != torch.float32 else ""
    absent = [part for part, value in drawer.pipe.components.items() if value is None]
    # diffusers refuses a pipeline without T5, for instance, unless it is told so.
    options += "".join(f", {part}=None" for part in absent if part.startswith(("text_encoder", "tokenizer")))
    options += ", trust_remote_code=True" if settings.fitted else ""
    opening = f"pipe = diffusers.DiffusionPipeline.from_pretrained({name!r}{options})"
    lines = call_lines(drawer, settings, model.precision)
    return "\n".join(["import diffusers", "import torch", "", opening, f"pipe.{placing}", *lines])


def placing_on(device: torch.device, offloads: bool) -> str:
    """The call that puts a pipeline there."""
    return f"enable_model_cpu_offload(device={str(device)!r})" if offloads else f"to({str(device)!r})"


def check_export(model: Model, code: str, folder: Path, is_float32: bool) -> None:
    """Run the card's `code` beside `folder`, in a Python without posthoc, and compare the picture."""
    task, device = model.task, model.task.device
    ours = model.sample([0], prompt=first_prompt(model.settings) if task.takes_prompts else None)
    allowed = ROUNDING if is_float32 and model.precision == "fp32" else _ROUNDING_IN_16_BITS
    task.to("cpu")  # The device may not hold the pipeline twice.
    try:
        torch.cuda.empty_cache()
        apart = check_alone(code + _AS_ARRAY, None, folder.parent, ours, allowed)
    finally:
        task.to(device)
    progress.message(f"Checked in a Python without posthoc: no pixel differs by more than {apart} of 255.")
