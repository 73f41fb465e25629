import json
import shutil
import sys

import diffusers
import pytest
import torch
from pipelines import SWEEP, finetuned, overrides, pixel_pipeline, saved, text_pipeline

from posthoc.config.build import build_stored
from posthoc.ema.collection import SnapshotSet
from posthoc.errors import PosthocError
from posthoc.families.pipelines.ddpm import min_snr_weight
from posthoc.launch import Launch
from posthoc.models.open import load, open_run
from posthoc.seeding import Noise
from posthoc.training.phase import Step


def untrained(base, captioned=False):
    """The task that would fine-tune this pipeline."""
    blueprint = {
        "task": "finetune",
        "model": {"base": str(base)},
        "data": {"channels": 3, "height": 8, "width": 8, "captioned": captioned},
    }
    return build_stored(blueprint, base, load).task


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_the_loss_follows_the_pipelines_schedule_and_prediction(tmp_path, prediction):
    pipeline = pixel_pipeline(prediction_type=prediction, beta_schedule="squaredcos_cap_v2")
    pipeline.save_pretrained(tmp_path)
    images, noise = torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8), Noise.of(range(6))
    clean, steps, eps = images / 127.5 - 1, noise.integers("step", 50), noise.normal("noise", 3, 8, 8)
    targets = {
        "epsilon": eps,
        "sample": clean,
        "v_prediction": pipeline.scheduler.get_velocity(clean, eps, steps),
    }
    output = pipeline.unet(pipeline.scheduler.add_noise(clean, eps, steps), steps).sample
    (phase,) = untrained(tmp_path).phases()
    expected = (output - targets[prediction]).square().mean((1, 2, 3))
    torch.testing.assert_close(phase.loss({"image": images}, Step(noise, noise)), expected)


def test_the_text_loss_is_that_of_the_pipelines_own_parts(runs):
    pipeline, data = text_pipeline(), open_run(finetuned(runs, "text")).data()
    task, noise = untrained(saved(runs, "text")[0], captioned=True), Noise.of(range(4))
    raw, cached = data.reference.load(range(4)), task.prepare(data).reference.load(range(4))
    posterior = pipeline.vae.encode(raw["image"] / 127.5 - 1).latent_dist
    clean = (posterior.mean + posterior.std * noise.normal("posterior", 4, 4, 4)) * 0.3
    scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config)
    steps, eps = noise.integers("step", 1000), noise.normal("noise", 4, 4, 4)

    def expected(captions):
        text = pipeline.encode_prompt(captions, "cpu", 1, False)[0]
        output = pipeline.unet(scheduler.add_noise(clean, eps, steps), steps, text).sample
        return (output - scheduler.get_velocity(clean, eps, steps)).square().mean((1, 2, 3))

    task.objective = task.objective.replace(caption_dropout=0.999999)
    torch.testing.assert_close(task.held_out_loss(cached, noise), expected(raw["caption"]))
    torch.testing.assert_close(task.phases()[0].loss(cached, Step(noise, noise)), expected([""] * 4))
    assert not torch.allclose(expected(raw["caption"]), expected([""] * 4))


def test_min_snr_weighs_the_clean_images_error_alike_for_every_prediction():
    alpha_bar = torch.tensor([0.01, 0.5, 0.99])
    snr = alpha_bar / (1 - alpha_bar)
    for prediction, own_weight in {"sample": 1, "epsilon": snr, "v_prediction": snr + 1}.items():
        torch.testing.assert_close(min_snr_weight(alpha_bar, 5, prediction) * own_weight, snr.clamp(max=5))


def test_a_lora_average_is_the_nearest_of_its_rank_to_the_average_weight_change(runs):
    run = finetuned(runs, "pixel")
    snapshots, layer = SnapshotSet.open(run / "snapshots", "unet"), "mid_block.resnets.0.conv1"

    def change(weights):
        return weights[f"{layer}.lora_B.default.weight"].flatten(1) @ weights[
            f"{layer}.lora_A.default.weight"
        ].flatten(1)

    average = 0
    for time in snapshots.times:
        kept = (1 - 4 / time) ** (0.719823958 + 1)  # the power average of std 0.25
        average = kept * average + (1 - kept) * change(snapshots.weights(None, time))
    u, s, vh = torch.linalg.svd(average, full_matrices=False)
    last = change(snapshots.weights(None))
    ours = change(load(run, std=0.25).task.main.state_dict())
    assert (ours - u[:, :2] * s[:2] @ vh[:2]).norm() < 0.25 * (last - average).norm()


@pytest.mark.parametrize("lora", ["2", "null"])
def test_a_resumed_text_run_ends_where_an_unbroken_one_does(runs, tmp_path, lora):
    more = () if lora == "2" else ("model.lora=null",)
    for samples in (16, 32):
        settings = overrides(
            runs, "text", *more, f"train.samples={samples}", "preview.every=32", "preview.count=1"
        )
        Launch.read("finetune", settings).train(tmp_path / "run")
    resumed, whole = (
        load(run, std="plain").task for run in (tmp_path / "run", finetuned(runs, "text", *more))
    )
    torch.testing.assert_close(resumed.plain_state(), whole.plain_state(), rtol=0, atol=0)
    before = text_pipeline().unet.state_dict()
    changed = {name for name, tensor in whole.plain_state().items() if not torch.equal(tensor, before[name])}
    assert ("conv_in.weight" in changed) == (lora == "null") and any("attn2.to_v" in name for name in changed)
    assert list((tmp_path / "run/previews").iterdir())


def test_frozen_parts_may_be_16_bit_while_what_is_trained_and_stored_is_not(runs):
    run = finetuned(runs, "text", "model.frozen_dtype=bfloat16", "train.samples=8")
    model = load(run, std=0.1)
    kinds = {(p.requires_grad, p.dtype) for p in model.task.main.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert model.task.text.embed(["a cat"], torch.device("cpu"))["text"].dtype == torch.bfloat16
    stored = SnapshotSet.open(run / "snapshots", "unet").snapshots[-1].entries
    assert all("lora_" in name and entry.dtype == "float32" for name, entry in stored.items())
    assert model.sample([0], prompt="a cat").shape == (1, 3, 8, 8)


def test_the_sweep_ranks_by_held_out_loss_and_its_best_beats_the_base(cli, runs, tmp_path, no_plots):
    run = shutil.copytree(finetuned(runs, "pixel"), tmp_path / "run")
    record = json.loads(cli("sweep", run, *SWEEP, "--json").ok().out)
    assert record["metric"]["name"] == "loss" and (run / "report.html").is_file()
    batch, noise = open_run(run).data().held_out.load([0, 1] * 16), Noise.of(range(32))
    base, best = (
        task.held_out_loss(batch, noise).mean()
        for task in (untrained(saved(runs, "pixel")[0]), load(run).task)
    )
    assert best < 0.9 * base
    cli("export", run, "--to", "diffusers", "--out", tmp_path / "out").ok()
    card = (tmp_path / "out/README.md").read_text()
    assert f"`held-out loss` |\n| Score | `{record['winner']['score']:.4g}`" in card and "| `32` |" in card
    assert load(tmp_path / "out").origin == load(run).origin


def test_a_text_model_is_swept_over_guidance_by_kid(cli, runs, tmp_path, no_plots):
    run = shutil.copytree(finetuned(runs, "text"), tmp_path / "run")
    swept = cli(
        "sweep", run, *SWEEP, "sweep.screen_images=0", "--metric", "kid", "--features", "pixels", "--json"
    )
    assert json.loads(swept.ok().out)["metric"]["name"] == "kid"
    record = json.loads((run / "sweep.json").read_text())
    assert len({row["settings"]["guidance"] for row in record["rounds"][0]}) > 1
    assert load(run).settings.guidance == record["winner"]["settings"]["guidance"]
    cli("sample", run, "--seeds", "0", "--out", tmp_path / "samples").refused("Give a prompt")


def test_a_lora_refuses_a_base_that_has_changed(runs, tmp_path):
    base = shutil.copytree(saved(runs, "pixel")[0], tmp_path / "base")
    run = finetuned(runs, "pixel", f"model.base={base}", "train.samples=4")
    pipeline = pixel_pipeline()
    pipeline.unet.conv_in.bias.data += 1
    pipeline.save_pretrained(base)
    with pytest.raises(PosthocError, match="not the one that this LoRA was trained on"):
        load(run)


def test_an_early_pipeline_with_all_files_at_the_top_loads(runs, tmp_path):
    base = saved(runs, "pixel")[0]
    for file in filter(lambda path: path.is_file(), base.rglob("*")):
        shutil.copy(file, tmp_path)
    assert torch.equal(load(tmp_path).sample([3], steps=2), load(base).sample([3], steps=2))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model_index.json", {"_class_name": "SanaPipeline"}, "it is a SanaPipeline"),
        ("model_index.json", {"unet": ["my_code", "MyNet"]}, "its unet is MyNet"),
        ("model_index.json", {"scheduler": ["diffusers", "EDMEulerScheduler"]}, "no schedule of betas"),
        ("model_index.json", {"scheduler": ["diffusers", "NewScheduler"]}, "cannot build the NewScheduler"),
        ("unet/config.json", {"out_channels": 6}, "learned variance"),
        ("unet/config.json", {"num_class_embeds": 10}, "further input"),
        ("unet/config.json", {"layers_per_block": 2}, "lacks"),
        ("scheduler/scheduler_config.json", {"prediction_type": "flow"}, "predicts 'flow'"),
        ("model_index.json", None, "not a diffusers pipeline"),
        ("unet/diffusion_pytorch_model.safetensors", None, "cannot load the unet"),
    ],
)
def test_an_unsupported_or_damaged_pipeline_gets_one_message(cli, runs, tmp_path, file, change, message):
    base = shutil.copytree(saved(runs, "pixel")[0], tmp_path / "base")
    if change:
        (base / file).write_text(json.dumps(json.loads((base / file).read_text()) | change))
    else:
        (base / file).unlink()
    settings = overrides(runs, "pixel", f"model.base={base}")
    cli("train", "finetune", *settings, "--out", tmp_path / "run").refused(message)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("pixel", "model.lora.targets=[to_z]", "no linear or convolutional layer is called 'to_z'"),
        ("pixel", "data.channels=1", "needs 3 channels"),
        ("pixel", "sample.guidance=2", "no guidance"),
        ("pixel", "sample.steps=51", "has 50"),
        ("text", "data.path=digits", "no captions"),
        ("text", "data.resolution=7", "divisible by 2"),
    ],
)
def test_settings_that_do_not_fit_the_pipeline_are_refused(cli, runs, kind, override, message):
    cli("train", "finetune", *overrides(runs, kind, override), "--check").refused(message)


@pytest.mark.parametrize("library", ["diffusers", "peft", "transformers"])
def test_a_missing_library_names_its_extra(cli, runs, monkeypatch, library):
    settings = overrides(runs, "text")
    monkeypatch.setitem(sys.modules, library, None)
    cli("train", "finetune", *settings, "--check").refused("posthoc[diffusers]")
