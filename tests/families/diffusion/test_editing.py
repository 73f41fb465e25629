import math

import numpy as np
import pytest
import torch
from PIL import Image
from pipelines import latent_data, sd3_pipeline, text_pipeline
from tiny import DIGITS, ENLARGER, LEARNED, LOOP, STUDENT

from posthoc import PosthocError, load, media
from posthoc.methods.editing import Edit, edited, slerp
from posthoc.seeding import Noise
from posthoc.tasks.interpolation import start_noise
from posthoc.tasks.request import SampleRequest

HOLE = torch.zeros(8, 8, dtype=torch.bool)
HOLE[1:6, 3:] = True


@pytest.fixture(scope="module")
def run(runs):
    return runs.trained(*LEARNED, "sample.steps=4")


@pytest.fixture(scope="module", params=["pixels", "flow", "latents", "student"])
def model(request, runs, run):
    if request.param == "flow":
        run = runs.trained(*DIGITS, "loss.objective=flow", "sample.steps=4", "sample.solver=dpm++")
    if request.param == "student":
        run = runs.trained(*STUDENT, f"model.teacher={run}", "model.calls=2")
    if request.param == "latents":
        small = "model.channels=8", "model.multipliers=[1]", "model.blocks=0", "sample.steps=4"
        run = runs.trained("diffusion", *LOOP, *latent_data(runs), "data.resolution=8", *small)
    return load(run)


def images(count, channels=1):
    return torch.randint(0, 256, (count, channels, 8, 8), dtype=torch.uint8)


def close(ours, theirs):
    return (ours.int() - theirs.int()).abs().max() <= 1


def read(path):
    return torch.tensor(np.array(Image.open(path)))[None]


def test_an_edit_follows_the_exact_flow_of_gaussian_data():
    """Unit Gaussian data has D = x / (1 + sigma^2), and its flow keeps x / sqrt(1 + sigma^2)."""
    start, clean = torch.randn(2, 1, 1, 32, 32)
    result = edited(lambda x, sigma: x / (1 + sigma**2), start, Edit(clean, 0.5), Noise.of([0]))
    assert torch.allclose(result, (clean + start) / math.sqrt(2), rtol=0.06)


def test_a_filling_agrees_with_its_surroundings():
    """Each picture of this data has one grey, so the surroundings leave only one right filling."""

    def denoise(x, sigma):
        return (x.mean((2, 3), keepdim=True) * 64 / (64 + sigma**2)).expand_as(x)

    clean, noise = torch.full((32, 1, 8, 8), 0.7), Noise.of(range(32))
    filled = edited(denoise, noise.normal("start", 1, 8, 8), Edit(clean, 1, HOLE[None, None]), noise)
    assert (filled - 0.7).abs().max() < 0.02


def test_an_edit_does_not_depend_on_the_sampler_that_a_sweep_chose(run):
    model, given = load(run), images(2)
    swept = model.with_settings(solver="euler", steps=3, sigma_max=30, sigma_min=0.3, rho=2)
    for mask in (None, HOLE):
        assert torch.equal(*(one.sample([0, 1], image=given, mask=mask) for one in (model, swept)))


@pytest.mark.parametrize("form", ["white on black", "erased from the picture", "white on an empty layer"])
def test_masks_as_editors_save_them(run, tmp_path, form):
    """Eight times the model's size, with a stroke far thinner than one of its pixels."""
    photo = np.random.default_rng(0).integers(0, 256, (64, 64, 3), "uint8")
    marked = np.kron(HOLE.numpy(), np.ones((8, 8))) > 0
    marked[:, 3] = True
    white = np.uint8(255) * marked
    mask = {
        "white on black": white,
        "erased from the picture": np.dstack([photo, 255 - white]),
        "white on an empty layer": np.dstack([white] * 4),
    }[form]
    Image.fromarray(photo).save(tmp_path / "photo.png")
    Image.fromarray(mask).save(tmp_path / "mask.png")
    model = load(run)
    request = SampleRequest([0], image=tmp_path / "photo.png", mask=tmp_path / "mask.png")
    assert torch.equal(
        request.for_task(model.task, model.settings)[1]["mask"][0], HOLE | (torch.arange(8) == 0)
    )


def test_every_picture_of_a_folder_is_enlarged_and_a_large_one_is_named(cli, runs, tmp_path):
    for number in range(70):
        media.save_image(images(1)[0, :, :2, :2], tmp_path / f"small/{number}.png")
    enlarger = runs.trained(*ENLARGER)
    assert not cli("sample", enlarger, "--image", tmp_path / "small", "--out", tmp_path / "all").ok().err
    assert len(list(tmp_path.glob("all/*.png"))) == 70
    media.save_image(images(1)[0], tmp_path / "large.png")
    shrunk = cli(
        "sample", enlarger, "--image", tmp_path / "large.png", "--seeds", 0, "--out", tmp_path / "one"
    )
    assert "large.png is 8x8, and this model takes 2x2" in " ".join(shrunk.ok().err.split())


def test_a_batch_that_does_not_fit_is_halved(run):
    model, sizes = load(run), []
    whole = model.sample(range(10))

    def small_memory(_, arguments):
        sizes.append(len(arguments[0]))
        if sizes[-1] > 3:
            raise torch.OutOfMemoryError

    model.task.main.register_forward_pre_hook(small_memory)
    assert close(model.sample(range(10)), whole)
    assert sizes[:2] == [10, 5] and set(sizes[2:]) == {2}


def test_slerp_turns_evenly_and_takes_equal_noises():
    east, north = torch.eye(2)[:, None].expand(-1, 4, -1)
    shares = torch.tensor([0, 1 / 3, 0.5, 1])
    angles = shares * math.pi / 2
    assert torch.allclose(slerp(east, north, shares), torch.stack([angles.cos(), angles.sin()], 1), atol=1e-6)
    assert torch.allclose(slerp(east, east, shares), east)


def test_a_mask_keeps_the_rest_exactly_and_hides_what_it_covers(model):
    given = images(2, model.task.spec.channels)
    filled = model.sample([0, 1], image=given, mask=HOLE)
    assert torch.equal(filled[..., ~HOLE], given[..., ~HOLE])
    assert not close(filled[..., HOLE], given[..., HOLE])
    assert torch.equal(model.sample([0, 1], image=given * ~HOLE, mask=HOLE), filled)
    assert close(model.sample([1], image=given[1], mask=HOLE), filled[1:])


def test_strength_runs_from_the_picture_to_a_plain_sample(model):
    first, second = images(2, model.task.spec.channels)
    assert torch.equal(model.sample([3], image=first, strength=1), model.sample([3]))
    assert not close(model.sample([3], image=first), model.sample([3], image=second))


def test_given_noise_and_interpolation_pass_through_the_seeds_samples(model):
    plain = model.sample([4, 7, 2])
    noise = start_noise(model.task, [4, 7, 2])
    assert torch.equal(model.sample([14, 17, 12], noise=noise), plain)  # These seeds have the same classes.
    path = model.sample([4, 7, 2], interpolate=2, batch=4)
    assert len(path) == 7 and close(path[::3], plain)
    assert not close(path[1], path[0]) and not close(path[1], path[2])


@pytest.mark.parametrize(
    ("make", "name"), [(text_pipeline, "StableDiffusion"), (sd3_pipeline, "StableDiffusion3")]
)
def test_a_pipeline_edits_as_diffusers_does(tmp_path, make, name):
    import diffusers

    pipeline = make()
    if make is text_pipeline:
        pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    pipeline.save_pretrained(tmp_path)
    model = load(tmp_path).with_settings(scheduler="own", steps=4, guidance=1)
    given, hole = images(1, 3), torch.zeros(8, 8, dtype=torch.bool)
    hole[2:6, 4:] = True
    # diffusers first draws from the VAE's posterior, where we take its mean, and then the noise.
    last = pipeline.vae.quant_conv or pipeline.vae.encoder.conv_out
    last.bias.data[len(last.bias) // 2 :] = -60
    stream = torch.Generator().manual_seed(0)
    _, noise = (torch.randn(1, *model.task.noise_shape, generator=stream) for _ in range(2))
    # Its inpainting for SD3 takes no model this small.
    for kind, mask in [("Img2Img", None), ("Inpaint", hole)][: 2 if make is text_pipeline else 1]:
        editor = getattr(diffusers, f"{name}{kind}Pipeline")(**pipeline.components)
        theirs = editor(
            "a cat",
            image=given / 255,
            **{} if mask is None else {"mask_image": mask.float(), "height": 8, "width": 8},
            **{"strength": 0.75, "num_inference_steps": 4, "guidance_scale": 1, "output_type": "pt"},
            generator=stream.manual_seed(0),
        ).images
        ours = model.sample([0], prompt="a cat", image=given, mask=mask, strength=0.75, noise=noise)
        assert close(
            ours, torch.where(mask if kind == "Inpaint" else hole | True, (theirs * 255).round(), given)
        )
    assert close(model.sample([0, 1], prompt="a", interpolate=1)[::2], model.sample([0, 1], prompt="a"))


def test_the_least_strength_gives_the_picture_back(run):
    given = images(2)
    assert close(load(run).sample([0, 1], image=given, strength=0.002), given)


def test_seeds_take_a_folders_images_in_turn_with_masks_of_their_name(cli, run, tmp_path):
    given, holes = images(2), [HOLE, ~HOLE]
    for name, image, hole in zip(("cat9", "cat10"), given, holes, strict=True):
        media.save_image(image, tmp_path / f"in/{name}.png")
        media.save_image(hole[None].byte() * 255, tmp_path / f"masks/{name}.bmp")
    media.save_image(given[0], tmp_path / "masks/another.png")
    (tmp_path / "in/._cat9.png").write_text("what macOS leaves")
    command = ["sample", run, "--seeds", "1-4", "--batch", 3, "--image", tmp_path / "in"]
    cli(*command, "--mask", tmp_path / "masks", "--strength", 0.9, "--out", tmp_path / "out").ok()
    for seed in range(1, 5):
        drawn, kept = read(tmp_path / f"out/{seed:06d}.png"), ~holes[seed % 2]
        assert torch.equal(drawn[:, kept], given[seed % 2][:, kept]) and not close(drawn, given[seed % 2])
    cli(*command, "--out", tmp_path / "in").refused("folder of inputs")
    (tmp_path / "masks/cat10.bmp").unlink()
    cli(*command, "--mask", tmp_path / "masks", "--out", tmp_path / "out").refused("no mask for", "cat10")


def test_interpolation_is_written_as_rows_frames_or_a_video(cli, run, tmp_path):
    command = ["sample", run, "--seeds", "4,7,2", "--interpolate", 2]
    cli(*command, "--grid", tmp_path / "rows.png", "--out", tmp_path / "frames").ok()
    path = load(run).sample([4, 7, 2], interpolate=2)
    assert torch.equal(read(tmp_path / "rows.png"), media.image_grid(path[[0, 1, 2, 3, 3, 4, 5, 6]], 2))
    assert torch.equal(torch.stack([read(file) for file in sorted(tmp_path.glob("frames/*"))]), path)
    cli(*command, "--grid", tmp_path / "walk.gif", "--fps", 10).ok()
    with Image.open(tmp_path / "walk.gif") as film:
        assert (film.n_frames, film.size, film.info["duration"]) == (7, (8, 8), 100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strength": 0.5}, "strength needs the image"),
        ({"image": images(2), "strength": 0}, "above 0 and at most 1"),
        ({"image": images(2), "strength": math.nan}, "above 0 and at most 1"),
        ({"image": images(3)}, "3 images for 2 seeds"),
        ({"image": images(2).float()}, "a picture is uint8"),
        ({"image": [Image.new("L", (8, 8))] * 2}, "not Image"),
        ({"image": images(2), "mask": torch.stack([HOLE, HOLE & False])}, "marks nothing"),
        ({"noise": torch.zeros(3, 1, 8, 8)}, r"should be floating point \(1, 8, 8\)"),
        ({"noise": torch.full((1, 8, 8), math.inf)}, "NaN or infinity"),
        ({"interpolate": 0}, "1 or more"),
        ({"interpolate": 10**12}, "the limit is"),
    ],
)
def test_bad_starts_are_refused(run, arguments, message):
    with pytest.raises(PosthocError, match=message):
        load(run).sample([0, 1], **arguments)
