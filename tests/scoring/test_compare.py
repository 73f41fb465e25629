import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

import posthoc
from posthoc.scoring.compare_files import as_cell

SMALL = {"images": 40, "ref_images": 300}
FLAGS = ("--ref", "digits", "--images", 40, "--ref-images", 300)


@pytest.fixture(scope="module")
def model(trained):
    return posthoc.load(trained)


@pytest.fixture(scope="module")
def other(runs, tiny):
    return lambda *changes: runs.trained("digits", *tiny, "train.samples=32", *changes)


class Brightness(posthoc.Metric):
    name, lower_is_better = "brightness", False

    def measure(self, samples, reference):
        return posthoc.Estimate.mean_of(samples.features.mean(1))


def test_scores_are_evals_and_files_hold_them(cli, trained, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = '=1+1, "thé" $x_'
    model.with_settings(steps=3).save(name)
    files = ("--csv", "out/table.csv", "--plot", "out/plot.png")
    record = json.loads(cli("compare", trained, name, *FLAGS, *files, "--json").ok().out)
    rows = record["rows"]
    assert {row["model"]: row["calls"] for row in rows} == {str(trained): 3, name: 5}
    for row in rows:
        with pytest.warns(posthoc.PosthocWarning, match="small sample"):
            alone = posthoc.evaluate(row["model"], "digits", **SMALL)
        assert (row["score"], row["agreement"]) == pytest.approx((alone["mmd"], alone["agreement"]))
    assert rows[1]["gap"] == pytest.approx(rows[1]["score"] - rows[0]["score"])
    assert rows[1]["gap"] > rows[0]["gap"] == 0

    assert (tmp_path / "out/table.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "out/table.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert {line["model"] for line in table} == {str(trained), f"'{name}"}
    assert [float(line["score"]) for line in table] == [row["score"] for row in rows]
    with Image.open("out/plot.png") as picture:
        assert np.ptp(np.asarray(picture)) == 255

    again = cli("compare", trained, trained, *FLAGS, *files).ok()
    assert "tie" in again.out
    assert again.err.count("Replaced") == 2


def test_the_interval_of_a_difference_is_the_paired_one(model):
    models = {"two": model, "three": model.with_settings(steps=3)}
    rows = posthoc.compare(models, "digits", metric=Brightness(), **SMALL)["rows"]
    best, worse = (models[row["model"]].sample(range(40)).flatten(1).double().mean(1) / 255 for row in rows)
    assert rows[0]["score"] > rows[1]["score"]
    assert rows[1]["gap"] == pytest.approx(float((best - worse).mean()), rel=1e-3)
    student = 2.0227  # 97.5% of Student's t with 39 degrees of freedom
    assert rows[1]["gap_margin"] == pytest.approx(student * float((best - worse).std()) / 40**0.5, rel=0.01)


def test_unlike_conditions_are_scored_without_them_in_either_order(model, other):
    pair = [model, other("data.labels=false", "loss.label_dropout=0")]
    one, two = (posthoc.compare(models, "digits", **SMALL) for models in (pair, pair[::-1]))
    assert one["metric"]["title"] == two["metric"]["title"] == "MMD (pixels)"
    assert [row["score"] for row in one["rows"]] == pytest.approx([row["score"] for row in two["rows"]])
    assert "agreement" not in one["rows"][0]
    assert any("same classes" in note for note in one["notes"])


def test_what_cannot_be_compared_or_written_is_refused(cli, trained, other, tmp_path):
    cli("compare", trained, *FLAGS).refused("at least 2 models")
    cli("compare", trained, tmp_path, *FLAGS).refused(str(tmp_path), "has no images")
    cli("compare", trained, other("data.resolution=4"), *FLAGS).refused("8x8 images", "4x4 images")
    pair = ("compare", trained, trained, *FLAGS)
    cli(*pair, "--metric", "loss").refused("losses of different runs")
    cli(*pair, "--metric", "mdd").refused("'mmd'")
    cli(*pair, "--calls", 2).refused("no sweep that compared costs")
    cli(*pair, "--images", "1G").refused("4 to 100,000")
    cli(*pair, "--plot", tmp_path / "plot.gif").refused(".png, .svg or .pdf")
    cli(*pair, "--csv", trained / "table.csv").refused("lies inside")
    for flag, name in (("--csv", "mine.csv"), ("--plot", "mine.png")):
        (tmp_path / name).write_text("model,notes\n")
        cli(*pair, flag, tmp_path / name).refused("did not write it", flag)
        assert (tmp_path / name).read_text() == "model,notes\n"


def test_an_error_names_its_model(model, trained):
    broken = posthoc.load(trained)
    next(broken.task.networks[broken.task.sampled_names[0]].parameters()).data.fill_(torch.nan)
    with pytest.raises(posthoc.PosthocError, match=r"^diverged: .*NaN"):
        posthoc.compare({"sound": model, "diverged": broken}, "digits", **SMALL)


def test_cells_that_a_spreadsheet_would_run_or_convert_are_marked_as_text():
    for text in ("=A1", "+1", "-x", "@SUM(1)", "\t=A1", " =A1", "007", "1e-4", "2024-01-05", "sep-2", "TRUE"):
        assert as_cell(text) == f"'{text}"
    for value in ("runs/00001-lr=0.1", "../a", "may", "猫", -1.5, None):
        assert as_cell(value) == value


@pytest.mark.filterwarnings("error:Glyph", "ignore:a small sample")
def test_statistics_stand_in_for_images_and_names_stay_text_in_an_svg(model, tmp_path):
    alone = posthoc.evaluate(model, "digits", save_stats=tmp_path / "real.npz", **SMALL)
    for _ in range(2):
        models = {"猫 <$a_$>": model, "b": model}
        record = posthoc.compare(models, tmp_path / "real.npz", images=40, calls=3, plot=tmp_path / "a.svg")
    assert record["rows"][0]["score"] == pytest.approx(alone["mmd"])
    assert "猫 &lt;$a_$&gt;" in (tmp_path / "a.svg").read_text()
