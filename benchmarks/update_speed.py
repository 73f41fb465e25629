"""One update of two averages, against ema-pytorch's PostHocEMA at update_every=1.

python benchmarks/update_speed.py [DEVICE]
"""

import statistics
import sys
import tempfile
import time

import torch
from ema_pytorch import PostHocEMA
from reconstruction_inputs import STDS, network

from posthoc import Averager


def seconds(update, device):
    began = time.perf_counter()
    update()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - began


def compare(parameters, device, folder):
    model = network(parameters).to(device)
    ours = Averager(model, STDS)
    theirs = PostHocEMA(
        model, sigma_rels=STDS, update_every=1, checkpoint_every_num_steps="manual", checkpoint_folder=folder
    ).to(device)
    turns = [(seconds(lambda: ours.update(64), device), seconds(theirs.update, device)) for _ in range(60)]
    a, b = (statistics.median(times) * 1000 for times in zip(*turns[10:], strict=True))
    print(f"{parameters:>11,} parameters: posthoc {a:.2f} ms, ema-pytorch {b:.2f} ms, ratio {a / b:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for size in (1_000_000, 31_000_000, 125_000_000):
            compare(size, torch.device(sys.argv[1] if sys.argv[1:] else "cpu"), scratch)
