"""The libraries' loaders of adapters, and a check that one took in the whole of a file.

diffusers drops what it does not know, often without a word: DoRA's magnitudes, an alpha, a text encoder.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from posthoc.errors import PosthocError
from posthoc.families.pipelines.adapters.files import PEFT_PREFIX, AdapterFile
from posthoc.families.pipelines.adapters.lycoris import apply_lycoris
from posthoc.families.pipelines.adapters.names import Factors, Layers, lora_factors, lora_pairs
from posthoc.families.pipelines.files import library

_EXPERTS = {"high_noise": "transformer", "low_noise": "transformer_2"}
_DROPPED = re.compile(r".*\.(dora_scale|magnitude|diff|diff_b|w_norm)|text_encoder.*magnitude_vector")
"""What diffusers leaves out: most of DoRA's magnitudes, and plain differences of weights."""
_NEGLIGIBLE = 1e-6
"""A factor's row that stays below this may be 0 in float16."""
_SAME_SIZE = 0.05
"""How far rounding to 16 bits may move the squared norm of a weight change, as a share."""


def parts_of(pipe: Any) -> dict[str, nn.Module]:
    return {name: part for name, part in pipe.components.items() if isinstance(part, nn.Module)}


def networks_for(pipe: Any, file: AdapterFile) -> list[str]:
    """The parts that the file is for, unless its names say otherwise."""
    parts = parts_of(pipe)
    if experts := [_EXPERTS[expert] for expert in file.experts if _EXPERTS[expert] in parts]:
        return experts
    if file.is_pefts and file.path.parent.name in parts:
        return [file.path.parent.name]
    return ["transformer" if "transformer" in parts else "unet"]


@dataclass
class Job:
    """One file, to go into one of `networks_for` it."""

    pipe: Any
    file: AdapterFile
    network: str
    name: str
    """The adapter's, in peft."""
    cleanup: ExitStack

    def has(self, *marks: str) -> bool:
        return any(mark in name for name in self.file.tensors for mark in marks)


def _with_pipeline(job: Job, source: Any, **options: Any) -> None:
    if job.network == _EXPERTS["low_noise"]:
        options["load_into_transformer_2"] = True
    job.pipe.load_lora_weights(source, adapter_name=job.name, **options)
    _check_whole(job)


def _as_it_is(job: Job) -> None:
    file = job.file
    if file.stored.kind == "safetensors" and not file.embeddings:
        _with_pipeline(job, str(file.path.parent), weight_name=file.path.name, local_files_only=True)
    else:  # diffusers would unpickle the file, or stop at the embeddings.
        _with_pipeline(job, dict(file.tensors))


def _in_comfy_form(job: Job) -> None:
    """Without alphas and under ComfyUI's prefix, which is what most of diffusers' converters expect."""
    tensors = {}
    for name, (down, up) in lora_factors(job.file).items():
        name = f"diffusion_model.{name.removeprefix('diffusion_model.')}"
        tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"] = down, up
    _with_pipeline(job, tensors)


def _with_peft(job: Job) -> None:
    library("peft").PeftModel.from_pretrained(
        getattr(job.pipe, job.network), job.file.path.parent, adapter_name=job.name
    )
    _check_whole(job)


def _renamed(job: Job) -> None:
    """Hands peft the factors under diffusers' names, as the pipeline's loader does with those it knows."""
    peft, parts = library("peft"), parts_of(job.pipe)
    layers, found = Layers(parts, job.network), defaultdict[str, dict[str, Factors]](dict)
    for name, factors in lora_factors(job.file).items():
        for part, layer, own in layers.split(name, factors):
            found[part][layer] = own
    for part, changes in found.items():
        ranks = {f"^{layer}": len(down) for layer, (down, _) in changes.items()}
        config = peft.LoraConfig(target_modules=list(changes), rank_pattern=ranks, alpha_pattern=ranks)
        state = {f"{layer}.lora_A.weight": down for layer, (down, _) in changes.items()}
        state |= {f"{layer}.lora_B.weight": up for layer, (_, up) in changes.items()}
        peft.inject_adapter_in_model(config, parts[part], job.name, state_dict=state)
        peft.set_peft_model_state_dict(parts[part], state, job.name)
    _check_whole(job)


def _as_lycoris(job: Job) -> None:
    apply_lycoris(job.file, parts_of(job.pipe), job.network, job.cleanup)


@dataclass(frozen=True)
class Loader:
    title: str
    load: Callable[[Job], None]


PIPELINE = Loader("the pipeline's load_lora_weights", _as_it_is)
PEFT = Loader("peft's PeftModel.from_pretrained", _with_peft)
LYCORIS = Loader("posthoc, with the formulas of LyCORIS", _as_lycoris)
RESPELLED = Loader("the pipeline's load_lora_weights, with its alphas built in", _in_comfy_form)
RENAMED = Loader("peft, under diffusers' names", _renamed)


def _is_misread(job: Job) -> bool:
    """diffusers' converters for Flux.2 rename the last modulation, and leave its scale and shift swapped."""
    is_flux_2 = type(getattr(job.pipe, job.network)).__name__ == "Flux2Transformer2DModel"
    return is_flux_2 and job.has("final_layer.adaLN", "final_layer_adaLN")


def loaders_for(job: Job) -> Iterator[Loader]:
    """In the order to try them: the file as it is, before any change of its names."""
    has_loader = hasattr(job.pipe, "load_lora_weights") and not _is_misread(job)
    if job.file.is_pefts:
        yield PEFT
        return
    has_dropped = any(map(_DROPPED.fullmatch, job.file.tensors))
    if has_loader and not has_dropped:
        yield PIPELINE
    if has_dropped or job.has(".lokr_", ".hada_"):
        yield LYCORIS
    elif job.file.tensors.keys() <= {name for pair in lora_pairs(job.file) for name in pair}:
        if has_loader:
            yield RESPELLED
        yield RENAMED


def _loaded_layers(job: Job) -> list[Any]:
    tuner_layer = library("peft.tuners.tuners_utils").BaseTunerLayer
    modules = (module for part in parts_of(job.pipe).values() for module in part.modules())
    layers = [module for module in modules if isinstance(module, tuner_layer)]
    return [
        layer
        for layer in layers
        if any(job.name in getattr(layer, store) for store in layer.adapter_layer_names)
    ]


def _live_rows(factors: Factors, least: float) -> int:
    return int((factors.up.flatten(1).abs().amax(1) > least).sum())


@torch.no_grad()
def _check_whole(job: Job) -> None:
    """By what no renaming or splitting of layers changes: the rows of B, and the norm of BA."""
    layers, stored = _loaded_layers(job), list(lora_factors(job.file).values())
    if any(weight.is_meta for layer in layers for weight in layer.parameters()):
        raise PosthocError("it lacks some of the tensors that its settings call for.")
    if not stored:
        modules = {name.removeprefix(PEFT_PREFIX).rpartition(".")[0] for name in job.file.tensors}
        if not layers or (not job.file.is_pefts and len(layers) < len(modules)):
            raise PosthocError(f"only {len(layers)} of its {len(modules)} layers were found.")
        return
    loaded = [
        Factors(layer.lora_A[job.name].weight, layer.lora_B[job.name].weight * layer.scaling[job.name])
        for layer in layers
        if job.name in getattr(layer, "lora_A", ())
    ]
    wanted = sum(_live_rows(factors, _NEGLIGIBLE) for factors in stored)
    if not layers or sum(_live_rows(factors, 0) for factors in loaded) < wanted:
        raise PosthocError("some of its layers were not found. Is that its base?")
    if job.has(".alpha"):
        norms = [sum(factors.squared_norm for factors in side) for side in (stored, loaded)]
        if not math.isclose(*norms, rel_tol=_SAME_SIZE):
            raise PosthocError("its alphas were not used.")
