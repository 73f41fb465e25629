"""SDXL, SD3 and Flux against diffusers' own pipelines and the formulas of its training scripts."""

import json
import re
import shutil
import subprocess
import sys
import weakref

import diffusers
import numpy as np
import pytest
import torch
from pipelines import PIPELINES, SWEEP, WIDE, finetuned, overrides, saved

from posthoc.ema.point import BASE
from posthoc.errors import PosthocError
from posthoc.families.pipelines.held_out import HeldOutLoss
from posthoc.launch import Launch
from posthoc.models.open import load, open_run
from posthoc.seeding import Noise
from posthoc.training.phase import Step

PROMPTS = ["a cat", "a dog"]


def differ_by(ours, theirs):
    return np.abs(ours.permute(0, 2, 3, 1).numpy().astype(int) - np.stack(theirs)).max()


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        ("sdxl", {"scheduler": "own"}, {}),
        ("sdxl", {"scheduler": "own", "negative_prompt": "fog"}, {"negative_prompt": ["fog"] * 2}),
        ("sd3", {}, {}),
        ("sd3-without-t5", {"guidance": 2}, {"guidance_scale": 2}),
        ("flux", {}, {}),
        ("flux", {"guidance": 2}, {"guidance_scale": 2}),
        ("schnell", {}, {}),
    ],
)
def test_samples_are_those_of_diffusers(runs, kind, ours, theirs):
    model = load(finetuned(runs, kind, *WIDE))
    generators = [torch.Generator().manual_seed(seed) for seed in (0, 1)]
    expected = PIPELINES[kind]()(
        PROMPTS, height=8, width=16, num_inference_steps=3, generator=generators, **theirs
    ).images
    assert differ_by(model.sample([0, 1], prompt=PROMPTS, steps=3, lora_scale=0, **ours), expected) <= 1
    assert differ_by(model.sample([0, 1], prompt=PROMPTS, steps=3, **ours), expected) > 1


def sdxl_loss(pipeline, latents, captions, noise):
    scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config)
    text, _, pooled, _ = pipeline.encode_prompt(captions)
    steps, pure = noise.integers("step", 1000), noise.normal("noise", 4, 4, 8)
    further = {"text_embeds": pooled, "time_ids": torch.tensor([[8, 16, 0, 0, 8, 16]] * 4)}
    noisy = scheduler.add_noise(latents * 0.3, pure, steps)
    return pipeline.unet(noisy, steps, text, added_cond_kwargs=further).sample - pure


def flow_pair(scheduler, latents, density, noise):
    indices = (density * 1000).long()
    clean, pure = (latents - 0.2) * 0.3, noise.normal("noise", 4, 4, 8)
    sigmas = scheduler.sigmas[indices].view(-1, 1, 1, 1)
    return clean, pure, (1 - sigmas) * clean + sigmas * pure, sigmas, scheduler.timesteps[indices]


def sd3_loss(pipeline, latents, captions, noise):
    """train_dreambooth_lora_sd3.py's defaults: logit-normal times, and preconditioned outputs."""
    clean, _, noisy, sigmas, times = flow_pair(
        pipeline.scheduler, latents, noise.normal("step").sigmoid(), noise
    )
    text, _, pooled, _ = pipeline.encode_prompt(captions, None, None)
    return noisy - sigmas * pipeline.transformer(noisy, text, pooled, times).sample - clean


def flux_loss(pipeline, latents, captions, noise):
    """train_dreambooth_lora_flux.py with --guidance_scale=1."""
    clean, pure, noisy, _, times = flow_pair(pipeline.scheduler, latents, noise.uniform("step"), noise)
    text, pooled, text_ids = pipeline.encode_prompt(captions)
    image_ids = pipeline._prepare_latent_image_ids(4, 2, 4, "cpu", torch.float32)
    packed = pipeline._pack_latents(noisy, 4, 4, 4, 8)
    output = pipeline.transformer(
        packed, text, pooled, times / 1000, image_ids, text_ids, torch.ones(4)
    ).sample
    return pipeline._unpack_latents(output, 8, 16, 2) - (pure - clean)


@pytest.mark.parametrize(("kind", "error"), [("sdxl", sdxl_loss), ("sd3", sd3_loss), ("flux", flux_loss)])
def test_the_loss_is_that_of_diffusers_training_script(runs, kind, error):
    run = finetuned(runs, kind, *WIDE)
    pipeline, data, model, noise = PIPELINES[kind](), open_run(run).data(), load(run), Noise.of(range(4))
    task = model.task
    raw, cached = data.reference.load(range(4)), task.prepare(data).reference.load(range(4))
    posterior = pipeline.vae.encode(raw["image"] / 127.5 - 1).latent_dist
    latents = posterior.mean + posterior.std * noise.normal("posterior", 4, 4, 8)
    captioned, empty = (
        error(pipeline, latents, captions, noise).square().mean((1, 2, 3))
        for captions in (raw["caption"], [""] * 4)
    )
    assert not torch.allclose(captioned, empty)
    with task.scaled(model.settings.replace(lora_scale=0)):
        torch.testing.assert_close(task.phases()[0].loss(cached, Step(noise, noise)), captioned)
        task.objective = task.objective.replace(caption_dropout=0.999999)
        torch.testing.assert_close(task.phases()[0].loss(cached, Step(noise, noise)), empty)
        torch.testing.assert_close(task.held_out_loss(cached, noise), captioned)


RUN_CARDS = """
import sys
sys.modules["posthoc"] = None
for script in sys.argv[1:]:
    exec(open(script).read(), names := {})
    names["image"].save(script + ".png")
"""


def test_exports_give_our_picture_in_a_python_without_posthoc(cli, runs, tmp_path):
    from PIL import Image

    exports = [(kind, "lora", ".safetensors", ()) for kind in ("sdxl", "sd3-without-t5", "flux")]
    exports += [("sdxl", "kohya", ".safetensors", ()), ("sd3", "lora", "", ()), ("sd3", "diffusers", "", ())]
    exports += [
        ("sdxl", "diffusers", "", ()),
        ("flux", "diffusers", "", ("model.lora=null", "optimizer.lr=0.01")),
    ]
    ours = {}
    for kind, form, suffix, more in exports:
        run, base, out = (
            finetuned(runs, kind, *WIDE, *more),
            saved(runs, kind)[0],
            tmp_path / f"{kind}-{form}{suffix}",
        )
        if not (tmp_path / base.name).exists():
            (tmp_path / base.name).symlink_to(base)
        cli("export", run, "--to", form, "--out", out, "--std", "plain").ok()
        card = (out.with_suffix(".md") if suffix else out / "README.md").read_text()
        (script := tmp_path / f"{kind}-{form}.py").write_text(
            re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
        )
        ours[script] = load(run, std="plain").sample([0], prompt="a photo")
        if form == "diffusers":
            assert (load(out).sample([0], prompt="a photo").int() - ours[script]).abs().max() <= 1
    subprocess.run([sys.executable, "-I", "-c", RUN_CARDS, *ours], cwd=tmp_path, check=True)
    for script, picture in ours.items():
        assert differ_by(picture, [Image.open(f"{script}.png")]) <= 1, script.name


def test_a_sweep_by_samples_searches_guidance_steps_and_strength_against_the_base(
    cli, runs, tmp_path, no_plots
):
    # A setting that the user gave would be left as it is.
    settings = [setting for setting in overrides(runs, "flux", *WIDE) if not setting.startswith("sample.")]
    Launch.read("finetune", settings).train(tmp_path)
    small = [
        *SWEEP,
        "sweep.budget=160",
        "sweep.screen_images=4",
        "sweep.final_images=4",
        "sweep.picture_lengths=0",
    ]
    cli("sweep", tmp_path, *small, "--metric", "mmd", "--features", "pixels", "--calls", "4").ok()
    record = json.loads((tmp_path / "sweep.json").read_text())
    tried = [row for row in record["rounds"][0] if "steps" in row["settings"]]
    for name in ("guidance", "steps", "lora_scale"):
        assert len({row["settings"].get(name) for row in tried}) > 1, name
    assert all(row["calls"] == row["settings"]["steps"] for row in tried)
    assert any("base" in row["roles"] for row in record["final"])
    report = (tmp_path / "report.html").read_text()
    assert "costs no second call" in report and "costs two calls" not in report


@pytest.mark.parametrize("kind", ["sdxl", "sd3", "flux"])
def test_a_finished_pipeline_has_the_loss_that_training_would_see(runs, kind):
    run = finetuned(runs, kind, *WIDE)
    task, data = open_run(run).model(BASE).task, open_run(run).data()
    with torch.no_grad():
        trained = task.held_out_loss(
            task.prepare(data).reference.load(range(4)), Noise.of(range(4), "held-out")
        )
    finished = HeldOutLoss(load(saved(runs, kind)[0]).task, data.reference)(range(4))
    torch.testing.assert_close(finished, trained, rtol=0.01, atol=0)


def test_the_encoders_leave_memory_and_previews_do_not_bring_them_back(runs):
    run = finetuned(runs, "sd3", *WIDE)
    model = load(run)
    model.sample([0], prompt="fog")
    text = model.task.text
    weights = [
        weakref.ref(next(part.model.parameters()).untyped_storage()) for part in text.encoders.values()
    ]
    assert len(weights) == 3 and all(weight() is not None for weight in weights)
    model.task.prepare(open_run(run).data())
    assert all(weight() is None for weight in weights)
    model.task.sample([0], {"caption": ["a dog"]}, model.settings)
    assert not text.encoders


@pytest.mark.parametrize(
    ("kind", "file", "change", "message"),
    [
        ("sdxl", "model_index.json", {"text_encoder": [None, None]}, "its text_encoder is missing"),
        ("sdxl", "unet/config.json", {"in_channels": 9}, "inpainting"),
        ("sdxl", "unet/config.json", {"time_cond_proj_dim": 256}, "further input"),
        ("flux", "transformer/config.json", {"in_channels": 32, "out_channels": 16}, "control image"),
        ("sd3", "model_index.json", {"scheduler": ["diffusers", "DDIMScheduler"]}, "its scheduler is DDIM"),
        ("sd3", "data.resolution=18", None, "divisible by 4 and of at most 32"),
        ("sd3", "data.resolution=36", None, "at most 32"),
        ("sd3", "loss.snr_gamma=5", None, "flow model"),
    ],
)
def test_what_does_not_fit_is_refused_without_reading_weights(
    cli, runs, tmp_path, kind, file, change, message
):
    base = shutil.copytree(
        saved(runs, kind)[0], tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors")
    )
    if change:
        (base / file).write_text(json.dumps(json.loads((base / file).read_text()) | change))
    settings = overrides(runs, kind, f"model.base={base}", *([] if change else [file]))
    cli("train", "finetune", *settings, "--check").refused(message)


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        ("flux", {"negative_prompt": "fog"}, "no negative prompt"),
        ("flux", {"scheduler": "ddim"}, "takes own"),
        ("schnell", {"guidance": 2}, "distilled"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(runs, kind, setting, message):
    with pytest.raises(PosthocError, match=message):
        load(finetuned(runs, kind, *WIDE)).sample([0], prompt="a cat", **setting)
