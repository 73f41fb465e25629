import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tiny import assert_same, checkpoint, train
from token_runs import SWEEP, digits

import posthoc
from posthoc.families.masked.uvit import Bottleneck, UViT, UViTConfig
from posthoc.launch import Launch
from posthoc.seeding import Noise


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("shared", [False, True])
def test_an_adapter_starts_as_the_identity_and_every_block_has_its_own(shared):
    network = UViT(UViTConfig(width=8, depth=4, heads=2, dropout=0), 5, 6)
    adapter, tokens = Bottleneck(8, 5, 3, shared), torch.randint(6, (2, 6))
    adapted = network(tokens, None, adapter())
    assert torch.equal(adapted, network(tokens))
    adapted.square().sum().backward()
    assert (adapter.up_shift if shared else adapter.up).grad.flatten(1).any(1).tolist() == [True] * 5


def test_a_run_trains_sweeps_and_stores_the_adapter_alone(cli, runs, tmp_path):
    before, run = contents(runs.by_text()), tmp_path / "run"
    changes = [
        "model.shared=true",
        "preview.every=48",
        "preview.count=1",
        "train.samples=160",
        "optimizer.lr=0.02",
    ]
    cli("train", *runs.style_arguments(), *SWEEP, *changes, "--out", run).ok()
    assert contents(runs.by_text()) == before
    assert sorted(path.name for path in (run / "best").iterdir()) == ["config.json", "model.safetensors"]
    assert load_file(run / "best/model.safetensors").keys() == {"down", "up", "down_shift", "up_shift"}
    assert not [name for name in checkpoint(run) if "blocks" in name]
    tried = json.loads((run / "sweep.json").read_text())["rounds"][0]
    assert len({row["settings"]["style_guidance"] for row in tried}) > 1
    assert len({row["std"] for row in tried}) > 1
    assert Image.open(next((run / "previews").iterdir())).size == (16, 8)

    style, noise = posthoc.load(run).task, Noise.of(range(30))
    batch = {"tokens": style.base.tokenizer.encode(255 - digits(3)).repeat(10, 1, 1)}
    batch["caption"] = [f"a {number} in negative" for number in range(3)] * 10
    assert style.held_out_loss(batch, noise).mean() < style.base.held_out_loss(batch, noise).mean()


def test_training_leaves_the_base_in_memory_as_it_was_and_resumes(runs, tmp_path):
    recipe, *overrides = runs.style_arguments()
    train(tmp_path / "run", recipe, *overrides, "train.samples=24")
    base = Launch.read(recipe, overrides).train(tmp_path / "run").stepper.task.base
    assert_same(base.main.state_dict(), posthoc.load(runs.by_text()).task.main.state_dict())
    assert all(parameter.grad is None for parameter in base.main.parameters())
    assert_same(checkpoint(tmp_path / "run"), checkpoint(runs.style()))


def test_with_the_adapter_off_the_samples_are_the_bases(runs):
    style, plain = posthoc.load(runs.style()), posthoc.load(runs.by_text()).sample(range(8), prompt="a 5")
    assert not torch.equal(style.sample(range(8), prompt="a 5"), plain)
    assert torch.equal(style.sample(range(8), prompt="a 5", style_guidance=0), plain)
    tuned = style.with_settings(guidance=6, steps=5, temperature=4.5)
    assert torch.equal(tuned.sample(range(8), prompt="a 5", style_guidance=0), plain)


def test_guidance_has_two_constant_scales_after_the_first_step(runs, monkeypatch):
    model, predictors = posthoc.load(runs.style()), []
    monkeypatch.setattr(
        "posthoc.families.masked.task.decode",
        lambda predict, start, *_: predictors.append(predict) or start * 0,
    )
    model.sample([0], prompt="a 5", style_guidance=3, guidance=6)
    base, tokens = model.task.base, torch.randint(17, (1, 16))
    text, empty = base.text.encode(["a 5 in negative"]), base.text.encode([""])
    a, b, u = base.main(tokens, text, model.task.main()), base.main(tokens, text), base.main(tokens, empty)
    torch.testing.assert_close(predictors[0](tokens, 0), a)
    for step in (1, 2):
        torch.testing.assert_close(predictors[0](tokens, step), a + 2 * (a - b) + 5 * (b - u))


def test_another_base_is_refused_unless_forced(cli, runs, tmp_path):
    posthoc.load(runs.by_text()).save(tmp_path / "moved")
    posthoc.load(runs.by_text(), std="plain").save(tmp_path / "other")
    command = ["sample", runs.style(), "--prompt", "a 5", "--seeds", 0, "--out", tmp_path / "out", "--base"]
    cli(*command, tmp_path / "moved").ok()
    cli(*command, tmp_path / "other").refused("another base", "--force-base")
    assert "warning" in cli(*command, tmp_path / "other", "--force-base").ok().err
    cli(*command, runs.by_class(), "--force-base").refused("trained on text")

    style = posthoc.load(runs.style())
    style.blueprint["model"]["base"] = str(tmp_path / "other")
    style.save(tmp_path / "style")
    with pytest.raises(posthoc.PosthocError, match="another base"):
        posthoc.load(tmp_path / "style")
    # As a sweep of the base leaves the winner that it replaces.
    shutil.copytree(tmp_path / "moved", tmp_path / "other" / "set-aside" / "000" / "best")
    drawn = posthoc.load(tmp_path / "style").sample([0], prompts=["a 5"])
    assert torch.equal(drawn, style.sample([0], prompts=["a 5"]))


def test_references_must_have_captions_and_the_bases_size(cli, runs, tmp_path):
    shutil.copytree(runs.references(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.txt"))
    cli("train", *runs.style_arguments(), f"data.path={tmp_path / 'bare'}", "--check").refused("no captions")
    cli("train", *runs.style_arguments(), "data.resolution=16", "--check").refused("data.resolution=8x8")


def test_feedback_selects_by_score_or_by_hand_and_trains_again(cli, runs, tmp_path):
    (tmp_path / "prompts.txt").write_text("a 4\na 5\n")
    command = [
        "feedback",
        runs.style(),
        "train.samples=8",
        "--prompts",
        tmp_path / "prompts.txt",
        "--each",
        3,
    ]

    def selected(name):
        return sorted(path.name for path in (tmp_path / name / "selected").glob("*.png"))

    cli(*command, "--keep", 2, "--out", tmp_path / "scored").ok()
    rows = json.loads((tmp_path / "scored/candidates/scores.json").read_text())["candidates"]
    best = [max(rows[turn::2], key=lambda row: row["score"])["file"] for turn in (0, 1)]
    assert selected("scored") == sorted(best)
    assert posthoc.load(tmp_path / "scored/run").sample([0], prompt="a 9").shape == (1, 1, 8, 8)

    cli(*command, "--by-hand", "--out", tmp_path / "pruned").ok()
    assert not (tmp_path / "pruned/run").exists()
    for seed in (0, 1, 2, 4):
        (tmp_path / f"pruned/candidates/{seed:06d}.png").unlink()
    (tmp_path / "pruned/selected").mkdir()
    (tmp_path / "pruned/selected/mine.png").write_text("mine")
    outcome = cli(*command, "--by-hand", "--out", tmp_path / "pruned").ok()
    assert (tmp_path / "pruned/set-aside/000/selected/mine.png").read_text() == "mine"
    assert selected("pruned") == ["000003.png", "000005.png"]
    assert "2 images" in outcome.out + outcome.err
    assert (tmp_path / "pruned/selected/000003.txt").read_text() == "a 5"


@pytest.mark.parametrize("kind", ["text", "style"])
def test_text_models_train_and_draw_in_bfloat16(runs, kind):
    run = runs.trained(*getattr(runs, f"{kind}_arguments")(), "train.precision=bf16", "train.samples=24")
    assert posthoc.load(run).sample([0, 1], prompt="a 1").shape == (2, 1, 8, 8)
