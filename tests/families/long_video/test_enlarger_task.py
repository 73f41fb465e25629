import json
from itertools import count, islice

import pytest
import torch
import torch.nn.functional as F
from datafiles import write_video
from gan_runs import moving_squares, video_gan, video_super_resolution
from tiny import assert_same, checkpoint, train

import posthoc
from posthoc.config.build import build_model
from posthoc.config.targets import Importer
from posthoc.data.files.stores import Folder
from posthoc.data.files.video import describe_video
from posthoc.data.types import DataSpec
from posthoc.errors import PosthocError
from posthoc.families.long_video.enlarger import AliasFreeConfig, AliasFreeGenerator
from posthoc.launch import Launch
from posthoc.methods.pixels import from_pixels, to_pixels
from posthoc.seeding import Noise, derive_seed
from posthoc.training.phase import Step

SMALL = torch.randint(256, (2, 3, 41, 4, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    return video_super_resolution(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def run(runs, arguments):
    return runs.trained(*arguments, "preview.every=48")


def task_of(spec, recipe, *overrides):
    config = Launch.read(recipe, ["data.path=unused", *overrides]).config
    return build_model(config.blueprint(spec), Importer([]), None).task


def test_the_published_recipe_has_the_published_sizes():
    spec = DataSpec(channels=3, height=144, width=256, frames=12, source=(3, 36, 64))
    with torch.device("meta"):
        networks = task_of(spec, "video-super-resolution").networks
    generator, discriminator = (sum(p.numel() for p in net.parameters()) for net in networks.values())
    assert generator == 27_169_940
    assert discriminator == pytest.approx(24.0e6, abs=0.05e6)


@pytest.mark.parametrize("alias_free", [True, False])
@pytest.mark.parametrize(("small", "factor"), [((5, 9), 4), ((7, 3), 2), ((2, 3), 8), ((6, 6), 1)])
def test_a_frame_of_any_size_depends_on_its_context_alone(small, factor, alias_free):
    height, width = (edge * factor for edge in small)
    spec = DataSpec(channels=1, height=height, width=width, source=(1, *small))
    config = AliasFreeConfig(widths=(4,) * 5, style_dim=4, margin=2, alias_free=alias_free)
    frames = torch.randn(2, 1, 7, *small, requires_grad=True)
    clips = AliasFreeGenerator(config, spec, latent_dim=4, context=1)(torch.randn(2, 4), frames)
    assert clips.shape == (2, 1, 5, height, width)
    (slope,) = torch.autograd.grad(clips[0, :, 2].sum(), frames)
    assert slope.abs().sum((1, 3, 4)).nonzero().tolist() == [[0, 2], [0, 3], [0, 4]]


def test_the_discriminator_sees_the_middle_frames_and_a_tenth_of_the_sources(arguments):
    spec = DataSpec(channels=3, height=16, width=16, frames=4, source=(3, 4, 4))
    changes = ["loss.adaptive.start=0", "loss.source_dropout=0.9", "loss.corruption.probability=0"]
    task = task_of(spec, *arguments, *changes, "loss.r1_gamma=3")
    image, source = (torch.randint(256, (300, 3, 4, edge, edge), dtype=torch.uint8) for edge in (16, 4))
    judge, seen, noise = task.networks["discriminator"], [], Noise.of(range(300))
    judge.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    penalty = task.phases()[-1].loss({"image": image, "source": source}, Step(noise, noise))
    large, small = seen[0].chunk(2, 2)
    kept = small.flatten(1).any(1)
    assert kept.sum() == pytest.approx(30, abs=12)
    torch.testing.assert_close(large, from_pixels(image[:, :, 1:3]))
    expected = F.interpolate(from_pixels(source[kept, :, 1:3]), (2, 16, 16), mode="trilinear")
    torch.testing.assert_close(small[kept], expected)
    # R1 is the slope toward the large frames alone.
    (slope,) = torch.autograd.grad(judge(seen[0].requires_grad_(), None).sum(), seen[0])
    torch.testing.assert_close(penalty, 1.5 * slope[:, :, :2].square().flatten(1).sum(1), rtol=1e-3, atol=0)


def test_both_networks_get_the_same_corrupted_source(arguments):
    spec = DataSpec(channels=3, height=16, width=16, frames=4, source=(3, 4, 4))
    changes = ["loss.adaptive.start=0", "loss.source_dropout=0", "loss.corruption.probability=1"]
    task, seen, noise = task_of(spec, *arguments, *changes), [], Noise.of(range(2))
    for network in task.networks.values():
        network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    batch = {"image": torch.zeros(2, 3, 4, 16, 16, dtype=torch.uint8), "source": SMALL[:, :, :4]}
    task.phases()[1].loss(batch, Step(noise, noise))
    (_, small), (judged, _) = seen
    assert 0.01 < (small - from_pixels(batch["source"])).std() < 0.3
    expected = F.interpolate(small[:, :, 1:3], (2, 16, 16), mode="trilinear")
    torch.testing.assert_close(judged[:, :, 2:], torch.cat([expected, expected]))


def test_the_generator_pays_for_wrong_pixels_and_for_flicker(arguments):
    spec = DataSpec(channels=3, height=16, width=16, frames=4, source=(3, 4, 4))
    image = torch.randint(256, (2, 3, 4, 16, 16), dtype=torch.uint8)
    noise, drawn, losses = Noise.of(range(2)), [], []
    for weights in ([], ["loss.pixel=3", "loss.flicker=5"]):
        torch.manual_seed(0)
        task = task_of(spec, *arguments, *weights)
        task.main.register_forward_hook(lambda _, inputs, clips: drawn.append(clips.double()))
        losses.append(task.phases()[0].loss({"image": image, "source": SMALL[:, :, :4]}, Step(noise, noise)))
    ours, real = drawn[1], from_pixels(image[:, :, 1:3]).double()
    pixel = (ours - real).abs().mean((1, 2, 3, 4))
    flicker = ((ours[:, :, 1] - ours[:, :, 0]) - (real[:, :, 1] - real[:, :, 0])).abs().mean((1, 2, 3))
    torch.testing.assert_close(losses[1] - losses[0], (3 * pixel + 5 * flicker).float())
    with pytest.raises(PosthocError, match=r"data\.frames to 4"):
        task_of(spec.replace(frames=3), *arguments, "loss.flicker=1")


def test_resuming_changes_no_bit(arguments, run, tmp_path):
    for stop in (["train.samples=24"], ["preview.every=48"]):
        train(tmp_path, *arguments, *stop)
    assert_same(checkpoint(tmp_path), checkpoint(run))


def assert_same_pixels(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours.int() - theirs).abs().max() <= 1
    assert (ours != theirs).float().mean() < 1e-3


def one_pass(model, seeds, small):
    latents = model.task.noise(seeds).normal("latent", model.task.model.latent_dim)
    return to_pixels(model.task.main(latents, small))


def test_pieces_of_any_length_equal_one_pass(run):
    model = posthoc.load(run)
    whole = one_pass(model, [3, 4], from_pixels(SMALL))
    for pieces in (SMALL.split(1, 2), from_pixels(SMALL).split([5, 35, 1], 2)):
        assert_same_pixels(
            torch.cat([*model.task.follow([3, 4], {}, model.settings, iter(pieces))], 2), whole
        )
    padded = torch.cat([SMALL[:, :, :1], SMALL, SMALL[:, :, -1:]], 2)
    given = model.sample([3, 4], image=SMALL)
    assert_same_pixels(given, one_pass(model, [3, 4], from_pixels(padded)))
    assert_same_pixels(model.sample([3, 4], image=SMALL, frames=7, batch=1), given[:, :, :7])


def test_it_reads_no_further_ahead_than_it_must(run):
    model, numbers = posthoc.load(run), count()
    endless = (SMALL[:, :, :1] for _ in numbers)
    made = sum(piece.shape[2] for piece in islice(model.task.follow([0, 1], {}, model.settings, endless), 3))
    assert next(numbers) == made + 2


def frames_size_and_rate(path):
    _, height, width, frames, _, rate = describe_video(
        Folder(path.parent, [path.name]), path.name, True, True
    )
    return frames, height, width, rate


def test_the_command_enlarges_a_video_file_or_another_model_s_clips(cli, runs, run, tmp_path):
    write_video(tmp_path / "given.mp4", moving_squares(1, 21)[0], rate=12)
    cli("sample", run, "--seeds", "0", "--image", tmp_path / "given.mp4", "--out", tmp_path / "a").ok()
    assert frames_size_and_rate(tmp_path / "a/000000.mp4") == (21, 16, 16, 12)
    first = runs.trained(*video_gan(tmp_path), "data.resolution=8", "train.samples=8")
    doubling = runs.trained(*video_super_resolution(tmp_path), "data.source.shrink=2", "train.samples=8")
    cli("sample", first, "--then", doubling, "--seeds", "0", "--frames", "37", "--out", tmp_path / "b").ok()
    assert frames_size_and_rate(tmp_path / "b/000000.mp4") == (37, 16, 16, 10)


def test_a_given_clip_keeps_its_frames_through_two_enlargers(runs, arguments):
    sizes = [["data.resolution=8"], []]
    first, second = (
        runs.trained(*arguments, *size, "data.source.shrink=2", "train.samples=8") for size in sizes
    )
    chain, given = posthoc.load(first, then=second), SMALL[:1, :, :5]
    middle = one_pass(chain, [3], from_pixels(given[:, :, [0, 0, 0, 1, 2, 3, 4, 4, 4]]))
    expected = one_pass(chain.then, [derive_seed(3, "then")], from_pixels(middle))
    assert_same_pixels(chain.sample([3], image=given), expected)
    with pytest.raises(PosthocError, match="has 5 frames, not 6"):
        chain.sample([3], image=given, frames=6)


def test_clips_of_several_lengths_are_cut_to_the_shortest(cli, run, tmp_path):
    for frames in (5, 9):
        write_video(tmp_path / f"given/{frames}.mp4", moving_squares(1, frames)[0])
    result = cli("sample", run, "--seeds", "0-1", "--image", tmp_path / "given", "--out", tmp_path / "out")
    assert "5 to 9 frames" in result.ok().err
    assert frames_size_and_rate(tmp_path / "out/000001.mp4") == (5, 16, 16, 10)


def test_it_is_previewed_swept_and_evaluated(cli, runs, arguments, tmp_path, no_plots):
    run = runs.copy(tmp_path / "run", *arguments, "preview.every=48")
    assert [path.suffix for path in (run / "previews").iterdir()] == [".gif"]
    sweep = ["sweep.stds=[0.05]", "sweep.times=[1]", "sweep.budget=32", "sweep.screen_images=4"]
    cli("sweep", run, *sweep, "sweep.final_images=4", "sweep.pictures=1", "sweep.features=random-video").ok()
    assert json.loads((run / "sweep.json").read_text())["metric"]["name"] == "fit"
    assert "fit" in cli("eval", run, "--ref", run, "--images", "4").ok().out


def test_unfit_input_is_refused(cli, arguments, run, tmp_path):
    (tmp_path / "torn.mp4").write_bytes(b"not a video")
    (tmp_path / "still.png").touch()
    with pytest.raises(PosthocError, match="the limit is 8,192"):
        task_of(DataSpec(channels=3, height=4, width=2**14, frames=4, source=(3, 1, 2**12)), *arguments)
    model = posthoc.load(run)
    for given, message in (
        ({}, "draws from a given clip"),
        ({"image": tmp_path / "torn.mp4"}, "torn.mp4 is truncated, damaged or not a video"),
        ({"image": tmp_path / "absent.mp4"}, "absent.mp4 cannot be read"),
        ({"image": tmp_path / "still.png"}, "still.png is an image"),
        ({"image": SMALL[0, :, 0]}, r"uint8 \(C, T, H, W\)"),
        ({"image": SMALL[0], "frames": 42}, "has 41 frames, not 42"),
    ):
        with pytest.raises(PosthocError, match=message):
            model.sample([0], **given)
    for changes, message in (
        (["data.frames=2"], "data.frames to 3 or more"),
        (["data.source=null"], "data.source.shrink=4"),
        (["data.resolution=12", "data.source.shrink=3"], "power of two"),
        (["loss.adaptive=false"], "loss.augment.stretch"),
    ):
        cli("train", *arguments, *changes, "--check").refused(message)
