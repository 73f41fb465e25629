import runpy
from pathlib import Path

import torch
from diffusers import DDPMPipeline
from torch.nn.utils import parameters_to_vector
from torch.optim.optimizer import register_optimizer_step_post_hook

import posthoc

EXAMPLE = Path(__file__).parents[2] / "examples/diffusers_loop.py"


def test_three_lines_give_a_diffusers_script_its_average(tmp_path):
    steps = []

    def record(optimizer, *_):
        steps.append(parameters_to_vector(optimizer.param_groups[0]["params"]).detach().double())

    with register_optimizer_step_post_hook(record):
        runpy.run_path(str(EXAMPLE))["train"](tmp_path, epochs=12, count=4)
    average = 0
    for number, weights in enumerate(steps, 1):
        kept = (1 - 1 / number) ** (6.93720394 + 1)  # the power average of std 0.10
        average = kept * average + (1 - kept) * weights

    unet = DDPMPipeline.from_pretrained(tmp_path / "pipeline").unet
    unet.load_state_dict(posthoc.reconstruct(tmp_path / "snapshots", std=0.10))
    assert torch.dist(parameters_to_vector(unet.parameters()), average) < 0.1 * torch.dist(steps[-1], average)
    assert sum(line.endswith("# posthoc") for line in EXAMPLE.read_text().splitlines()) == 3
