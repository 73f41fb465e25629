"""The diffusion task on data with sources."""

import pipelines
import pytest
import torch
import torch.nn.functional as F
from datafiles import opened
from tiny import DIGITS, ENLARGER, STUDENT, train
from torch import nn

import posthoc
from posthoc.data.stream import Stream
from posthoc.data.types import DataSpec
from posthoc.errors import PosthocError
from posthoc.families.diffusion.architectures import Edm2Config
from posthoc.families.diffusion.objectives import EdmObjective
from posthoc.families.diffusion.sources import as_channels
from posthoc.families.diffusion.task import Diffusion, DiffusionSettings
from posthoc.models.open import open_run
from posthoc.seeding import Noise
from posthoc.tasks.base import Setup
from posthoc.training.phase import Step

UNET = {"channels": 8, "multipliers": [1, 2], "blocks": 0}
NETWORKS = {"edm2": UNET, "ncsn++": UNET, "adm": UNET, "dit": {"width": 8, "depth": 1, "heads": 1}}
SPEC = DataSpec(channels=1, height=8, width=8, source=(3, 2, 2))
ONE_STEP = DiffusionSettings(solver="euler", steps=1, sigma_max=2)


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def task_of(spec=SPEC, model=UNET, network=None, **loss):
    networks = {"denoiser": network} if network else {}
    return Diffusion(Setup(spec, Edm2Config.parse(model), EdmObjective.parse(loss), networks))


class Copier(nn.Module):
    """A user's network, which gives back a multiple of its last channel, plus the label's number."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(gain))

    def forward(self, x, noise_level, label):
        self.source, self.label = x[:, 1:], label
        return self.gain * x[:, -1:] + (0 if label is None else label[:, 1, None, None, None])


@pytest.mark.parametrize("objective", ["edm", "flow"])
@pytest.mark.parametrize("architecture", NETWORKS)
def test_each_sample_follows_its_own_source(architecture, objective):
    task = task_of(model={"architecture": architecture, **NETWORKS[architecture]}, objective=objective)
    for parameter in task.main.parameters():
        nn.init.normal_(parameter, std=0.3)
    sources = pixels(2, 3, 2, 2)[[0, 1, 0]]
    drawn = task.generate(task.noise([5, 5, 5]), {"source": sources}, ONE_STEP)
    assert drawn.shape == (3, 1, 8, 8)
    assert torch.allclose(drawn[0], drawn[2], atol=1e-5)
    assert (drawn[0] - drawn[1]).abs().max() > 1e-3


def test_a_source_larger_than_the_picture_keeps_every_pixel():
    source = torch.randn(2, 3, 8, 8)
    assert torch.equal(F.pixel_shuffle(as_channels(source, (4, 4)), 2), source)
    assert task_of(SPEC.replace(source=(3, 12, 12))).source({"source": pixels(1, 3, 12, 12)}).shape == (
        1,
        12,
        8,
        8,
    )
    assert task_of(SPEC.replace(source=(3, 12, 12))).source_channels == 12


@pytest.mark.parametrize(
    ("loss", "guide", "weak"),
    [
        ({"source_dropout": 0.1}, None, 1.0),
        ({"label_dropout": 0.1}, None, 0.6),
        ({"source_dropout": 0.1, "label_dropout": 0.1}, None, 0.0),
        ({}, 0.5, 1.3),
    ],
)
def test_guidance_steers_away_from_what_was_dropped_or_from_the_guide(loss, guide, weak):
    spec = SPEC.replace(classes=["a", "b"])
    task = task_of(spec, network=Copier(), objective="flow", prediction="x", **loss)
    task.guide = guide and task_of(spec, network=Copier(guide), objective="flow", prediction="x")
    # 204 is 0.6, and the label adds 1.
    condition = {"source": torch.full((1, 3, 2, 2), 204, dtype=torch.uint8), "label": torch.tensor([1])}
    drawn = task.generate(task.noise([0]), condition, ONE_STEP.replace(guidance=3))
    assert torch.allclose(drawn, torch.tensor(weak + 3 * (1.6 - weak)), atol=1e-5)


def test_what_cannot_guide_or_be_drawn_is_refused():
    task, condition, noise = task_of(), {"source": pixels(1, 3, 2, 2)}, Noise.of([0])
    with pytest.raises(PosthocError, match="--image"):
        task.generate(noise, {}, ONE_STEP)
    with pytest.raises(PosthocError, match=r"loss\.source_dropout"):
        task.generate(noise, condition, ONE_STEP.replace(guidance=2))
    task.guide = task_of(SPEC.replace(source=(3, 4, 4)))
    with pytest.raises(PosthocError, match="the guide takes sources of shape"):
        task.generate(noise, condition, ONE_STEP.replace(guidance=2))
    with pytest.raises(PosthocError, match="the data has no source"):
        task_of(SPEC.replace(source=None), corruption={})
    assert EdmObjective().model_dump().keys() == {"label_dropout", "log_sigma_mean", "log_sigma_std"}


def test_only_training_corrupts_and_drops_the_source():
    spec, noise = SPEC.replace(source=(1, 8, 8), classes=["a", "b"]), Noise.of(range(400))
    corruption = {"zoom": 0, "unequal_zoom": 0, "rotation": 0, "shift": 0}
    task = task_of(
        spec, network=(network := Copier()), source_dropout=0.25, label_dropout=0.25, corruption=corruption
    )
    batch = {"image": pixels(400, 1, 8, 8), "source": pixels(400, 1, 8, 8), "label": torch.ones(400).long()}
    clean = batch["source"] / 127.5 - 1
    task.loss(batch, Step(noise, noise))
    dropped = (network.source == 0).flatten(1).all(1)
    assert torch.equal(dropped, network.label.sum(1) == 0)
    assert dropped.float().mean() == pytest.approx(0.25, abs=0.06)
    changed = (network.source != clean).flatten(1).any(1)[~dropped]
    assert changed.float().mean() == pytest.approx(0.5, abs=0.08)
    task.held_out_loss(batch, noise)
    assert torch.equal(network.source, clean)


def test_an_enlarger_and_its_student_draw_what_their_source_shows(runs, tmp_path):
    learned = (
        "train.samples=480",
        "optimizer.lr=0.2",
        "sample.solver=euler",
        "checkpoint.every=0",
        "snapshot.every=0",
    )
    run = runs.trained(*ENLARGER, *learned, "data.source.shrink=2")
    student = train(tmp_path / "student", *STUDENT, f"model.teacher={run}", "model.calls=2")
    items = opened("digits", source={"shrink": 2}).reference.load(range(32))
    for model in (posthoc.load(run), posthoc.load(student)):
        drawn = model.sample(range(32), image=items["source"]).float()
        right, wrong = ((drawn - items["image"].roll(shift, 0)).square().mean() for shift in (0, 1))
        assert right < 0.7 * wrong
    with pytest.raises(PosthocError, match=r"from 1-channel sources of 4x4.*and its data\.source"):
        train(tmp_path / "other", *STUDENT, f"model.teacher={run}", "data.path=digits")


def test_latents_keep_their_sources_in_pixels(runs):
    pytest.importorskip("diffusers")
    paired = ("data.flip=true", "data.source.shrink=4", "data.labels=false", "data.holdout=0")
    run = runs.trained(*DIGITS, *pipelines.latent_data(runs), *paired)
    model, real = posthoc.load(run), open_run(run).data()
    assert model.sample([0], image=pixels(3, 4, 4)).shape == (1, 3, 16, 16)
    encoded, plain = (Stream(data).at(0, 16) for data in (model.task.prepare(real), real))
    assert "latent" in encoded
    assert torch.equal(encoded["source"], plain["source"])
