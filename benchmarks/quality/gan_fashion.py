"""An unconditional GAN on Fashion-MNIST, judged by a classifier that its sweep does not use.

    python -m benchmarks.quality.gan_fashion FOLDER

If FOLDER lacks the run, it is trained through the `posthoc` command and timed. gan.png goes into FOLDER.
"""

import sys
from pathlib import Path

import torch

import posthoc
from benchmarks.quality.judging import fashion, fashion_classifier, save_rows, train
from posthoc.cli.terminal import say_table
from posthoc.data.readers.arrays import FASHION_CLASSES
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.metric import Samples
from posthoc.metrics.registry import metric_named
from posthoc.models.open import open_run
from posthoc.scoring.scorer import Scorer

IMAGES, SURE = 10_000, 0.9


def main(folder):
    train(folder / "gan", "fashion-gan")
    classify, (real, labels) = fashion_classifier(folder / "classifier.pt"), fashion("test")
    print(f"the classifier on real test images: {(classify(real).argmax(1) == labels).float().mean():.1%}\n")
    run, swept = open_run(folder / "gan"), posthoc.load(folder / "gan")
    sets = {
        "real test images": real,
        f"swept: std {swept.origin['std']} at {swept.origin['samples']:,}": swept.sample(range(IMAGES)),
        "plain": run.model(run.point("plain")).sample(range(IMAGES)),
    }
    scorer, frechet = Scorer(swept, run.data()), metric_named("frechet")
    judges = [scorer.judge(FeatureChoice(name), count=IMAGES) for name in ("pixels", "random-conv")]
    scores, table, shares = [], [], []
    for name, images in sets.items():
        scores.append([frechet.estimate(Samples(one.extractor(images)), one.reference) for one in judges])
        certainty, classes = classify(images).max(1)
        table.append(
            [name, *(f"{s.value:.3f}" for s in scores[-1]), f"{(certainty > SURE).float().mean():.1%}"]
        )
        shares.append([f"{share:.1%}" for share in classes.bincount(minlength=10) / len(images)])
    say_table(["", *(judge.extractor.title for judge in judges), f"classified above {SURE}"], table)
    for judge, _, ours, plain in zip(judges, *scores, strict=True):
        gap = plain - ours
        print(f"plain minus swept, {judge.extractor.name}: {gap.value:+.3f} +/- {gap.margin:.3f}")
    print()
    say_table(["class", "real", "swept", "plain"], zip(FASHION_CLASSES, *shares, strict=True))
    _, ours, plain = sets.values()
    classes = classify(ours).argmax(1)
    # A column holds the first seeds that fall in its class; the last two rows repeat the first two, plain.
    seeds = torch.stack([(classes == label).nonzero()[:4, 0] for label in range(10)], 1)
    save_rows([*ours[seeds], *plain[seeds[:2]]], folder / "gan.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
