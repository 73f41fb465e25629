import json

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from posthoc.metrics.copies import CopyCheck
from posthoc.metrics.looks import fine_detail


def scenes(count, seed, size=32):
    """Smooth colour pictures that all have a light sky over dark ground, as photographs of one class do."""
    random = np.random.default_rng(seed)
    shapes = gaussian_filter(random.normal(size=(count, 3, size, size)), (0, 1, size / 16, size / 16))
    sky = np.linspace(50, -50, size)[:, None]
    return as_bytes(128 + sky + 35 * shapes / shapes.std())


def as_bytes(values):
    return torch.from_numpy(np.clip(values, 0, 255).round().astype(np.uint8))


def grainy(pictures):
    return as_bytes(pictures.numpy() + np.random.default_rng(0).normal(0, 20, pictures.shape))


def blurred(pictures):
    return as_bytes(gaussian_filter(pictures.double().numpy(), (0, 0, 1, 1)))


DISGUISES = {
    "none": lambda pictures: pictures,
    "grain": grainy,
    "blur": blurred,
    "mirror": lambda pictures: pictures.flip(-1),
    "shift": lambda pictures: pictures.roll((2, -3), (2, 3)),
    "dim": lambda pictures: pictures // 2 + 20,
    "all": lambda pictures: grainy(blurred(pictures)).flip(-1).roll((1, 2), (2, 3)),
}


@pytest.mark.parametrize("count", [1, 20, 400])
def test_disguised_copies_are_found_and_new_pictures_are_not(count):
    originals = scenes(count, seed=0)
    check, planted = CopyCheck(originals), torch.arange(20) * 7 % count
    for name, disguise in DISGUISES.items():
        matches = check.match(disguise(originals[planted]))
        assert matches.copied.double().mean() >= 0.9, name
        assert torch.equal(matches.index, planted), name
    assert check.match(scenes(100, seed=1)).copied.double().mean() <= 0.05


def test_a_picture_that_the_data_repeats_is_still_found_under_its_own_number():
    originals = scenes(30, seed=0)
    repeated = torch.cat([originals[:1].expand(10, -1, -1, -1), originals])
    matches = CopyCheck(repeated).match(grainy(originals[[0, 5]]))
    assert matches.copied.all()
    assert torch.equal(repeated[matches.index], originals[[0, 5]])


def test_large_pictures_clips_and_blank_samples():
    large = scenes(12, seed=0, size=96)
    assert CopyCheck(large).match(grainy(large).roll(4, -1)).copied.all()
    assert not CopyCheck(large).match(torch.zeros_like(large)).copied.any()
    clips, others = (torch.stack(scenes(40, seed).chunk(4), 2) for seed in (0, 1))
    assert (
        CopyCheck(clips).match(torch.cat([clips.flip(-1), others])).copied.tolist()
        == [True] * 10 + [False] * 10
    )


def test_fine_detail_falls_with_blur_and_rises_with_grain():
    pictures = scenes(8, seed=0)
    assert (fine_detail(blurred(pictures)) < fine_detail(pictures)).all()
    assert (fine_detail(grainy(pictures)) > 2 * fine_detail(pictures)).all()


def test_eval_searches_all_the_real_pictures_and_not_only_those_that_it_scores_by(cli, tmp_path):
    real = scenes(60, seed=0)
    np.save(tmp_path / "real.npy", real.permute(0, 2, 3, 1))
    samples = torch.cat([DISGUISES["all"](real[:10]), scenes(30, seed=1)])
    np.save(tmp_path / "samples.npy", samples.permute(0, 2, 3, 1))
    options = ["--ref", tmp_path / "real.npy", "--ref-images", 5, "--features", "random-conv", "--json"]
    scores = json.loads(cli("eval", tmp_path / "samples.npy", *options).ok().out)
    assert (scores["copies"]["share"], scores["copies"]["searched"]) == (0.25, 60)
    assert scores["detail"] == pytest.approx(
        float(fine_detail(samples).mean() / fine_detail(real).mean()), rel=1e-4
    )
