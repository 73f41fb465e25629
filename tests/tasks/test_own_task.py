"""examples/own_task, and a denoising task with one part swapped."""

import json
from pathlib import Path

import pytest
import torch
from tiny import LOOP
from torch import nn

import posthoc
from posthoc.data.types import DataSpec
from posthoc.families.diffusion.objectives import Objective
from posthoc.families.diffusion.task import Diffusion, DiffusionSettings, NetworkConfig

EXAMPLE = Path(__file__).parents[2] / "examples/own_task/config.yaml"


def test_the_example_is_guided_counted_and_swept(cli, tmp_path):
    cli("train", EXAMPLE, *LOOP, "train.samples=128", "model.width=8", "--out", tmp_path).ok()
    model, guided = posthoc.load(tmp_path), posthoc.load(tmp_path, guide_at=16)
    early = posthoc.load(tmp_path, at=16).sample(range(4)).int()
    assert (guided.sample(range(4), guidance=0) - early).abs().max() <= 1
    assert (
        model.sample([0], label=1, guidance=0).int() - model.sample([0], label=2, guidance=0)
    ).abs().max() <= 1
    assert not torch.equal(model.sample([0], label=1), model.sample([0], label=2))
    quick = [
        "sweep.features=pixels",
        "sweep.budget=400",
        "sweep.final_images=16",
        "sweep.reference_images=64",
    ]
    cli("sweep", tmp_path, "--calls", 6, *quick).ok()
    assert posthoc.load(tmp_path).calls <= 6
    tried = json.loads((tmp_path / "sweep.json").read_text())["rounds"][0]
    assert any(row["guide"] for row in tried)
    assert {name for row in tried for name in row["settings"]} == {"solver", "steps", "sigma_min", "guidance"}
    passes = []
    model.task.main.register_forward_hook(lambda *_: passes.append(1))
    model.sample([0], guidance=2)
    assert len(passes) == model.with_settings(guidance=2).calls == 30


class Shrink(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(0.25))

    def forward(self, x, noise_level, label):
        return self.factor * x


class OwnNetwork(NetworkConfig):
    def network(self, shape, label_dim, source_channels):
        return Shrink()


class Unconditioned(Objective):
    def denoiser(self, network, config):
        return network

    def losses(self, denoiser, clean, label, noise, source):
        error = (denoiser(clean, torch.ones(len(clean)), label) - clean).square().flatten(1).mean(1)
        return 2 * error, error


class OneCall(DiffusionSettings):
    solvers = dict(heun=lambda denoise, x, sigmas, churn: denoise(x / sigmas[0], 1.0))  # noqa: C408, RUF012


def built(**parts):
    kind = type("Swapped", (Diffusion,), parts)
    small = {} if "ModelConfig" in parts else {"channels": 4, "multipliers": [1], "blocks": 0}
    setup = posthoc.Setup(
        DataSpec(channels=1, height=4, width=4), kind.ModelConfig(**small), kind.LossConfig()
    )
    return posthoc.Model(kind(setup), kind.SampleConfig(steps=4, sigma_max=1), {})


@pytest.mark.parametrize(
    "parts", [{"ModelConfig": OwnNetwork}, {"LossConfig": Unconditioned}, {"SampleConfig": OneCall}]
)
def test_each_part_of_a_denoising_task_changes_alone(parts):
    assert not torch.equal(built(**parts).sample([0]), built().sample([0]))


def test_all_three_parts_are_the_ones_used():
    model = built(ModelConfig=OwnNetwork, LossConfig=Unconditioned, SampleConfig=OneCall)
    noise, white = model.task.noise([0]), {"image": torch.full((1, 1, 4, 4), 255, dtype=torch.uint8)}
    assert model.calls == 1
    assert (model.sample([0]) - (0.25 * noise.normal("start", 1, 4, 4) * 127.5 + 128)).abs().max() <= 1
    assert model.task.held_out_loss(white, noise).item() == pytest.approx(0.75**2)
    assert model.task.loss(white, posthoc.Step(noise, noise)).item() == pytest.approx(2 * 0.75**2)
