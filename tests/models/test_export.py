import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gan_runs import GAN, video_gan
from pipelines import pictures, tiny_vae
from tiny import DIGITS, ENLARGER, FLOW, LEARNED, PHOTOS, STUDENT

import posthoc
from posthoc.families.gan.task import Gan

SUFFIXES = {"torch": "pt2", "onnx": "onnx"}


def card_code(card, monkeypatch):
    """The names that the card's Python defines, when run beside the export."""
    with monkeypatch.context() as patch:
        patch.chdir(card.parent)
        patch.setitem(sys.modules, "posthoc", None)
        exec(re.search(r"```python\n(.*?)```", card.read_text(), re.DOTALL)[1], names := {})
    return names


def assert_no_paths(files, *folders):
    for file in files:
        for folder in (*folders, Path(posthoc.__file__).parent, Path(torch.__file__).parent):
            assert str(folder).encode() not in file.read_bytes(), file


def assert_near(theirs, ours):
    assert theirs.dtype == np.uint8 and ours.float().std() > 5
    assert np.abs(theirs.astype(int) - ours.numpy()).max() <= 1


@pytest.mark.parametrize("form", ["torch", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_program_draws_the_guided_pictures_of_any_seeds(cli, runs, tmp_path, monkeypatch, form):
    run, out = runs.trained(*LEARNED), tmp_path / f"digits.{SUFFIXES[form]}"
    choice = ["--guide-at", "32", "--guidance", "3", "--steps", "1"]
    cli("export", run, "--to", form, "--out", out, *choice).ok()
    assert_no_paths(tmp_path.iterdir(), tmp_path, runs.folder)

    names, seeds = card_code(Path(f"{out}.md"), monkeypatch), [7, 10**9, 2**62, 12, 0]
    model = posthoc.load(run, guide_at=32).with_settings(guidance=3, steps=1)
    noise = np.stack([names["noise_of"](seed) for seed in seeds])
    assert_near(names["pictures"], model.sample(range(4)))
    assert_near(names["draw"](noise=noise, label=np.full(5, 3)), model.sample(seeds, label=3))
    assert (model.sample(seeds, guidance=1).int() - model.sample(seeds)).abs().max() > 5


def latent_run(runs):
    vae = runs.made("vae-of-two-levels", tiny_vae(levels=2).save_pretrained)
    images = runs.made("pictures-of-16", lambda folder: pictures(folder, size=16))
    return runs.trained(
        "diffusion", *DIGITS[1:], f"data.path={images}", "data.resolution=16", f"model.vae={vae}"
    )


KINDS = {
    "flow": lambda runs: runs.trained(*FLOW),
    "photographs": lambda runs: runs.trained(*PHOTOS),
    "gan": lambda runs: runs.trained(*GAN),
    "student": lambda runs: runs.trained(
        *STUDENT, "model.calls=2", f"model.teacher={runs.trained(*LEARNED)}"
    ),
    "latent": latent_run,
    "enlarger": lambda runs: runs.trained(*ENLARGER),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "form"),
    [("flow", "onnx"), ("gan", "onnx"), ("student", "torch"), ("latent", "onnx"), ("enlarger", "torch")],
)
def test_each_kind_of_model_becomes_a_program(cli, runs, tmp_path, monkeypatch, kind, form):
    run, out = KINDS[kind](runs), tmp_path / f"model.{SUFFIXES[form]}"
    steps = {} if kind in ("gan", "student") else {"steps": 1}
    cli("export", run, "--to", form, "--out", out, *(["--steps", "1"] if steps else [])).ok()
    assert_no_paths(tmp_path.iterdir(), tmp_path, runs.folder)
    names, model = card_code(Path(f"{out}.md"), monkeypatch), posthoc.load(run)
    condition = {key: torch.from_numpy(names[key]) for key in ("label", "source") if key in names}
    ((_, ours),) = model.batches(range(4), condition, precision="fp32", **steps)
    assert np.abs(names["pictures"].astype(int) - ours.numpy()).max() <= 1


@pytest.mark.slow
def test_a_program_that_draws_other_pictures_is_not_written(cli, runs, tmp_path, monkeypatch):
    sample = Gan.sample
    monkeypatch.setattr(Gan, "sample", lambda *arguments: 255 - sample(*arguments))
    cli("export", runs.trained(*GAN), "--to", "torch", "--out", tmp_path / "a.pt2").refused("differ from")
    assert list(tmp_path.iterdir()) == []


def test_what_cannot_be_a_program_is_refused(cli, runs, tmp_path):
    run, out = runs.trained(*DIGITS), tmp_path / "a.pt2"
    cli("export", run, "--to", "torch", "--out", tmp_path / "a.onnx").refused("NAME.pt2")
    cli("export", run, "--to", "torch", "--out", out, "--set", "churn=5").refused("churn=0")
    cli("export", run, "--to", "torch", "--out", out, "--dtype", "float16").refused("float32")
    clips = runs.trained(*video_gan(runs.folder))
    cli("export", clips, "--to", "torch", "--out", out).refused("image GANs")
    out.write_text("mine")
    cli("export", run, "--to", "torch", "--out", out).refused("did not write it")
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt2"]


def test_a_students_export_does_not_say_where_its_teacher_was(cli, runs, tmp_path):
    student = KINDS["student"](runs)
    cli("export", student, "--to", "safetensors", "--out", tmp_path / "out").ok()
    assert_no_paths((tmp_path / "out").iterdir(), tmp_path, runs.folder)
    assert torch.equal(posthoc.load(tmp_path / "out").sample([0]), posthoc.load(student).sample([0]))


def test_an_export_finds_its_vae_where_it_was_or_beside_itself(cli, runs, tmp_path, monkeypatch):
    run, out = latent_run(runs), tmp_path / "out"
    cli("export", run, "--to", "safetensors", "--out", out).ok()
    assert_no_paths(out.iterdir(), tmp_path, runs.folder)
    ours = posthoc.load(run).sample([0])
    assert torch.equal(posthoc.load(out).sample([0]), ours)

    monkeypatch.setenv("POSTHOC_CACHE", str(tmp_path / "another machine's cache"))
    name = json.loads((out / "config.json").read_text())["model"]["vae"]
    cli("sample", out, "--grid", tmp_path / "a.png").refused(Path(name).name)
    shutil.copytree(runs.folder / name, tmp_path / name)
    assert torch.equal(posthoc.load(out).sample([0]), ours)
