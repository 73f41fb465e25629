import json

import pytest
from ranks import run_ranks

import posthoc
from posthoc.metrics.registry import METRICS
from posthoc.training.folder import RunFolder

SCORING = ["score.every=96", "score.images=21", "score.held_out_images=11", "data.holdout=20"]


def test_the_best_point_outlives_resume_and_pruning_and_is_scored_again(
    cli, tiny, tmp_path, monkeypatch, no_plots
):
    class Worst(posthoc.Metric):
        """A short run only improves, so by this the first point is the best."""

        name, lower_is_better = "worst", False

        def measure(self, samples, reference):
            return METRICS["frechet"].measure(samples, reference)

    monkeypatch.setitem(METRICS, "worst", Worst())
    train = ["train", "digits", *tiny, *SCORING, "data.holdout=0", "checkpoint.keep=1", "--out", tmp_path]
    train += ["sweep.metric=worst"]
    cli(*train, "train.samples=192").ok()
    cli(*train, "train.samples=384").ok()
    last = RunFolder(tmp_path).read_metrics()[-1]
    assert (last["samples"], last["score/best_at"]) == (384, 96)
    assert len(RunFolder(tmp_path).checkpoint_folders()) == 1
    again = cli(
        "eval", tmp_path, "--at", 96, "--ref", "digits", "--images", 84, "--ref-images", 300, "--json"
    ).ok()
    assert last["score/best"] == pytest.approx(json.loads(again.out)["frechet"], rel=1e-4)
    record = json.loads(
        cli("sweep", tmp_path, "sweep.times=1", "sweep.stds=0.05", "sweep.guidance=1", "--json").ok().out
    )
    assert {row["at"] for row in record["rounds"][0]} == {96, 384}


def test_scoring_changes_no_weights_and_sharded_ranks_score_alike(cli, tiny, tmp_path):
    train = ["train", "digits", *tiny, "train.samples=128", "data.holdout=20"]
    cli(*train, "--out", tmp_path / "plain").ok()
    cli(*train, *SCORING, "--out", tmp_path / "scored").ok()
    plain, scored = (RunFolder(tmp_path / name) for name in ("plain", "scored"))
    assert plain.snapshot_files()[-1].read_bytes() == scored.snapshot_files()[-1].read_bytes()

    run_ranks(
        2,
        "-m",
        "posthoc",
        *train,
        *SCORING,
        "sweep.batch=10",
        "train.parallel=fsdp",
        "--out",
        tmp_path / "two",
    )
    one, two = scored.read_metrics()[-1], RunFolder(tmp_path / "two").read_metrics()[-1]
    for name in ("score/frechet", "score/held_out_loss", "score/best"):
        assert two[name] == pytest.approx(one[name], rel=1e-2)


def test_a_score_that_cannot_be_made_is_refused_before_training(cli, tiny, tmp_path):
    train = ["train", "digits", *tiny, "data.holdout=0", "--out", tmp_path / "run"]
    cli(*train, "score.every=64", "score.images=0").refused("nothing to score")
    cli(*train, "sweep.enabled=true", "sweep.metric=loss").refused("data.holdout")
    assert not (tmp_path / "run").exists()
