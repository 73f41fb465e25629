"""Flow matching, against Gaussian data, for which the best network is known in closed form."""

import json
import math
from itertools import pairwise

import pytest
import torch
from pipelines import latent_data
from scipy import integrate, stats
from tiny import DIGITS, FLOW
from torch import nn

import posthoc
from posthoc.data.types import DataSpec
from posthoc.families.diffusion.task import Diffusion
from posthoc.launch import Launch
from posthoc.methods.pixels import to_pixels
from posthoc.methods.solvers import SolverConfig, solve
from posthoc.seeding import Noise
from posthoc.tasks.base import Setup

MEAN, STD = 0.2, 0.25


class Ideal(nn.Module):
    """For data from N(mean, STD^2), and a mean of 0 without the label: the target's expectation, given z."""

    def __init__(self, prediction="v", mean=MEAN):
        super().__init__()
        self.prediction, self.mean, self.times = prediction, nn.Parameter(torch.tensor(mean)), []

    def forward(self, z, t, label):
        self.times.append(t)
        t, mean = t.view(-1, 1, 1, 1), self.mean * (1 if label is None else label.sum(1).view(-1, 1, 1, 1))
        surprise = (z - (1 - t) * mean) / ((1 - t) ** 2 * STD**2 + t**2)
        x, e = mean + (1 - t) * STD**2 * surprise, t * surprise
        return x if self.prediction == "x" else e - x


def flow(network, **loss):
    spec = DataSpec(channels=1, height=4, width=4, classes=("a",))
    objective = Diffusion.LossConfig.parse({"objective": "flow", "label_dropout": 0.1, **loss})
    return Diffusion(Setup(spec, Diffusion.ModelConfig(), objective, {"denoiser": network}))


def assert_draws(task, mean, **settings):
    """The exact flow scales the start's distance from the mean by the ratio of the two deviations."""
    settings = Diffusion.SampleConfig(steps=200, sigma_max=40, **settings)
    start = 40 * task.noise([0, 1]).normal("start", 1, 4, 4)
    exact = to_pixels(mean + (start - mean) * STD / math.hypot(40, STD))
    with torch.no_grad():
        drawn = task.sample([0, 1], task.condition([0, 1]), settings)
    assert (drawn.int() - exact.int()).abs().max() <= (2 if settings.solver == "euler" else 1)


@pytest.mark.parametrize("prediction", ["v", "x"])
@pytest.mark.parametrize("solver", SolverConfig.solvers)
def test_every_solver_follows_the_exact_flow(solver, prediction):
    assert_draws(flow(Ideal(prediction), prediction=prediction), MEAN, solver=solver)


def test_guidance_moves_the_mean_away_from_the_weaker_predictions():
    task = flow(Ideal())
    assert_draws(task, 2 * MEAN, guidance=2, solver="dpm++")
    task.guide = flow(Ideal("x", mean=0.35), prediction="x")
    assert_draws(task, 0.35 + 3 * (MEAN - 0.35), guidance=3, solver="dpm++")


@torch.no_grad()
def test_euler_takes_the_steps_of_euler_in_t():
    network, settings = Ideal(), SolverConfig(solver="euler", steps=4)
    start, times = torch.randn(2, 1, 4, 4), [sigma / (1 + sigma) for sigma in settings.sigmas()]
    z = times[0] * start
    for t, later in pairwise(times):
        z = z + (later - t) * network(z, torch.full((2,), t), None)
    denoiser = flow(network).main
    torch.testing.assert_close(solve(lambda x, s: denoiser(x, torch.full((2,), s)), start, settings), z)


@pytest.mark.parametrize(("prediction", "shift"), [("v", 1), ("v", 3), ("x", 0.2)])
def test_the_best_networks_loss_is_the_variance_that_is_left(prediction, shift):
    task = flow(
        network := Ideal(prediction), prediction=prediction, shift=shift, logit_mean=-1, logit_std=1.3
    )
    clean = MEAN + STD * torch.randn(20_000, 1, 4, 4)
    loss, _ = task.objective.losses(task.main, clean, None, Noise.of(range(len(clean))))

    def left(logit):
        t = 1 / (1 + math.exp(-logit))
        t = shift * t / (1 + (shift - 1) * t)
        variance_of_x = (t * STD) ** 2 / ((1 - t) ** 2 * STD**2 + t**2)
        return (
            variance_of_x / (t if prediction == "v" else max(t, 0.05)) ** 2 * stats.norm.pdf(logit, -1, 1.3)
        )

    assert loss.mean().item() == pytest.approx(integrate.quad(left, -12, 12)[0], rel=0.02)
    (times,) = network.times
    unshifted = times / (shift - (shift - 1) * times)
    assert stats.kstest(unshifted.logit(), stats.norm(-1, 1.3).cdf).pvalue > 0.001


def test_the_sweeps_noise_levels_move_with_the_shift():
    plain, shifted = (flow(Ideal(), shift=shift).search_space() for shift in (1, 3))
    for name in ("sigma_min", "sigma_max", "guidance_interval"):
        assert shifted[name].bounds == pytest.approx([3 * end for end in plain[name].bounds])


@pytest.mark.parametrize(
    "arguments", [[*FLOW, "loss.objective=edm"], [*DIGITS, "loss.objective=flow", "loss.prediction=x"]]
)
def test_either_network_trains_under_the_others_objective_and_guides_it(cli, runs, tmp_path, arguments):
    cli("train", *arguments, "train.samples=16", "--out", tmp_path / "guide").ok()
    model = posthoc.load(runs.trained(*FLOW, "train.samples=16"), guide=tmp_path / "guide").with_settings(
        guidance=3
    )
    model.save(tmp_path / "model")
    assert torch.equal(posthoc.load(tmp_path / "model").sample([0]), model.sample([0]))
    assert not torch.equal(model.sample([0], guidance=1), model.sample([0]))


def test_the_flow_recipe_trains_on_latents_resumes_and_is_swept(cli, runs, tmp_path):
    pytest.importorskip("diffusers")
    run = tmp_path / "run"
    command = ["train", "flow", *FLOW[1:], *latent_data(runs), "data.resolution=16", "--out", run]
    command += ["model.sigma_data=1", "loss.shift=2"]
    cli(*command, "train.samples=16").ok()
    cli(*command, "loss.objective=edm", "loss.shift=1").refused("loss.shift is for loss.objective=flow")
    cli(*command, "loss.prediction=x").refused("loss.prediction was 'v'")
    cli(*command).ok()
    small = ["sweep.budget=32", "sweep.final_images=4", "sweep.pictures=1", "sweep.picture_lengths=0"]
    cli("sweep", run, "--calls", 2, "sweep.features=pixels", *small).ok()
    assert json.loads((run / "best/config.json").read_text())["loss"]["objective"] == "flow"
    assert posthoc.load(run).calls <= 2 and posthoc.load(run).sample([0]).shape == (1, 3, 16, 16)


def test_another_choice_drops_the_recipes_keys_for_the_old_one_but_not_the_users(cli):
    model = Launch.read(
        "diffusion", ["data.path=digits", "model.architecture=dit", "model.dropout=0.1"]
    ).config.model
    assert (model["architecture"], model["dropout"]) == ("dit", 0.1) and "channels" not in model
    for arguments, phrase in {
        ("digits", "model.architecture=dit", "model.channels=8"): "is for model.architecture=edm2",
        ("digits", "loss.shift=3"): "is for loss.objective=flow",
        ("digits", "loss.objective=flwo"): "Did you mean 'flow'",
        ("digits-flow", "loss.prediction=eps"): "'v' or 'x'",
        ("digits-flow", "model.heads=5"): "5 heads",
    }.items():
        cli("train", *arguments, "--check").refused(phrase)


def test_the_default_choices_add_no_key_to_a_stored_config():
    config = Launch.read("digits", ["model.architecture=edm2", "loss.objective=edm"]).config
    assert "architecture" not in config.model and "objective" not in config.loss
