import copy
import json

import pytest
import torch
from gan_runs import ADVERSARIAL_TOKENIZER, GAN, long_video, video_gan
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from tiny import assert_same, checkpoint, flat, train
from token_runs import TOKENIZER, digits

import posthoc
from posthoc.launch import Launch
from posthoc.methods.pixels import from_pixels
from posthoc.seeding import Noise
from posthoc.training.folder import RunFolder
from posthoc.training.stepper import Stepper

UNAUGMENTED = "loss.augment={color: 0, shift: 0, cutout: 0, stretch: 0}"


KINDS = ["gan", "video-gan", "tokenizer"]


@pytest.fixture(params=KINDS)
def arguments(request, tmp_path_factory):
    if on_clips := {"video-gan": video_gan, "long-video": long_video}.get(request.param):
        return on_clips(tmp_path_factory.getbasetemp())
    return {"gan": GAN, "tokenizer": ADVERSARIAL_TOKENIZER}[request.param]


@pytest.fixture
def turns(monkeypatch):
    """Each phase's turn in the real loop: its batch, the networks before and after, and their gradients."""
    seen, accumulate, update = [], Stepper.accumulate, Stepper.update

    def watched_accumulate(self, phase, batch, time):
        before = copy.deepcopy(dict(self.task.networks))
        seen.append({"phase": phase.name, "time": time, "batch": batch, "before": before, "task": self.task})
        accumulate(self, phase, batch, time)

    def watched_update(self, phase, time):
        seen[-1]["gradients"] = {
            name: [p.grad.clone() for p in network.parameters() if p.grad is not None]
            for name, network in self.task.networks.items()
        }
        update(self, phase, time)
        seen[-1]["after"] = copy.deepcopy(dict(self.task.networks))

    monkeypatch.setattr(Stepper, "accumulate", watched_accumulate)
    monkeypatch.setattr(Stepper, "update", watched_update)
    return seen


def joined(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def test_a_phase_changes_its_own_network_and_no_other(arguments, turns, tmp_path):
    train(tmp_path / "run", *arguments, "train.micro_batch=3")
    assert {turn["phase"] for turn in turns} > {"discriminator", "r1"}
    for turn in turns:
        for name, before in turn["before"].items():
            own = (name == "discriminator") == (turn["phase"] in ("discriminator", "r1"))
            assert torch.equal(joined(before.parameters()), joined(turn["after"][name].parameters())) != own
            assert bool(turn["gradients"][name]) == own


def test_lazy_r1_has_its_gain_and_a_batch_of_its_own(turns, tmp_path):
    train(tmp_path / "run", *video_gan(tmp_path), UNAUGMENTED, "loss.r1_gamma=3", "train.micro_batch=3")
    penalties = [(turns[at - 1], turn) for at, turn in enumerate(turns) if turn["phase"] == "r1"]
    assert [turn["time"] for _, turn in penalties] == [0, 32]
    for telling, turn in penalties:
        assert not torch.equal(telling["batch"]["image"], turn["batch"]["image"])
        network, total = turn["before"]["discriminator"].double(), 0
        for clip in from_pixels(turn["batch"]["image"]).double().split(1):
            slope = torch.autograd.functional.jacobian(
                lambda x, d=network: d(x, None), clip, create_graph=True
            )
            total = total + 4 * 3 / 2 * slope.square().sum() / 8
        expected = joined(
            g for g in torch.autograd.grad(total, [*network.parameters()], allow_unused=True) if g is not None
        )
        assert (joined(turn["gradients"]["discriminator"]) - expected).norm() < 1e-4 * expected.norm()


def test_the_losses_are_the_non_saturating_ones(turns, tmp_path):
    run = train(tmp_path / "run", *GAN, UNAUGMENTED, "data.labels=false", "train.samples=8")
    logged = RunFolder(run).read_metrics()[0]
    for turn, key in zip(turns, ("loss", "loss/discriminator"), strict=False):
        generator, judge = turn["before"]["generator"], turn["before"]["discriminator"].double()
        latents = Noise.of(range(8), 0, turn["phase"]).normal("latent", 64)
        fake = judge(generator(latents, None).double(), None).sigmoid()
        real = judge(from_pixels(turn["batch"]["image"]).double(), None).sigmoid()
        expected = -fake.log() if key == "loss" else -real.log() - (1 - fake).log()
        assert logged[key] == pytest.approx(expected.mean().item(), rel=1e-4)


@pytest.mark.parametrize(("gamma", "ratio"), [(1, 16 / 17), (0, 1)])
def test_the_discriminator_s_optimizer_makes_up_for_r1(tmp_path, gamma, ratio):
    changes = ["loss.r1_every=16", f"loss.r1_gamma={gamma}", "optimizer.lr=0.01", "train.samples=8"]
    optimizers = Launch.read(GAN[0], [*GAN[1:], *changes]).train(tmp_path).stepper.optimizers
    for name, factor in (("generator", 1), ("discriminator", ratio)):
        assert optimizers[name].rate == pytest.approx(0.01 * factor)
        assert optimizers[name].optimizer.param_groups[0]["betas"] == pytest.approx((0, 0.99**factor))


@pytest.mark.parametrize("arguments", [*KINDS, "long-video"], indirect=True)
def test_stopping_at_every_step_changes_no_bit(arguments, runs, tmp_path):
    whole = runs.trained(*arguments, "train.micro_batch=3")
    for _ in range(6):
        broken = train(tmp_path / "broken", *arguments, "train.micro_batch=3", "train.time_limit=0.000001")
    assert_same(checkpoint(broken), checkpoint(whole))
    for left, right in zip(*(RunFolder(run).snapshot_files() for run in (broken, whole)), strict=True):
        assert_same(load_file(left), load_file(right))


@pytest.mark.parametrize("arguments", [*KINDS, "long-video"], indirect=True)
def test_accumulation_changes_only_rounding(arguments, runs):
    whole, split = (runs.trained(*arguments, f"train.micro_batch={size}") for size in (8, 3))
    first, ours, theirs = (
        flat(state, "networks/") for state in map(checkpoint, (whole, split, whole), (0, -1, -1))
    )
    assert (ours - theirs).norm() < 0.01 * (theirs - first).norm()


def test_the_generator_s_buffers_are_averaged(turns, tmp_path):
    run = train(tmp_path / "run", *GAN, "ema.stds=[0.1]", "snapshot.dtype=float32")
    states = [turn["after"]["generator"].state_dict() for turn in turns if turn["phase"] == "discriminator"]
    key, power = "layers.0.log_magnitude", 6.94 + 1
    weights = (torch.arange(7.0) / 6).pow(power).diff()
    expected = sum(weight * state[key] for weight, state in zip(weights, states, strict=True)).item()
    assert expected != pytest.approx(states[-1][key].item(), rel=0.01)
    assert posthoc.load(run, std=0.1).task.main.state_dict()[key].item() == pytest.approx(expected, rel=1e-3)


def searched(run, key):
    rounds = json.loads((run / "sweep.json").read_text())["rounds"]
    return {candidate[key] for candidate in rounds[0]}


def test_it_learns_its_classes_and_is_swept(cli, tmp_path):
    longer = ["train.samples=6400", "train.batch=32", "snapshot.every=800", "checkpoint.every=6400"]
    wider = [
        "model.generator.channels=16",
        "model.discriminator.channels=16",
        "data.resolution=8",
        UNAUGMENTED,
    ]
    sweep = ["sweep.enabled=true", "sweep.budget=2000", "sweep.final_images=100", "sweep.pictures=0"]
    cli("train", *GAN, *longer, *wider, *sweep, "optimizer.lr=0.02", "--out", tmp_path).ok()
    reader = KNeighborsClassifier().fit(*load_digits(return_X_y=True))
    read = reader.predict(posthoc.load(tmp_path).sample(range(200)).flatten(1) / 16)
    assert (torch.tensor(read) == torch.arange(200) % 10).float().mean() > 0.5
    assert not any("discriminator" in key for key in load_file(tmp_path / "best/model.safetensors"))
    assert len(searched(tmp_path, "std")) > 1
    assert len(searched(tmp_path, "at")) > 1


def test_the_tokenizer_is_left_alone_until_the_adversary_starts(tmp_path):
    plain, fought = (
        train(tmp_path / name, *arguments, "checkpoint.every=8", "checkpoint.keep=6")
        for name, arguments in (("plain", TOKENIZER), ("fought", ADVERSARIAL_TOKENIZER))
    )

    def weights(run, step, network):
        return flat(checkpoint(run, step - 1), f"networks/{network}/")

    assert torch.equal(weights(plain, 2, "autoencoder"), weights(fought, 2, "autoencoder"))
    assert not torch.equal(weights(plain, 3, "autoencoder"), weights(fought, 3, "autoencoder"))
    assert torch.equal(weights(fought, 1, "discriminator"), weights(fought, 2, "discriminator"))
    assert not torch.equal(weights(fought, 2, "discriminator"), weights(fought, 3, "discriminator"))


def test_the_tokenizer_s_sweep_keeps_to_the_adversarial_part(cli, tmp_path):
    sweep = ["sweep.enabled=true", "sweep.stds=[0.05]", "sweep.times=[8,16,32,48]", "snapshot.every=8"]
    cli("train", *ADVERSARIAL_TOKENIZER, *sweep, "sweep.final_images=16", "--out", tmp_path).ok()
    assert searched(tmp_path, "at") == {32, 48}
    assert posthoc.load(tmp_path / "best").sample([0], image=digits(1)[0]).shape == (1, 1, 8, 8)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(arguments, runs, precision):
    exact, rounded = (
        RunFolder(runs.trained(*arguments, f"train.precision={kind}")).read_metrics()[-1]
        for kind in ("fp32", precision)
    )
    assert rounded["skipped_steps"] == 0
    assert rounded["loss/discriminator"] == pytest.approx(exact["loss/discriminator"], rel=0.1)


@pytest.mark.parametrize("size", [[6, 6], [9, 23], [36, 64]])
def test_any_size_trains_and_samples(tmp_path, size):
    blocks = [
        "model.generator.blocks=1",
        "model.discriminator.blocks=1",
        "train.activation_checkpointing=true",
    ]
    run = train(tmp_path / "run", *video_gan(tmp_path), *blocks, f"data.resolution={size}", "data.frames=5")
    assert posthoc.load(run).sample([0]).shape == (1, 3, 5, *size)


def test_networks_of_the_user_s_own(tmp_path):
    (tmp_path / "own.py").write_text(
        "from torch import nn\n"
        "class Maker(nn.Linear):\n"
        "    def forward(self, latent, label):\n"
        "        return super().forward(latent).tanh().view(-1, 1, 12, 12)\n"
        "class Judge(nn.Linear):\n"
        "    def forward(self, x, label):\n"
        "        return super().forward(x.flatten(1))\n"
    )
    own = [
        f"networks.generator.target={tmp_path}/own.py:Maker",
        "networks.generator.params={in_features: 64, out_features: 144}",
        f"networks.discriminator.target={tmp_path}/own.py:Judge",
        "networks.discriminator.params={in_features: 144, out_features: 1}",
    ]
    run = train(tmp_path / "run", *GAN, *own)
    assert not torch.equal(*(checkpoint(run, at)["networks/generator/weight"] for at in (0, -1)))
    assert posthoc.load(run).sample([0]).shape == (1, 1, 12, 12)


def test_unfit_data_is_refused(cli, tmp_path):
    _, *video = video_gan(tmp_path)
    cli("train", "gan", *video, "--check").refused("Train video-gan")
    cli("train", "video-gan", *GAN[1:], "data.frames=null", "--check").refused("trains on clips")
    cli("train", *GAN, "data.resolution=4", "--check").refused("at least 6 pixels")
    cli("train", *GAN, "sweep.enabled=true", "sweep.metric=loss", "data.holdout=64", "--check").refused(
        "loss"
    )


def test_an_unreadable_clip_is_named(cli, tmp_path):
    arguments = video_gan(tmp_path)
    (tmp_path / "clips/torn.mp4").write_bytes((tmp_path / "clips/0.mp4").read_bytes()[:600])
    cli("train", *arguments, "--out", tmp_path / "run").refused("torn.mp4")
