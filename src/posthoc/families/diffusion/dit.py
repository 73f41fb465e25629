"""The diffusion transformer with adaLN-Zero (Peebles and Xie 2023), which SiT uses too."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from posthoc.errors import PosthocError
from posthoc.methods.attention import Attends
from posthoc.methods.sizes import Depth, Width, check_heads
from posthoc.schema import Section

_INIT_STD = 0.02
_MLP_RATIO = 4
_LONGEST_PERIOD = 10_000
_NOISE_FREQUENCIES = 128
# The frequencies were made for steps up to 1,000, and the noise levels here span about 1.
_NOISE_SCALE = 1000


class DiTConfig(Section):
    """The defaults are DiT-S/2."""

    patch: PositiveInt = 2
    """The edge of the square of pixels that makes one token."""
    width: Width = Field(384, multiple_of=4)
    depth: Depth = Field(12, ge=1)
    heads: PositiveInt = 6
    dropout: float = Field(0.0, ge=0, lt=1)

    _whole_heads = model_validator(mode="after")(check_heads)


def _positions(rows: int, columns: int, width: int) -> Tensor:
    """Sines and cosines of each token's column, then of its row: (rows * columns, width)."""
    frequencies = _LONGEST_PERIOD ** -(torch.arange(width // 4) / (width // 4))
    row, column = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).T[..., None] * frequencies
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1)


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


class Block(Attends):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_in = nn.Linear(width, _MLP_RATIO * width)
        self.mlp_out = nn.Linear(_MLP_RATIO * width, width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        """x (N, tokens, width) and the condition's embedding (N, 1, width)."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(embedding).chunk(6, dim=-1)
        qkv = self.qkv(_modulated(x, shift, scale)).unflatten(-1, (3, self.heads, -1))
        attended = self.attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        x = torch.addcmul(x, gate, self.dropout(self.attention_out(attended)))
        hidden = F.gelu(self.mlp_in(_modulated(x, mlp_shift, mlp_scale)))
        return torch.addcmul(x, mlp_gate, self.dropout(self.mlp_out(hidden)))


class DiT(nn.Module):
    positions: Tensor
    frequencies: Tensor

    def __init__(
        self, config: DiTConfig, shape: tuple[int, int, int], label_dim: int, source_channels: int = 0
    ) -> None:
        super().__init__()
        (channels, height, across), patch, width = shape, config.patch, config.width
        if height % patch or across % patch:
            raise PosthocError(
                f"patches of {patch} need sides divisible by {patch}, and the network sees "
                f"{height}x{across}. Change data.resolution or model.patch."
            )
        self.patch = patch
        self.patch_in = nn.Linear((channels + source_channels) * patch**2, width)
        self.noise_in = nn.Linear(2 * _NOISE_FREQUENCIES, width)
        self.noise_out = nn.Linear(width, width)
        self.labels = nn.Embedding(label_dim + 1, width) if label_dim else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.modulation = nn.Linear(width, 2 * width)
        self.patch_out = nn.Linear(width, channels * patch**2)
        positions = _positions(height // patch, across // patch, width)
        frequencies = _NOISE_SCALE * _LONGEST_PERIOD ** -torch.linspace(0, 1, _NOISE_FREQUENCIES)
        self.register_buffer("positions", positions, persistent=False)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self._initialise()

    def _initialise(self) -> None:
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)
            if name.endswith(("modulation", "patch_out")):
                # adaLN-Zero: each block starts as the identity, and the network as 0.
                nn.init.zeros_(layer.weight)
            elif name.startswith(("noise", "labels")):
                nn.init.normal_(layer.weight, std=_INIT_STD)
            elif isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)

    def _embed(self, noise_level: Tensor, label: Tensor | None) -> Tensor:
        angles = noise_level[:, None] * self.frequencies
        embedding = self.noise_out(F.silu(self.noise_in(torch.cat([angles.cos(), angles.sin()], dim=1))))
        if self.labels is not None:
            # The last row stands for no label, and a label's row is its difference from that.
            embedding = embedding + self.labels.weight[-1]
            if label is not None:
                embedding = embedding + label @ self.labels.weight[:-1]
        return F.silu(embedding)[:, None]

    def forward(self, x: Tensor, noise_level: Tensor, label: Tensor | None = None) -> Tensor:
        """x (N, C + source_channels, H, W), noise_level (N,) and one-hot labels, to (N, C, H, W)."""
        embedding = self._embed(noise_level, label)
        patches = F.pixel_unshuffle(x, self.patch)
        tokens = self.patch_in(patches.flatten(2).mT) + self.positions
        for block in self.blocks:
            tokens = block(tokens, embedding)
        tokens = self.patch_out(_modulated(tokens, *self.modulation(embedding).chunk(2, dim=-1)))
        return F.pixel_shuffle(tokens.mT.unflatten(2, patches.shape[2:]), self.patch)
