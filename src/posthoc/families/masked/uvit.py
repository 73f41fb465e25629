"""A transformer over tokens with long skips (U-ViT, Bao et al. 2023), its condition prefixed."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from posthoc.methods.attention import attention
from posthoc.methods.sizes import Depth, Width, check_heads
from posthoc.schema import Section

_INIT_STD = 0.02


class UViTConfig(Section):
    width: Width = 384
    depth: Depth = Field(8, ge=2, multiple_of=2)
    """The blocks on the way in and out. One more lies between them."""
    heads: PositiveInt = 6
    dropout: float = Field(0.1, ge=0, lt=1)
    """On the token embeddings."""

    _whole_heads = model_validator(mode="after")(check_heads)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, takes_skip: bool) -> None:
        super().__init__()
        self.heads = heads
        self.merge = nn.Linear(2 * width, width) if takes_skip else None
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, skip: Tensor | None, down: Tensor | None, up: Tensor | None) -> Tensor:
        if self.merge is not None and skip is not None:
            x = self.merge(torch.cat([x, skip], dim=-1))
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = self.attention_out(attention(q, k, v).transpose(1, 2).flatten(2))
        if down is not None and up is not None:
            attended = attended + F.gelu(attended @ down) @ up
        x = x + attended
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class UViT(nn.Module):
    """Token `codes` is the mask. With `classes`, label `classes` stands for no label."""

    def __init__(
        self, config: UViTConfig, codes: int, length: int, classes: int = 0, text_width: int = 0
    ) -> None:
        super().__init__()
        width = config.width
        self.codes = codes
        self.tokens = nn.Embedding(codes + 1 + (classes + 1 if classes else 0), width)
        self.positions = nn.Parameter(torch.randn(length + bool(classes), width) * _INIT_STD)
        self.embedding_norm = nn.LayerNorm(width, eps=1e-6)
        self.dropout = nn.Dropout(config.dropout)
        self.text = nn.Linear(text_width, width) if text_width else None
        self.blocks = nn.ModuleList(
            Block(width, config.heads, takes_skip=number > config.depth // 2)
            for number in range(config.depth + 1)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, width)
        self.head_norm = nn.LayerNorm(width)
        self.head_bias = nn.Parameter(torch.zeros(codes))
        nn.init.normal_(self.tokens.weight, std=_INIT_STD)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=_INIT_STD)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(
        self, tokens: Tensor, condition: Tensor | None = None, adapter: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Logits (N, L, codes). `condition` is labels (N,) or text features (N, T, text_width)."""
        length = tokens.shape[1]
        if condition is not None and self.text is None:
            tokens = torch.cat([condition[:, None] + self.codes + 1, tokens], dim=1)
        x = self.dropout(self.embedding_norm(self.tokens(tokens) + self.positions))
        if condition is not None and self.text is not None:
            x = torch.cat([self.text(condition.to(x.dtype)).to(x.dtype), x], dim=1)
        middle, skips = len(self.blocks) // 2, list[Tensor]()
        for number, block in enumerate(self.blocks):
            down, up = (adapter[0][number], adapter[1][number]) if adapter else (None, None)
            x = block(x, skips.pop() if number > middle else None, down, up)
            if number < middle:
                skips.append(x)
        x = self.head_norm(F.gelu(self.head(self.norm(x[:, -length:]))))
        return F.linear(x, self.tokens.weight[: self.codes].detach(), self.head_bias)


class Bottleneck(nn.Module):
    """A bottleneck on each block's attention output (StyleDrop, Sohn et al. 2023). It starts as the identity.

    The shared form has one pair of matrices, and for each block a vector that is added to every row of each.
    """

    def __init__(self, width: int, blocks: int, rank: int, shared: bool) -> None:
        super().__init__()
        copies = 1 if shared else blocks
        self.down = nn.Parameter(torch.randn(copies, width, rank) * _INIT_STD)
        self.up = nn.Parameter(torch.zeros(copies, rank, width))
        self.down_shift = nn.Parameter(torch.randn(blocks, 1, rank) * _INIT_STD) if shared else None
        self.up_shift = nn.Parameter(torch.zeros(blocks, 1, width)) if shared else None

    def forward(self) -> tuple[Tensor, Tensor]:
        """What `UViT` takes: (blocks, width, rank) and (blocks, rank, width)."""
        if self.down_shift is None or self.up_shift is None:
            return self.down, self.up
        return self.down + self.down_shift, self.up + self.up_shift
