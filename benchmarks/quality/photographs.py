"""From a folder of photographs to a model in a given time, beside release 0.2.0 and diffusers' example.

    python -m benchmarks.quality.photographs CIFAR FOLDER --release SRC --classes ship
    python -m benchmarks.quality.photographs CIFAR FOLDER --who ours --classes all --minutes 30
    python -m benchmarks.quality.photographs CIFAR FOLDER --who ours --classes bird --pictures 20

CIFAR has train/CLASS and test/CLASS, and SRC is the src/ of release 0.2.0. That release runs first, tuned by
hand, and the others get the time that it took, or `--minutes`. With neither, our recipe sizes itself.
What FOLDER already holds is not trained again. The judge is a ResNet-50, which no sweep uses.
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
from benchmarks.quality.judging import Judges, labelled, save_rows
from posthoc.cli.terminal import say_table
from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.devices import quickest_precision
from posthoc.metrics.copies import CopyCheck

CALLS, FIRST_FRESH_SEED, SHOWN = 10, 100_000, 20
RATES = (1e-3, 2e-3, 5e-3, 1e-2)
BY_HAND = [
    *("data.flip=true", "train.batch=32", "train.samples=30k"),
    *("schedule.warmup=1500", "schedule.decay_start=10k", "sweep.budget=2500"),
]
COMMAND = "import runpy; runpy.run_module('posthoc', run_name='__main__')"
BY_CPU_CLOCK = "import time; time.monotonic = time.perf_counter = time.process_time; "


def mmd(samples, real):
    """Unbiased, under a Gaussian kernel, times 1,000."""
    width = 2 * real.double().var(0).sum()

    def kernel(rows, columns):
        return (-torch.cdist(rows.double(), columns.double()).square() / width).exp()

    def among(rows):
        return (kernel(rows, rows).sum() - len(rows)) / (len(rows) * (len(rows) - 1))

    return float(1000 * (among(samples) + among(real) - 2 * kernel(samples, real).mean()))


def pictures_in(folder):
    items = open_data(DataConfig(path=str(folder))).reference
    return items.load(range(len(items)))["image"]


class Contest:
    def __init__(self, options):
        self.options, self.rows, self.shown = options, [], []
        names = sorted(path.name for path in (options.cifar / "train").iterdir())
        self.classes = names if options.classes == ["all"] else options.classes
        self.folder = options.folder / f"{'-'.join(options.classes)}-{options.pictures}"
        self.data = self.folder / "pictures"
        for name in self.classes:
            own = self.data / name if len(self.classes) > 1 else self.data
            own.mkdir(parents=True, exist_ok=True)
            for file in sorted((options.cifar / "train" / name).iterdir())[: options.pictures]:
                shutil.copyfile(file, own / file.name)
        images, labels = labelled(options.cifar / "test")
        wanted = torch.isin(labels, torch.tensor([names.index(name) for name in self.classes])).nonzero()[
            :, 0
        ]
        wanted = wanted[torch.randperm(len(wanted), generator=torch.Generator().manual_seed(0))]
        self.judges = Judges(self.folder / "judges", (images[wanted], labels[wanted]))
        self.copies = CopyCheck(pictures_in(self.data))

    def command(self, name, arguments, source=None):
        """Run `posthoc train` once. Returns the seconds that it took."""
        options, out, timing = self.options, self.folder / name, self.folder / f"{name}.json"
        if not timing.exists():
            program = BY_CPU_CLOCK * options.cpu_clock + COMMAND
            common = [f"data.path={self.data}", f"train.device={options.device}", f"sweep.calls={CALLS}"]
            environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
            began, used = time.monotonic(), sum(os.times()[2:4])
            words = [sys.executable, "-c", program, "train", "diffusion", *common, *arguments, "--out", out]
            subprocess.run(words, check=True, env=environment)
            seconds = sum(os.times()[2:4]) - used if options.cpu_clock else time.monotonic() - began
            timing.write_text(json.dumps(seconds))
        seconds, model = json.loads(timing.read_text()), posthoc.load(out, device=options.device)
        samples = model.sample(range(FIRST_FRESH_SEED, FIRST_FRESH_SEED + options.images))
        self.add(name, seconds, posthoc.Run(out).summary()["samples"], model.calls, samples)
        return seconds

    def diffusers(self, rate, seconds):
        """It spends all its time on training, and its scheduler is chosen on the test pictures."""
        from benchmarks.quality import diffusers_loop

        options, began = self.options, time.process_time()
        network, seen = diffusers_loop.train(
            pictures_in(self.data), rate, options.device, seconds=seconds, samples=options.diffusers_samples
        )
        took = time.process_time() - began
        schedulers = diffusers_loop.schedulers()
        trials = {name: diffusers_loop.draw(network, one, CALLS, 100) for name, one in schedulers.items()}
        best = min(trials, key=lambda name: self.distances(trials[name])["resnet"])
        samples = diffusers_loop.draw(network, schedulers[best], CALLS, options.images)
        self.add(f"diffusers at {rate:g}, {best}", took, seen, CALLS, samples)

    def distances(self, samples):
        features = self.judges.features(samples)
        return {name: mmd(features[name], self.judges.real[name]) for name in ("resnet", "dinov2")}

    def add(self, name, seconds, trained_on, calls, samples):
        distances = [f"{distance:.1f}" for distance in self.distances(samples).values()]
        copied = float(self.copies.match(samples).copied.float().mean())
        self.rows.append([name, f"{seconds:.0f}", f"{trained_on:,}", str(calls), *distances, f"{copied:.1%}"])
        print(*self.rows[-1], sep=" | ", flush=True)
        self.shown += samples[: 3 * SHOWN].split(SHOWN)
        save_rows(samples[: 4 * SHOWN].split(SHOWN), self.folder / f"{name.split()[0]}.png")


def main():
    everyone = ["released", "ours", "diffusers"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--who", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--classes", nargs="+", default=["ship"])
    parser.add_argument("--pictures", type=int, help="of each class; by default 800, or 1,000 of all")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--images", type=int, default=500, help="samples to judge")
    parser.add_argument("--rates", type=float, nargs="+", default=RATES, help="for diffusers")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-clock", action="store_true", help="on a busy machine: one thread's CPU time")
    parser.add_argument("--ours", nargs="+", default=[], help="overrides, as to repeat a CPU's plan on a GPU")
    parser.add_argument("--released", nargs="+", default=[], help="likewise")
    parser.add_argument("--diffusers-samples", type=int, help="likewise")
    options = parser.parse_args()
    options.pictures = options.pictures or (1000 if options.classes == ["all"] else 800)
    if "released" in options.who and not options.release:
        parser.error("give --release, or leave `released` out of --who")
    contest, seconds = Contest(options), 60 * (options.minutes or 0)
    if "released" in options.who:
        # bfloat16 would slow the release tenfold on a processor that has to emulate it.
        precision = f"train.precision={quickest_precision(torch.device(options.device))}"
        took = contest.command("released", [*BY_HAND, precision, *options.released], options.release)
        seconds = seconds or took
    if "ours" in options.who:
        timed = ["--minutes", f"{seconds / 60:.2f}"] if seconds else []
        contest.command("ours", [*options.ours, *timed])
    for rate in options.rates if "diffusers" in options.who else ():
        contest.diffusers(rate, seconds)
    say_table(["", "seconds", "samples", "calls", "ResNet MMD", "DINOv2 MMD", "copies"], contest.rows)
    save_rows(contest.shown, contest.folder / "side-by-side.png")


if __name__ == "__main__":
    main()
