"""The training loop of diffusers' unconditional example, with a network small enough for a CPU's minutes."""

import math
import time

import torch
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

from posthoc.devices import autocast, quickest_precision

BATCH, WARMUP_SHARE = 32, 0.05


def train(images, rate, device, *, seconds=None, samples=None):
    """For so many CPU seconds or samples, on uint8 `images`. Returns the averaged network and its samples."""
    torch.manual_seed(0)
    network = UNet2DModel(
        sample_size=32,
        layers_per_block=1,
        block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        attention_head_dim=64,
        norm_num_groups=8,
    ).to(device, memory_format=torch.channels_last)
    noising, average = DDPMScheduler(), EMAModel(network.parameters(), use_ema_warmup=True, power=0.75)
    optimizer = torch.optim.AdamW(network.parameters(), rate, (0.95, 0.999), weight_decay=1e-6, fused=True)
    clean, began, seen = images.to(device) / 127.5 - 1, time.process_time(), 0
    while (done := seen / samples if samples else (time.process_time() - began) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = (
            rate * min(done / WARMUP_SHARE, 1) * (1 + math.cos(math.pi * done)) / 2
        )
        x = clean[torch.randint(len(clean), (BATCH,), device=device)]
        x = torch.where(torch.rand(BATCH, 1, 1, 1, device=device) < 0.5, x.flip(-1), x)
        noise, times = torch.randn_like(x), torch.randint(1000, (BATCH,), device=device)
        with autocast(network.device, quickest_precision(network.device)):
            predicted = network(noising.add_noise(x, noise, times), times).sample
        (predicted.float() - noise).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.step(network.parameters())
        seen += BATCH
    average.copy_to(network.parameters())
    return network.eval(), seen


def schedulers():
    """Those worth trying at a few calls. Without clipping, a short run's errors at high noise blow up."""
    clipped = {"thresholding": True, "sample_max_value": 1.0}
    return {
        "DDIM": DDIMScheduler(),
        "DPM-Solver++": DPMSolverMultistepScheduler(**clipped),
        "DPM-Solver++, Karras levels": DPMSolverMultistepScheduler(use_karras_sigmas=True, **clipped),
    }


@torch.no_grad()
def draw(network, scheduler, calls, count):
    scheduler.set_timesteps(calls)
    x = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(1)).to(network.device)
    for level in scheduler.timesteps:
        with autocast(network.device, quickest_precision(network.device)):
            predicted = torch.cat([network(part, level).sample for part in x.split(100)])
        x = scheduler.step(predicted.float(), level, x).prev_sample
    return (x * 127.5 + 128).clamp(0, 255).byte().cpu()
