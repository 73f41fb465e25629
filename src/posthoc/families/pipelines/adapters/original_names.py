"""The names that a network's layers had before diffusers, which kohya's LoRA files and ComfyUI keep."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

_UNET_ENDS = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_RESNET = {
    "norm1": "in_layers.0",
    "norm2": "out_layers.0",
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_UNET_BLOCK = re.compile(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(resnets|attentions|\w+samplers)\.(\d+)\.(.+)")

# An original layer is the rows of the layers that are listed, one after another.
_IMAGE_QKV = "attn.to_q attn.to_k attn.to_v"
_TEXT_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_FLUX = {
    "": {
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "time_in.in_layer": "time_text_embed.timestep_embedder.linear_1",
        "time_in.out_layer": "time_text_embed.timestep_embedder.linear_2",
        "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
        "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
        "guidance_in.in_layer": "time_text_embed.guidance_embedder.linear_1",
        "guidance_in.out_layer": "time_text_embed.guidance_embedder.linear_2",
        "final_layer.linear": "proj_out",
        "final_layer.adaLN_modulation.1": "norm_out.linear",
    },
    "transformer_blocks": {
        "double_blocks.{}.img_mod.lin": "norm1.linear",
        "double_blocks.{}.img_attn.qkv": _IMAGE_QKV,
        "double_blocks.{}.img_attn.proj": "attn.to_out.0",
        "double_blocks.{}.img_mlp.0": "ff.net.0.proj",
        "double_blocks.{}.img_mlp.2": "ff.net.2",
        "double_blocks.{}.txt_mod.lin": "norm1_context.linear",
        "double_blocks.{}.txt_attn.qkv": _TEXT_QKV,
        "double_blocks.{}.txt_attn.proj": "attn.to_add_out",
        "double_blocks.{}.txt_mlp.0": "ff_context.net.0.proj",
        "double_blocks.{}.txt_mlp.2": "ff_context.net.2",
    },
    "single_transformer_blocks": {
        "single_blocks.{}.modulation.lin": "norm.linear",
        "single_blocks.{}.linear1": f"{_IMAGE_QKV} proj_mlp",
        "single_blocks.{}.linear2": "proj_out",
    },
}
_SD3 = {
    "": {
        "x_embedder.proj": "pos_embed.proj",
        "context_embedder": "context_embedder",
        "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
        "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
        "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
        "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
        "final_layer.linear": "proj_out",
        "final_layer.adaLN_modulation.1": "norm_out.linear",
    },
    "transformer_blocks": {
        "joint_blocks.{}.x_block.adaLN_modulation.1": "norm1.linear",
        "joint_blocks.{}.x_block.attn.qkv": _IMAGE_QKV,
        "joint_blocks.{}.x_block.attn.proj": "attn.to_out.0",
        "joint_blocks.{}.x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
        "joint_blocks.{}.x_block.attn2.proj": "attn2.to_out.0",
        "joint_blocks.{}.x_block.mlp.fc1": "ff.net.0.proj",
        "joint_blocks.{}.x_block.mlp.fc2": "ff.net.2",
        "joint_blocks.{}.context_block.adaLN_modulation.1": "norm1_context.linear",
        "joint_blocks.{}.context_block.attn.qkv": _TEXT_QKV,
        "joint_blocks.{}.context_block.attn.proj": "attn.to_add_out",
        "joint_blocks.{}.context_block.mlp.fc1": "ff_context.net.0.proj",
        "joint_blocks.{}.context_block.mlp.fc2": "ff_context.net.2",
    },
}
_CHROMA = _FLUX | {
    "distilled_guidance_layer.layers": {
        "distilled_guidance_layer.layers.{}.in_layer": "linear_1",
        "distilled_guidance_layer.layers.{}.out_layer": "linear_2",
    }
}
_FLUX_2 = {
    "": {old: new.replace("time_text_embed", "time_guidance_embed") for old, new in _FLUX[""].items()}
    | {
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
    },
    "transformer_blocks": {
        old: new.replace("net.0.proj", "linear_in").replace("net.2", "linear_out")
        for old, new in _FLUX["transformer_blocks"].items()
    },
    "single_transformer_blocks": {
        "single_blocks.{}.linear1": "attn.to_qkv_mlp_proj",
        "single_blocks.{}.linear2": "attn.to_out",
    },
}
_WAN = {
    "": {
        "text_embedding.0": "condition_embedder.text_embedder.linear_1",
        "text_embedding.2": "condition_embedder.text_embedder.linear_2",
        "time_embedding.0": "condition_embedder.time_embedder.linear_1",
        "time_embedding.2": "condition_embedder.time_embedder.linear_2",
        "time_projection.1": "condition_embedder.time_proj",
        "head.head": "proj_out",
    },
    "blocks": {
        "blocks.{}.self_attn.q": "attn1.to_q",
        "blocks.{}.self_attn.k": "attn1.to_k",
        "blocks.{}.self_attn.v": "attn1.to_v",
        "blocks.{}.self_attn.o": "attn1.to_out.0",
        "blocks.{}.cross_attn.q": "attn2.to_q",
        "blocks.{}.cross_attn.k": "attn2.to_k",
        "blocks.{}.cross_attn.v": "attn2.to_v",
        "blocks.{}.cross_attn.o": "attn2.to_out.0",
        "blocks.{}.self_attn.norm_q": "attn1.norm_q",
        "blocks.{}.self_attn.norm_k": "attn1.norm_k",
        "blocks.{}.cross_attn.norm_q": "attn2.norm_q",
        "blocks.{}.cross_attn.norm_k": "attn2.norm_k",
        "blocks.{}.norm3": "norm2",
        "blocks.{}.ffn.0": "ffn.net.0.proj",
        "blocks.{}.ffn.2": "ffn.net.2",
    },
}
_TRANSFORMERS = {
    "ChromaTransformer2DModel": _CHROMA,
    "FluxTransformer2DModel": _FLUX,
    "Flux2Transformer2DModel": _FLUX_2,
    "SD3Transformer2DModel": _SD3,
    "WanTransformer3DModel": _WAN,
}


def layers_of(network: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    """Those that a LoRA can adapt, named as they are without one."""
    return {
        name.removesuffix(".base_layer"): layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and ".lora_" not in name
    }


def weighted(network: nn.Module) -> set[str]:
    """`layers_of` it, and the others that have a weight, such as norms."""
    weights = network.named_parameters(remove_duplicate=False)
    names = (name.rpartition(".") for name, _ in weights if ".lora_" not in name)
    return {layer.removesuffix(".base_layer") for layer, _, kind in names if kind == "weight"}


def _unet_name(network: Any, name: str) -> str:
    match = _UNET_BLOCK.fullmatch(name)
    if not match:
        return _UNET_ENDS.get(name, name)
    side, level, kind, number, rest = match.groups()
    is_attention, rest = kind == "attentions", _RESNET.get(rest, rest)
    if side == "mid":
        return f"middle_block.{1 if is_attention else 2 * int(number)}.{rest}"
    # The original numbers its blocks straight through: those of a level, then the one that resamples.
    per_level = len(network.up_blocks[0].resnets)
    first = int(level) * per_level
    if kind == "downsamplers":
        return f"input_blocks.{first + per_level}.0.op"
    if kind == "upsamplers":
        place = 2 if hasattr(network.up_blocks[int(level)], "attentions") else 1
        return f"output_blocks.{first + per_level - 1}.{place}.conv"
    place = first + int(number)
    block = f"input_blocks.{place + 1}" if side == "down" else f"output_blocks.{place}"
    return f"{block}.{int(is_attention)}.{rest}"


def original_layers(network: nn.Module) -> dict[str, list[str]]:
    """For each original layer, the layers of diffusers' network that hold its rows."""
    layers, kind = weighted(network), type(network).__name__
    if kind == "UNet2DConditionModel":
        return {_unet_name(network, name): [name] for name in sorted(layers)}
    found: dict[str, list[str]] = {}
    for group, table in _TRANSFORMERS.get(kind, {}).items():
        for number in range(len(list(network.get_submodule(group).children())) if group else 1):
            prefix = f"{group}.{number}." if group else ""
            found |= {
                old.format(number): [prefix + part for part in new.split()] for old, new in table.items()
            }
    return {old: parts for old, parts in found.items() if parts[0] in layers}


def swaps_halves(network: nn.Module, name: str) -> bool:
    """Whether the layer gives a scale and then a shift, where the original gives the shift first."""
    return type(network.get_submodule(name.rpartition(".")[0])).__name__ == "AdaLayerNormContinuous"


def kohya_factors(network: nn.Module, factors: Mapping[str, Tensor], original: bool) -> dict[str, Tensor]:
    """From peft's names. kohya keeps diffusers' for Stable Diffusion 1 and 2, and else the `original`."""
    layers, tensors = layers_of(network), {}
    for name, parts in (original_layers(network) if original else {name: [name] for name in layers}).items():
        adapted = [part for part in parts if f"{part}.lora_A.weight" in factors]
        if not adapted:
            continue
        like = factors[f"{adapted[0]}.lora_A.weight"]
        downs = [factors.get(f"{part}.lora_A.weight", torch.zeros_like(like)) for part in parts]
        ups = [
            factors.get(f"{part}.lora_B.weight", like.new_zeros(len(layers[part].weight), len(like)))
            for part in parts
        ]
        # A fused layer gets its parts' factors side by side, as kohya's split_qkv stores them.
        down, up = torch.cat(downs), torch.block_diag(*ups) if len(parts) > 1 else ups[0]
        if swaps_halves(network, parts[0]):
            up = up.roll(len(up) // 2, dims=0)
        key = f"lora_unet_{name.replace('.', '_')}"
        tensors[f"{key}.lora_down.weight"], tensors[f"{key}.lora_up.weight"] = down, up
        tensors[f"{key}.alpha"] = torch.tensor(float(len(down)))
    return tensors
