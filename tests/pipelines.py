"""Tiny pipelines, built from diffusers' and transformers' real classes."""

import numpy as np
import torch
from PIL import Image


def tiny_vae(levels=2):
    import diffusers

    torch.manual_seed(1)
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        block_out_channels=(4,) * levels,
        norm_num_groups=2,
        mid_block_add_attention=False,
        scaling_factor=0.3,
    ).eval()


def pictures(folder, count=12, size=8, captions=False):
    folder.mkdir()
    generator = np.random.default_rng(0)
    for number in range(count):
        pixels = generator.integers(0, 60, (size, size, 3)) + np.array([180, 20, 90])
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        if captions:
            (folder / f"{number}.txt").write_text(["a cat", "a dog"][number % 2])
    return folder
