import numpy as np
import pytest
import torch
import torch.nn.functional as F

from posthoc.metrics.features.long_range import development
from posthoc.metrics.features.table import FeatureChoice, spec_of
from posthoc.metrics.metric import Samples
from posthoc.metrics.registry import metric_named
from posthoc.metrics.statistics import Reference

TIME = torch.arange(24)


def test_development_equals_its_definition():
    frames = torch.randn(2, 11, 5).cumsum(1) / 10
    truth = []
    for clip in frames.double().numpy():
        apart = np.log(np.sqrt(((clip[:, None] - clip) ** 2).mean(2) + 0.02**2))
        for span in (1, 2, 4, 8, 10):
            nearest = [apart[t, : t - span + 1].min() for t in range(span, 11)]
            truth += [np.mean([apart[t, t - span] for t in range(span, 11)]), np.mean(nearest), min(nearest)]
    np.testing.assert_allclose(development(frames).flatten(), truth, atol=1e-4)


def pans(count, places=TIME):
    """Windows on smooth random strips, at these places along each."""
    strips = F.interpolate(torch.rand(count, 3, 3, 9), (8, 32), mode="bilinear")
    return (255 * strips.unfold(3, 8, 1)[:, :, :, places].transpose(2, 3)).byte()


@pytest.mark.parametrize(
    "places",
    [TIME % 12, 12 - (TIME - 12).abs(), 18 - (TIME - 18).abs(), 0 * TIME, TIME * 7 % 24],
    ids=["loops", "there and back", "turns late", "frozen", "shuffled"],
)
def test_clips_that_show_too_little_that_is_new_score_worse(places):
    real = pans(48)
    extractor = FeatureChoice("random-video").extractor(spec_of(real.shape[1:]))
    reference = Reference(None, len(real), {}, extractor(real))
    fresh, spoiled = (
        metric_named("mmd").estimate(Samples(extractor(clips)), reference)
        for clips in (pans(32), pans(32, places))
    )
    assert abs(fresh.value) < 20 and spoiled.value > 100


@pytest.mark.parametrize("shape", [(1, 2, 5, 7), (4, 3, 20, 40), (3, 600, 4, 4)])
def test_any_clip_has_finite_features_whose_parts_cover_them(shape):
    extractor = FeatureChoice("random-video").extractor(spec_of(shape))
    features = extractor(torch.zeros(2, *shape, dtype=torch.uint8))
    assert features.isfinite().all()
    assert torch.equal(torch.cat([features[:, part] for part in extractor.parts.values()], 1), features)
