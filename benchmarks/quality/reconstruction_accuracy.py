"""Measured and predicted errors on a real run of 64 snapshot times in float16, and what `compact` keeps.

    python -m benchmarks.quality.reconstruction_accuracy FOLDER [key=value ...]

The run is the digits recipe, tracking every target directly as the truth. Only std 0.05 and 0.10 are inputs.
"""

import subprocess
import sys
from pathlib import Path

import torch

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.compaction import choose
from posthoc.ema.reconstruction import reconstruct_each
from posthoc.ema.tracking.history import History
from posthoc.ema.tracking.saving import PendingSnapshots
from posthoc.weights.entries import read_entries

INPUTS, TARGETS = (0.05, 0.10), (0.02, 0.035, 0.075, 0.125, 0.15, 0.2, 0.25)


def train(run, overrides):
    settings = {
        "train.samples": "128Ki",
        "snapshot.every": "2Ki",
        "snapshot.dtype": "float32",
        "snapshot.plain": "true",
        "ema.stds": [*INPUTS, *TARGETS],
        "sweep.enabled": "false",
    }
    arguments = [f"{key}={value}" for key, value in settings.items()] + overrides
    subprocess.run([sys.executable, "-m", "posthoc", "train", "digits", "--out", run, *arguments], check=True)


def in_float16(run, folder):
    for snapshot in SnapshotSet.open(run, stds=INPUTS).snapshots:
        tensors = {name: tensor.half() for name, tensor in read_entries(snapshot.entries).items()}
        record = {"steps": snapshot.steps, "copied": sorted(snapshot.copied), "aliases": {}}
        history = History(snapshot.run, snapshot.run, snapshot.time)
        averages = [(snapshot.profile, tensors)]
        if not any(folder.glob(f"*-{snapshot.time:012d}-{snapshot.profile.tag}.*")):
            PendingSnapshots(snapshot.prefix, snapshot.time, history, record, averages).write(folder)
    return SnapshotSet.open(folder)


def main(folder, *overrides):
    run = Path(folder, "run")
    if not (run / "snapshots").exists():
        train(run, list(overrides))
    tracked, halves = SnapshotSet.open(run), in_float16(run, Path(folder, "float16"))
    last = tracked.snapshots[-1]

    def flat(state):
        return torch.cat([state[name].flatten().double() for name in last.entries if last.is_averaged(name)])

    plain, truths = flat(tracked.weights(None)), [flat(tracked.weights(std)) for std in TARGETS]
    quarter = choose(halves, len(halves.snapshots) // 4)
    checkpoints = [snapshot for snapshot in tracked.snapshots if str(snapshot.profile) == "plain"]
    cases = [
        (halves.snapshots, "paper"),
        (halves.snapshots, "drift"),
        (quarter, "drift"),
        (checkpoints, "drift"),
    ]
    print(f"{'measured (predicted)':24}" + "".join(f"{std:<19}" for std in TARGETS))
    for snapshots, solver in cases:
        results = reconstruct_each(SnapshotSet(run, snapshots, halves.options), TARGETS, solver=solver)
        cells = [
            f"{(flat(result.weights) - truth).norm() / (plain - truth).norm():.5f} "
            f"({result.predicted_error:.5f})"
            for result, truth in zip(results, truths, strict=True)
        ]
        label = f"{solver}, {len(snapshots)} {'plain' if snapshots is checkpoints else 'files'}"
        print(f"{label:24}" + "  ".join(cells))


if __name__ == "__main__":
    main(*sys.argv[1:])
