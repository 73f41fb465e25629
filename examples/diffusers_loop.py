"""An ordinary diffusers training script, with post-hoc EMA added in the three lines marked `# posthoc`.

python examples/diffusers_loop.py OUT [EPOCHS]
posthoc reconstruct --indir OUT/snapshots --outdir OUT/averages --outstd 0.075
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

import posthoc


def train(out: Path, epochs: int, count: int | None = None) -> None:
    torch.manual_seed(0)
    digits = torch.tensor(load_digits().images[:count], dtype=torch.float32)[:, None] / 8 - 1
    unet = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
    )
    scheduler = DDPMScheduler()
    optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
    ema = posthoc.Averager(unet, stds=(0.05, 0.10))  # posthoc

    for epoch in range(epochs):
        for images in DataLoader(digits, batch_size=64, shuffle=True):
            noise = torch.randn_like(images)
            steps = torch.randint(scheduler.config.num_train_timesteps, (len(images),))
            loss = F.mse_loss(unet(scheduler.add_noise(images, noise, steps), steps).sample, noise)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ema.update(len(images))  # posthoc
        ema.save(out / "snapshots")  # posthoc
        print(f"epoch {epoch}: loss {loss.item():.4f}")

    DDPMPipeline(unet, scheduler).save_pretrained(out / "pipeline")


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 16)
