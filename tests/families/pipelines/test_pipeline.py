"""Pipelines on the Hub, through its real client and a local server."""

import pytest
import torch
import yaml
from hub import files_of
from pipelines import finetuned, overrides, saved

import posthoc


def test_only_the_needed_weights_are_fetched(cli, hub, runs, tmp_path):
    copies = ["v1.ckpt", "v1.safetensors", "unet/diffusion_pytorch_model.bin"]
    copies += [f"unet/diffusion_pytorch_model.{variant}.safetensors" for variant in ("fp16", "non_ema")]
    files = files_of(saved(runs, "text")[0]) | {name: name.encode() for name in copies}
    hub.publish(files | {"README.md": b"---\nlicense: creativeml-openrail-m\n---\n"})
    settings = overrides(runs, "text", "model.base=me/model", "train.samples=4")
    cli("train", "finetune", *settings, "--out", tmp_path / "run").ok()
    assert hub.sent and not set(copies) & set(hub.sent)

    # The run keeps to the commit that it began with.
    hub.publish({})
    cli("export", tmp_path / "run", "--to", "diffusers", "--out", tmp_path / "out").ok()
    header = yaml.safe_load((tmp_path / "out/README.md").read_text().split("---")[1])
    assert (header["base_model"], header["license"]) == ("me/model", "creativeml-openrail-m")
    assert not any(file.is_symlink() for file in (tmp_path / "out").rglob("*"))


def test_an_unsupported_pipeline_costs_no_download(cli, hub, runs):
    hub.publish(files_of(saved(runs, "text")[0]) | {"model_index.json": b'{"_class_name": "SanaPipeline"}'})
    cli("train", "finetune", *overrides(runs, "text", "model.base=me/model"), "--check").refused(
        "SanaPipeline"
    )
    assert not [name for name in hub.sent if name.endswith(".safetensors")]


@pytest.mark.parametrize("name", ["me/absent", "me/model"])
def test_a_failed_download_gets_one_message(cli, hub, runs, name):
    hub.publish(files_of(saved(runs, "pixel")[0]))
    hub.lost = ["unet/diffusion_pytorch_model.safetensors"]
    cli("train", "finetune", *overrides(runs, "pixel", f"model.base={name}"), "--check").refused(name, "Hub")


@pytest.mark.parametrize("form", ["diffusers", "safetensors"])
def test_an_export_loads_from_the_hub(cli, hub, runs, tmp_path, form):
    cli("export", finetuned(runs, "pixel"), "--to", form, "--out", tmp_path / "out").ok()
    hub.publish(files_of(tmp_path / "out"))
    assert torch.equal(posthoc.load("me/model").sample([0]), posthoc.load(tmp_path / "out").sample([0]))
