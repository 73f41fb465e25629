"""The sweep of checkpoints against what people do by hand, on test data that nothing saw.

    python -m benchmarks.quality.checkpoints FOLDER [--tuning] [--orders N] [--only NAME ...]

The rivals are the best checkpoint, the mean of the last k with k tuned, and the greedy soup. Each chooses on
all of the validation data, and the sweep is compared with whichever of them does best on the test data.
Each run is swept with its validation examples in several orders. A second call reuses the runs in FOLDER.
"""

import argparse
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import posthoc
from benchmarks.data_sets.checkpoint_runs import HELD_BACK, TUNING
from posthoc.metrics.estimate import Estimate


def rivals(run):
    """Each rival's losses on the test data, and the passes over the validation data that all took."""

    def mean(members):
        if len(members) == 1:
            return run.states[members[0]]
        weights = {name: sum(run.states[n][name] for n in members) / len(members) for name in run.states[0]}
        return run.recompute(weights) if run.has_statistics else weights

    @cache
    def score(*members):
        return float(run.losses(mean(members), "valid").mean())

    everyone = range(len(run.states))
    order = sorted(everyone, key=score)
    soup = order[:1]
    for number in order[1:]:
        if score(*sorted([*soup, number])) <= score(*soup):
            soup = sorted([*soup, number])
    last = min((everyone[-count:] for count in range(1, len(everyone) + 1)), key=lambda some: score(*some))
    chosen = {"best checkpoint": order[:1], "last k": last, "greedy soup": soup}
    tested = {name: Estimate.mean_of(run.losses(mean(members), "test")) for name, members in chosen.items()}
    return tested, score.cache_info().currsize


def sweep(run, seed, out):
    """The winner's losses on the test data, and the record."""
    order = torch.randperm(run.sizes[1], generator=torch.Generator().manual_seed(seed))

    def loss(weights, indices):
        return run.losses(weights, "valid", order[indices])

    shutil.rmtree(out, ignore_errors=True)
    options = {"examples": len(order), "recompute": run.recompute if run.has_statistics else None}
    record = posthoc.sweep_checkpoints(run.folder, out, score=loss, maximize=False, show=False, **options)
    return Estimate.mean_of(run.losses(load_file(out / "best" / "model.safetensors"), "test")), record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tuning", action="store_true", help="The runs that the search was tuned on.")
    parser.add_argument("--orders", type=int, default=2)
    parser.add_argument("--only", nargs="+")
    arguments = parser.parse_args()
    runs, signs, passes = TUNING if arguments.tuning else HELD_BACK, [], []
    for name in arguments.only or runs:
        run = runs[name]
        run.open(arguments.folder / name)
        tested, their_passes = rivals(run)
        rival = min(tested, key=lambda name: tested[name].value)
        print(f"{name}: " + ", ".join(f"{name} {one.value:.4f}" for name, one in tested.items()))
        for seed in range(arguments.orders):
            ours, record = sweep(run, seed, arguments.folder / "sweep")
            gap = ours - tested[rival]
            signs.append(int(tested[rival].beats(ours)) - int(ours.beats(tested[rival])))
            passes.append((record["passes"], their_passes))
            print(
                f"  {gap.value:+.4f} ± {gap.margin:.4f} on the {rival}, in {record['passes']:.1f} passes "
                f"against {their_passes}: {record['winner']['label']}",
                flush=True,
            )
    ours, theirs = np.sum(passes, 0)
    print(f"Beyond the noise, better in {signs.count(-1)} and worse in {signs.count(1)} of {len(signs)}.")
    print(f"It took {ours / theirs:.0%} of the rivals' passes.")


if __name__ == "__main__":
    main()
