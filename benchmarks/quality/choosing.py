"""The sweep's models beside those of release 0.2.0 on the same snapshots, by judges that chose nothing.

    python -m benchmarks.quality.choosing FOLDER [sweep.KEY=VALUE ...] [--only f20 f21 c20] [--cifar CIFAR]

The release trains each run and sweeps a copy of it, and today's code sweeps it too. Steps whose results
FOLDER holds are not repeated. `fN` is Fashion-MNIST at the seed N, and `cN` CIFAR-10, from train/ and test/.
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
from benchmarks.quality.judging import REAL_IMAGES, Judges, labelled
from posthoc.cli.terminal import say_table
from posthoc.ema.point import Point
from posthoc.models.open import open_run

RELEASE = "b2c3282"
COSTS = (16, 8, 4, 2)


def source_of_release(folder, commit=RELEASE):
    if not (tree := folder / commit).exists():
        tree.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=Path(__file__).parents[2])
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    return tree / "src"


def command(*arguments, source=None, under=()):
    """Run posthoc, by default today's, and say how long it took."""
    began, before = time.monotonic(), sum(os.times()[2:4])
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    subprocess.run(
        [*under, sys.executable, "-m", "posthoc", *map(str, arguments)], env=environment, check=True
    )
    seconds = f"{time.monotonic() - began:.0f} s, of CPU time {sum(os.times()[2:4]) - before:.0f} s"
    print(f"{'the release' if source else 'today'}: {arguments[0]} took {seconds}", flush=True)


def trained(name, options):
    """The run, and its judges."""
    overrides, real = [f"train.seed={name[1:]}", f"train.samples={options.samples}"], None
    if name.startswith("c"):
        overrides += [f"data.path={options.cifar}/train", "data.resolution=32", "data.holdout=0"]
        images, labels = labelled(options.cifar / "test")
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:REAL_IMAGES]
        real = images[order], labels[order]
    if not (run := options.folder / name).exists():
        quiet = ["preview.every=0", "sweep.enabled=false", f"train.device={options.device}"]
        command("train", "fashion-mnist", *overrides, *quiet, "--out", run, source=options.release)
    return run, Judges(options.folder / "judges" / name[0], real, options.device, options.judges)


def by_hand(run, device):
    """Euler with autoguidance 2: std 0.1, guided by std 0.05 at an eighth of the run."""
    stored = open_run(run, device=device)
    times = stored.snapshots.times
    guide = Point(0.05, min(times, key=lambda time: abs(time - times[-1] / 8)))
    settings = {"solver": "euler", "steps": 8, "sigma_max": 20, "sigma_min": 0.02, "guidance": 2}
    return stored.model(Point(0.1, times[-1]), guide, **settings)


def models_of(run, options):
    device, old, new = options.device, run.with_name(f"old-{run.name}"), run.with_name(f"new-{run.name}")
    yield "Euler with autoguidance 2", by_hand(run, device)
    if not (new / "best").exists():
        command("sweep", run, *options.overrides, "--out", new, "--device", device)
    for calls in COSTS:
        yield f"--calls {calls}", posthoc.load(new, calls=calls, device=device)
    if not (old / "best").exists():
        shutil.copytree(run, old, dirs_exist_ok=True, ignore=shutil.ignore_patterns("sweep-cache"))
        command("sweep", old, *options.overrides, "--device", device, source=options.release)
    yield "0.2.0's winner", posthoc.load(old, device=device)
    yield "0.2.0's --calls 4", posthoc.load(old, calls=4, device=device)


def main(options):
    table = []
    for name in options.only:
        run, judges = trained(name, options)
        scores = json.loads(kept.read_text()) if (kept := options.folder / f"{name}.json").exists() else {}
        for title, model in models_of(run, options):
            if title not in scores:
                scores[title] = judges.of_model(model)
                kept.write_text(json.dumps(scores))
            row = scores[title]
            table.append(
                [
                    name,
                    title,
                    row["calls"],
                    f"{row['dinov2']:.0f}",
                    f"{row['resnet']:.0f}",
                    f"{row['right']:.1%}",
                ]
            )
            print(*table[-1], flush=True)
    say_table(["run", "model", "calls", "DINOv2", "ResNet-50", "right class"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("overrides", nargs="*", help="For both sweeps.")
    parser.add_argument("--only", nargs="+", default=["f20", "f21", "f22"])
    parser.add_argument("--cifar", type=Path)
    parser.add_argument("--samples", default="96k")
    parser.add_argument("--release", type=Path, help="Its src/ folder. By default it is taken from git.")
    parser.add_argument("--judges", choices=["fp32", "bf16"], default="fp32", help="Their precision.")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    arguments.release = arguments.release or source_of_release(arguments.folder)
    main(arguments)
