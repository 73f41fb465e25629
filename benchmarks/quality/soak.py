"""Kill training at random moments, half of them during a save, and compare with an unbroken run.

python -m benchmarks.quality.soak [--kills 50] [--seed 0]
"""

import argparse
import importlib
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from posthoc.cli import main as posthoc
from posthoc.training.folder import RunFolder

BATCH, LAST_STEPS = 16, 8
SETTINGS = [
    *("model.channels=8", "model.multipliers=[1,2]", "model.blocks=0", "model.dropout=0.1", "data.flip=true"),
    *(f"train.batch={BATCH}", "train.micro_batch=8", "checkpoint.keep=1", f"checkpoint.every={2 * BATCH}"),
    *(f"snapshot.every={3 * BATCH}", f"log.every={BATCH}", "preview.every=0", "sweep.enabled=false"),
]


def train(folder, samples):
    torch.set_num_threads(1)
    with (folder.parent / f"{folder.name}.log").open("a") as log:
        os.dup2(log.fileno(), 2)
    posthoc(["train", "digits", *SETTINGS, f"train.samples={samples}", "--out", str(folder)])


def start(folder, samples):
    # A fork spares each of the many launches the imports.
    process = multiprocessing.get_context("fork").Process(target=train, args=(folder, samples))
    process.start()
    return process


def is_saving(run):
    return any(run.path.glob("*/.partial-*"))


def kill_once(run, samples, chance, during_save):
    """Returns whether the kill left a half-written save behind."""

    def logged():
        return run.metrics.stat().st_mtime_ns if run.metrics.exists() else 0

    before, process = logged(), start(run.path, samples)
    if during_save or chance.random() < 0.8:
        while process.is_alive() and logged() == before:
            time.sleep(0.002)
    time.sleep(chance.uniform(0, 0.6))
    while during_save and process.is_alive() and not is_saving(run):
        time.sleep(0.0002)
    process.kill()
    process.join()
    if process.exitcode != -9:
        sys.exit(f"training ended by itself, with status {process.exitcode}: see {run.path}.log")
    return is_saving(run)


def stored_tensors(run):
    files = [*run.snapshot_files(), *run.checkpoint_folders()[-1].glob("*.safetensors")]
    return {(path.name, name): tensor for path in files for name, tensor in load_file(path).items()}


def soak(folder, kills, seed):
    for module in ("posthoc.launch", "sklearn.datasets", "torch._dynamo"):
        importlib.import_module(module)
    chance = random.Random(seed)
    broken, unbroken = RunFolder(folder / "broken"), RunFolder(folder / "unbroken")
    # The run's length does not enter its schedule, so the end can be set once the kills are done.
    in_saves = sum(kill_once(broken, 10**9, chance, during_save=kill % 2) for kill in range(kills))
    samples = max(row["samples"] for row in broken.read_metrics()) + LAST_STEPS * BATCH
    for run in (broken, unbroken):
        process = start(run.path, samples)
        process.join()
        if process.exitcode:
            sys.exit(f"training failed: see {run.path}.log")
    ours, theirs = stored_tensors(broken), stored_tensors(unbroken)
    differing = ours.keys() ^ theirs.keys() or [
        key for key in ours if not torch.equal(ours[key], theirs[key])
    ]
    losses = [[(row["samples"], row["loss"]) for row in run.read_metrics()] for run in (broken, unbroken)]
    print(f"{kills} kills, {in_saves} of them during a save, over {samples // BATCH} steps")
    print(f"{len(differing)} of {len(theirs)} stored tensors differ; same loss log: {losses[0] == losses[1]}")
    return not differing and losses[0] == losses[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    scratch = tempfile.mkdtemp(prefix="posthoc-soak-")
    if not soak(Path(scratch), options.kills, options.seed):
        sys.exit(f"the runs differ: see {scratch}")
    shutil.rmtree(scratch)
