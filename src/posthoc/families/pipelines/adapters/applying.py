"""The one way to put an adapter's files on a pipeline, and to get the true base back."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from posthoc.errors import PosthocError, first_line
from posthoc.families.pipelines.adapters.files import EMBEDDING_PREFIX, AdapterFile, one_adapter
from posthoc.families.pipelines.adapters.loaders import Job, Loader, loaders_for, networks_for, parts_of
from posthoc.families.pipelines.adapters.names import encoder_part
from posthoc.families.pipelines.files import library
from posthoc.weights.pretrained import quiet

_OFFLOADING = ("_hf_hook", "_old_forward", "forward", "to", "cuda")
"""What accelerate keeps on a module that it moves between devices. Loaders renew these."""


@dataclass(frozen=True)
class Applied:
    loader: Loader
    changes_prompts: bool
    """Whether a text encoder differs from the base's."""
    clip_skip: int | None
    """The pipeline's argument, where the adapter was trained with it."""


@contextmanager
def _layers_restored(pipe: Any, file: AdapterFile) -> Iterator[None]:
    """Undo whatever a loader does: to the tree of layers, to their settings, and to their weights."""
    parts = parts_of(pipe).values()
    modules = [module for part in parts for module in part.modules()]
    before = [(module, dict(vars(module)), dict(module.named_children())) for module in modules]
    # A file may hold biases and norms. Few change the large weights, which are costly to keep.
    named = {name.partition(".lora_")[0] for name in file.tensors} if file.rewrites_base else set()
    weights = [
        (weight, weight.detach().to("cpu", copy=True))
        for part in parts
        for name, weight in part.named_parameters()
        if not weight.is_meta
        if weight.ndim == 1 or any(f"{layer}.weight".endswith(name) for layer in named)
    ]
    try:
        yield
    finally:
        for module, attributes, children in before:
            _restore(module, attributes, children)
        for weight, values in weights:
            weight.data = values.to(weight.device)


def _restore(module: nn.Module, attributes: dict[str, Any], children: dict[str, nn.Module]) -> None:
    now = dict(module.named_children())
    for name in now.keys() - children.keys():
        delattr(module, name)
    for name, child in children.items():
        if now.get(name) is not child:
            setattr(module, name, child)
    offloading = {key: value for key, value in vars(module).items() if key in _OFFLOADING}
    vars(module).clear()
    vars(module).update(attributes | offloading)


def _add_words(job: Job) -> None:
    """Teach copies of the tokenizers and of the encoders' tables the words that came with the adapter."""
    pipe, parts = job.pipe, parts_of(job.pipe)
    for name, vectors in job.file.embeddings.items():
        word, _, kind = name.rpartition(".")
        part = encoder_part(parts, kind)
        if part not in parts or not hasattr(pipe, "load_textual_inversion"):
            raise PosthocError(f"the pipeline has no place for its embedding '{EMBEDDING_PREFIX}{name}'.")
        encoder, tokenizer_name = getattr(pipe, part), part.replace("text_encoder", "tokenizer")
        tokenizer, table = getattr(pipe, tokenizer_name), encoder.get_input_embeddings()
        job.cleanup.callback(setattr, pipe, tokenizer_name, tokenizer)
        job.cleanup.callback(setattr, encoder.config, "vocab_size", encoder.config.vocab_size)
        setattr(pipe, tokenizer_name, copy.deepcopy(tokenizer))
        encoder.set_input_embeddings(copy.deepcopy(table))
        pipe.load_textual_inversion(
            {word: vectors}, tokenizer=getattr(pipe, tokenizer_name), text_encoder=encoder
        )


@contextmanager
def _hushed() -> Iterator[None]:
    """Loaders draw random numbers, and warn of what the check after them decides."""
    with (
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
        quiet(library("diffusers")),
        quiet(library("transformers")),
    ):
        yield


def _load(pipe: Any, file: AdapterFile, network: str, name: str, stack: ExitStack) -> Loader:
    """By the first loader that takes in all of the file. `stack` gets what undoes it."""
    reason = f"no loader knows its tensors, such as '{max(file.tensors, default='', key=len)}'."
    for loader in loaders_for(Job(pipe, file, network, name, stack)):
        with ExitStack() as attempt:
            attempt.enter_context(_layers_restored(pipe, file))
            job = Job(pipe, file, network, name, attempt)
            try:
                with _hushed():
                    loader.load(job)
                    _add_words(job)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:  # Each converter stumbles over a foreign name in its own way.
                reason = first_line(error)
                continue
            stack.push(attempt.pop_all())
            return loader
    raise PosthocError(
        f"{file.path.name} cannot be applied to this {type(pipe).__name__}: {reason} "
        "A program that can load it may draw for a sweep, with --draw."
    )


def _encoder_layers(pipe: Any) -> list[nn.Module]:
    encoders = [part for name, part in parts_of(pipe).items() if name.startswith("text_encoder")]
    return [layer for encoder in encoders for layer in encoder.modules()]


@contextmanager
def adapter_on(pipe: Any, path: Path) -> Iterator[Applied]:
    """Within the block, the diffusers pipeline `pipe` has the whole adapter in `path`, a file or folder."""
    files, plain_encoders = one_adapter(path), _encoder_layers(pipe)
    with ExitStack() as stack:
        loaders = [
            _load(pipe, file, network, f"adapter{number}_{network}", stack)
            for number, file in enumerate(files)
            for network in networks_for(pipe, file)
        ]
        for part in parts_of(pipe).values():
            part.eval()  # New layers start in training mode, with their dropout on.
        clip_skip = None if "text_encoder_2" in parts_of(pipe) else files[0].clip_skip
        yield Applied(loaders[0], _encoder_layers(pipe) != plain_encoders, clip_skip)
