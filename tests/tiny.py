"""Runs that take a fraction of a second."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from posthoc.launch import Launch
from posthoc.training.folder import RunFolder

LOOP = [
    *("train.batch=8", "train.samples=48", "schedule.warmup=0", "schedule.decay_start=16"),
    *(
        "checkpoint.every=16",
        "snapshot.every=16",
        "preview.every=0",
        "preview.count=2",
        "sweep.enabled=false",
    ),
]
DIGITS = ["digits", *LOOP, "model.channels=8", "model.multipliers=[1,2]", "model.blocks=0", "sample.steps=2"]
LEARNED = [*DIGITS, "train.samples=160", "optimizer.lr=0.2"]  # Its samples differ by class and length.
ENLARGER = [
    "fashion-super-resolution",
    *DIGITS[1:],
    "data.path=digits",
    "data.holdout=16",
    "loss.source_dropout=0.2",
]
STUDENT = ["digits-distill", *LOOP, "loss.pairs=40"]
FLOW = ["digits-flow", *LOOP, "model.width=8", "model.depth=2", "optimizer.name=muon", "sample.steps=2"]
PHOTOS = [
    *("diffusion", *LOOP, "data.path=digits", "data.resolution=20", "loss.augment.probability=0.2"),
    *(
        "model.channels=8",
        "model.head_channels=8",
        "model.blocks=0",
        "sample.steps=2",
        "train.precision=fp32",
    ),
]
TOYS = Path(__file__).with_name("toys.py")


def train(out, recipe, *overrides):
    """For tests of training itself. A test that only needs some run asks the `runs` fixture."""
    Launch.read(str(recipe), [str(override) for override in overrides]).train(out)
    return out


def toy(folder, task="Regression", **params):
    """Arguments that train a task of toys.py on the digits."""
    config = folder / "toy.yaml"
    config.write_text(
        f"task: {{target: '{TOYS}:{task}', params: {params}}}\n"
        "data: {path: digits}\noptimizer: {lr: 0.01}\nschedule: {kind: inverse_sqrt}\n"
    )
    return [config, *LOOP]


def checkpoint(run, index=-1):
    return load_file(RunFolder(run).checkpoint_folders()[index] / "state.safetensors")


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def flat(tensors, prefix=""):
    return torch.cat([tensors[k].double().flatten() for k in sorted(tensors) if k.startswith(prefix)])
