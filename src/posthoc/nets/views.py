"""Any network of single pictures as one of an object's six views."""

import torch
from torch import Tensor, nn

from posthoc.methods.views import VIEWS, aligned, rays, to_sheet, to_tiles
from posthoc.nets.attention import Attends

RAY_CHANNELS = 3


class SheetNetwork(nn.Module):
    """Gives `network` the tiles of a sheet as a batch, each with its view as a label and its pixels' rays.

    With `across_views`, self-attention runs over all places of an object (MVDream, Shi et al. 2023).
    Nothing else connects its views. Opposite views are mirrored onto each other on the way, so that the
    two ends of a line of sight have one position.
    """

    rays: Tensor
    one_hot: Tensor

    def __init__(self, network: nn.Module, size: int, across_views: bool) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("rays", rays(size), persistent=False)
        self.register_buffer("one_hot", torch.eye(len(VIEWS)), persistent=False)
        for block in network.modules():
            if across_views and isinstance(block, Attends):
                block.views = len(VIEWS)

    def forward(self, x: Tensor, noise_level: Tensor, label: Tensor | None = None) -> Tensor:
        """Sheets (N, C, 2h, 3h), whose last channels are the source's, to sheets without those."""
        count, views = len(x), len(VIEWS)
        tiles = torch.cat([to_tiles(x), self.rays.expand(count, -1, -1, -1, -1)], dim=2)
        labels = self.one_hot.repeat(count, 1)
        if label is not None:
            labels = torch.cat([labels, label.repeat_interleave(views, dim=0)], dim=1)
        output = self.network(aligned(tiles).flatten(0, 1), noise_level.repeat_interleave(views), labels)
        return to_sheet(aligned(output.unflatten(0, (count, views))))
