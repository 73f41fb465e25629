"""A video model through the commands: previews, the sweep and its report, sampling and scoring."""

import base64
import io
import json
import re
import shutil

import av
import numpy as np
import pytest
import torch
from datafiles import write_video
from gan_runs import GAN, moving_squares, video_gan
from PIL import Image

import posthoc
from posthoc.cli import main
from posthoc.families.gan.task import VideoGan
from posthoc.metrics.colour import colour_similarity

BUILT_IN = ["--features", "random-clip", "--json"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video")
    sweep = ["sweep.enabled=true", "sweep.budget=256", "sweep.final_images=16", "sweep.stds=[0.05,0.1]"]
    shown = ["sweep.features=random-video", "preview.every=48"]
    with pytest.raises(SystemExit, match="0"):
        main(["train", *video_gan(folder), *sweep, *shown, "--out", str(folder / "run")])
    return folder / "run"


def decoded(path):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)])
        return frames, stream.average_rate, stream.codec_context.name


def test_previews_and_the_report_play(run):
    assert Image.open(next((run / "previews").glob("*.gif"))).n_frames == 16
    assert "data:image/gif" in (run / "report.html").read_text()
    assert "random-video" in (run / "sweep.json").read_text()
    assert "over lags 1 to 11" in (run / "report.html").read_text()
    assert "FVD" not in re.sub(r"base64,[\w+/=]+", "", (run / "report.html").read_text())


def test_segments_join_into_the_clip_that_one_pass_draws(run, monkeypatch):
    model = posthoc.load(run)
    joined = model.sample([4, 5, 6], frames=70, batch=2)
    assert joined.shape == (3, 3, 70, 16, 16)
    assert joined.float().diff(dim=2).abs().mean() > 1
    assert torch.equal(model.sample([4, 5, 6], batch=2), joined[:, :, :4])
    monkeypatch.setattr(VideoGan, "clip_frames", 70)
    assert (model.sample([4, 5, 6]).int() - joined).abs().max() <= 1


def test_sample_writes_each_clip_and_a_grid(cli, run, tmp_path):
    options = ["--seeds", "3-6", "--frames", 11, "--fps", 12.5]
    cli("sample", run, *options, "--out", tmp_path, "--grid", tmp_path / "all.mp4").ok()
    expected = posthoc.load(run).sample([3, 4], frames=11).float().mean(1).numpy()
    single, rate, codec = decoded(tmp_path / "000004.mp4")
    assert (single.shape, rate, codec) == ((11, 16, 16, 3), 12.5, "h264")
    for frames in (single, decoded(tmp_path / "all.mp4")[0][:, :16, 16:]):
        other, own = np.abs(frames.mean(-1) - expected).mean((1, 2, 3))
        assert own < other / 2
    cli("sample", run, "--seeds", 0, "--format", "gif", "--out", tmp_path).ok()
    assert Image.open(tmp_path / "000000.gif").n_frames == 4


def test_the_videos_frame_rate_reaches_previews_the_report_and_samples(cli, run, tmp_path):
    shown = re.search(r"data:image/gif;base64,([\w+/=]+)", (run / "report.html").read_text())[1]
    for gif in (next((run / "previews").glob("*.gif")), io.BytesIO(base64.b64decode(shown))):
        assert Image.open(gif).info["duration"] == 100
    config = json.loads(
        (best := shutil.copytree(run / "best", tmp_path / "model") / "config.json").read_text()
    )
    assert config["data"].pop("fps") == 10
    for stored, rate in (({"fps": 10}, 10), ({}, 25), ({"fps": 60}, 60)):
        best.write_text(json.dumps(config | {"data": config["data"] | stored}))
        cli("sample", best.parent, "--seeds", 0, "--out", tmp_path).ok()
        assert decoded(tmp_path / "000000.mp4")[1] == rate
    assert "play at 50" in cli("sample", best.parent, "--seeds", 0, "--grid", tmp_path / "a.gif").ok().err
    resumed = shutil.copytree(run, tmp_path / "run")
    assert "--fps" in cli("train", *video_gan(run.parent), "data.fps=30", "--out", resumed).ok().err
    assert posthoc.load(resumed).fps == 10


def test_options_that_do_not_fit_are_refused(cli, run, runs, tmp_path):
    out = ["--seeds", 0, "--out", tmp_path / "out"]
    cli("sample", run, *out, "--frames", 0).refused("at least 1")
    cli("sample", run, *out, "--fps", 0).refused("frame rate")
    cli("sample", run, "--grid", tmp_path / "out/grid.png").refused(".mp4")
    cli("sample", runs.trained(*GAN), *out, "--frames", 8).refused("makes images")
    assert list(tmp_path.glob("out/*")) == []


def test_frozen_and_shuffled_clips_score_worse(cli, tmp_path):
    clips, shuffle = moving_squares(96, 6), np.random.default_rng(0).permutation
    sets = {
        "real": clips[:48],
        "others": clips[48:, ::-1],
        "frozen": clips[48:, [2] * 6],
        "shuffled": [shuffle(clip) for clip in clips[48:]],
        "dim": clips[48:] // 2,
    }
    for name, members in sets.items():
        for number, clip in enumerate(members):
            write_video(tmp_path / f"{name}/{number}.mp4", np.ascontiguousarray(clip), crf="5")

    def scores(name):
        outcome = cli("eval", tmp_path / name, "--ref", tmp_path / "real", "--frames", 6, *BUILT_IN).ok()
        return json.loads(outcome.out)

    others, dim, frozen, shuffled = map(scores, ("others", "dim", "frozen", "shuffled"))
    assert "FVD" not in others["frechet_name"]
    assert dim["parts"]["appearance"] > 5 * others["parts"]["appearance"]
    for spoiled in (frozen, shuffled):
        assert spoiled["frechet"] > 3 * others["frechet"]
        assert spoiled["parts"]["motion"] > 5 * others["parts"]["motion"]
    assert shuffled["parts"]["appearance"] < dim["parts"]["appearance"] / 5


def test_a_model_is_scored_against_every_stretch_of_the_videos(cli, run):
    scores = json.loads(cli("eval", run, "--ref", run.parent / "clips", "--images", 32, *BUILT_IN).ok().out)
    assert (scores["features"], scores["samples"], scores["reference_samples"]) == ("random-clip", 32, 6 * 3)
    # The model was trained on 4 frames, and the videos have 12.
    colours, drawn = scores["colour_similarity"], posthoc.load(run).sample(range(32), frames=12)
    assert (colours["lags"], colours["clip_frames"], colours["real"]["clips"]) == (11, 4, 6)
    assert colours["generated"]["mean"] == pytest.approx(colour_similarity(drawn).mean(0).tolist(), abs=0.01)
    assert min(colours["real"]["mean"]) > 0.8 > max(colours["generated"]["mean"][1:])


@pytest.mark.filterwarnings("ignore:a small sample")
def test_a_model_is_scored_at_another_length_than_it_was_trained_on(run, runs):
    model = posthoc.load(run)
    scores = posthoc.evaluate(model, run.parent / "clips", images=4, frames=6)
    assert (scores["reference_samples"], scores["colour_similarity"]["clip_frames"]) == (6 * 2, 6)
    assert model.sample([0]).shape[2] == 4
    with pytest.raises(posthoc.PosthocError, match="at least 1"):
        posthoc.evaluate(model, run.parent / "clips", frames=0)
    with pytest.raises(posthoc.PosthocError, match="any length"):
        posthoc.evaluate(runs.trained(*GAN), "digits", frames=6)
