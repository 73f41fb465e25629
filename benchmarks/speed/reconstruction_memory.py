"""Peak memory of `posthoc reconstruct` above its imports, from safetensors. Linux only.

python -m benchmarks.speed.reconstruction_memory FOLDER      # needs up to 40 GB, freed afterwards
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.data_sets.reconstruction_inputs import write_snapshots

# parameters, snapshots, lengths
CASES = {
    "base": (31_000_000, 64, "0.01,0.015,...,0.25"),
    "parameters": (310_000_000, 8, "0.075,0.15"),
    "snapshots": (31_000_000, 640, "0.01,0.015,...,0.25"),
    "snapshots-small": (3_100_000, 640, "0.01,0.015,...,0.25"),
}
CHILD = """
import atexit, re, sys
import posthoc.ema.reconstruction
from posthoc.cli import main
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
imports = peak()
atexit.register(lambda: print(f"{peak() - imports:.0f} MB above the imports' {imports:.0f} MB"))
main(sys.argv[1:])
"""


def measure(inputs, out, lengths):
    arguments = ["reconstruct", "--indir", inputs, "--outdir", out, "--outstd", lengths, "--dtype", "float16"]
    child = subprocess.run([sys.executable, "-c", CHILD, *arguments], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout.splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    for parameters, count, lengths in map(CASES.get, options.only):
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            write_snapshots(Path(scratch), parameters, count)
            result = measure(Path(scratch, "safetensors"), Path(scratch, "out"), lengths)
            print(f"{parameters:,} parameters, {count} snapshots, stds {lengths}: {result}", flush=True)


if __name__ == "__main__":
    main()
