import json

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import train
from token_runs import TOKENIZER, digits

import posthoc
from posthoc import media
from posthoc.training.folder import RunFolder


def test_it_learns_reports_and_is_swept(cli, tmp_path):
    run, longer = tmp_path / "run", ["train.samples=480", "preview.every=240", "optimizer.lr=0.01"]
    sweep = ["sweep.enabled=true", "sweep.budget=128", "sweep.final_images=16", "sweep.stds=[0.05]"]
    outcome = cli("train", *TOKENIZER, *longer, *sweep, "loss.revive_after=32", "--out", run).ok()
    assert "codebook use" in outcome.out + outcome.err
    assert json.loads((run / "sweep.json").read_text())["metric"]["name"] == "loss"

    images, model = digits(300), posthoc.load(run, std=0.05)
    network = model.task.autoencoder
    error = ((network.decode(network.encode(images)) / 255 - images / 255) ** 2).mean()
    assert error < (images / 255).var(0).mean()
    assert RunFolder(run).read_metrics()[-1]["psnr"] == pytest.approx(-10 * error.log10(), abs=0.5)

    media.save_image(images[0], tmp_path / "digit.png")
    cli("sample", run, "--std", 0.05, "--image", tmp_path / "digit.png", "--seeds", 0, "--out", tmp_path).ok()
    assert np.array_equal(
        Image.open(tmp_path / "000000.png"), network.decode(network.encode(images[:1]))[0, 0]
    )


def test_revival_brings_dead_codes_into_use(tmp_path):
    def use(after):
        changes = ["train.samples=160", "model.codes=64", "preview.every=160", f"loss.revive_after={after}"]
        run = train(tmp_path / str(after), *TOKENIZER, *changes, "optimizer.lr=0.0001")
        return RunFolder(run).read_metrics()[-1]["codebook_use"]

    assert use(32) > 1.5 * use(0)


def test_tokens_are_the_nearest_codes(runs):
    network = posthoc.load(runs.trained(*TOKENIZER, "loss.revive_after=8")).task.autoencoder
    latents = network.vq.encode(digits(20) / 127.5 - 1).latents
    assert torch.equal(network.encode(digits(20)).flatten(), network.vq.quantize(latents)[2][2])


def test_a_resolution_that_tokens_do_not_divide_is_refused(cli):
    cli("train", *TOKENIZER, "data.resolution=9", "--check").refused("does not divide 9x9")
