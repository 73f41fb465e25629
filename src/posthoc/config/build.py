"""From a blueprint to a model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from posthoc.config.allowance import built_within
from posthoc.config.blueprint import Blueprint, NetworkBlueprint
from posthoc.config.targets import Importer, trusted_importer
from posthoc.data.types import DataSpec
from posthoc.errors import PosthocError, suggestion
from posthoc.storage.remote import hold, is_url, remote_names
from posthoc.tasks.base import Setup, Task
from posthoc.tasks.model import Model
from posthoc.training.patterns import select


def build_model(blueprint: Blueprint, importer: Importer, open_model: Callable[[str], Model]) -> Model:
    """A model in eval mode on the CPU, with fresh weights apart from those the task itself loads."""
    return built_within(partial(_build, blueprint, importer, open_model), "the config")


def _build(blueprint: Blueprint, importer: Importer, open_model: Callable[[str], Model]) -> Model:
    sections = blueprint.sections(importer)
    given = {
        name: _build_network(name, network.target, network.params, blueprint.data, importer)
        for name, network in blueprint.networks.items()
        if network.target
    }
    rebuild = partial(_build_stored, source="the model that this one is made from", open_model=open_model)
    setup = Setup(
        blueprint.data, sections["model"], sections["loss"], given, blueprint.facts, open_model, rebuild
    )
    target = blueprint.task_target()
    task: Task = importer.build(target.target, target.params, setup)
    for name, network in blueprint.networks.items():
        if name not in task.networks:
            raise PosthocError(
                f"networks.{name}: the task has no such network.{suggestion(name, task.networks)}"
            )
        _freeze_and_cast(name, task.networks[name], network)
    trained = {name for phase in task.phases() for name in phase.networks}
    if unknown := trained - task.networks.keys():
        raise PosthocError(f"the task trains '{min(unknown)}', but there is no networks.{min(unknown)}.")
    for name, module in task.networks.items():
        module.eval()
        if name not in trained:
            module.requires_grad_(False)
    sections["sample"] = task.completed(sections["sample"])
    complete = {key: section.model_dump(mode="json") for key, section in sections.items()}
    values = blueprint.model_dump(mode="json") | complete | {"facts": task.facts()}
    return Model(task, sections["sample"], values, precision=blueprint.precision)


def build_stored(
    values: dict[str, Any],
    source: object,
    open_model: Callable[[str], Model],
    stored_bytes: int | None = None,
) -> Model:
    """`build_model` for a blueprint from a file, on whose word nothing is fetched or imported.

    `stored_bytes` is the size of the files that must hold its weights.
    """
    return built_within(partial(_build_stored, values, source, open_model), source, stored_bytes)


def _build_stored(values: dict[str, Any], source: object, open_model: Callable[[str], Model]) -> Model:
    hold(filter(is_url, remote_names(values)), source)
    blueprint = Blueprint.parse(values, str(source))
    importer = trusted_importer(blueprint.targets(), source)
    # The initial weights are about to be overwritten; drawing them must not move the caller's seed.
    with torch.random.fork_rng(devices=[]):
        return _build(blueprint, importer, open_model)


def _build_network(
    name: str, target: str, params: Mapping[str, Any], spec: DataSpec, importer: Importer
) -> nn.Module:
    network = importer.build(target, dict(params), spec=spec)
    if not isinstance(network, nn.Module):
        raise PosthocError(
            f"networks.{name}.target '{target}' gave a {type(network).__name__}, not an nn.Module."
        )
    return network


def _freeze_and_cast(name: str, module: nn.Module, network: NetworkBlueprint) -> None:
    parameters = {f"{name}.{key}": parameter for key, parameter in module.named_parameters()}
    for pattern in network.frozen_patterns():
        for key in select(pattern, parameters, f"networks.{name}.freeze"):
            parameters[key].requires_grad_(False)
    if network.dtype is None:
        return
    dtype = getattr(torch, network.dtype)
    module.to(dtype)
    if dtype == torch.float32:
        return
    if any(parameter.requires_grad for parameter in parameters.values()):
        raise PosthocError(
            f"networks.{name}.dtype is {network.dtype}, but small updates vanish in 16-bit weights. "
            "Freeze the network, or set train.precision to compute in 16 bits."
        )
    module.register_forward_pre_hook(
        lambda _, inputs: tuple(
            x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs
        )
    )
