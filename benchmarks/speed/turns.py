"""Timing loops against each other. Each has a process, and they take short turns, so that a change in the
machine's load meets all alike."""

import argparse
import json
import multiprocessing
import statistics
import time

import torch

# Image size, batch and architecture. `small` is the fashion-mnist recipe, `attention` a wider U-Net, and
# `large` EDM2-XS, for a GPU.
SIZES = {
    "small": (28, 32, {"channels": 16, "multipliers": [1, 2, 3], "blocks": 0, "attention": []}),
    "attention": (16, 16, {"channels": 32, "multipliers": [1, 2], "blocks": 1, "attention": [8]}),
    "large": (64, 32, {"channels": 128, "multipliers": [1, 2, 3, 4], "blocks": 3, "attention": [16, 8]}),
}


def arguments(description, repeats, turns):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    precisions = ["fp32", "bf16", "fp16"]
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=precisions, default="fp32", help="of both sides")
    parser.add_argument("--plain-precision", choices=precisions, help="of the plain loop, if it is to differ")
    parser.add_argument("--repeats", type=int, default=repeats, help="in a turn")
    parser.add_argument("--turns", type=int, default=turns)
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, for a busy machine")
    parser.add_argument("--json", action="store_true")
    return parser


class Turns:
    """Told of each repeat. Every few it reports their time and waits to be told to go on."""

    def __init__(self, pipe, options):
        self.pipe, self.options, self.repeats, self.began = pipe, options, 0, 0.0

    def advance(self):
        self.repeats += 1
        if self.repeats % self.options.repeats:
            return
        if self.options.device != "cpu":
            torch.accelerator.synchronize()
        clock = time.process_time if self.options.cpu_time else time.perf_counter
        self.pipe.send((clock() - self.began) / self.options.repeats)
        if not self.pipe.recv():
            raise SystemExit
        self.began = clock()


def measure(loops, options):
    """Seconds a repeat in each turn, by the loop's name. The first turn warms up, and does not count."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for loop in loops:
        pipes[loop.__name__], far_end = context.Pipe()
        processes.append(context.Process(target=loop, args=(Turns(far_end, options), options)))
        processes[-1].start()
        far_end.close()
    for pipe in pipes.values():
        pipe.recv()
    seconds = {name: [] for name in pipes}
    for _ in range(options.turns):
        for name, pipe in pipes.items():
            time.sleep(0.05)  # Lets the last one's threads stop spinning.
            pipe.send(True)
            seconds[name].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    return seconds


def ratio(numerators, denominators):
    low, median, high = statistics.quantiles(a / b for a, b in zip(numerators, denominators, strict=True))
    return {"median": round(median, 3), "lower_quartile": round(low, 3), "upper_quartile": round(high, 3)}


def report(figures, options):
    conditions = {key: getattr(options, key) for key in ("size", "device", "precision")}
    figures = conditions | {"plain_precision": options.plain_precision or options.precision} | figures
    print(json.dumps(figures) if options.json else "\n".join(f"{k}: {v}" for k, v in figures.items()))
