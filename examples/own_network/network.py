"""A residual MLP as the denoiser's network. Train it: posthoc train examples/own_network/config.yaml"""

import torch
from torch import nn


class ResidualMLP(nn.Module):
    def __init__(self, spec, width=256, depth=3):
        """posthoc passes `spec`, the shape of the data, to any target that asks for it."""
        super().__init__()
        pixels = spec.channels * spec.height * spec.width
        self.embed = nn.Linear(pixels + 1 + len(spec.classes), width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.head = nn.Linear(width, pixels)

    def forward(self, x, noise_level, label):
        """x (N, C, H, W), noise_level (N,), and one-hot label (N, classes) or None."""
        parts = [x.flatten(1), noise_level[:, None]]
        hidden = self.embed(torch.cat(parts if label is None else [*parts, label], dim=1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden).view_as(x)
