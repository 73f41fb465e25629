"""LoRA (Hu et al. 2021) on a frozen network, through peft."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from posthoc.errors import PosthocError, suggestion
from posthoc.families.pipelines.adapters.original_names import layers_of
from posthoc.families.pipelines.files import library
from posthoc.methods.sizes import Width
from posthoc.schema import Section

_ADAPTER = "default"


class LoraConfig(Section):
    rank: Width = 8
    alpha: PositiveFloat | None = None
    """The weight change is BA times alpha / rank. By default that factor is 1."""
    targets: tuple[str, ...] | None = Field(None, min_length=1)
    """Endings of layer names. By default attention in a text model, and every layer in a pixel model."""
    dropout: float = Field(0.0, ge=0, lt=1)

    @model_validator(mode="before")
    @classmethod
    def _allow_a_bare_rank(cls, value: Any) -> Any:
        if value is True:
            return {}
        return {"rank": value} if isinstance(value, int) else value


def _chosen_layers(
    network: nn.Module, targets: Sequence[str] | None, default: Sequence[str] | None
) -> list[str]:
    names = list(layers_of(network))
    for target in targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            endings = {name.rpartition(".")[2] for name in names} - {"0", "2"}
            raise PosthocError(
                f"model.lora.targets: no linear or convolutional layer is called '{target}'."
                + suggestion(target, endings | {"to_out.0"})
            )
    chosen = tuple(f".{target}" for target in targets or default or ())
    return [name for name in names if not chosen or f".{name}".endswith(chosen)]


def add_lora(network: nn.Module, config: LoraConfig, default_targets: Sequence[str] | None) -> None:
    """Freeze `network` and give it float32 factors, in place. It computes what it did before."""
    peft = library("peft")
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or config.rank,
        lora_dropout=config.dropout,
        target_modules=_chosen_layers(network, config.targets, default_targets),
    )
    peft.inject_adapter_in_model(settings, network.requires_grad_(False), _ADAPTER)
    for layer in _adapted(network).values():
        layer.lora_A.float()
        layer.lora_B.float()


def _adapted(network: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in network.named_modules() if hasattr(layer, "lora_A")}


@contextmanager
def scaled_lora(network: nn.Module, scale: float) -> Iterator[None]:
    """Multiply every layer's weight change by `scale` within the block."""
    scalings = [(layer.scaling, layer.scaling[_ADAPTER]) for layer in _adapted(network).values()]
    for scaling, trained in scalings:
        scaling[_ADAPTER] = trained * scale
    try:
        yield
    finally:
        for scaling, trained in scalings:
            scaling[_ADAPTER] = trained


def factor_state(network: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in network.state_dict().items() if ".lora_" in name}


@torch.no_grad()
def portable_factors(network: nn.Module) -> dict[str, Tensor]:
    """Named as in peft's files, with alpha / rank folded into B, so that no loader can miss it."""
    factors = {}
    for name, layer in _adapted(network).items():
        factors[f"{name}.lora_A.weight"] = layer.lora_A[_ADAPTER].weight.detach()
        factors[f"{name}.lora_B.weight"] = layer.lora_B[_ADAPTER].weight * layer.scaling[_ADAPTER]
    return factors


def merged_state(network: nn.Module) -> dict[str, Tensor]:
    """The state dict, in float32, of the same network without an adapter."""
    state = {
        name.replace(".base_layer.", "."): tensor.to("cpu", torch.float32)
        for name, tensor in network.state_dict().items()
        if ".lora_" not in name
    }
    factors = portable_factors(network)
    for name in _adapted(network):
        down, up = (factors[f"{name}.lora_{side}.weight"].cpu().flatten(1) for side in "AB")
        state[f"{name}.weight"] = state[f"{name}.weight"] + (up @ down).view_as(state[f"{name}.weight"])
    return state
