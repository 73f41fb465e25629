"""49 lengths from 64 float16 snapshots, with the matrix product on a device and on the CPU.

    python -m benchmarks.speed.reconstruction_device [--device cuda] [--json]

Both run in this process, on inputs in the page cache. It fails if their results differ beyond rounding.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.data_sets.reconstruction_inputs import write_snapshots
from posthoc.cli import app

SNAPSHOTS, LENGTHS = 64, "0.010,0.015,...,0.250"


def seconds(inputs, out, device):
    """The second of two runs: the first also starts the device."""
    command = ["reconstruct", "--indir", inputs, "--outdir", out, "--outstd", LENGTHS, "--dtype", "float16"]
    for _ in range(2):
        shutil.rmtree(out, ignore_errors=True)
        began = time.perf_counter()
        app.main([*map(str, command), "--device", device], standalone_mode=False)
    return time.perf_counter() - began


def compare(folder, parameters, device):
    write_snapshots(folder, parameters, SNAPSHOTS)
    on_cpu = seconds(folder / "safetensors", folder / "cpu", "cpu")
    on_device = seconds(folder / "safetensors", folder / "device", device)
    first, *_, last = sorted((folder / "cpu").glob("*.safetensors"))
    for path in (first, last):
        torch.testing.assert_close(load_file(folder / "device" / path.name), load_file(path))
    return {"seconds on the CPU": on_cpu, "seconds on the device": on_device}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--parameters", type=int, default=31_000_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = compare(Path(scratch), options.parameters, options.device)
    print(json.dumps(figures, indent=None if options.json else 2))
