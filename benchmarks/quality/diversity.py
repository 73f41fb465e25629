"""Does the criterion reward low diversity, and does it see the condition?

Candidates are real Fashion-MNIST images pulled toward their class's mean by a factor s, so s = 1 is right.
Then a share of the labels of real images is exchanged, which should make the score worse.

    python -m benchmarks.quality.diversity [--samples 200] [--seeds 5] [--reference 5000]
"""

import argparse
import sys

import numpy as np
import torch

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.metrics.features.default import judge_for
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.metric import Samples
from posthoc.metrics.reference import reference_of, shuffled
from posthoc.metrics.registry import METRICS

FACTORS = (0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 1.0, 1.02, 1.05, 1.1)
TARGET = 0.97
EXCHANGED = 0.12
CRITERIA = ("mmd", "frechet")


def draws(images, options):
    """For each seed, images that neither the reference nor another seed has, with the classes in turn."""
    spare = images.load(shuffled(len(images))[options.reference :])
    count = len(images.spec.classes)
    by_class = [spare["image"][spare["label"] == label] for label in range(count)]
    means = torch.stack([members.float().mean(0) for members in by_class])
    for seed in range(options.seeds):
        numbers = torch.arange(seed * options.samples, (seed + 1) * options.samples)
        labels = numbers % count
        yield torch.stack([by_class[number % count][number // count] for number in numbers]), labels, means


def pulled(values, means, factor):
    return means + factor * (values - means)


def chosen(candidates, labels, reference):
    """The factor that each criterion prefers."""
    scores = [
        [METRICS[name].estimate(Samples(features, labels), reference).value for features in candidates]
        for name in CRITERIA
    ]
    return [FACTORS[best] for best in np.argmin(scores, 1)]


def exchanged(labels, seed):
    generator = torch.Generator().manual_seed(seed)
    places = torch.randperm(len(labels), generator=generator)[: round(EXCHANGED * len(labels))]
    count, wrong = int(labels.max()) + 1, labels.clone()
    wrong[places] = (labels[places] + torch.randint(1, count, places.shape, generator=generator)) % count
    return wrong


def report_choices(title, picks):
    for name, factors in zip(CRITERIA, np.transpose(picks), strict=True):
        each = " ".join(f"{s:.2f}" for s in factors)
        print(f"  s by {name:8}{title:20} mean {factors.mean():.3f}   {each}")


def run(images, extractor, options):
    """Prints one judge's figures, and returns the mean factor that the default criterion chose."""
    reference = reference_of(images, extractor, options.reference, condition="label")
    classes = range(len(images.spec.classes))
    centres = torch.stack([reference.paired[reference.condition == label].mean(0) for label in classes])
    in_pictures, in_features, changes = [], [], {name: [] for name in (*CRITERIA, "agreement")}
    for seed, (real, labels, means) in enumerate(draws(images, options)):
        pictures = (pulled(real, means[labels], s).round().clamp(0, 255).byte() for s in FACTORS)
        candidates = [extractor(batch) for batch in pictures]
        in_pictures.append(chosen(candidates, labels, reference))
        true = candidates[FACTORS.index(1.0)]
        # A pulled picture is ghostly, which a network sees at once. Pulled features give no such hint.
        in_features.append(chosen([pulled(true, centres[labels], s) for s in FACTORS], labels, reference))
        for name, pairs in changes.items():
            conditions = (labels, exchanged(labels, seed))
            pairs.append([METRICS[name].estimate(Samples(true, given), reference) for given in conditions])

    print(extractor.record)
    report_choices("pictures pulled", in_pictures)
    report_choices("features pulled", in_features)
    for name, pairs in changes.items():
        before, after = np.mean([[one.value for one in pair] for pair in pairs], 0)
        lower = METRICS[name].lower_is_better
        seen = sum(right.beats(wrong) if lower else wrong.beats(right) for right, wrong in pairs)
        print(
            f"  {EXCHANGED:.0%} of the labels exchanged, {name}: {before:.3g} to {after:.3g}; "
            f"worse beyond the noise for {seen} of {len(pairs)} seeds"
        )
    return np.mean(in_pictures, 0)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--reference", type=int, default=5000)
    options = parser.parse_args()
    images = open_data(DataConfig(path="fashion-mnist")).reference
    judges = (FeatureChoice("pixels").extractor(images.spec), judge_for(images.spec, FeatureChoice()))
    lowest = min(run(images, judge, options) for judge in judges)
    print(f"target: a mean s of at least {TARGET} by mmd; {'met' if lowest >= TARGET else 'MISSED'}")
    sys.exit(0 if lowest >= TARGET else 1)


if __name__ == "__main__":
    main()
