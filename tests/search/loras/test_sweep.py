"""The sweep of LoRAs by their pictures, from the command to the delivered file."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pipelines
import pytest
import torch
from lora_runs import painted, swept, trained
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import posthoc
from posthoc.report.record import Record
from posthoc.report.tables import headline

pytestmark = pytest.mark.usefixtures("no_plots")
SMALL = {"height": 16, "width": 16, "steps": 3}


def learned(path):
    return float(torch.cat(list(load_file(path).values())).prod())


def row_of(record, role):
    return next(row for row in record["final"] if role in row["roles"])


def test_the_winner_is_the_likest_that_does_not_copy(runs):
    out = swept(runs)
    record = json.loads((out / "sweep.json").read_text())
    page = (out / "report.html").read_text()
    winner, last = record["winner"], row_of(record, "last checkpoint")
    assert 0.6 <= learned(out / "best.safetensors") <= 0.75
    assert (winner["copies"], last["copies"]) == (0, 1) and "copies" in last["failed"]
    assert winner["following"] > last["following"] and winner["score"] > row_of(record, "base")["score"]
    assert last["finalist"]["nearest"] == [seed % 8 for seed in record["pictures"]["seeds"]]
    assert record["spent"] <= 120 and record["trigger"] == "r3x dog"
    with safe_open(out / "best.safetensors", "pt") as file:
        assert file.metadata()["modelspec.trigger_phrase"] == "r3x dog"
    assert "r3x dog &lt;script&gt;" in page and "<script" not in page and "<b>copy</b>" in page


def test_the_headline_says_why_a_better_score_did_not_win(runs):
    record = Record.read(swept(runs) / "sweep.json")
    record.gain = record.gain.model_copy(update={"value": -0.2, "margin": 0.1})
    assert "makes near-copies" in headline(record) and "cannot win. The winner is 0.2" in headline(record)


def test_a_program_may_draw_its_own_prompts(cli, tmp_path):
    loras, pictures, command = painted(tmp_path, told=False)
    flags = ("--data", pictures, "--features", "pixels", "--budget", 48, "--out", tmp_path / "out")
    cli("sweep", loras, "--draw", command, *flags).ok()
    record = json.loads((tmp_path / "out" / "sweep.json").read_text())
    assert 0.5 <= learned(tmp_path / "out" / "best.safetensors") <= 0.75
    assert record["winner"]["samples"] == 12 and not record["fresh"] and "following" not in record["figures"]
    cli("sweep", loras, "--draw", "true {} {out}", *flags).refused("left no usable pictures")
    cli("sweep", loras, "--draw", command, *flags, "--out", pictures / "out").refused("lies inside the input")
    cli("sweep", loras, "--draw", "true {}", *flags).refused("needs {out}")
    cli("sweep", loras, "--draw", command, "--base", loras, *flags).refused("one way to draw")


ALONE = """
import json, pathlib, sys
sys.modules["posthoc"] = None
import diffusers, numpy, torch
from PIL import Image

for base, out in json.loads(sys.argv[1]):
    out = pathlib.Path(out)
    record = json.loads((out / "sweep.json").read_text())
    pipe = diffusers.DiffusionPipeline.from_pretrained(base)
    best, settings = out / record["best"], record["sample"]
    for file in sorted(best.glob("*.safetensors")) or [best]:
        pipe.load_lora_weights(file, **{"load_into_transformer_2": True} if "low_noise" in file.name else {})
    arguments = {"num_frames": settings["frames"]} if "frames" in settings else {}
    arguments |= settings.get("options", {})
    (drawn,), *_ = pipe(
        prompt=record["pictures"]["prompts"][3],
        generator=torch.Generator().manual_seed(record["pictures"]["seeds"][3]),
        height=16, width=16, num_inference_steps=3, output_type="np", return_dict=False, **arguments,
    )
    scored, plain = (numpy.asarray(Image.open(out / f"finalists/{n}/003.png")).astype(int) for n in (1, 0))
    print(abs((drawn.reshape(16, 16, 3) * 255).round() - scored).max(), abs(plain - scored).max())
"""


@pytest.mark.slow
def test_each_family_draws_the_scored_picture_from_the_delivered_file_without_posthoc(runs, tmp_path):
    images, results = pipelines.saved(runs, "text")[1], []
    for kind in ("wan-2.1", "wan-2.2", "qwen-image", "flux-2", "z-image", "sdxl"):
        base, loras = trained(runs, kind)
        short = {} if kind in ("sdxl", "qwen-image") else {"options": {"max_sequence_length": 32}}
        options = {"prompts": ["a cat", "a dog"], "budget": 48, "settings": SMALL | short}
        posthoc.sweep_loras(loras, tmp_path / kind, data=images, base=base, **options)
        results.append([str(base), str(tmp_path / kind)])
    done = subprocess.run([sys.executable, "-c", ALONE, json.dumps(results)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    gaps = np.loadtxt(done.stdout.splitlines()[-len(results) :])
    assert (gaps[:, 0] <= 1).all() and (gaps[:, 1] > 2).all(), gaps


def test_a_sweeps_result_is_sampled_scored_and_compared(cli, runs, tmp_path, monkeypatch):
    (base, loras), images, out = trained(runs, "text"), pipelines.saved(runs, "text")[1], tmp_path / "out"
    encoder, encoded = type(pipelines.clip()), []
    forward = encoder.forward
    monkeypatch.setattr(
        encoder, "forward", lambda *given, **more: encoded.append(1) or forward(*given, **more)
    )
    flags = ("--data", images, "--held-out", images, "--trigger", "cat", "--steps", 2, "--budget", 48)
    cli("sweep", loras, "--base", base, *flags, "--out", out).ok()
    record = json.loads((out / "sweep.json").read_text())
    assert row_of(record, "best held-out loss") and record["prompts"][0] == "cat in deep snow"
    # Two captions, and the first two prompts with their negative ones.
    assert len(encoded) == 4
    prompt = ("--prompt", record["prompts"][0], "--seeds", 0)
    cli("sample", out, *prompt, "--out", tmp_path / "winner").ok()
    shutil.copy(out / "best.safetensors", lone := tmp_path / "rex.safetensors")
    cli("sample", lone, *prompt, "--out", tmp_path / "lone").refused("--base")
    cli("sample", lone, "--base", base, "--steps", 2, *prompt, "--out", tmp_path / "lone").ok()
    scored = np.asarray(Image.open(out / "finalists/1/000.png")).astype(int)
    for name in ("winner", "lone"):
        assert np.abs(np.asarray(Image.open(tmp_path / name / "000000.png")) - scored).max() <= 1
    cli("sample", loras, "--base", base, *prompt, "--out", tmp_path / "all").refused("holds 3 adapters")
    shutil.copy(lone, shutil.copytree(base, tmp_path / "with-example"))
    assert posthoc.load(tmp_path / "with-example").blueprint["task"] == "pipeline"
    cli("export", out, "--to", "diffusers", "--out", tmp_path / "merged").refused("its trainer's form")

    flags = ("--ref", images, "--base", base, "--images", 4, "--json")
    alone = json.loads(cli("eval", out, *flags).ok().out)
    others = (loras / "rex_000000001.safetensors", out / "finalists" / "yours")
    rows = json.loads(cli("compare", out, *others, *flags).ok().out)["rows"]
    assert alone["samples"] == 4 and rows[0]["model"] == str(others[1])
    assert len({row["score"] for row in rows}) == 3


def test_checkpoints_that_diverged_do_not_win(runs, tmp_path):
    (base, loras), images = trained(runs, "pixel"), pipelines.saved(runs, "pixel")[1]
    last = shutil.copytree(loras, tmp_path / "loras") / "rex_000000003.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(last).items()}, last)
    huge = last.with_name("rex_000000002.safetensors")
    save_file({name: tensor * 1e30 for name, tensor in load_file(huge).items()}, huge)
    with pytest.warns(posthoc.PosthocWarning, match="cannot win"):
        options = {"budget": 48, "settings": {"steps": 2}}
        record = posthoc.sweep_loras(last.parent, tmp_path / "out", data=images, base=base, **options)
    assert [file["name"] for file in record["left_out"]] == [last.name]
    alone = posthoc.load(loras / "rex_000000001.safetensors", base=base)
    assert record["sample"]["scheduler"] == alone.settings.scheduler == "ddim"  # Its own is DDPM.
    assert row_of(record, "last checkpoint")["score"] is None and record["winner"]["at"] == 1


def test_our_own_run_is_judged_the_same_way(cli, runs, tmp_path):
    run = shutil.copytree(pipelines.finetuned(runs, "text"), tmp_path / "run")
    (tmp_path / "prompts.txt").write_text("a cat: ${x}\na dog")
    cli("sweep", run, "--prompts", tmp_path / "prompts.txt", "--budget", 48).ok()
    record = json.loads((run / "sweep.json").read_text())
    assert record["metric"]["name"] == "likeness" and row_of(record, "best held-out loss")
    drawn = posthoc.load(run).sample([0], prompt="a cat: ${x}")[0].permute(1, 2, 0).int().numpy()
    assert np.abs(np.asarray(Image.open(run / "finalists/1/000.png")) - drawn).max() <= 1
    posthoc.pick(run, undo=True)
    assert posthoc.load(run).settings.lora_scale == record["winner"]["strength"]


def test_the_folder_of_diffusers_own_script_needs_no_base_and_gives_a_pipeline(cli, runs, tmp_path):
    import diffusers

    pipe, out = pipelines.pixel_pipeline(), tmp_path / "out"
    for step in (10, 20, 30):
        pipe.unet.conv_out.bias.data += 0.05
        pipe.unet.save_pretrained(tmp_path / "run" / f"checkpoint-{step}" / "unet")
    pipe.save_pretrained(tmp_path / "run")
    flags = ("--data", pipelines.saved(runs, "pixel")[1], "--examples", 12, "--passes", 5)
    cli("sweep", tmp_path / "run", *flags, "--out", out).ok()
    assert not any("base" in row["roles"] for row in json.loads((out / "sweep.json").read_text())["final"])
    assert diffusers.DiffusionPipeline.from_pretrained(out / "best")(num_inference_steps=1).images
    assert posthoc.load(out).sample([0], steps=1).shape == (1, 3, 8, 8)
