"""Flow matching beside EDM2, and Muon beside Adam, at equal CPU time. Run it on one thread.

python -m benchmarks.quality.flow digits --out DIR  digits-flow and digits, judged by scikit-learn
python -m benchmarks.quality.flow rates RECIPE --seconds 20  held-out loss by optimizer and rate
python -m benchmarks.quality.flow fashion --out DIR  fashion-flow and fashion-mnist, after the sweep

A swept run that DIR already holds under its recipe's name is judged, and not trained again.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import posthoc
from benchmarks.quality.digits import judge
from benchmarks.quality.judging import FRESH_SEEDS, Judges, save_rows, train
from posthoc.data.sources import open_data
from posthoc.launch import Launch
from posthoc.scoring.scorer import Scorer
from posthoc.training.journal import Listener

ONLY_TRAINING = ["sweep.enabled=false", "preview.every=0"]
NO_FILES = [*ONLY_TRAINING, "snapshot.every=0", "checkpoint.every=0", "log.every=1M"]
RATES = {"adam": (0.002, 0.004, 0.008, 0.016), "muon": (0.005, 0.01, 0.02, 0.04)}
HELD_OUT_DRAWS = 2048
CALLS = 16


class Clock(Listener):
    def __init__(self):
        self.readings = []

    def advance(self, _):
        self.readings.append(time.process_time())


def seconds_a_sample(contenders, turns=4, steps=20):
    """Of each (recipe, overrides), from its median step. They take turns, so that all meet the same load."""
    seconds = [[] for _ in contenders]
    for _ in range(turns):
        for (recipe, overrides), found in zip(contenders, seconds, strict=True):
            batch, clock = Launch.read(recipe, overrides).config.train.batch, Clock()
            with tempfile.TemporaryDirectory() as scratch:
                launch = Launch.read(recipe, [*overrides, *NO_FILES, f"train.samples={steps * batch}"])
                launch.train(Path(scratch, "run"), clock)
            found += [(after - before) / batch for before, after in pairwise(clock.readings)]
    return [statistics.median(found) for found in seconds]


def timed(work, *arguments, **keywords):
    began = time.process_time()
    return work(*arguments, **keywords, show=False), time.process_time() - began


def held_out_loss(recipe, overrides, samples):
    """Of the plain weights, after a whole schedule at this length; and the CPU time."""
    length = [f"train.samples={samples}", f"schedule.warmup={samples // 20}"]
    overrides = ["data.holdout=256", *length, *overrides, *NO_FILES]
    with tempfile.TemporaryDirectory() as scratch:
        run, seconds = timed(posthoc.train, recipe, overrides, out=Path(scratch, "run"))
        model = run.model(std="plain")
        data = open_data(Launch.read(recipe, overrides).config.data)
        losses = Scorer(model, data).losses(model, range(HELD_OUT_DRAWS))
    return float(losses.mean()), seconds


def rates(options):
    settings = {
        name: [*options.overrides, f"optimizer.name={name}"] for name in RATES if getattr(options, name)
    }
    costs = seconds_a_sample([(options.recipe, overrides) for overrides in settings.values()])
    for (name, overrides), cost in zip(settings.items(), costs, strict=True):
        samples = round(options.seconds / cost)
        for rate in getattr(options, name):
            loss, seconds = held_out_loss(options.recipe, [*overrides, f"optimizer.lr={rate}"], samples)
            print(f"{name} at {rate}: {loss:.4f} after {samples:,} samples, {seconds:.0f} s", flush=True)


def digits(options):
    for recipe, overrides in (("digits-flow", options.overrides), ("digits", [])):
        train(options.out / recipe, recipe, *overrides)
        with tempfile.TemporaryDirectory() as scratch:
            judge(recipe, options.out / recipe, Path(scratch, "samples"))


def fashion(options):
    runs = {"fashion-mnist": [], "fashion-flow": options.overrides}
    costs = seconds_a_sample(runs.items())
    seconds = options.samples * costs[0]
    judges, rows = Judges(options.out / "judges"), []
    for (recipe, overrides), cost in zip(runs.items(), costs, strict=True):
        samples, out = round(seconds / cost), options.out / recipe
        print(f"{recipe}: {samples:,} samples in {seconds:.0f} s", flush=True)
        if not (out / "best").exists():
            settings = [*overrides, *ONLY_TRAINING, f"train.samples={samples}"]
            run, training = timed(posthoc.train, recipe, settings, out=out)
            _, sweeping = timed(run.sweep, calls=CALLS)
            print(f"  training took {training:.0f} s, and the sweep {sweeping:.0f} s")
        model = posthoc.load(out)
        print(" ", judges.of_model(model), flush=True)
        rows += model.sample(FRESH_SEEDS[:60]).split(20)
    save_rows(rows, options.out / "samples.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    for run in (digits, rates, fashion):
        part = parts.add_parser(run.__name__)
        part.set_defaults(run=run)
        if run is rates:
            part.add_argument("recipe")
            part.add_argument("--seconds", type=float, default=20)
            for name, tried in RATES.items():
                part.add_argument(f"--{name}", type=float, nargs="*", default=tried, metavar="RATE")
        else:
            part.add_argument("--out", type=Path, required=True)
        if run is fashion:
            part.add_argument("--samples", type=int, default=96_000, help="of fashion-mnist")
        part.add_argument("--set", dest="overrides", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    options.run(options)
