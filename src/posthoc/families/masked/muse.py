"""MUSE-Pytorch's checkpoint folders and StyleDrop-PyTorch's adapters, under our names."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from posthoc.errors import PosthocError
from posthoc.families.importing import Companions
from posthoc.families.masked.vq import Autoencoder
from posthoc.families.masked.vqgan import Imported, Tensors

TOKEN_TABLE, ADAPTER_DOWN = "token_emb.word_embeddings.weight", "WD.weight"
PUBLISHED_TOKENIZER = "vqgan_jax_strongaug.ckpt"
_PUBLISHED_HEADS = {768: 12, 1152: 16}
_PUBLISHED_TEXT = {1280: "laion/CLIP-ViT-bigG-14-laion2B-39B-b160k"}
_PUBLISHED_TEXT_LENGTH = 77
# MUSE-Pytorch's guidance scales are 10 and 3; ours count from 1.
_TEXT_SAMPLER = {"steps": 18, "temperature": 4.5, "guidance": 11}
_CLASS_SAMPLER = {"steps": 12, "temperature": 4.5, "guidance": 4}
_LAYERS = {
    "token_emb.word_embeddings": "tokens",
    "token_emb.LayerNorm": "embedding_norm",
    "context_embed": "text",
    "mlm_layer.fc": "head",
    "mlm_layer.ln": "head_norm",
    "skip_linear": "merge",
    "norm1": "attention_norm",
    "attn.qkv": "qkv",
    "attn.proj": "attention_out",
    "norm2": "mlp_norm",
    "mlp.fc1": "mlp_in",
    "mlp.fc2": "mlp_out",
}


def tokenizer_near(path: Path) -> str:
    """MUSE-Pytorch keeps it in assets/, two folders above the checkpoints in assets/ckpts/."""
    for folder in list(path.absolute().parents)[:3]:
        if (folder / PUBLISHED_TOKENIZER).is_file():
            return str(folder / PUBLISHED_TOKENIZER)
    raise PosthocError(
        f"{path} holds no tokenizer, and there is no {PUBLISHED_TOKENIZER} in the folders above it. "
        "Name one: posthoc convert CHECKPOINT --tokenizer FILE --out FOLDER."
    )


def _renamed(checkpoint: Tensors, inward: int, codes: int) -> Tensors:
    first = {"in_blocks": 0, "mid_block": inward, "out_blocks": inward + 1}
    tensors = dict(checkpoint)
    tensors.pop("token_emb.position_ids", None)
    result = {
        "positions": tensors.pop("token_emb.position_embeddings.weight"),
        "head_bias": tensors.pop("mlm_layer.bias").flatten()[:codes],
    }
    for name, tensor in tensors.items():
        # StyleDrop-PyTorch saves its adapter inside the network too; adapter.pth is how that is imported.
        if name.startswith("adapter."):
            continue
        prefix = ""
        if block := re.match(r"(in_blocks|mid_block|out_blocks)\.(?:(\d+)\.)?", name):
            prefix, name = f"blocks.{first[block[1]] + int(block[2] or 0)}.", name[block.end() :]
        layer, _, kind = name.rpartition(".")
        result[f"{prefix}{_LAYERS.get(layer, layer)}.{kind}"] = tensor
    return result


def _text_settings(checkpoint: Tensors, path: Path, given: Companions) -> dict[str, Any]:
    width = checkpoint["context_embed.weight"].shape[1]
    encoder = given.text_encoder or _PUBLISHED_TEXT.get(width)
    if not encoder:
        raise PosthocError(
            f"{path} reads text features of width {width}, and does not say whose. "
            "Name the encoder with posthoc convert --text-encoder."
        )
    return {"text_encoder": encoder, "text_length": given.text_length or _PUBLISHED_TEXT_LENGTH}


def _count_classes(vocabulary: int, codes: int, has_classes: bool, path: Path) -> int:
    """The vocabulary is the codes, the mask, and in a class model each class and then "no class"."""
    after_mask = vocabulary - codes - 1
    if has_classes and after_mask > 1:
        return after_mask - 1
    if not has_classes and after_mask == 0:
        return 0
    among_them = ", its classes among them" if has_classes else ""
    raise PosthocError(
        f"the tokenizer does not match the model: it has {codes:,} codes, and {path} knows "
        f"{vocabulary - 1:,} tokens{among_them}."
    )


def import_muse(checkpoint: Tensors, path: Path, tokenizer: Autoencoder, given: Companions) -> Imported:
    vocabulary, width = checkpoint[TOKEN_TABLE].shape
    positions = len(checkpoint["token_emb.position_embeddings.weight"])
    edge = math.isqrt(positions)
    codes = tokenizer.config.codes
    has_text = "context_embed.weight" in checkpoint
    # A class takes one position before the square of image tokens.
    has_classes = positions == edge**2 + 1
    classes = _count_classes(vocabulary, codes, has_classes, path)
    heads = given.heads or _PUBLISHED_HEADS.get(width)
    if not heads:
        raise PosthocError(f"{path} does not say how many heads it has. Give posthoc convert --heads.")
    inward = sum(bool(re.fullmatch(r"in_blocks\.\d+\.norm1\.weight", name)) for name in checkpoint)
    model = {"width": width, "depth": 2 * inward, "heads": heads}
    size = edge * tokenizer.config.factor
    data = {"channels": tokenizer.colors, "height": size, "width": size, "captioned": has_text}
    published = _TEXT_SAMPLER if has_text else _CLASS_SAMPLER
    guidable = has_text or has_classes
    blueprint = {
        "task": "masked",
        "model": model | (_text_settings(checkpoint, path, given) if has_text else {}),
        "sample": published if guidable else published | {"guidance": 1},
        "data": data | {"classes": [str(number) for number in range(classes)]},
        "facts": {
            "tokenizer": tokenizer.config.model_dump(mode="json"),
            "tokenizer_colors": tokenizer.colors,
            "image_shape": [tokenizer.colors, size, size],
            "text_width": checkpoint["context_embed.weight"].shape[1] if has_text else 0,
        },
    }
    return blueprint, _renamed(checkpoint, inward, codes)


def import_adapter(checkpoint: Tensors, path: Path, width: int, depth: int) -> Tensors:
    """An unshared adapter that acts as StyleDrop-PyTorch's does, on a base of this width and depth.

    That code gives slice i to in-block i, none to the middle block, and slice depth / 2 to every out-block.
    Its adapters were trained that way, so the later slices are never used.
    """
    down, up = checkpoint[ADAPTER_DOWN].float(), checkpoint["WU.weight"].float()
    layers, size = len(checkpoint.get("DD.weight", down)), down.shape[1]
    own_width = checkpoint["DU.weight"].shape[1] if "DU.weight" in checkpoint else width
    if layers != depth or size % width or own_width != width:
        raise PosthocError(
            f"{path} does not fit the base, which has depth {depth} and width {width}: "
            f"it has {layers} layers of {size:,} values."
        )
    down, up = down.view(-1, width, size // width), up.view(-1, size // width, width)
    if "DD.weight" in checkpoint:
        down, up = down + checkpoint["DD.weight"][:, None], up + checkpoint["DU.weight"][:, None]
    slices = torch.arange(depth + 1).clamp(max=depth // 2)
    return {"down": down[slices], "up": up[slices].index_fill(0, torch.tensor(depth // 2), 0)}
