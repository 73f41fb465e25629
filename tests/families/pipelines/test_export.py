import json
import re
import shutil
import sys

import numpy as np
import peft
import pytest
import torch
import yaml
from pipelines import finetuned, pixel_pipeline, saved, text_pipeline
from safetensors.torch import load_file
from tiny import DIGITS

from posthoc.models.open import load


def inputs(kind):
    text = [torch.randn(2, 8, 8)] if kind == "text" else []
    return torch.randn((2, 4, 4, 4) if text else (2, 3, 8, 8)), torch.tensor([3, 40]), *text


def predicted(model, x, steps, *text):
    return model.task.predict(x, steps, {"text": text[0]} if text else {})


@pytest.mark.parametrize(
    ("kind", "training", "form", "out", "scheduler"),
    [
        ("pixel", (), "diffusers", "out", "own"),
        ("pixel", ("model.lora.alpha=6", "train.samples=8"), "diffusers", "out", "dpm++"),
        ("pixel", ("model.lora.alpha=6", "train.samples=8"), "lora", "out", "ddim"),
        ("pixel", (), "lora", "out.safetensors", "ddim"),
        ("text", ("optimizer.lr=0.03",), "diffusers", "out", "own"),
        ("text", ("model.lora=null",), "diffusers", "out", "ddpm"),
        ("text", ("optimizer.lr=0.03",), "lora", "out", "ddim"),
        ("text", ("optimizer.lr=0.03",), "lora", "out.safetensors", "dpm++"),
    ],
)
def test_the_cards_code_gives_our_outputs_and_our_picture(
    cli, runs, tmp_path, monkeypatch, kind, training, form, out, scheduler
):
    run, base = finetuned(runs, kind, *training), saved(runs, kind)[0]
    monkeypatch.chdir(tmp_path)
    (tmp_path / base.name).symlink_to(base)
    choice = ["--std", "0.1", "--steps", "3", "--set", f"scheduler={scheduler}"]
    cli("export", run, "--to", form, "--out", out, *choice).ok()
    card = (tmp_path / ("out/README.md" if out == "out" else "out.md")).read_text()
    assert "posthoc" in yaml.safe_load(card.split("---")[1])["tags"] and str(runs.folder) not in card
    model = load(run, std=0.1).with_settings(steps=3, scheduler=scheduler)

    monkeypatch.setitem(sys.modules, "posthoc", None)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names := {})
    probe, untrained = inputs(kind), (text_pipeline if kind == "text" else pixel_pipeline)().unet
    ours = predicted(model, *probe)
    torch.testing.assert_close(names["pipe"].unet(*probe).sample, ours, rtol=0, atol=1e-4)
    assert (untrained(*probe).sample - ours).abs().max() > 0.01
    picture = model.sample([0], prompt="a photo" if kind == "text" else None)[0].permute(1, 2, 0)
    assert np.abs(np.asarray(names["image"]).astype(int) - picture.numpy()).max() <= 1


@pytest.mark.slow
def test_an_export_is_written_only_if_it_draws_our_picture(cli, runs, tmp_path, monkeypatch):
    export = ["export", finetuned(runs, "text"), "--to", "diffusers", "--set", "lora_scale=2", "--out"]
    assert "without posthoc" in cli(*export, tmp_path / "right").ok().err
    monkeypatch.setattr(
        "posthoc.families.pipelines.finetune.merged_state", lambda _: text_pipeline().unet.state_dict()
    )
    cli(*export, tmp_path / "wrong").refused("differ from the model's")
    assert not (tmp_path / "wrong").exists()


def test_one_lora_folder_serves_peft_and_diffusers(cli, runs, tmp_path):
    run = finetuned(runs, "text")
    cli("export", run, "--to", "lora", "--out", tmp_path).ok()
    probe, pipeline = inputs("text"), text_pipeline()
    pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    for unet in (pipeline.unet, peft.PeftModel.from_pretrained(text_pipeline().unet, tmp_path)):
        torch.testing.assert_close(unet(*probe).sample, predicted(load(run), *probe), rtol=0, atol=1e-4)


@pytest.mark.parametrize("form", ["diffusers", "safetensors"])
def test_an_exported_folder_loads_again_with_its_settings(cli, runs, tmp_path, form):
    run = finetuned(runs, "text")
    cli("export", run, "--to", form, "--out", tmp_path / "out", "--guidance", "2").ok()
    again, ours = (
        load(tmp_path / "out").sample([0, 1], prompt="a cat"),
        load(run).sample([0, 1], prompt="a cat", guidance=2),
    )
    assert (again.int() - ours).abs().max() <= 1
    assert not torch.equal(ours, load(run).sample([0, 1], prompt="a cat"))


def test_a_plain_file_fits_the_bare_network(cli, runs, tmp_path):
    run, file, unet = finetuned(runs, "pixel"), tmp_path / "unet.safetensors", pixel_pipeline().unet
    cli("export", run, "--to", "safetensors", "--out", file, "--dtype", "float16").ok()
    assert {tensor.dtype for tensor in load_file(file).values()} == {torch.float16}
    unet.load_state_dict(load_file(file))
    probe = inputs("pixel")
    torch.testing.assert_close(unet(*probe).sample, predicted(load(run), *probe), rtol=0, atol=0.01)


def test_an_export_that_cannot_be_made_writes_nothing_and_replaces_nothing(cli, runs, tmp_path):
    run, out = finetuned(runs, "pixel"), tmp_path / "out"
    cli("export", runs.trained(*DIGITS), "--to", "diffusers", "--out", out).refused("--to safetensors")
    cli("export", saved(runs, "pixel")[0], "--to", "lora", "--out", out).refused("has no LoRA")
    cli("export", run, "--to", "diffusers", "--out", tmp_path / "a.safetensors").refused("is a folder")
    (tmp_path / "notes.txt").write_text("mine")
    cli("export", run, "--to", "diffusers", "--out", tmp_path).refused("holds other files")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("form", ["diffusers", "safetensors"])
def test_a_loras_scale_is_exported_once(cli, runs, tmp_path, form):
    run = finetuned(runs, "pixel")
    cli("export", run, "--to", form, "--out", tmp_path, "--set", "lora_scale=3").ok()
    model = load(run)
    usual, base, strong = (model.sample([0], lora_scale=scale).int() for scale in (1, 0, 3))
    assert (load(tmp_path).sample([0]) - strong).abs().max() <= 1 < (usual - strong).abs().max()
    assert torch.equal(usual, model.sample([0]).int())
    untrained = load(saved(runs, "pixel")[0]).sample([0], **model.settings.model_dump(exclude={"lora_scale"}))
    assert (untrained - base).abs().max() <= 1


def test_a_pipelines_other_parts_are_kept_without_their_spare_copies(cli, runs, tmp_path):
    base = shutil.copytree(saved(runs, "text")[0], tmp_path / "base")
    index = json.loads((base / "model_index.json").read_text())
    index["safety_checker"] = ["stable_diffusion", "StableDiffusionSafetyChecker"]
    (base / "model_index.json").write_text(json.dumps(index))
    (base / "safety_checker").mkdir()
    for name in ("config.json", "model.safetensors", "model.fp16.safetensors", "pytorch_model.bin"):
        (base / "safety_checker" / name).write_text(json.dumps(name))
    run = finetuned(runs, "text", f"model.base={base}", "train.samples=4")
    cli("export", run, "--to", "diffusers", "--out", tmp_path / "out").ok()
    kept = {file.name: file.read_text() for file in (tmp_path / "out/safety_checker").iterdir()}
    assert kept == {name: json.dumps(name) for name in ("config.json", "model.safetensors")}
    assert (
        json.loads((tmp_path / "out/model_index.json").read_text())["safety_checker"]
        == index["safety_checker"]
    )
