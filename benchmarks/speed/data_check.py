"""`posthoc data check` on 50,000 small JPEGs as a whole process: the first time, and again."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def write_pictures(folder, count):
    random = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"class{number % 10}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(path)


def timed(folder, cache):
    """Wall and CPU seconds. Windows does not report the second."""
    command = [sys.executable, "-m", "posthoc", "data", "check", str(folder)]
    began, before = time.perf_counter(), os.times()
    subprocess.run(command, env=os.environ | {"POSTHOC_CACHE": str(cache)}, check=True, capture_output=True)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return time.perf_counter() - began, cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache = Path(scratch, "pictures"), Path(scratch, "cache")
        write_pictures(folder, options.count)
        for label in ("first", "second", "third"):
            wall, cpu = timed(folder, cache)
            print(f"{label:<7} {wall:5.1f} s, {cpu:5.1f} s of CPU")


if __name__ == "__main__":
    main()
