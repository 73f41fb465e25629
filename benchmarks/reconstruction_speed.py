"""Whole processes side by side: `posthoc reconstruct`, EDM2's method, ema-pytorch, and only moving the bytes.

    python benchmarks/reconstruction_speed.py FOLDER [--only NAME ...]

FOLDER gets 12 GB of inputs, which later runs reuse, and 3 GB of outputs. The inputs are read once before
each timing, so every contender finds them in the page cache.
"""

import argparse
import copy
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FORMATS = ("safetensors", "pickle", "ema-pytorch")
LENGTHS = {1: [0.075], 49: [round(0.01 + 0.005 * step, 3) for step in range(49)]}


def with_posthoc(inputs, out, stds, _):
    from posthoc.cli import main

    lengths = ",".join(map(str, stds))
    main(
        [
            "reconstruct",
            "--indir",
            str(inputs),
            "--outdir",
            str(out),
            "--outstd",
            lengths,
            "--dtype",
            "float16",
        ]
    )


def with_edm2_method(inputs, out, stds, _):
    """Load each file, convert it to float32, add it to each of 8 outputs tensor by tensor."""
    import torch
    from safetensors.torch import load_file, save_file

    from posthoc.ema.profiles import PowerProfile
    from posthoc.ema.solver import solve

    paths, pickled = sorted(inputs.iterdir()), inputs.name == "pickle"
    sources = [
        (int(p.stem.split("-")[-2]), PowerProfile.from_std(float(p.stem.split("-")[-1]))) for p in paths
    ]
    targets = [PowerProfile.from_std(std) for std in stds]
    matrix = solve(sources, sources[-1][0], targets, solver="paper").coefficients
    for start in range(0, len(stds), 8):
        rows, sums = matrix[start : start + 8], []
        for column, path in enumerate(paths):
            if pickled:
                with path.open("rb") as file:
                    module = pickle.load(file)["ema"].to(torch.float32)
                weights = module.state_dict()
            else:
                weights = {name: tensor.float() for name, tensor in load_file(path).items()}
            sums = sums or [{name: torch.zeros_like(w) for name, w in weights.items()} for _ in rows]
            for total, row in zip(sums, rows, strict=True):
                for name, weight in weights.items():
                    total[name] += weight * float(row[column])
        for total, std in zip(sums, stds[start:], strict=False):
            if pickled:
                result = copy.deepcopy(module).half()
                result.load_state_dict(total)
                with (out / f"{std}.pkl").open("wb") as file:
                    pickle.dump({"ema": result}, file)
            else:
                save_file({name: tensor.half() for name, tensor in total.items()}, out / f"{std}.safetensors")


def with_ema_pytorch(inputs, out, stds, parameters):
    import torch
    from ema_pytorch import PostHocEMA
    from reconstruction_inputs import STDS, network

    ema = PostHocEMA(network(parameters), sigma_rels=STDS, update_every=1, checkpoint_folder=inputs)
    for std in stds:
        torch.save(ema.synthesize_ema_model(sigma_rel=std).ema_model.half().state_dict(), out / f"{std}.pt")


def read_through(path):
    buffer = bytearray(2**18)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def bytes_only(inputs, out, stds, _):
    paths, block = sorted(inputs.iterdir()), os.urandom(2**18)

    def write(std):
        with (out / str(std)).open("wb", buffering=0) as file:
            for _ in range(0, paths[0].stat().st_size, len(block)):
                file.write(block)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(read_through, paths))
        list(pool.map(write, stds))


CONTENDERS = {
    "posthoc": (with_posthoc, FORMATS[:2], (1, 49)),
    "edm2": (with_edm2_method, FORMATS[:2], (1, 49)),
    "ema-pytorch": (with_ema_pytorch, FORMATS[2:], (1,)),  # It starts afresh for each length.
    "bytes": (bytes_only, FORMATS[:1], (1, 49)),
}


def contend(name, inputs, out, count, parameters):
    """In the child: print how long torch took to import, and when the work ended."""
    began = time.perf_counter()
    if name != "bytes":
        import torch  # noqa: F401
    print(time.perf_counter() - began, flush=True)
    try:
        CONTENDERS[name][0](Path(inputs), Path(out), LENGTHS[int(count)], int(parameters))
    except SystemExit as stop:
        assert not stop.code
    print(time.time(), flush=True)


def timed(name, inputs, count, parameters):
    """Seconds for the whole process, and without importing and unloading torch."""
    out = inputs.parent / "out"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    for path in inputs.iterdir():
        read_through(path)
    command = [sys.executable, __file__, "--child", name, inputs, out, str(count), str(parameters)]
    began = time.time()
    child = subprocess.run(command, capture_output=True, text=True)
    whole, lines = time.time() - began, child.stdout.splitlines()
    assert child.returncode == 0 and len(list(out.iterdir())) == count, child.stderr
    shutil.rmtree(out)
    return whole, float(lines[-1]) - began - float(lines[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--lengths", nargs="*", type=int, choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--parameters", type=int, default=31_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="of all but EDM2's method for 49 lengths")
    options = parser.parse_args()
    if not options.folder.exists():
        from reconstruction_inputs import write_snapshots

        write_snapshots(options.folder, options.parameters, 64, FORMATS)
        os.sync()
    print("lengths  input        contender    whole process  without torch's import (median s)")
    for count in options.lengths:
        for kind in FORMATS:
            for name in options.only:
                if kind in CONTENDERS[name][1] and count in CONTENDERS[name][2]:
                    repeats = 1 if (name, count) == ("edm2", 49) else options.repeats
                    runs = [
                        timed(name, options.folder / kind, count, options.parameters) for _ in range(repeats)
                    ]
                    whole, net = map(statistics.median, zip(*runs, strict=True))
                    print(f"{count:7}  {kind:11}  {name:11}  {whole:13.2f}  {net:22.2f}", flush=True)


if __name__ == "__main__":
    contend(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
