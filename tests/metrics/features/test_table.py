import numpy as np
import pytest
import torch
from PIL import Image

from posthoc import PosthocError
from posthoc.devices import kernels
from posthoc.metrics.features.table import FeatureChoice, spec_of
from posthoc.metrics.frechet import Moments, frechet_estimate
from posthoc.metrics.precision import computing_in


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def test_pixels_are_in_unit_range_and_in_the_references_channels():
    colour = pixels(3, 3, 8, 8)
    features = FeatureChoice("pixels").extractor(spec_of((1, 8, 8)))(colour)
    grey = np.array(Image.fromarray(colour[0].permute(1, 2, 0).numpy()).convert("L"))
    np.testing.assert_allclose(features[0], grey.ravel() / 255, atol=1.01 / 255)
    assert torch.equal(FeatureChoice("pixels").extractor(spec_of((3, 8, 8)))(colour), colour.flatten(1) / 255)


@pytest.mark.parametrize("shape", [(3, 256, 192), (3, 16, 36, 64)])
def test_large_samples_shrink_and_the_record_says_so(shape):
    extractor = FeatureChoice("pixels").extractor(spec_of(shape))
    assert 500 < extractor(pixels(2, *shape)).shape[1] <= 4096
    assert extractor.record["resize"] == "area"


def test_the_offline_default_is_fixed_and_sees_blur_and_noise():
    rough = torch.rand(400, 3, 8, 8)
    real = (255 * torch.nn.functional.interpolate(rough, 32)).byte()
    blurred = (255 * torch.nn.functional.interpolate(rough[:200], 32, mode="bilinear")).byte()
    noisy = (real[:200] + 30 * torch.randn(200, 3, 32, 32)).clamp(0, 255).byte()
    extractor, again = (FeatureChoice().extractor(spec_of((3, 32, 32))) for _ in range(2))
    assert extractor.title == "Frechet distance (random-conv)"
    torch.testing.assert_close(extractor(real[:9])[4:5], again(real[4:5]))
    reference = Moments.of(extractor(real[200:]))
    same, *others = (frechet_estimate(extractor(x), reference) for x in (real[:200], blurred, noisy))
    assert all(same.beats(other) for other in others)


def test_inception_loads_a_file_through_torch_fidelity(tmp_path, monkeypatch, inception_library):
    library = inception_library
    # The published weights are a download, so the library's own random ones stand in for them.
    with monkeypatch.context() as patch:
        patch.setattr(library, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(library.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = library.FeatureExtractorInceptionV3("inception", ["2048"])
    torch.save(network.state_dict(), tmp_path / "inception.pth")
    extractor = FeatureChoice("inception", weights=str(tmp_path / "inception.pth")).extractor(
        spec_of((3, 32, 32))
    )
    images = pixels(1, 3, 32, 32)
    torch.testing.assert_close(extractor(images), network(images)[0], rtol=1e-3, atol=1e-12)
    assert extractor.title == "FID (inception)"


@pytest.mark.parametrize(
    ("choice", "shape", "phrase"),
    [
        (FeatureChoice("pixel"), (1, 8, 8), "Did you mean 'pixels'"),
        (FeatureChoice("random-conv"), (1, 4, 8, 8), "cannot read clips"),
        (FeatureChoice("dinov2", 50), (1, 8, 8), "patches of 14"),
        (FeatureChoice("inception", 64), (1, 8, 8), "299 px"),
        (FeatureChoice("pixels", 512), (3, 512, 512), "too many"),
        (FeatureChoice("pixels", weights="a.pt"), (1, 8, 8), "no weights"),
    ],
)
def test_mistakes_are_named(choice, shape, phrase):
    with pytest.raises(PosthocError, match=phrase):
        choice.extractor(spec_of(shape))


def test_scores_ignore_the_trainers_precision_and_leave_it_as_it_was():
    extractor, images = FeatureChoice("random-conv").extractor(spec_of((3, 8, 8))), pixels(2, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        inside = extractor(images)
    assert torch.equal(inside, extractor(images))
    with kernels(tf32=True):
        with computing_in("fp32", torch.device("cuda")):
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
