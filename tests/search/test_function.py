import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import posthoc
from posthoc import PosthocError

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(scope="module")
def ramp(tmp_path_factory):
    """Snapshots of two weights that rise from 0 to 1 over 400 samples, and the tracked value at std 0.15."""
    folder, model = tmp_path_factory.mktemp("ramp"), torch.nn.Linear(1, 1)
    ema, truth = posthoc.Averager(model), posthoc.Averager(model, stds=(0.15,))
    for step in range(1, 401):
        for parameter in model.parameters():
            parameter.data.fill_(step / 400)
        ema.update(1)
        truth.update(1)
        if step % 25 == 0:
            ema.save(folder, plain=step == 400)
    with truth.applied(0.15):
        return folder, model.weight.item()


def test_the_length_and_stopping_point_that_a_score_wants_are_found(ramp, tmp_path):
    folder, target = ramp
    result = posthoc.sweep(folder, lambda weights: -abs(weights["weight"].item() - target / 2), out=tmp_path)
    assert (result.std, result.at) == (0.15, 200)
    assert load_file(tmp_path / "best.safetensors")["weight"].item() == pytest.approx(target / 2, abs=2e-3)
    assert json.loads((tmp_path / "sweep.json").read_text()) == result.record
    assert "optimistic" in str(result)
    assert posthoc.sweep(folder, lambda weights: weights["weight"], maximize=True).std is None


def test_options_are_searched_and_confirm_judges(ramp):
    folder, target = ramp

    def loss(weights, scale):
        return abs(scale * weights["weight"].item() - 3 * target)

    options = {"maximize": False, "options": {"scale": [1, 3]}, "times": [1]}
    result = posthoc.sweep(folder, loss, confirm=lambda weights, scale: loss(weights, scale) + 7, **options)
    assert (result.std, result.options, result.score) == (0.15, {"scale": 3}, pytest.approx(7, abs=0.01))


def test_examples_are_raced_within_the_budget_and_the_last_third_is_fresh(ramp):
    folder, target = ramp
    asked, noise = [], torch.randn(900)

    def loss(weights, indices):
        asked.append(indices)
        return noise[indices] + abs(weights["weight"].item() - target) + abs(weights["bias"].item() - 0.95)

    result = posthoc.sweep(
        folder, loss, maximize=False, examples=900, budget=3000, times=[1], groups=["bias"]
    )
    searched = [indices for indices in asked if indices.stop <= 600]
    assert sum(map(len, searched)) == result.record["spent"] <= 3000
    assert asked[len(searched) :] == [range(600, 900)] * len(result.record["final"])
    assert len(result.record["rounds"]) > 1
    assert result.weights["bias"] > result.weights["weight"]


def test_an_interrupted_sweep_resumes_in_its_folder(ramp, tmp_path):
    calls = []

    def score(weights):
        calls.append(weights["weight"].item())
        if len(calls) == 5:
            raise KeyboardInterrupt
        return calls[-1]

    with pytest.raises(KeyboardInterrupt):
        posthoc.sweep(ramp[0], score, times=[1], out=tmp_path)
    posthoc.sweep(ramp[0], score, times=[1], out=tmp_path)
    assert len(calls) == 9 + 3  # One was stopped, one checks the stored scores, and one the written winner.


@pytest.mark.parametrize(
    ("score", "options", "phrase"),
    [
        (lambda weights: None, {}, "should return a number"),
        (lambda weights, indices: 0.5, {"examples": 90}, "returned 1 values"),
        (lambda weights: 0.5, {}, "does not depend on its weights"),
        (0.5, {}, "should be a function"),
        (len, {"stds": [0.3]}, "stds"),
        (len, {"groups": True}, "other data"),
    ],
)
def test_mistakes_are_named(ramp, score, options, phrase):
    with pytest.raises(PosthocError, match=phrase):
        posthoc.sweep(ramp[0], score, **options)


def test_the_example_beats_its_plain_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["example", str(tmp_path)])
    result = runpy.run_path(str(Path(__file__).parents[2] / "examples/sweep_classifier.py"))["result"]
    (plain,) = (row for row in result.record["final"] if "plain" in row["roles"])
    assert plain["gap"] > plain["gap_margin"]
