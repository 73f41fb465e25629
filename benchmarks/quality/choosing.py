"""The sweep's winners beside those of release b5885c6 on the same snapshots, by judges that chose nothing.

    python -m benchmarks.quality.choosing FOLDER [--only f0 f1 f2 photos]

The release trains each run and sweeps a copy of it; today's code then sweeps it at 16 and at 8 calls. Steps
whose results FOLDER holds are not repeated. `f0` to `f2` are Fashion-MNIST at three seeds.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

import posthoc
from benchmarks.data_sets.photos import SOURCE, write_crops
from benchmarks.quality.judging import REAL_IMAGES, Judges, labelled
from posthoc.cli.terminal import say_table

RELEASE = "b5885c6"
COSTS = (16, 8)


def release(folder, *arguments, under=()):
    if not (source := folder / RELEASE).exists():
        source.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=Path(__file__).parents[2])
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    command = [*under, sys.executable, "-m", "posthoc", *map(str, arguments)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source / "src")}, check=True)


def trained(folder, name):
    """The run, and its judges."""
    overrides, real = [f"train.seed={name[1:]}", "train.samples=96k"], None
    if name == "photos":
        if not (crops := folder / "crops").exists():
            write_crops(SOURCE, crops)
        overrides = [
            f"data.path={crops}/train",
            "data.resolution=32",
            "data.holdout=480",
            "train.samples=48k",
        ]
        images, labels = labelled(crops / "test")
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:REAL_IMAGES]
        real = images[order], labels[order]
    if not (run := folder / name).exists():
        release(
            folder,
            "train",
            "fashion-mnist",
            *overrides,
            "preview.every=0",
            "sweep.enabled=false",
            "--out",
            run,
        )
    return run, Judges(folder / "judges" / ("photos" if real else "fashion"), real)


def models_of(folder, run):
    if not (old := folder / f"old-{run.name}").exists():
        release(folder, "sweep", shutil.copytree(run, old))
    yield "the release's winner", posthoc.load(old)
    yield "tracked std 0.1, the recipe's sampler", posthoc.load(run, std=0.1)
    for calls in COSTS:
        if not (out := run / f"calls-{calls}").exists():
            began, processor = time.monotonic(), time.process_time()
            posthoc.Run.open(run).sweep(calls=calls, out=out)
            seconds = time.monotonic() - began, time.process_time() - processor
            print("{}: {:.0f} s, of CPU time {:.0f} s".format(out, *seconds))
        yield f"--calls {calls}", posthoc.load(out)


def main(folder, names):
    table = []
    for name in names:
        run, judges = trained(folder, name)
        scores = json.loads(kept.read_text()) if (kept := folder / f"{name}.json").exists() else {}
        for title, model in models_of(folder, run):
            if title not in scores:
                scores[title] = judges.of_model(model)
                kept.write_text(json.dumps(scores))
            row, old = scores[title], scores["the release's winner"]
            distances = [f"{row[key]:.0f} ({row[key] / old[key]:.2f})" for key in ("dinov2", "resnet")]
            table.append([name, title, row["calls"], *distances, f"{row['right']:.1%}"])
    say_table(["run", "model", "calls", "DINOv2 (of the release's)", "ResNet-50", "right class"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=["f0", "f1", "f2", "photos"])
    arguments = parser.parse_args()
    main(arguments.folder.resolve(), arguments.only)
