"""Other people's tokenizers: diffusers' VQModel folders, and checkpoints of taming-style VQGANs."""

import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.storage.text import config_in, read_json
from posthoc.weights.tensors import read_tensors

Tensors = dict[str, Tensor]
Imported = tuple[dict[str, Any], Tensors]
"""A blueprint, and the tensors of its main network."""

CODEBOOK = "quantize.embedding.weight"
_USUAL_SIZE = 256
_DIFFUSERS_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
_DIFFUSERS_KEYS = {
    "block_out_channels": ("channels", [64]),
    "layers_per_block": ("blocks", 1),
    "mid_block_add_attention": ("mid_attention", True),
    "norm_num_groups": ("groups", 32),
    "norm_type": ("decoder_norm", "group"),
    "num_vq_embeddings": ("codes", 256),
    "latent_channels": ("latent_channels", 3),
}
_RENAMES = (
    (r"\.down\.(\d+)\.", r".down_blocks.\1."),
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"\.block\.", ".resnets."),
    (r"\.attn\.", ".attentions."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.norm_out\.", ".conv_norm_out."),
    (r"(attentions\.\d+)\.norm\.", r"\1.group_norm."),
    # Old diffusers releases spelled out query, key and value.
    (r"(attentions\.\d+)\.([qkv])(uery|ey|alue)?\.", r"\1.to_\2."),
    (r"(attentions\.\d+)\.proj_(out|attn)\.", r"\1.to_out.0."),
)


def _imported(model: dict[str, Any], tensors: Tensors, size: int) -> Imported:
    data = {"channels": tensors["encoder.conv_in.weight"].shape[1], "height": size, "width": size}
    state = {f"vq.{name}": tensor for name, tensor in tensors.items()}
    state["idle"] = torch.zeros(len(tensors[CODEBOOK]), dtype=torch.int64)
    return {"task": "tokenizer", "model": model, "data": data, "facts": {}}, state


def _renamed(tensors: Tensors) -> Tensors:
    result = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        # Attention's 1x1 convolutions are linear layers in diffusers.
        result[name] = tensor.flatten(1) if ".to_" in name and tensor.ndim == 4 else tensor
    return result


def vq_model_folder(path: Path) -> Path | None:
    """`path`, or a pipeline's subfolder, if it holds a diffusers VQModel."""
    folders = (path, path / "vqvae", path / "movq")
    return next((folder for folder in folders if config_in(folder).get("_class_name") == "VQModel"), None)


def import_vq_model(folder: Path) -> Imported:
    config = read_json(folder / "config.json")
    files = [folder / name for name in _DIFFUSERS_FILES if (folder / name).is_file()]
    if not files:
        raise PosthocError(f"{folder} has no {_DIFFUSERS_FILES[0]}.")
    if config.get("act_fn", "silu") not in ("silu", "swish"):
        raise PosthocError(f"{folder} has the activation {config['act_fn']!r}; only SiLU is supported.")
    tensors = _renamed(read_tensors(files[0]))
    model = {ours: config.get(theirs, usual) for theirs, (ours, usual) in _DIFFUSERS_KEYS.items()}
    model |= {"code_dim": tensors[CODEBOOK].shape[1], "attention": _attention_levels(tensors)}
    # The config does not give the range of pixels. aMUSEd, which this flag exists for, feeds [0, 1].
    model["black"] = 0 if config.get("lookup_from_codebook") else -1
    return _imported(model, tensors, _USUAL_SIZE)


def _numbers(tensors: Tensors, pattern: str) -> list[int]:
    return sorted({int(match[1]) for name in tensors if (match := re.match(pattern, name))})


def _attention_levels(tensors: Tensors) -> list[int]:
    return _numbers(tensors, r"encoder\.down_blocks\.(\d+)\.attentions")


def import_vqgan(checkpoint: Tensors) -> Imported:
    """The shapes tell the whole architecture, so no YAML is needed. The discriminator is left behind."""
    levels = len(_numbers(checkpoint, r"encoder\.down\.(\d+)\."))
    parts = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.", CODEBOOK)
    tensors = _renamed(
        {
            # Taming numbers the decoder's levels from the pixels, and diffusers from the codes.
            re.sub(r"\.up\.(\d+)\.", lambda m: f".up_blocks.{levels - 1 - int(m[1])}.", name): tensor.float()
            for name, tensor in checkpoint.items()
            if name.startswith(parts)
        }
    )
    widths = [len(tensors[f"encoder.down_blocks.{level}.resnets.0.conv1.weight"]) for level in range(levels)]
    blocks = len(_numbers(tensors, r"encoder\.down_blocks\.0\.resnets\.(\d+)\."))
    from_maskgit = "quant_conv.weight" not in tensors and "encoder.conv_in.bias" not in tensors
    if from_maskgit:
        _translate_maskgit(tensors, widths, blocks)
    model = {
        "channels": widths,
        "blocks": blocks,
        "attention": _attention_levels(tensors),
        "mid_attention": "encoder.mid_block.attentions.0.to_q.weight" in tensors,
        "codes": len(tensors[CODEBOOK]),
        "code_dim": tensors[CODEBOOK].shape[1],
        "latent_channels": len(tensors["encoder.conv_out.weight"]),
        "black": 0 if from_maskgit else -1,
    }
    return _imported(model, tensors, _USUAL_SIZE)


def _translate_maskgit(tensors: Tensors, widths: list[int], blocks: int) -> None:
    """Give a VQModel the weights with which it computes MaskGIT's leaner VQGAN, the one MUSE-Pytorch uses."""
    for name in [name for name in tensors if name.endswith("conv_shortcut.weight")]:
        # Its shortcut reads the block's output h, not its input: h + W h.
        block, shortcut = name.removesuffix("conv_shortcut.weight"), tensors[name].flatten(1)
        last = tensors[f"{block}conv2.weight"]
        tensors[f"{block}conv2.weight"] = last + (shortcut @ last.flatten(1)).view_as(last)
        tensors[name] = torch.zeros(*tensors[f"{block}conv1.weight"].shape[:2], 1, 1)
    pooling = F.pad(torch.full((2, 2), 0.25), (0, 1, 0, 1))
    for level, width in enumerate(widths):
        if level + 1 < len(widths):
            tensors[f"encoder.down_blocks.{level}.downsamplers.0.conv.weight"] = _each_channel(width, pooling)
        # Its decoder has one block fewer on each level, and a block of zeros changes nothing.
        extra = f"decoder.up_blocks.{len(widths) - 1 - level}.resnets.{blocks}"
        for number in (1, 2):
            tensors[f"{extra}.norm{number}.weight"] = torch.zeros(width)
            tensors[f"{extra}.conv{number}.weight"] = torch.zeros(width, width, 3, 3)
    tensors["encoder.conv_out.weight"] = F.pad(tensors["encoder.conv_out.weight"], (1, 1, 1, 1))
    for name in ("quant_conv.weight", "post_quant_conv.weight"):
        tensors[name] = _each_channel(tensors[CODEBOOK].shape[1], torch.ones(1, 1))
    for name in [name for name in tensors if name.endswith(".weight") and name != CODEBOOK]:
        tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(tensors[name])))


def _each_channel(width: int, kernel: Tensor) -> Tensor:
    return torch.eye(width)[:, :, None, None] * kernel
