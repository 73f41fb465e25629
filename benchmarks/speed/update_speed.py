"""One update of two averages, against ema-pytorch's PostHocEMA at update_every=1.

python -m benchmarks.speed.update_speed [--device cuda] [--cpu-time] [--json]
"""

import argparse
import json
import statistics
import tempfile
import time

import torch
from ema_pytorch import PostHocEMA

from benchmarks.data_sets.reconstruction_inputs import STDS, network
from posthoc import Averager


def seconds(update, device, clock):
    began = clock()
    update()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return clock() - began


def compare(parameters, device, folder, clock):
    model = network(parameters).to(device)
    ours = Averager(model, STDS)
    theirs = PostHocEMA(
        model, sigma_rels=STDS, update_every=1, checkpoint_every_num_steps="manual", checkpoint_folder=folder
    ).to(device)
    updates = (lambda: ours.update(64), theirs.update)
    turns = [[seconds(update, device, clock) for update in updates] for _ in range(60)]
    our_ms, their_ms = (statistics.median(times) * 1000 for times in zip(*turns[10:], strict=True))
    return {"posthoc ms": our_ms, "ema-pytorch ms": their_ms, "ratio": our_ms / their_ms}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--millions", nargs="+", type=int, default=[1, 31, 125], help="of parameters")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as scratch:
        results = {
            f"{n}M parameters": compare(n * 10**6, options.device, scratch, clock) for n in options.millions
        }
    if options.json:
        print(json.dumps(results))
    else:
        for size, figures in results.items():
            print(f"{size}: " + ", ".join(f"{name} {value:.2f}" for name, value in figures.items()))
