"""A few bytes or one number cannot claim gigabytes: each is refused before anything is built."""

import json

import pytest
import torch
from tiny import DIGITS, STUDENT

import posthoc
from posthoc.config import allowance
from posthoc.errors import PosthocError
from posthoc.storage.text import read_text


@pytest.mark.parametrize(
    "command",
    [
        "eval RUN --ref digits --images 1G",
        "eval RUN --ref digits --frames 1000000000",
        "eval RUN --ref digits --features random-conv --feature-size 1000000",
        "sample RUN --seeds 0-9999999 --grid OUT.png",
        "sample RUN --seeds 0-1 --interpolate 1000000000 --out OUT",
        "sample RUN --seeds 0 --steps 1000000000 --out OUT",
        "sweep RUN --out OUT sweep.final_images=1G",
        "sweep RUN --out OUT sweep.pictures=1G",
        "train digits --out OUT score.images=1G",
        "train digits --out OUT preview.count=1G",
        "train digits --out OUT data.frames=1G",
    ],
)
def test_a_count_past_its_limit_is_refused(cli, runs, tmp_path, command):
    places = {"RUN": runs.trained(*DIGITS), "OUT": tmp_path / "out", "OUT.png": tmp_path / "out.png"}
    outcome = cli(*(places.get(word, word) for word in command.split()))
    outcome.refused()
    assert "the limit is" in outcome.err or "less than or equal" in outcome.err


def test_a_students_pairs_have_a_limit(cli, runs, tmp_path):
    teacher = f"model.teacher={runs.trained(*DIGITS)}"
    cli("train", *STUDENT, teacher, "loss.pairs=1G", "--out", tmp_path).refused("loss.pairs", "10000000")


def test_a_network_that_cannot_fit_is_not_built(cli, tmp_path):
    sizes = "model.channels=8192", "model.blocks=256", "model.multipliers=[1,1]"
    cli("train", *DIGITS, *sizes, "--out", tmp_path).refused("memory")


@pytest.mark.parametrize(
    ("section", "sizes", "cause"),
    [("model", {"channels": 4096, "blocks": 64}, "bytes can hold"), ("data", {"height": 10**6}, "limit")],
)
def test_a_small_model_folder_cannot_state_huge_sizes(runs, tmp_path, section, sizes, cause):
    posthoc.load(runs.trained(*DIGITS)).save(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    config[section] |= sizes
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    with pytest.raises(PosthocError, match=cause):
        posthoc.load(tmp_path / "model")


def test_a_network_that_was_first_pretended_gets_the_same_weights(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(allowance, "_MODEST", 100)
    posthoc.train(DIGITS[0], DIGITS[1:], out=tmp_path / "run", show=False)
    pretended = posthoc.load(tmp_path / "run").sample([0, 1])
    monkeypatch.undo()
    assert torch.equal(pretended, posthoc.load(runs.trained(*DIGITS)).sample([0, 1]))


def test_a_device_is_no_text():
    with pytest.raises(PosthocError, match="is a device"):
        read_text("/dev/zero")


def test_a_run_stands_wherever_its_folder_does(runs):
    run = posthoc.Run.open(runs.trained(*DIGITS))
    assert posthoc.evaluate(run, ref=run, images=8, ref_images=50, show=False)["samples"] == 8
