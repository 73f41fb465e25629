import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from datafiles import opened, speckled

from posthoc import PosthocError, PosthocWarning
from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.metrics import reference as module
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.reference import read_statistics, reference_of, shuffled, stored_reference

SAMPLES = torch.zeros(2, 1, 8, 8, dtype=torch.uint8)


@pytest.fixture
def digits(tmp_path, monkeypatch):
    monkeypatch.setenv("POSTHOC_CACHE", str(tmp_path / "cache"))
    return open_data(DataConfig(path="digits")).reference


def test_streamed_moments_equal_numpys(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "KEPT_FEATURES", 14_000)
    images = speckled(20_500, 2, 2)  # They are taken 10,000 at a time.
    np.save(tmp_path / "images.npy", images)
    data = opened(tmp_path / "images.npy").reference
    reference = reference_of(data, FeatureChoice().extractor(data.spec))
    values = (torch.from_numpy(images).flatten(1) / 255).double().numpy()
    np.testing.assert_allclose(reference.moments.mean, values.mean(0), atol=1e-12)
    np.testing.assert_allclose(reference.moments.covariance, np.cov(values.T), atol=1e-12)
    assert (reference.count, len(reference.features)) == (20_500, 14_000)


def test_statistics_are_cached_by_extractor_and_count_and_rebuilt_if_damaged(digits, tmp_path):
    def computed(choice, limit=100):
        before = {path.stat().st_ino for path in tmp_path.rglob("*.npz")}
        count = reference_of(digits, choice.extractor(digits.spec), limit).count
        return count if before != {path.stat().st_ino for path in tmp_path.rglob("*.npz")} else 0

    usual = FeatureChoice()
    assert [computed(usual), computed(usual), computed(FeatureChoice(size=4)), computed(usual, 50)] == [
        100,
        0,
        100,
        50,
    ]
    for path in tmp_path.rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:300])
    assert computed(usual) == 100


def test_statistics_of_another_extractor_or_resize_are_refused(digits, tmp_path):
    path = str(tmp_path / "stats.npz")
    reference_of(digits, FeatureChoice("random-conv", 4).extractor(digits.spec), 20).save(path)
    extractor, _ = stored_reference(path, FeatureChoice(), SAMPLES.expand(2, 3, 8, 8))
    assert (extractor.name, extractor.record["size"]) == ("random-conv", 4)
    for choice, samples, phrase in [
        (FeatureChoice("pixels"), SAMPLES, "features 'random-conv'"),
        (FeatureChoice("random-conv", 8), SAMPLES, "size 4"),
        (FeatureChoice(), SAMPLES[..., :6], r"image shape \[1, 8, 8\]"),
    ]:
        with pytest.raises(PosthocError, match=phrase):
            stored_reference(path, choice, samples)


def test_a_foreign_npz_is_checked_by_its_width(tmp_path):
    np.savez(path := str(tmp_path / "stats.npz"), mu=np.zeros(64, "float32"), sigma=np.eye(64))
    with pytest.warns(PosthocWarning, match="does not say which extractor"):
        stored_reference(path, FeatureChoice("pixels"), SAMPLES)
    with pytest.raises(PosthocError, match="has 64 features"):
        stored_reference(path, FeatureChoice("random-conv"), SAMPLES)


def test_edm2s_pickle_gives_the_part_that_was_asked_for(tmp_path):
    parts = {
        key: {"mu": np.full(3, level), "sigma": np.eye(3)}
        for key, level in (("fid", 1.0), ("fd_dinov2", 2.0))
    }
    (path := tmp_path / "ref.pkl").write_bytes(pickle.dumps({"num_images": 7, **parts}))
    assert read_statistics(path).record["name"] == "inception"
    reference = read_statistics(path, "dinov2")
    assert (reference.moments.mean.tolist(), reference.count) == ([2, 2, 2], 7)
    with pytest.raises(PosthocError, match="not for 'dinov2-small'"):
        read_statistics(path, "dinov2-small")


@pytest.mark.parametrize(
    ("arrays", "phrase"),
    [
        ({"mu": np.zeros(3)}, "no array 'sigma'"),
        ({"mu": np.zeros(3), "sigma": np.eye(4)}, r"should be \(d,\)"),
        ({"mu": np.full(3, np.nan), "sigma": np.eye(3)}, "NaN"),
        ({"mu": np.array([{}]), "sigma": np.eye(1)}, "not a readable"),
        (
            {
                "mu": np.zeros(1),
                "sigma": np.eye(1),
                "posthoc": '{"format": "posthoc-statistics", "version": 9}',
            },
            "Upgrade",
        ),
    ],
)
def test_bad_statistics_are_named(tmp_path, arrays, phrase):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(PosthocError, match=phrase):
        read_statistics(tmp_path / "bad.npz")


def test_a_cached_entry_that_the_features_do_not_give_again_is_made_anew(digits, tmp_path):
    extractor = FeatureChoice().extractor(digits.spec)
    true = reference_of(digits, extractor, 30, condition="label")
    (path,) = tmp_path.rglob("*.npz")
    for wrong in (replace(true, features=2 * true.features), replace(true, condition=true.condition + 1)):
        wrong.save(path)
        again = reference_of(digits, extractor, 30, condition="label")
        assert torch.equal(again.features, true.features)
        assert torch.equal(again.condition, digits.load(shuffled(len(digits))[:30])["label"])


def test_a_networks_weights_are_part_of_its_features_identity(digits, tmp_path):
    class Scaled(torch.nn.Module):
        gain = 1.0

        def forward(self, images):
            return self.gain * images

    choice = FeatureChoice(network := Scaled())
    first = reference_of(digits, choice.extractor(digits.spec), 30)
    first.save(path := str(tmp_path / "stats.npz"))
    stored_reference(path, choice, SAMPLES)
    network.gain = 3.0
    assert torch.equal(reference_of(digits, choice.extractor(digits.spec), 30).features, 3 * first.features)
    with pytest.raises(PosthocError, match="made with response"):
        stored_reference(path, choice, SAMPLES)
