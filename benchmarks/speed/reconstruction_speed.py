"""Whole processes side by side: `posthoc reconstruct`, load-and-add, and only moving the bytes.

    python -m benchmarks.speed.reconstruction_speed FOLDER [--cases INPUT:LENGTHS ...]

FOLDER gets 4 GB for each kind of input, which later runs reuse, and 3 GB of outputs. The inputs are read once
before each timing, so every contender finds them in the page cache. Load-and-add is the usual method,
written here. Its outputs are compared with posthoc's.
"""

import argparse
import compileall
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INPUTS = ("folders", "pickle", "safetensors", "ema-pytorch")
LENGTHS = {1: [0.075], 49: [round(0.01 + 0.005 * step, 3) for step in range(49)]}
TARGETS = {"folders:49": 10, "pickle:49": 15, "pickle:1": 4}  # times as quick as load-and-add
SNAPSHOTS, OUTPUTS_IN_A_PASS = 64, 8


def load_and_add(inputs, out, stds):
    """Load each file, convert it to float32, add it to each of 8 outputs tensor by tensor."""
    import copy
    import pickle

    import torch
    from safetensors.torch import load_file, save_file

    from posthoc.ema.profiles import PLAIN, PowerProfile
    from posthoc.ema.solver import solve

    pickled, plain = inputs.name == "pickle", inputs.name == "folders"

    def average_in(path):
        if plain:
            return int(path.name.split("-")[-1]), PLAIN
        *_, end, std = path.stem.split("-")
        return int(end), PowerProfile.from_std(float(std))

    paths = sorted(inputs.iterdir(), key=lambda path: average_in(path)[0])
    sources, targets = list(map(average_in, paths)), list(map(PowerProfile.from_std, stds))
    matrix = solve(sources, sources[-1][0], targets, solver="drift" if plain else "paper").coefficients
    for start in range(0, len(stds), OUTPUTS_IN_A_PASS):
        rows, sums = matrix[start : start + OUTPUTS_IN_A_PASS], []
        for column, path in enumerate(paths):
            if pickled:
                with path.open("rb") as file:
                    module = pickle.load(file)["ema"].to(torch.float32)
                weights = module.state_dict()
            else:
                stored = load_file(path / "model.safetensors" if plain else path)
                weights = {name: tensor.float() for name, tensor in stored.items()}
            sums = sums or [{name: torch.zeros_like(w) for name, w in weights.items()} for _ in rows]
            for total, row in zip(sums, rows, strict=True):
                for name, weight in weights.items():
                    total[name] += weight * float(row[column])
        for total, std in zip(sums, stds[start:], strict=False):
            if pickled:
                result = copy.deepcopy(module).half()
                result.load_state_dict(total)
                with (out / f"{std:.3f}.pkl").open("wb") as file:
                    pickle.dump({"ema": result}, file)
            else:
                halves = {name: tensor.half() for name, tensor in total.items()}
                save_file(halves, out / f"{std:.3f}.safetensors")


def with_ema_pytorch(inputs, out, stds):
    import torch
    from ema_pytorch import PostHocEMA

    from benchmarks.data_sets.reconstruction_inputs import STDS, network

    model = network(int(inputs.parent.name))
    ema = PostHocEMA(model, sigma_rels=STDS, update_every=1, checkpoint_folder=inputs)
    for std in stds:
        torch.save(ema.synthesize_ema_model(sigma_rel=std).ema_model.half().state_dict(), out / f"{std}.pt")


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".json")


def read_through(path):
    buffer = bytearray(2**18)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def durable_bytes(inputs, out, stds):
    paths, block = files_in(inputs), os.urandom(2**18)

    def write(std):
        with (out / str(std)).open("wb", buffering=0) as file:
            for _ in range(0, paths[0].stat().st_size, len(block)):
                file.write(block)
            os.fsync(file.fileno())

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(read_through, paths))
        list(pool.map(write, stds))


CHILDREN = {
    "load-and-add": load_and_add,
    "ema-pytorch": with_ema_pytorch,
    "durable bytes": durable_bytes,
}


def command(name, inputs, out, count):
    if name != "posthoc":
        return [sys.executable, "-m", __spec__.name, "--child", name, inputs, out, str(count)]
    places = ["--indir", inputs, "--outdir", out, "--outstd", ",".join(map(str, LENGTHS[count]))]
    more = {"safetensors": ["--dtype", "float16"], "ema-pytorch": ["--sigma_rels", "0.05,0.1"]}
    more["ema-pytorch"] += ["--update_every", "1"]
    return [sys.executable, "-m", "posthoc", "reconstruct", *places, *more.get(inputs.name, [])]


def timed(name, inputs, count):
    """Seconds for the whole process, a few thousand weights of each output, and its user and system time."""
    from posthoc.weights.entries import read_entries
    from posthoc.weights.files import open_weight_file

    out = inputs.parent / "out"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    for path in files_in(inputs):
        read_through(path)
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    child = subprocess.run(command(name, inputs, out, count), capture_output=True, text=True)
    seconds = time.perf_counter() - began
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = f"{after.ru_utime - before.ru_utime:.1f} + {after.ru_stime - before.ru_stime:.1f}"
    assert child.returncode == 0 and len(files_in(out)) == count, child.stderr
    weights = []
    for path in files_in(out) if name in ("posthoc", "load-and-add") else ():
        first = {key: entry for key, entry in open_weight_file(path).entries.items() if key == "0.conv0"}
        weights += read_entries(first).values()
    shutil.rmtree(out)
    return seconds, weights, cpu


def run_case(inputs, count, repeats):
    import torch

    baseline = "ema-pytorch" if inputs.name == "ema-pytorch" else "load-and-add"
    seconds, weights = {}, {}
    for name in ("posthoc", baseline, "durable bytes"):
        is_slow = count > 1 and name != "posthoc"
        runs = [timed(name, inputs, count) for _ in range(1 if is_slow else repeats)]
        times, weights[name] = [run[0] for run in runs], runs[0][1]
        seconds[name] = statistics.median(times)
        cpu = ", ".join(run[2] for run in runs)
        spread = f"({min(times):.2f} to {max(times):.2f})" if times[1:] else ""
        print(f"  {name:14}{seconds[name]:7.2f} s  {spread}  user + system: {cpu}", flush=True)
    target = TARGETS.get(f"{inputs.name}:{count}")
    print(f"  {seconds[baseline] / seconds['posthoc']:.1f} times as quick as {baseline}", end="")
    print(f" (target: {target})" if target else "")
    print(f"  {seconds['posthoc'] / seconds['durable bytes']:.1f} times the durable bytes, imports included")
    if weights[baseline]:
        ours, theirs = (torch.stack(weights[name]).float().flatten(1) for name in ("posthoc", baseline))
        differences = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
        print(
            f"  outputs differ by {differences.median():.1e} of their norm, at most {differences.max():.1e}"
        )


def main():
    import posthoc
    from benchmarks.data_sets.reconstruction_inputs import write_snapshots

    cases = [f"{kind}:{count}" for kind in INPUTS for count in LENGTHS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="*", choices=cases, default=list(TARGETS))
    parser.add_argument("--parameters", type=int, default=31_000_000)
    parser.add_argument("--repeats", type=int, default=2, help="of posthoc, and of the others for one length")
    options = parser.parse_args()
    folder, chosen = options.folder / str(options.parameters), [case.split(":") for case in options.cases]
    if missing := {kind for kind, _ in chosen if not (folder / kind).exists()}:
        write_snapshots(folder, options.parameters, SNAPSHOTS, tuple(missing))
        os.sync()
    compileall.compile_dir(Path(posthoc.__file__).parent, quiet=1)  # as installing it does
    for kind, count in chosen:
        print(f"{count} length(s) from {kind}: {SNAPSHOTS} of {options.parameters:,} float16 parameters")
        run_case(folder / kind, int(count), options.repeats)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child, inputs, out, count = sys.argv[2:]
        CHILDREN[child](Path(inputs), Path(out), LENGTHS[int(count)])
    else:
        main()
