"""Any network of single pictures as one of an object's six views."""

import math

import torch
from torch import Tensor, nn

from posthoc.data.sheets import CAMERAS, VIEWS, aligned, rays, to_sheet, to_tiles
from posthoc.methods.attention import Attends, attention

RAY_CHANNELS = 3
_FALLOFF = 4.0
"""What a logit loses when two lines of sight pass one place apart."""


class ViewAttention(nn.Module):
    """Self-attention over all places of an object (MVDream, Shi et al. 2023), whose views are aligned.

    Finding the places that see the same point would take a small network most of its training. So the first
    head favours places on one line of sight, and the second those whose lines meet. The last is always free.
    """

    cameras: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("cameras", CAMERAS[:3].repeat(2, 1, 1), persistent=False)

    def bias(self, size: int, heads: int) -> Tensor:
        """(1, heads, places, places) for views of `size` x `size` places."""
        steps = torch.arange(size, device=self.cameras.device) - (size - 1) / 2
        right, up, toward = self.cameras[:, :, None, None].unbind(1)
        points = (steps[:, None] * right - steps[:, None, None] * up).flatten(0, 2)
        fixed = (1 - toward.abs()).expand(-1, size, size, -1).flatten(0, 2)
        # Lines along axes are as far apart as they differ in the coordinates that are fixed on both.
        shared = fixed[:, None] * fixed
        squared_distance = ((points[:, None] - points).square() * shared).sum(-1)
        perpendicular = 2 - shared.sum(-1)
        guided = [squared_distance + perpendicular, squared_distance][: heads - 1]
        free = [torch.zeros_like(squared_distance)] * (heads - len(guided))
        return -_FALLOFF * torch.stack(guided + free)[None]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are (6 N, heads, places of a view, channels)."""
        bias = self.bias(math.isqrt(query.shape[2]), query.shape[1]).to(query.dtype)
        query, key, value = (
            x.unflatten(0, (-1, len(VIEWS))).transpose(1, 2).flatten(2, 3) for x in (query, key, value)
        )
        joined = attention(query, key, value, bias)
        return joined.unflatten(2, (len(VIEWS), -1)).transpose(1, 2).flatten(0, 1)


class SheetNetwork(nn.Module):
    """Gives `network` the tiles of a sheet as a batch, each with its view as a label and its pixels' rays.

    Only attention connects an object's views, and only with `across_views`. Opposite views are mirrored
    onto each other on the way, so that the two ends of a line of sight have one position.
    """

    rays: Tensor
    one_hot: Tensor

    def __init__(self, network: nn.Module, size: int, across_views: bool) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("rays", rays(size), persistent=False)
        self.register_buffer("one_hot", torch.eye(len(VIEWS)), persistent=False)
        for block in list(network.modules()):
            if across_views and isinstance(block, Attends):
                block.attention = ViewAttention()

    def forward(self, x: Tensor, noise_level: Tensor, label: Tensor | None = None) -> Tensor:
        """Sheets (N, C, 2h, 3h), whose last channels are the source's, to sheets without those."""
        count, views = x.shape[0], len(VIEWS)
        tiles = torch.cat([to_tiles(x), self.rays.expand(count, -1, -1, -1, -1)], dim=2)
        labels = self.one_hot.repeat(count, 1)
        if label is not None:
            labels = torch.cat([labels, label.repeat_interleave(views, dim=0)], dim=1)
        output = self.network(aligned(tiles).flatten(0, 1), noise_level.repeat_interleave(views), labels)
        return to_sheet(aligned(output.unflatten(0, (count, views))))
