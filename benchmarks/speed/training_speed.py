"""Seconds a training step of three loops on one EDM2 network.

plain    plain_edm2.py with PyTorch's default Adam
bare     posthoc's network, loss and optimizer settings in a minimal loop, on a batch already in memory
trainer  `posthoc train`'s loop on the same, with its data stream, two averages, guards and metrics
"""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.plain_edm2 import PlainDenoiser
from benchmarks.speed.turns import SIZES, arguments, measure, ratio, report
from posthoc.allocator import keep_freed_memory
from posthoc.devices import autocast
from posthoc.families.diffusion.denoiser import Denoiser
from posthoc.families.diffusion.objectives import uncertainty_loss, weighted_error
from posthoc.families.diffusion.unet import UNet, UNetConfig
from posthoc.launch import Launch
from posthoc.methods.magnitude import force_weight_norm
from posthoc.training.journal import Listener

ADAM = {"lr": 0.01, "betas": (0.9, 0.99)}


class Steps(Listener):
    def __init__(self, turns):
        self.turns = turns

    def advance(self, _):
        self.turns.advance()


def random_batch(options):
    size, batch, _ = SIZES[options.size]
    clean = torch.rand(batch, 1, size, size, device=options.device) * 2 - 1
    return clean, torch.eye(10, device=options.device)[torch.arange(batch) % 10]


def plain(turns, options):
    size, batch, architecture = SIZES[options.size]
    network = PlainDenoiser(size, 1, 10, **architecture).to(options.device)
    optimizer = torch.optim.Adam(network.parameters(), **ADAM)
    clean, label = random_batch(options)
    while True:
        sigma = (clean.new_empty(batch).normal_() - 0.4).exp()
        with autocast(clean.device, options.plain_precision or options.precision):
            loss = network.loss(clean, label, sigma, torch.randn_like(clean))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        turns.advance()


def bare(turns, options):
    keep_freed_memory()
    size, batch, architecture = SIZES[options.size]
    network = Denoiser(UNet(UNetConfig(**architecture), (1, size, size), 10)).to(options.device)
    if options.compile:
        network.compile()
    optimizer = torch.optim.Adam(network.parameters(), fused=True, **ADAM)
    clean, label = random_batch(options)
    while True:
        sigma = (clean.new_empty(batch).normal_() - 0.4).exp()
        noisy = clean + sigma.view(-1, 1, 1, 1) * torch.randn_like(clean)
        with autocast(clean.device, options.precision):
            denoised, _, logvar = network(noisy, sigma, label, for_loss=True)
        uncertainty_loss(weighted_error(denoised, clean, sigma, 0.5), logvar).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        force_weight_norm(network)
        turns.advance()


def trainer(turns, options):
    size, batch, architecture = SIZES[options.size]
    with tempfile.TemporaryDirectory() as folder:
        images = np.random.default_rng(0).integers(0, 255, (2000, size, size), dtype=np.uint8)
        np.savez(Path(folder, "data.npz"), images=images, labels=np.arange(2000) % 10)
        settings = [
            f"data.path={folder}/data.npz",
            "data.holdout=0",
            f"model={architecture}",
            "optimizer.lr=0.01",
        ]
        settings += ["train.samples=100M", f"train.batch={batch}", f"log.every={batch * options.repeats}"]
        settings += [f"train.device={options.device}", f"train.compile={options.compile}"]
        settings += [f"train.precision={options.precision}"]
        Launch.read("fashion-mnist", settings).train(Path(folder, "run"), Steps(turns))


if __name__ == "__main__":
    parser = arguments(__doc__, repeats=5, turns=20)
    parser.add_argument(
        "--compile", action="store_true", help="posthoc's two loops; the plain one stays eager"
    )
    options = parser.parse_args()
    seconds = measure([plain, bare, trainer], options)
    figures = {
        "compiled": options.compile,
        "ms_a_step": {name: round(statistics.median(times) * 1000, 1) for name, times in seconds.items()},
        "trainer_time_over_bare": ratio(seconds["trainer"], seconds["bare"]),
        "speed_over_plain": ratio(seconds["plain"], seconds["trainer"]),
    }
    report(figures, options)
