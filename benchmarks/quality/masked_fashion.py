"""A tokenizer, a text-conditioned masked model and a style adapter on Fashion-MNIST, judged by a classifier.

    python -m benchmarks.quality.masked_fashion FOLDER [--only text|style] [--rival MODEL]

Runs that FOLDER lacks are trained through the `posthoc` command and timed. The pictures go into FOLDER.
The classifier sees real images only, half of them in the style, and the sweeps do not use it.
"""

import argparse
import hashlib
from pathlib import Path

import torch
from torch import nn

import posthoc
from benchmarks.quality.judging import FRESH_SEEDS, fashion, fashion_classifier, save_rows, train
from posthoc import media
from posthoc.cli.terminal import say_table
from posthoc.data.readers.arrays import FASHION_CLASSES
from posthoc.metrics.condition import condition_of
from posthoc.metrics.metric import Samples
from posthoc.models.open import open_run
from posthoc.search.runs.sweep import RunSweep

PROMPTS = [f"a {name}" for name in FASHION_CLASSES]
SEEN, UNSEEN = [0, 3, 5, 6, 7], [1, 2, 4, 8, 9]
STYLE_IMAGES = 250
BACKGROUND = 20


def bleached(images):
    """The style: every garment a flat white silhouette."""
    return ((images.float() - 8) * 8).clamp(0, 255).byte()


def whiteness(images):
    """The brightness of the pixels that are not background, from 0 to 1, averaged over images."""
    garment = images > BACKGROUND
    return float(((images / 255 * garment).sum((1, 2, 3)) / garment.sum((1, 2, 3)).clamp(min=1)).mean())


def judge_text(folder, accuracy, rival):
    """`rival` is another sweep's winner on the same snapshots, such as an earlier release's."""
    run = open_run(folder / "masked")
    panel = RunSweep(run).panel
    models = {"swept": posthoc.load(folder / "masked"), "plain": posthoc.load(folder / "masked", std="plain")}
    models |= {"rival": posthoc.load(rival)} if rival else {}
    labels, table, pictures = torch.tensor(FRESH_SEEDS) % 10, [], []
    condition = condition_of({"caption": [PROMPTS[label] for label in labels]})
    for name, model in models.items():
        images = model.sample(FRESH_SEEDS, prompt=PROMPTS)
        score = panel.metric.estimate(
            Samples(panel.judge.extractor(images), condition), panel.judge.reference
        )
        settings = f"{model.settings.guidance:g}, {model.settings.temperature:g}, {model.settings.steps}"
        table.append(
            [
                name,
                settings,
                model.calls,
                f"{score.value:.1f} +/- {score.margin:.1f}",
                accuracy(images, labels),
            ]
        )
        pictures += images[:20].split(10)
    say_table(
        ["weights", "guidance, temperature, steps", "calls", panel.describe()["title"], "as prompted"], table
    )
    save_rows(pictures, folder / "masked.png")


def write_references(folder):
    """The first two test images of each seen class, bleached."""
    images, labels = fashion("test")
    chosen = torch.cat([(labels == label).nonzero()[:2, 0] for label in SEEN])
    for number in chosen.tolist():
        media.save_image(bleached(images[number]), folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(PROMPTS[labels[number]])
    return bleached(images[chosen])


def folder_hash(folder):
    return [
        hashlib.sha256(path.read_bytes()).digest() for path in sorted(folder.rglob("*")) if path.is_file()
    ]


def judge_style(folder, accuracy):
    references, before = write_references(folder / "references"), folder_hash(folder / "masked")
    train(folder / "style", "fashion-style", f"data.path={folder}/references", f"model.base={folder}/masked")
    base, style = posthoc.load(folder / "masked"), posthoc.load(folder / "style")
    seeds, prompts = range(STYLE_IMAGES), [PROMPTS[label] for label in UNSEEN]
    labels = torch.tensor(UNSEEN).repeat(STYLE_IMAGES // len(UNSEEN))
    test_images, test_labels = fashion("test")
    unseen = torch.isin(test_labels, torch.tensor(UNSEEN))
    # Guidance alone brightens samples, so the control is the same sampler with an adapter that does nothing.
    control = posthoc.load(folder / "style")
    nn.init.zeros_(control.task.main.up)
    styled, tokenizer = bleached(test_images[unseen]), base.task.tokenizer
    sets = {
        "real": (test_images[unseen], test_labels[unseen]),
        "real, bleached": (styled, test_labels[unseen]),
        "real, bleached, through the tokenizer": (
            tokenizer.decode(tokenizer.encode(styled[:STYLE_IMAGES])),
            test_labels[unseen][:STYLE_IMAGES],
        ),
        "base": (base.sample(seeds, prompt=prompts), labels),
        "base, at the adapter's guidance": (control.sample(seeds, prompt=prompts), labels),
        "adapter": (style.sample(seeds, prompt=prompts), labels),
    }
    table = [[name, f"{whiteness(pair[0]):.2f}", accuracy(*pair)] for name, pair in sets.items()]
    say_table(["unseen classes", "whiteness", "as prompted"], table)
    print(f"swept adapter: {style.origin['std']} at {style.origin['samples']}, {style.settings!r}")
    print("the base's files are unchanged:", folder_hash(folder / "masked") == before)
    off = style.sample(seeds, prompt=prompts, style_guidance=0)
    print("with the adapter off, the samples are the base's:", torch.equal(off, sets["base"][0]))
    save_rows([references, sets["base"][0][:10], *sets["adapter"][0][:30].split(10)], folder / "style.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["text", "style"])
    parser.add_argument("--rival", type=Path)
    arguments = parser.parse_args()
    folder = arguments.folder
    train(folder / "tokenizer", "fashion-tokenizer")
    train(folder / "masked", "fashion-masked", f"model.tokenizer={folder}/tokenizer")
    classify = fashion_classifier(folder / "classifier.pt", bleached)

    def accuracy(images, labels):
        return f"{(classify(images).argmax(1) == labels).float().mean():.1%}"

    print(f"the classifier on real test images: {accuracy(*fashion('test'))}\n")
    if arguments.only != "style":
        judge_text(folder, accuracy, arguments.rival)
    if arguments.only != "text":
        judge_style(folder, accuracy)


if __name__ == "__main__":
    main()
