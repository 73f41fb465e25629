import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics.pairwise import rbf_kernel

from posthoc import PosthocError
from posthoc.metrics import agreement, mmd
from posthoc.metrics.condition import condition_of
from posthoc.metrics.frechet import Moments
from posthoc.metrics.metric import Samples
from posthoc.metrics.reference import Reference
from posthoc.metrics.registry import METRICS, metric_named

MMD, AGREEMENT = METRICS["mmd"], METRICS["agreement"]
COLOURS = ["red", "green", "blue", "grey", "pink"]
THINGS = ["cat", "dog", "boat", "tree", "shoe", "lamp"]


def reference(samples):
    return Reference(Moments.of(samples.features), len(samples), {}, samples.features, samples.condition)


def classed(count, classes=5, spread=1.0):
    """Classes in turn, each a cloud about its own centre."""
    centres = torch.randn(classes, 12, generator=torch.Generator().manual_seed(1))
    labels = torch.arange(count) % classes
    return Samples(7 + centres[labels] + spread * torch.randn(count, 12), labels)


def captioned(count, spread=1.0):
    """No two captions are equal, and two of their words decide the features."""
    centres = torch.randn(11, 12, generator=torch.Generator().manual_seed(1))
    colours, things = torch.randint(5, (count,)), torch.randint(6, (count,))
    captions = [
        f"a {COLOURS[colour]} {THINGS[thing]}, photo {torch.randint(10**6, ())}"
        for colour, thing in zip(colours, things, strict=True)
    ]
    features = centres[colours] + centres[5 + things] + spread * torch.randn(count, 12)
    return Samples(features, condition_of({"caption": captions}))


def direct_mmd(fake, real, trace):
    def mean(a, b):
        kernel = rbf_kernel(a.double(), b.double(), gamma=1 / (mmd.BANDWIDTH * trace))
        return kernel[~np.eye(len(a), dtype=bool)].mean() if a is b else kernel.mean()

    return 1000 * (mean(fake, fake) - 2 * mean(fake, real) + mean(real, real))


def test_mmd_follows_its_definition_with_and_without_classes():
    real, fake = classed(303), classed(40, spread=0.6)
    trace = np.trace(np.cov(real.features.numpy().T))
    plain = direct_mmd(fake.features, real.features, trace)
    by_class = np.mean(
        [direct_mmd(fake.features[label::5], real.features[label::5], trace) for label in range(5)]
    )
    assert MMD.estimate(fake, reference(real)).value == pytest.approx(by_class, abs=0.01)
    for samples, side in [
        (Samples(fake.features), real),
        (fake, Samples(real.features)),
        (Samples(fake.features, torch.randn(40, 3)), real),
    ]:
        assert MMD.estimate(samples, reference(side)).value == pytest.approx(plain, abs=0.01)


@pytest.mark.parametrize(
    "draw",
    [classed, captioned, lambda count, **spread: classed(count, 100, **spread)],
    ids=["classes", "captions", "more classes than samples"],
)
def test_mmd_of_few_samples_prefers_the_true_spread_and_the_true_condition(draw):
    real, scores = reference(draw(1000)), []
    for seed in range(20):
        row = []
        for spread in (0.8, 1.0, 1.2):
            torch.manual_seed(seed + 10)
            row.append(MMD.estimate(samples := draw(60, spread=spread), real).value)
            if spread == 1:
                wrong = Samples(samples.features, samples.condition.roll(1, 0))
        scores.append([*row, MMD.estimate(wrong, real).value])
    narrow, true, wide, exchanged = np.mean(scores, 0)
    assert abs(true) < 4
    assert true < min(narrow, wide, exchanged - 10)


def test_the_paired_interval_of_mmd_matches_its_spread():
    real, gaps = reference(classed(500)), []
    for seed in range(100):
        pair = []
        for spread in (0.6, 0.7):
            torch.manual_seed(seed + 10)
            pair.append(MMD.estimate(classed(100, spread=spread), real))
        gaps.append(pair[0] - pair[1])
    spread = 1.96 * np.std([gap.value for gap in gaps])
    assert 0.8 < np.mean([gap.margin for gap in gaps]) / spread < 1.5


def test_agreement_is_a_ridge_classifiers_accuracy_and_knows_that_of_new_real_data():
    real, fake = classed(400, spread=2), classed(2000, spread=2)
    alpha = (agreement.RIDGE + 12 / 400) * 399 * float(real.features.var(0).mean())
    truth = RidgeClassifier(alpha).fit(real.features, real.condition).score(fake.features, fake.condition)
    assert AGREEMENT.estimate(fake, reference(real)).value == pytest.approx(truth, abs=1e-3)
    assert AGREEMENT.of_real(reference(real)) == pytest.approx(truth, abs=0.05)

    def as_captions(samples):
        captions = [f"A photo of a {THINGS[label]}" for label in samples.condition]
        return Samples(samples.features, condition_of({"caption": captions}))

    assert AGREEMENT.estimate(as_captions(fake), reference(as_captions(real))).value == pytest.approx(
        truth, abs=1e-3
    )


def test_agreement_with_distinct_captions_is_retrieval_among_ten():
    real, fake = reference(captioned(600)), captioned(300)
    wrong = Samples(fake.features, fake.condition.roll(1, 0))
    assert AGREEMENT.estimate(fake, real).value == pytest.approx(AGREEMENT.of_real(real), abs=0.07)
    assert AGREEMENT.estimate(fake, real).value > 0.6
    assert AGREEMENT.estimate(wrong, real).value == pytest.approx(0.1, abs=0.05)


def test_what_cannot_be_scored_is_refused():
    samples = classed(20)
    moments = Reference(Moments.of(samples.features), None, {})
    for metric, ours, real, phrase in [
        (MMD, samples, moments, "only moments"),
        (MMD, samples[:1], reference(samples), "at least 2"),
        (MMD, Samples(samples.features / 0), reference(samples), "not finite"),
        (AGREEMENT, Samples(samples.features), reference(samples), "classes or captions"),
        (AGREEMENT, samples, reference(samples[::5]), "more than one"),
    ]:
        with pytest.raises(PosthocError, match=phrase):
            metric.estimate(ours, real)
    with pytest.raises(PosthocError, match="Did you mean 'mmd'"):
        metric_named("mdd")
