import json
import shutil

import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image
from ranks import run_ranks

from posthoc import media

METRICS = ("frechet", "kid", "precision", "recall")


def scored(cli, *arguments):
    return json.loads(cli("eval", *arguments, "--json").ok().out)


def folder_of(path, images):
    for number, image in enumerate(images):
        media.save_image(image, path / f"{number}.png")
    return path


def noise(*shape, top=256):
    return torch.randint(top, shape, dtype=torch.uint8)


def test_folders_and_zips_give_scipys_distance_on_pixels_in_unit_range(cli, tmp_path):
    fake, real = noise(60, 1, 4, 4, top=200), noise(80, 1, 4, 4)
    reference = folder_of(tmp_path / "real", real)
    scores = scored(cli, folder_of(tmp_path / "fake", fake.expand(-1, 3, -1, -1)), "--ref", reference)
    a, b = (images.flatten(1).numpy() / 255 for images in (fake, real))
    root = scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    truth = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(np.cov(a.T) + np.cov(b.T) - 2 * root)
    assert scores["frechet"] == pytest.approx(truth, rel=1e-6)
    assert (scores["features"], scores["samples"], scores["reference_samples"]) == ("pixels", 60, 80)
    assert (scores["copies"]["share"], scored(cli, reference, "--ref", reference)["copies"]["share"]) == (
        0,
        1,
    )
    assert (
        scored(cli, shutil.make_archive(tmp_path / "fake", "zip", tmp_path / "fake"), "--ref", reference)
        == scores
    )
    assert "FID" not in cli("eval", tmp_path / "fake", "--ref", reference).ok().out


def test_101_images_in_batches_of_8_on_2_ranks_score_like_the_same_seeds_on_disk(cli, trained, tmp_path):
    cli("sample", trained, "--seeds", "0-100", "--out", tmp_path / "samples").ok()
    from_disk = scored(cli, tmp_path / "samples", "--ref", "digits", "--ref-images", 333)
    (empty := tmp_path / "empty").mkdir()
    arguments = [
        "eval",
        trained,
        "--ref",
        "digits",
        "--ref-images",
        333,
        "--images",
        101,
        "--batch",
        8,
        "--json",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POSTHOC_CACHE", str(tmp_path / "cache"))
        output = run_ranks(2, "-m", "posthoc", *arguments, cwd=empty)
    shared = json.loads(output[output.index("{") :])
    assert shared["samples"] == 101
    assert [shared[name] for name in METRICS] == pytest.approx(
        [from_disk[name] for name in METRICS], rel=1e-4
    )
    assert not list(empty.iterdir())


def test_50_images_with_2048_features_are_finite_and_warned_of(cli, tmp_path):
    images = folder_of(tmp_path / "images", noise(50, 1, 32, 64))
    outcome = cli("eval", images, "--ref", images, "--features", "pixels", "--json").ok()
    scores = json.loads(outcome.out)
    assert scores["extractor"]["dimensions"] == 2048
    assert 0 <= scores["frechet"] < 1e-4
    assert "small sample: 50 images for 2048 features" in outcome.err


def test_saved_statistics_score_alike_and_refuse_other_features(cli, trained, tmp_path):
    model, stats = (trained, "--images", 70), tmp_path / "digits.npz"
    direct = scored(cli, *model, "--ref", "digits", "--save-stats", stats)
    stored = scored(cli, *model, "--ref", stats)
    # Statistics hold no pictures, so they tell nothing of copies and fine detail.
    assert [key for key in stored if stored[key] != direct[key]] == ["copies", "detail", "margins", "of_real"]
    cli("eval", *model, "--ref", stats, "--features", "random-conv").refused("made with features 'pixels'")
    cli("eval", *model, "--ref", stats, "--feature-size", 4).refused("made with")
    with np.load(stats) as ours:
        np.savez(tmp_path / "foreign.npz", mu=ours["mu"], sigma=ours["sigma"])
    foreign = scored(cli, *model, "--ref", tmp_path / "foreign.npz")
    assert (foreign["frechet"], foreign["kid"]) == (direct["frechet"], None)


def test_mistakes_are_named(cli, tmp_path):
    (tmp_path / "one").mkdir()
    Image.new("L", (8, 8)).save(tmp_path / "one/a.png")
    cli("eval", tmp_path / "one", "--ref", "digits").refused("at least 2 images")
    cli("eval", tmp_path / "none", "--ref", "digits").refused("none")
    cli("eval", "digits", "--ref", tmp_path / "none.npz").refused("none.npz")
    cli("eval", "digits", "--ref", "digits", "--std", 0.1).refused("--std is for models")
