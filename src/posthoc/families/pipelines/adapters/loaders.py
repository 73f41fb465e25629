"""The libraries' loaders of adapters, and a check that one took in the whole of a file.

diffusers drops what it does not know, often without a word: DoRA's magnitudes, an alpha, a text encoder.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from posthoc.errors import PosthocError
from posthoc.families.pipelines.adapters.files import PEFT_PREFIX, AdapterFile
from posthoc.families.pipelines.adapters.names import Factors, Layers, lora_factors, lora_pairs
from posthoc.families.pipelines.files import library

_SECOND_EXPERT = "transformer_2"
_MAGNITUDES = (".dora_scale", ".magnitude")
"""DoRA's, as kohya and ai-toolkit name them."""
_LYCORIS_MARKS = (".lokr_", ".hada_", *_MAGNITUDES)
_NEGLIGIBLE = 1e-6
"""A factor's row that stays below this may be 0 in float16."""
_SAME_SIZE = 0.05
"""How far rounding to 16 bits may move the squared norm of a weight change, as a share."""


def parts_of(pipe: Any) -> dict[str, nn.Module]:
    return {name: part for name, part in pipe.components.items() if isinstance(part, nn.Module)}


@dataclass
class Job:
    """One file, to go into one pipeline."""

    pipe: Any
    file: AdapterFile
    name: str
    """The adapter's, in peft."""
    cleanup: ExitStack

    @property
    def network(self) -> str:
        """The part that the file is for, unless its names say otherwise."""
        parts = parts_of(self.pipe)
        if self.file.is_for_low_noise and _SECOND_EXPERT in parts:
            return _SECOND_EXPERT
        if self.file.is_pefts and self.file.path.parent.name in parts:
            return self.file.path.parent.name
        return "transformer" if "transformer" in parts else "unet"

    def has(self, *marks: str) -> bool:
        return any(mark in name for name in self.file.tensors for mark in marks)


def _with_pipeline(job: Job, source: Any, **options: Any) -> None:
    if job.network == _SECOND_EXPERT:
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


def _lycoris_states(job: Job) -> dict[str, dict[str, Tensor]]:
    """Each part's tensors, as the LyCORIS library names them."""
    layers, states = Layers(parts_of(job.pipe), job.network), defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in job.file.tensors.items():
        module, _, kind = name.removesuffix(".weight").rpartition(".")
        kind = {"lora_A": "lora_down", "lora_B": "lora_up", "magnitude": "dora_scale"}.get(kind, kind)
        part, (layer, *fused), _ = layers.find(module)
        if fused:
            raise PosthocError(f"its '{module}' spans several layers, which only a plain LoRA can.")
        own = f"lycoris_{layer.replace('.', '_')}"
        if kind == "dora_scale" and tensor.ndim == 1:
            weight = getattr(job.pipe, part).get_parameter(f"{layer}.weight")
            tensor = tensor.view(-1, *[1] * (weight.ndim - 1))
        if kind == "lora_down":
            states[part].setdefault(f"{own}.alpha", torch.tensor(float(len(tensor))))
        states[part][f"{own}.{kind}{'.weight' if name.endswith('.weight') else ''}"] = tensor
    return states


def _with_lycoris(job: Job) -> None:
    lycoris = library("lycoris")
    logging.getLogger("LyCORIS").setLevel(logging.ERROR)
    for name, state in _lycoris_states(job).items():
        part = getattr(job.pipe, name)
        network, _ = lycoris.create_lycoris_from_weights(1.0, None, part, weights_sd=state)
        taken = {module.lora_name for module in network.loras}
        if left := [key for key in state if key.partition(".")[0] not in taken]:
            raise PosthocError(f"LyCORIS does not know the kind of its '{left[0]}'.")
        network.apply_to()
        job.cleanup.callback(network.restore)
        # As a child of the part, it follows it from device to device.
        part.add_module(job.name, network.to(part.device, part.dtype))


@dataclass(frozen=True)
class Loader:
    title: str
    load: Callable[[Job], None]


PIPELINE = Loader("the pipeline's load_lora_weights", _as_it_is)
PEFT = Loader("peft's PeftModel.from_pretrained", _with_peft)
LYCORIS = Loader("LyCORIS", _with_lycoris)
RESPELLED = Loader("the pipeline's load_lora_weights, with its alphas built in", _in_comfy_form)
RENAMED = Loader("peft, under diffusers' names", _renamed)


def loaders_for(job: Job) -> Iterator[Loader]:
    """In the order to try them: the file as it is, before any change of its names."""
    has_loader = hasattr(job.pipe, "load_lora_weights")
    if job.file.is_pefts:
        yield PEFT
        return
    if has_loader and not job.has(*_MAGNITUDES):
        yield PIPELINE
    if job.has(*_LYCORIS_MARKS):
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
