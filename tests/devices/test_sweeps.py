"""The sweeps of models made elsewhere, and the exports, on an accelerator: they give what the CPU gives."""

import json

import pipelines
import pytest
import torch
from tiny import LEARNED

import posthoc
from posthoc.data.files.decoding import Preparation
from posthoc.tasks.pictures import fitted

pytestmark = pytest.mark.slow


def swept(device, *arguments):
    record = json.loads(device.cli("sweep", *arguments, "--device", device.name, "--json"))
    assert record["delivered"] == pytest.approx(record["winner"]["score"], rel=0.03)
    return record


def assert_draws_alike(device, folder, out):
    device.cli("sample", folder, "--seeds", 0, "--precision", "fp32", "--device", device.name, "--out", out)
    theirs = posthoc.load(folder, device="cpu").with_settings(precision="fp32").sample([0])[0]
    ours = fitted(out / "000000.png", Preparation(*theirs.shape))[0]
    assert (ours.float() - theirs.float()).abs().mean() < 2


# transformers loads a model only onto the devices that it knows.
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_language_models_checkpoints(device, cli, tmp_path):
    pytest.importorskip("datasets")
    import language_models as tiny

    run = tiny.wander(tiny.llama(), tmp_path / "checkpoints", tiny.tokenizer())
    text = tiny.write_lines(
        tmp_path / "valid.jsonl", [{"prompt": q, "completion": a} for q, a in tiny.pairs(15)]
    )
    arguments = [run, "--text", text, "--passes", 5, "--out"]
    on_cpu = json.loads(cli("sweep", *arguments, tmp_path / "cpu", "--device", "cpu", "--json").ok().out)
    assert swept(device, *arguments, tmp_path / "out")["winner"]["score"] == pytest.approx(
        on_cpu["winner"]["score"], rel=1e-2
    )


@pytest.mark.parametrize("kind", ["text", "flux"])
def test_a_pipeline_is_fitted_and_exported(kind, device, runs, tmp_path):
    pytest.importorskip("diffusers")
    sizes = [f"{key}={value}" for key, value in pipelines.SMALL.get(kind, {}).items() if key != "options"]
    base, out = pipelines.saved(runs, kind)[0], tmp_path / "out"
    swept(device, base, *sizes, "--calls", 4, "--budget", 1, "--steps", 6, "--out", out)
    assert_draws_alike(device, out, tmp_path / "samples")
    place = device.name if device.real else "cpu"  # safetensors cannot read the simulated device's memory.
    device.cli("export", out, "--to", "diffusers", "--device", place, "--out", tmp_path / "exported")
    assert (tmp_path / "exported/model_index.json").is_file()


def test_loras_are_judged_by_their_pictures(device, runs, tmp_path):
    pytest.importorskip("diffusers")
    pytest.importorskip("peft")
    import lora_runs

    base, loras = lora_runs.trained(runs, "text")
    data, out = pipelines.saved(runs, "text")[1], tmp_path / "out"
    swept(device, loras, "--base", base, "--data", data, "--budget", 48, "--steps", 2, "--out", out)
    assert_draws_alike(device, out, tmp_path / "samples")


def test_a_model_folder_is_fitted_and_exported_as_a_program(device, runs, tmp_path):
    posthoc.load(runs.trained(*LEARNED, "train.device=cpu"), device="cpu").save(tmp_path / "model")
    out, program = tmp_path / "out", tmp_path / "model.pt2"
    swept(device, tmp_path / "model", "--calls", 2, "--budget", 1, "--steps", 4, "--out", out)
    assert_draws_alike(device, out, tmp_path / "samples")
    device.cli("export", out, "--to", "torch", "--device", device.name, "--out", program)
    pictures = torch.export.load(program).module()(torch.randn(3, 1, 8, 8), torch.arange(3))
    assert (pictures.shape, pictures.dtype) == ((3, 1, 8, 8), torch.uint8)
