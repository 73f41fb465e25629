"""The forward passes of DINOv2 and ResNet-18, straight from their published tensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

POSITION_OFFSET = 0.1
"""The authors add it to the grid's edge when they resize the position embeddings."""
_BATCH_NORM_EPSILON = 1e-5
Layer = tuple[Tensor, Tensor]
"""A weight and a bias."""


class Dinov2Network:
    """Oquab et al. (2023), from tensors and a config as transformers saves them. Gives the class token.

    Matrices are kept in `dtype`, for a caller's autocast. The residual stream stays in float32.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        config: Mapping[str, Any],
        edge: int,
        offset: float,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        def layer(name: str) -> Layer:
            weight = tensors[f"{name}.weight"]
            return weight, tensors.get(f"{name}.bias", torch.zeros(len(weight)))

        def scaled(name: str, by: str) -> Layer:
            (weight, bias), scale = layer(name), tensors[f"{by}.lambda1"]
            return scale[:, None] * weight, scale * bias

        def placed(weight: Tensor, bias: Tensor) -> Layer:
            kind = torch.float32 if weight.ndim == 1 else dtype
            return weight.to(device, kind), bias.to(device, kind)

        self._heads, self._epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self._gated = config.get("use_swiglu_ffn", False)
        widen, narrow = ("weights_in", "weights_out") if self._gated else ("fc1", "fc2")
        self._blocks = []
        for name in (f"encoder.layer.{number}" for number in range(config["num_hidden_layers"])):
            parts = [layer(f"{name}.attention.attention.{part}") for part in ("query", "key", "value")]
            weights, biases = zip(*parts, strict=True)
            block = {
                "norm1": layer(f"{name}.norm1"),
                "qkv": (torch.cat(weights), torch.cat(biases)),
                "mix": scaled(f"{name}.attention.output.dense", f"{name}.layer_scale1"),
                "norm2": layer(f"{name}.norm2"),
                "widen": layer(f"{name}.mlp.{widen}"),
                "narrow": scaled(f"{name}.mlp.{narrow}", f"{name}.layer_scale2"),
            }
            self._blocks.append({key: placed(*value) for key, value in block.items()})
        self._last_norm = placed(*layer("layernorm"))

        weight, bias = layer("embeddings.patch_embeddings.projection")
        self._patch, self._embed = weight.shape[-1], placed(weight.flatten(1), bias)
        positions = tensors["embeddings.position_embeddings"][0]
        self._token = (tensors["embeddings.cls_token"] + positions[0]).to(device)
        self._positions = _resized(positions[1:], edge // self._patch, offset).to(device)

    def _norm(self, x: Tensor, layer: Layer) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *layer, self._epsilon)

    def __call__(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, self._patch, self._patch).unfold(3, self._patch, self._patch)
        x = F.linear(patches.movedim(1, 3).flatten(3).flatten(1, 2), *self._embed) + self._positions
        x = torch.cat([self._token.expand(len(x), 1, -1), x], 1)
        for block in self._blocks:
            qkv = F.linear(self._norm(x, block["norm1"]), *block["qkv"])
            query, key, value = qkv.unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
            if block is self._blocks[-1]:
                # Nothing reads the patches after this.
                x, query = x[:, :1], query[:, :, :1]
            attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
            x = x.add_(F.linear(attended, *block["mix"]))
            hidden = F.linear(self._norm(x, block["norm2"]), *block["widen"])
            if self._gated:
                gate, hidden = hidden.chunk(2, -1)
                hidden = F.silu(gate) * hidden
            else:
                hidden = F.gelu(hidden)
            x = x.add_(F.linear(hidden, *block["narrow"]))
        return self._norm(x[:, 0], self._last_norm)


def _resized(positions: Tensor, edge: int, offset: float) -> Tensor:
    """A square grid of embeddings, one a row, brought to `edge` by `edge`."""
    trained = math.isqrt(len(positions))
    if edge == trained:
        return positions
    grid = positions.T.reshape(1, -1, trained, trained)
    if offset:
        return F.interpolate(grid, scale_factor=(edge + offset) / trained, mode="bicubic")[0].flatten(1).T
    return F.interpolate(grid, (edge, edge), mode="bicubic")[0].flatten(1).T


class ResNet18Network:
    """He et al. (2016), from tensors as timm and torchvision name them. Gives the third stage's means."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> None:
        def folded(convolution: str, norm: str) -> Layer:
            scale = tensors[f"{norm}.weight"] / (tensors[f"{norm}.running_var"] + _BATCH_NORM_EPSILON).sqrt()
            weight = scale.view(-1, 1, 1, 1) * tensors[f"{convolution}.weight"]
            bias = tensors[f"{norm}.bias"] - scale * tensors[f"{norm}.running_mean"]
            return weight.to(device, dtype, memory_format=torch.channels_last), bias.to(device, dtype)

        self._stem = folded("conv1", "bn1")
        self._blocks = []
        for stage, number in ((stage, number) for stage in (1, 2, 3) for number in (0, 1)):
            name, halves = f"layer{stage}.{number}", stage > 1 and number == 0
            first, second = folded(f"{name}.conv1", f"{name}.bn1"), folded(f"{name}.conv2", f"{name}.bn2")
            shortcut = folded(f"{name}.downsample.0", f"{name}.downsample.1") if halves else None
            self._blocks.append((first, second, shortcut))

    def __call__(self, images: Tensor) -> Tensor:
        x = F.conv2d(images.contiguous(memory_format=torch.channels_last), *self._stem, stride=2, padding=3)
        x = F.max_pool2d(x.relu_(), 3, stride=2, padding=1)
        for first, second, shortcut in self._blocks:
            branch = F.conv2d(x, *first, stride=2 if shortcut else 1, padding=1).relu_()
            branch = F.conv2d(branch, *second, padding=1)
            x = branch.add_(F.conv2d(x, *shortcut, stride=2) if shortcut else x).relu_()
        return x.float().mean((2, 3))
