"""`posthoc.train`, `Run` and `evaluate`, and what a user can add from outside."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import DIGITS, assert_same, checkpoint, toy

import posthoc
from posthoc.metrics.registry import METRICS
from posthoc.models import open as opening

TINY = dict(override.split("=") for override in DIGITS[1:])
SMALL = {"budget": 32, "final_images": 8, "pictures": 0, "reference_images": 50}
pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def run(runs, tmp_path):
    return posthoc.Run.open(runs.copy(tmp_path / "run", *DIGITS))


def test_training_from_python_resumes_and_equals_the_command(cli, tmp_path):
    posthoc.train("digits", TINY | {"train.samples": 16}, out=tmp_path / "python")
    run = posthoc.train("digits", TINY, out=tmp_path / "python")
    cli("train", *DIGITS, "--out", tmp_path / "command").ok()
    assert_same(checkpoint(run.path), checkpoint(tmp_path / "command"))
    assert (run.summary()["samples"], run.is_swept) == (48, False)


def test_a_run_gives_independent_models_and_evaluate_equals_eval(cli, run):
    record = run.sweep("sweep.calls=3", **SMALL)
    assert record == json.loads((run.path / "sweep.json").read_text())
    winner, plain = run.model(), run.model(std="plain")
    before = plain.sample([0])
    assert run.model(std=0.2, at=32).origin == {"std": 0.2, "samples": 32}
    assert torch.equal(plain.sample([0]), before) and winner.calls == record["winner"]["calls"] <= 3
    printed = json.loads(cli("eval", run.path, "--ref", "digits", "--images", 70, "--json").ok().out)
    assert json.loads(json.dumps(posthoc.evaluate(winner, ref="digits", images=70))) == printed


def test_a_metric_and_features_from_outside_rank_the_sweep(run, monkeypatch):
    class Brightness(posthoc.Metric):
        name, lower_is_better = "brightness", False

        def measure(self, samples, reference):
            return posthoc.Estimate.mean_of(samples.features.mean(1))

    monkeypatch.setattr("posthoc.metrics.registry.METRICS", dict(METRICS))
    posthoc.register_metric(Brightness())
    record = run.sweep(metric="brightness", features=lambda images: images.flatten(1).float(), **SMALL)
    brightness = run.model().sample(range(8)).float().mean()
    assert record["winner"]["score"] == pytest.approx(float(brightness), rel=1e-4)
    assert not record["metric"]["lower_is_better"]


def test_an_importer_from_outside_serves_every_command(cli, run, tmp_path, monkeypatch):
    model = run.model()
    np.savez(tmp_path / "mine.weights.npz", **{k: v.numpy() for k, v in model.task.main.state_dict().items()})

    def open_mine(source):
        opened = source.build(model.blueprint)
        opened.task.main.load_state_dict({k: torch.tensor(v) for k, v in np.load(source.path).items()})
        return opened

    monkeypatch.setattr(opening, "FORMATS", list(opening.FORMATS))
    posthoc.register_format(
        posthoc.Format("mine", lambda source: source.name.endswith(".weights.npz"), open_mine)
    )
    cli("sample", tmp_path / "mine.weights.npz", "--seeds", 5, "--out", tmp_path / "samples").ok()
    (picture,) = (tmp_path / "samples").iterdir()
    assert np.array_equal(Image.open(picture), model.sample([5])[0, 0])
    cli("eval", tmp_path / "mine.weights.npz", "--ref", "digits", "--images", 4).ok()


def test_an_edited_sampler_gets_new_scores_and_a_broken_one_is_found_before_training(cli, tmp_path):
    code = tmp_path / "mine.py"
    text = (
        "import torch\nfrom toys import Regression\n\nclass Mine(Regression):\n"
        "    def sample(self, seeds, condition, settings):\n"
        "        return torch.full((len(seeds), 1, 8, 8), GREY, dtype=torch.uint8)\n"
    )
    config, *loop = toy(tmp_path)
    train = ["train", config, *loop, f"task.target={code}:Mine", "sweep.enabled=true"]
    train += [f"sweep.{key}={value}" for key, value in SMALL.items()]

    def edit(grey):
        code.write_text(text.replace("GREY", grey))
        sys.modules.pop("mine", None)  # As in a new process.

    edit("1 // 0")
    with pytest.raises(ZeroDivisionError):
        cli(*train, "--check")
    edit("60")
    cli(*train, "--out", tmp_path / "run").ok()
    dark = json.loads((tmp_path / "run/sweep.json").read_text())["winner"]["score"]
    edit("255")
    assert posthoc.Run.open(tmp_path / "run").sweep()["winner"]["score"] > 1.5 * dark


def test_a_sweep_warns_if_the_training_images_have_changed(tmp_path):
    for number in range(12):
        posthoc.media.save_image(torch.rand(1, 8, 8), tmp_path / f"images/{number}.png")
    run = posthoc.train("digits", TINY | {"data.path": tmp_path / "images"}, out=tmp_path / "run")
    (tmp_path / "images/0.png").unlink()
    with pytest.warns(posthoc.PosthocWarning, match="data has changed"):
        run.sweep(**SMALL)
