"""What `posthoc eval` does with conditions, the user's own code, and statistics files."""

import json
import sys

import numpy as np
import pytest
import torch
from tiny import DIGITS

from posthoc import PosthocError, media
from posthoc.config.scoring import find_metric
from posthoc.config.targets import Importer
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.metric import Metric, Samples
from posthoc.metrics.registry import METRICS, register_metric


def scored(cli, *arguments):
    return json.loads(cli("eval", *arguments, "--json").ok().out)


def classed(folder, **levels):
    """A subfolder of noisy pictures for each class, about its grey level."""
    for name, level in levels.items():
        for number, image in enumerate(torch.randint(level, level + 40, (12, 1, 2, 2), dtype=torch.uint8)):
            media.save_image(image, folder / name / f"{number}.png")
    return folder


@pytest.fixture
def real(tmp_path):
    return classed(tmp_path / "real", ash=100, coal=0, snow=200)


def test_a_run_as_the_reference_is_its_data_and_not_its_previews(cli, runs, real, tmp_path):
    run = runs.trained(*DIGITS)
    cli("sample", run, "--seeds", "0-7", "--out", tmp_path / "made").ok()
    of_model = scored(cli, run, "--ref", run, "--images", 8)
    of_files = scored(cli, tmp_path / "made", "--ref", run)
    assert of_files["reference_samples"] == of_model["reference_samples"] > 1000
    assert of_files["frechet"] == pytest.approx(of_model["frechet"])
    cli("eval", real, "--ref", run).refused("not of the samples' size")


def test_classes_are_matched_by_name_and_exchanged_ones_are_seen(cli, real, tmp_path):
    right, wrong = classed(tmp_path / "a", coal=0, snow=200), classed(tmp_path / "b", coal=200, snow=0)
    good = scored(cli, right, "--ref", real, "--save-stats", tmp_path / "real.npz")
    bad = scored(cli, wrong, "--ref", tmp_path / "real.npz")
    assert (good["agreement"], bad["agreement"], good["conditional"]) == (1, 0, True)
    assert abs(good["mmd"]) < 10 < 1000 < bad["mmd"]
    assert "100.0% of the samples" in cli("eval", right, "--ref", real).ok().out

    media.save_image(torch.zeros(1, 2, 2, dtype=torch.uint8), right / "stray.png")
    for samples in (right, classed(tmp_path / "c", coal=0, salt=200)):
        scores = scored(cli, samples, "--ref", real)
        assert (scores["agreement"], scores["conditional"]) == (None, False)
        assert scores["mmd"] > 10


def test_statistics_replace_only_statistics_of_ours(cli, real, tmp_path):
    np.savez(data := tmp_path / "real.npz", images=np.random.randint(256, size=(20, 2, 2, 1), dtype="uint8"))
    before = data.read_bytes()
    cli("eval", real, "--ref", data, "--save-stats", data).refused("is the input")
    cli("eval", data, "--ref", real, "--save-stats", data).refused("is the input")
    cli("eval", real, "--ref", real, "--save-stats", data).refused("did not write it", "--save-stats")
    cli("eval", real, "--ref", real, "--save-stats", real / "stats.npz").refused("inside the input")
    assert data.read_bytes() == before

    stats = tmp_path / "stats.npz"
    assert "Replaced" not in cli("eval", real, "--ref", real, "--save-stats", stats).ok().err
    np.savez(foreign := tmp_path / "foreign.npz", mu=np.zeros(4), sigma=np.eye(4))
    assert "Replaced" in cli("eval", real, "--ref", foreign, "--save-stats", stats).ok().err
    assert scored(cli, real, "--ref", stats)["frechet"] == scored(cli, real, "--ref", foreign)["frechet"]


def test_features_from_a_file_are_scored_anew_when_it_changes(cli, real, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    dark = classed(tmp_path / "dark", coal=0)

    def write(body):
        (tmp_path / "my_judge.py").write_text(f"def grey(images):\n    return {body}\n")
        sys.modules.pop("my_judge", None)

    own = ("--features", "my_judge.py:grey")
    write("images / 255")
    first = scored(cli, dark, "--ref", real, *own, "--save-stats", "own.npz")
    assert first["frechet"] == pytest.approx(scored(cli, dark, "--ref", real)["frechet"])
    assert scored(cli, dark, "--ref", "own.npz", *own)["mmd"] == first["mmd"]
    cli("eval", dark, "--ref", "own.npz").refused("own-grey", "FILE.py:NAME")
    write("2 * (images / 255)")
    assert scored(cli, dark, "--ref", real, *own)["frechet"] == pytest.approx(4 * first["frechet"])
    cli("eval", dark, "--ref", "own.npz", *own).refused("code hash")
    for body, phrase in [("images.sum()", "one row a sample"), ("None", "a tensor"), ("images / 0", "NaN")]:
        write(body)
        cli("eval", dark, "--ref", real, *own).refused(phrase)


def test_a_metric_is_added_from_outside(cli, real, tmp_path, request):
    class Glare(Metric):
        name = "glare"

        def measure(self, samples, reference):
            return Estimate.mean_of(samples.features.mean(1) - reference.moments.mean.mean())

    request.addfinalizer(lambda: METRICS.pop("glare"))
    register_metric(Glare())
    scores = scored(cli, classed(tmp_path / "bright", snow=200), "--ref", real)
    assert scores["glare"] == pytest.approx(100 / 255, abs=0.03)
    assert 0 < scores["margins"]["glare"] < 0.03


def test_a_metric_is_named_by_its_file(tmp_path):
    (tmp_path / "my_metric.py").write_text(
        "from posthoc.metrics.metric import Estimate, Metric\n"
        "class Peak(Metric):\n"
        "    name = 'peak'\n"
        "    def measure(self, samples, reference):\n"
        "        return Estimate.mean_of(samples.features.amax(1))\n"
    )
    metric = find_metric("my_metric.py:Peak", Importer([tmp_path]))
    assert metric.estimate(Samples(torch.tensor([[1.0, 2], [6, 3]])), None).value == 4
    with pytest.raises(PosthocError, match="not a metric"):
        find_metric("my_metric.py:Estimate", Importer([tmp_path]))
