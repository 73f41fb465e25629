import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image
from ranks import run_ranks
from safetensors.torch import load_file, save_file
from tiny import DIGITS, LEARNED, train

import posthoc
from posthoc.families.diffusion.unet import UNet


@pytest.fixture
def run(runs):
    return runs.trained(*LEARNED)


def pictures(folder):
    return {int(path.stem): np.array(Image.open(path)).astype(int) for path in folder.iterdir()}


def test_an_image_depends_only_on_its_seed(cli, run, tmp_path):
    run_ranks(2, "-m", "posthoc", "sample", run, "--seeds", "0-100", "--batch", 8, "--out", tmp_path / "all")
    cli("sample", run, "--seeds", "100,3-4", "--out", tmp_path / "few", "--grid", tmp_path / "grid.png").ok()
    every, few = pictures(tmp_path / "all"), pictures(tmp_path / "few")
    assert (sorted(every), sorted(few), few[3].shape) == (list(range(101)), [3, 4, 100], (8, 8))
    assert all(np.abs(every[seed] - few[seed]).max() <= 1 for seed in few)
    assert np.abs(few[3] - few[4]).max() > 10
    assert Image.open(tmp_path / "grid.png").size == (16, 16)


def test_length_time_and_class_change_the_sample(run):
    usual = posthoc.load(run).sample([13])
    assert torch.equal(usual, posthoc.load(run, std=0.05, at=160).sample([13], label=3))
    assert not torch.equal(usual, posthoc.load(run).sample([13], label=4))
    for choice in ({"std": 0.2}, {"std": "plain"}, {"at": "64"}):
        assert not torch.equal(usual, posthoc.load(run, **choice).sample([13]))


def test_a_model_folder_needs_no_run_and_keeps_its_guide(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    model = posthoc.load(copy, guide_at=32).with_settings(guidance=3)
    model.save(tmp_path / "model")
    shutil.rmtree(copy)
    guided = posthoc.load(tmp_path / "model").sample(range(4))
    assert torch.equal(guided, model.sample(range(4)))
    assert not torch.equal(guided, model.sample(range(4), guidance=1))
    assert torch.equal(
        model.sample(range(4), guidance_interval=(500, 600)), model.sample(range(4), guidance=1)
    )
    early = posthoc.load(run, at=32).sample(range(4))
    assert (model.sample(range(4), guidance=0).int() - early).abs().max() <= 1


def test_saving_never_replaces_someone_elses_folder(run, tmp_path):
    (tmp_path / "model.safetensors").write_text("theirs")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(posthoc.PosthocError, match="other files"):
        posthoc.load(run).save(tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "theirs"


def test_training_ends_with_a_sweep_and_keeps_a_later_one(cli, tmp_path):
    arguments = ["train", *DIGITS, "sweep={enabled: true, budget: 200, final_images: 20}", "--out", tmp_path]
    assert "report.html" in cli(*arguments).ok().out
    cli("sweep", tmp_path, "sweep.final_images=30").ok()
    assert "Already swept" in cli(*arguments).ok().out
    assert json.loads((tmp_path / "sweep.json").read_text())["winner"]["samples"] == 30


def test_classifier_free_guidance_at_weight_zero_ignores_the_class(runs):
    model = posthoc.load(runs.trained(*LEARNED, "loss.label_dropout=0.2"))
    first, second = (model.sample([0], label=label, guidance=0).int() for label in (1, 2))
    assert (first - second).abs().max() <= 1
    assert (model.sample([0], label=1, guidance=4) - first).abs().max() > 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--guidance", 2], "something to guide by"),
        (["--guide-at", 32], "--guidance"),
        (["--class", 10], "0 to 9"),
        (["--prompt", "a cat"], "no prompt"),
        (["--seeds", "9-3"], "9-3"),
        (["--std", 0.5], "0.288"),
        (["--std", "long"], "'plain'"),
        (["--set", "stepz=3"], "'steps'"),
        (["--steps", 0], "steps"),
    ],
)
def test_mistakes(cli, run, tmp_path, flags, message):
    cli("sample", run, *flags, "--out", tmp_path / "out").refused(message)
    assert not (tmp_path / "out").exists()


def test_a_downloaded_model_cannot_name_code(cli, run, tmp_path):
    posthoc.load(run).save(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    config["networks"] = {"denoiser": {"target": "os.mkdir", "params": {"path": str(tmp_path / "ran")}}}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    cli("sample", tmp_path / "model", "--out", tmp_path / "out").refused("os.mkdir", "runs no code")
    assert not (tmp_path / "ran").exists()


def stored(run, folder, change):
    """A model folder of the run, after `change` has edited its config."""
    posthoc.load(run).save(folder)
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_classs_name_comes_before_its_number(cli, run, tmp_path):
    names = [str(number + 1) for number in range(10)]
    folder = stored(run, tmp_path / "model", lambda config: config["data"].update(classes=names))
    for name, number in (("1", 0), ("10", 9), ("0", 0)):
        cli("sample", folder, "--class", name, "--seeds", "5", "--out", tmp_path / name).ok()
        assert np.array_equal(pictures(tmp_path / name)[5], posthoc.load(run).sample([5], label=number)[0, 0])


def test_each_seed_may_have_its_own_label(run):
    model = posthoc.load(run)
    apart = torch.cat([model.sample([0], label=4), model.sample([1], label=7)]).int()
    for labels in ([4, 7], ("4", "7"), torch.tensor([4, 7]), np.array([4, 7])):
        assert (model.sample([0, 1], label=labels) - apart).abs().max() <= 1
    for labels, message in (([4], "1 labels for 2 seeds"), ([4, 1.5], "no class"), ([4, None], "no class")):
        with pytest.raises(posthoc.PosthocError, match=message):
            model.sample([0, 1], label=labels)


def test_previews_and_samples_take_trainings_precision_and_batch(tmp_path):
    seen = set()

    def note(module, inputs, output):
        if isinstance(module, UNet) and not module.training:
            seen.add((len(output), output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(note):
        options = ["train.precision=bf16", "train.micro_batch=4", "preview.count=10", "preview.every=16"]
        run = train(tmp_path / "run", *LEARNED, "train.samples=16", "score.held_out_images=0", *options)
        assert {count for count, _ in seen} >= {2, 4} and {
            (10, torch.bfloat16),
            (4, torch.float32),
        }.isdisjoint(seen)
        posthoc.load(run).save(tmp_path / "model")
        seen.clear()
        posthoc.load(tmp_path / "model").sample([0])
        posthoc.load(tmp_path / "model").sample([0, 1], precision="fp32")
        assert seen == {(1, torch.bfloat16), (2, torch.float32)}


def test_the_precision_is_used_and_can_be_chosen(cli, run, tmp_path):
    exact = posthoc.load(run).sample(range(8)).int()
    cli("sample", run, "--precision", "bf16", "--seeds", "0-7", "--out", tmp_path).ok()
    rounded = torch.tensor(np.stack([pictures(tmp_path)[seed] for seed in range(8)]))[:, None]
    assert torch.equal(rounded, posthoc.load(run).sample(range(8), precision="bf16").long())
    assert 0 < (rounded - exact).abs().float().mean() < 2
    with pytest.raises(posthoc.PosthocError, match="bf16"):
        posthoc.load(run).sample([0], precision="half")


@pytest.mark.parametrize("name", ["unet.out_gain", "unet.emb_fourier.freqs"])
def test_a_model_with_nan_is_an_error(cli, run, tmp_path, name):
    posthoc.load(run).save(tmp_path / "model")
    tensors = load_file(tmp_path / "model/model.safetensors")
    save_file(tensors | {name: tensors[name] * np.nan}, tmp_path / "model/model.safetensors")
    cli("sample", tmp_path / "model", "--out", tmp_path / "out").refused(name, "NaN")
    cli("export", tmp_path / "model", "--to", "safetensors", "--out", tmp_path / "out").refused("NaN")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "bmp", "gif"])
def test_samples_replace_only_samples(cli, run, tmp_path, suffix):
    grid = tmp_path / f"grid.{suffix}"
    command = ["sample", run, "--seeds", "0-3", "--out", tmp_path, "--grid", grid]
    cli(*command).ok()
    assert "Replacing the earlier" in cli(*command).ok().err
    assert Image.open(grid).convert("L").size == (16, 16)
    for path, flag in ((grid, "--grid"), (tmp_path / "000002.png", "--out")):
        Image.new("L", (5, 5)).save(path)
        cli(*command).refused(path.name, flag)
        assert Image.open(path).size == (5, 5)


def test_a_retouched_sample_that_kept_its_mark_is_set_aside(cli, run, tmp_path):
    command = ["sample", run, "--seeds", "0-1", "--out", tmp_path / "out"]
    cli(*command).ok()
    with Image.open(tmp_path / "out/000001.png") as sample:
        sample.rotate(90).save(tmp_path / "out/000001.png", exif=sample.getexif())
    retouched = (tmp_path / "out/000001.png").read_bytes()
    assert "has changed since" in cli(*command).ok().err
    assert [path.read_bytes() for path in tmp_path.glob("out/set-aside/000/*")] == [retouched]


@pytest.mark.parametrize(("out", "card"), [("out", "out/README.md"), ("out.safetensors", "out.md")])
def test_an_export_replaces_only_an_unedited_export(cli, run, tmp_path, out, card):
    command, card = ["export", run, "--to", "safetensors", "--out", tmp_path / out], tmp_path / card
    cli(*command, "--std", 0.12).ok()
    assert "Replaced the earlier" in cli(*command, "--std", 0.17).ok().err
    assert "0.17" in card.read_text()
    if out == "out":
        cli("export", tmp_path / out, *command[2:], "--dtype", "float16").refused("is the input")
    card.write_text(edited := "My notes\n" + card.read_text())
    cli(*command).refused("--out")
    assert card.read_text() == edited


def test_an_overflow_while_sampling_is_an_error(run):
    with pytest.raises(posthoc.PosthocError, match="NaN or infinity"):
        posthoc.load(run, guide_at=32).sample([0], guidance=1e300)


def test_saving_keeps_what_the_user_added_to_a_model_folder(run, tmp_path):
    posthoc.load(run).save(tmp_path / "model")
    (tmp_path / "model/notes.txt").write_text("mine")
    with pytest.warns(posthoc.PosthocWarning, match="notes.txt"):
        posthoc.load(run).save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.rglob("notes.txt")] == ["mine"]


def test_a_card_shows_stored_text_as_text(cli, run, tmp_path):
    markup = "`\n\n<img src=x>\x1b[2J"
    origin = dict.fromkeys(("metric", "score", "scored_on", "std", "samples", "groups"), markup)
    folder = stored(run, tmp_path / "model", lambda config: config.update(origin=origin))
    cli("export", folder, "--to", "safetensors", "--out", tmp_path / "out").ok()
    card = (tmp_path / "out/README.md").read_text()
    page = MarkdownIt().render(card)
    assert (page.count("&lt;img"), page.count("<img"), card.count("\x1b")) == (6, 0, 0)


@pytest.mark.parametrize("setting", ["channels=1000000", "multipliers=[1,100000]", "blocks=1000000"])
def test_an_absurd_size_is_refused(cli, setting):
    cli("train", *DIGITS, f"model.{setting}", "--check").refused(setting.partition("=")[0])


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "posthoc", "--help"], capture_output=True, text=True
    )
    assert "reconstruct" in done.stdout
    assert " click\n" in done.stderr
    assert " torch\n" not in done.stderr
