import re
from itertools import islice

import pytest
import torch
from gan_runs import long_video
from scipy.signal import firwin
from tiny import checkpoint, train

import posthoc
from posthoc.data.types import DataSpec
from posthoc.families.gan.adversary import AdversarialLoss, Adversary
from posthoc.families.gan.equalised import Magnitude
from posthoc.families.gan.motion import filter_bank
from posthoc.families.gan.networks import PyramidConfig, StepwiseDiscriminator
from posthoc.families.long_video.discriminators import LongDiscriminator
from posthoc.families.long_video.generator import LongGenerator, LongGeneratorConfig
from posthoc.families.long_video.task import LongVideo, LongVideoConfig
from posthoc.launch import Launch
from posthoc.methods.pixels import from_pixels
from posthoc.seeding import Noise
from posthoc.tasks.base import Setup
from posthoc.training.phase import Step


def fresh(temporal=(4, 4, 4), frames=8, **changes):
    noise = {"channels": 2, "filters": 3, "shortest": 4, "longest": 40}
    generator = {"noise": noise, "style_dim": 8, "temporal": temporal, "spatial": [4], "enlarging": [1]}
    model = LongVideoConfig(generator=generator | changes, discriminator={"channels": [2, 2], "head": 2})
    spec = DataSpec(channels=3, height=5, width=6, frames=frames)
    task = LongVideo(Setup(spec, model, LongVideo.LossConfig()))
    task.main.requires_grad_(False)
    return task


def test_the_recipe_has_the_published_parameters():
    launch = Launch.read("long-video", ["data.path=digits"])
    model, (height, width) = launch.config.sections(launch.importer)["model"], launch.config.data.resolution
    spec = DataSpec(channels=3, height=height, width=width, frames=launch.config.data.frames)
    with torch.device("meta"):
        networks = LongGenerator(model.generator, spec), LongDiscriminator(model.discriminator, spec)
    generator, discriminator = (sum(p.numel() for p in network.parameters()) for network in networks)
    assert (generator, round(discriminator / 1e6, 1)) == (83_215_939, 46.4)


def test_the_noise_filters_are_the_published_ones():
    noise = LongGeneratorConfig().noise
    bank = filter_bank(noise.filters, noise.shortest, noise.longest)
    for number, length in ((0, 125), (50, 535), (127, 5000)):
        scale = 250 * 40 ** (number / 127)
        taps = firwin(length, 2 / scale, width=12 / scale, fs=1)
        assert bank[number, -length:].numpy() == pytest.approx(taps / (taps @ taps) ** 0.5, abs=1e-6)
        assert not bank[number, :-length].any()


@pytest.mark.parametrize(("halvings", "slow_colors"), [(0, False), (2, False), (2, True), (6, False)])
def test_segments_equal_one_long_pass(halvings, slow_colors):
    task, seeds = fresh([4] * (halvings + 1), slow_colors=slow_colors), [3, 4]
    whole = task.main(task.white(task.noise(seeds), range(192)), 192)
    joined = torch.cat([*task.raw_segments(seeds, {}, None, 150)], 2)
    assert whole.std(2).mean() > 0.01
    assert (joined - whole[:, :, :150]).abs().max() < 1e-5
    assert torch.equal(next(task.raw_segments(seeds, {}, None, 5)), joined[:, :, :5])


def test_an_endless_clip_comes_in_passes_of_one_size():
    task, sizes = fresh(), []
    task.main.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape))
    list(islice(task.segments([0], {}, None, 10**12), 3))
    list(task.segments([0], {}, None, 32))
    assert sizes == sizes[:1] * 4


def test_a_frame_forgets_the_clip_s_beginning():
    task = fresh()
    clips = torch.cat([*task.raw_segments(range(200), {}, None, 128)], 2).mean((1, 3, 4))
    likeness = clips.T.corrcoef()[0]
    assert likeness[1] > 0.8
    assert likeness[100:].abs().mean() < 0.15


@pytest.mark.parametrize(("frames", "slow_colors"), [(8, False), (5, False), (5, True)])
def test_training_sees_every_phase_of_the_slow_steps(frames, slow_colors):
    task, seen = fresh(frames=frames, slow_colors=slow_colors), []
    task.main.register_forward_hook(lambda _, inputs, clips: seen.append((inputs[0], clips)))
    noise = Noise.of(range(32), "test")
    task.phases()[0].loss({"image": torch.zeros(32)}, posthoc.Step(noise, noise))
    white, clips = seen[0]
    errors = (task.main(white, frames + 4).unfold(2, frames, 1) - clips.movedim(2, -1)[:, :, None]).abs()
    least, phases = errors.amax((1, 3, 4, 5)).min(1)
    assert least.max() < 1e-5
    assert set(phases.tolist()) == {0, 1, 2, 3}


def test_each_magnitude_follows_the_tensor_that_it_divides():
    task, expected = fresh(), {}
    layers = [module for module in task.main.modules() if isinstance(module, Magnitude)]
    for layer in layers:
        layer.register_forward_pre_hook(lambda own, given: expected.update({own: given[0].square().mean()}))
    _, powers = task.main(task.white(task.noise([0, 1]), range(8)), 8, with_powers=True)
    task.main.track(powers.mean(0))
    moved = [(layer.inverse().item() ** -2 - 0.999) * 1000 for layer in layers]
    assert moved == pytest.approx([expected[layer].item() for layer in layers], abs=1e-3)


@pytest.mark.parametrize(("size", "precision"), [([3, 3], "fp16"), ([9, 23], "bf16")])
def test_any_size_trains_and_samples(tmp_path, size, precision):
    changes = [
        f"data.resolution={size}",
        "data.frames=5",
        "train.activation_checkpointing=true",
        f"train.precision={precision}",
    ]
    run = train(tmp_path / "run", *long_video(tmp_path), *changes, "train.samples=16")
    assert checkpoint(run)["networks/generator/to_colors.log_magnitude"] != 0
    assert posthoc.load(run).sample([0]).shape == (1, 3, 5, *size)


def test_the_stepwise_discriminator_judges_all_moments_alike():
    spec = DataSpec(channels=3, height=6, width=7, frames=16)
    judge, clips = StepwiseDiscriminator(PyramidConfig(channels=4), spec), torch.randn(2, 3, 18, 6, 7)
    early, late = judge(clips[:, :, :16]), judge(clips[:, :, 2:])
    assert early.shape == (2, 8)
    assert early.std(1).min() > 0.01
    # A step is two frames, and the first one reaches the padding.
    torch.testing.assert_close(early[:, 2:], late[:, 1:-1])


def test_a_clip_s_loss_is_the_mean_over_its_logits():
    spec = DataSpec(channels=3, height=6, width=6, frames=8)
    judge, noise = StepwiseDiscriminator(PyramidConfig(channels=4), spec), Noise.of(range(3))
    plain = AdversarialLoss(r1_gamma=4, augment={"color": 0, "shift": 0, "cutout": 0, "stretch": 0})
    adversary, fakes = Adversary(judge, plain, spec), torch.randn(3, 3, 8, 6, 6)
    batch = {"image": torch.randint(256, fakes.shape, dtype=torch.uint8)}
    real = from_pixels(batch["image"]).requires_grad_()
    fooled, believed = judge(fakes).double().sigmoid(), judge(real).double().sigmoid()
    torch.testing.assert_close(adversary.generator_loss(fakes, batch, noise), -fooled.log().mean(1).float())
    main, r1 = (phase.loss(batch, Step(noise, noise)) for phase in adversary.phases(lambda *_: fakes))
    torch.testing.assert_close(main, -((1 - fooled) * believed).log().mean(1).float())
    (slope,) = torch.autograd.grad(judge(real).sum() / 4, real)
    torch.testing.assert_close(r1, 2 * slope.square().sum((1, 2, 3, 4)))


def test_the_style_gain_scales_the_style_layers_of_all_blocks():
    spec, sizes = DataSpec(channels=3, height=4, width=4), fresh().model.generator
    calm, usual = LongGenerator(sizes.replace(style_gain=0.25), spec), LongGenerator(sizes, spec)
    state = calm.state_dict()
    scaled = {key: x / 4 for key, x in state.items() if re.fullmatch(r"blocks.*affine\.weight", key)}
    usual.load_state_dict(state | scaled)
    white = torch.randn(2, 2, calm.noise_length(8))
    torch.testing.assert_close(calm(white, 8), usual(white, 8))


def test_slow_colours_follow_the_longest_filter_alone():
    generator, styles = fresh(slow_colors=True).main, []
    generator.to_colors.register_forward_pre_hook(lambda _, inputs: styles.append(inputs[1]))
    white = torch.randn(2, 2, generator.noise_length(8))
    generator(white, 8)
    smooth = white.unfold(2, 40, 1) @ generator.filters[-1]
    torch.testing.assert_close(styles[0], generator.color_mapping(smooth.mT))


def test_what_does_not_fit_is_refused(cli, tmp_path):
    def check(*changes):
        return cli("train", *long_video(tmp_path), *changes, "--check")

    check("data.path=digits", "data.frames=null").refused("long-video trains on clips")
    check("model.pyramid={channels: 4}").refused("takes the place of discriminator")
    check("model.generator.enlarging=[7]").refused("blocks 0 to 2")
    check("model.generator.noise.shortest=99").refused("more than longest")
    for name in "ab":
        (tmp_path / "clips" / name).mkdir()
    for number, clip in enumerate((tmp_path / "clips").glob("*.mp4")):
        clip.rename(clip.parent / "ab"[number % 2] / clip.name)
    check("data.labels=true").refused("takes no labels")
