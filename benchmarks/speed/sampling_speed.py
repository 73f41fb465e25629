"""Pictures a second from one EDM2 network, by Heun's sampler, in equal batches and with equal steps.

plain    plain_edm2.py in an eager loop, without gradients
posthoc  `Model.sample`, which `posthoc sample`, the sweep and `posthoc eval` call
"""

import statistics

import torch

from benchmarks.speed.plain_edm2 import PlainDenoiser, heun
from benchmarks.speed.turns import SIZES, arguments, measure, ratio, report
from posthoc.data.types import DataSpec
from posthoc.devices import autocast
from posthoc.families.diffusion.task import Diffusion
from posthoc.tasks.base import Setup
from posthoc.tasks.model import Model


def plain(turns, options):
    size, _, architecture = SIZES[options.size]
    device = torch.device(options.device)
    network = PlainDenoiser(size, 1, 10, **architecture).to(device).eval()
    label = torch.eye(10, device=device)[torch.arange(options.batch) % 10]

    def denoise(x, sigma):
        sigma = x.new_full((len(x),), sigma)
        denoised = network(x, sigma, label)
        if options.guidance == 1:
            return denoised
        return torch.lerp(network(x, sigma, torch.zeros_like(label)), denoised, options.guidance)

    while True:
        with torch.no_grad(), autocast(device, options.plain_precision or options.precision):
            x = heun(denoise, torch.randn(options.batch, 1, size, size, device=device), options.steps)
        (x * 127.5 + 128).clamp(0, 255).byte().cpu()
        turns.advance()


def posthoc(turns, options):
    size, _, architecture = SIZES[options.size]
    spec = DataSpec(channels=1, height=size, width=size, classes=tuple("0123456789"))
    task = Diffusion(
        Setup(spec, Diffusion.ModelConfig(**architecture), Diffusion.LossConfig(label_dropout=0.1))
    )
    task.to(options.device)
    task.main.eval()
    settings = Diffusion.SampleConfig(steps=options.steps, guidance=options.guidance)
    model = Model(task, settings, {}, precision=options.precision)
    while True:
        model.sample(range(options.batch), batch=options.batch)
        turns.advance()


if __name__ == "__main__":
    parser = arguments(__doc__, repeats=1, turns=12)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--guidance", type=float, default=1.0, help="classifier-free; 1 is off")
    options = parser.parse_args()
    seconds = measure([plain, posthoc], options)
    speeds = {name: round(options.batch / statistics.median(times), 1) for name, times in seconds.items()}
    report(
        {"pictures_a_second": speeds, "speed_over_plain": ratio(seconds["plain"], seconds["posthoc"])},
        options,
    )
