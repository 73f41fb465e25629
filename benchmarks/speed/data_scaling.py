"""Start-up time and memory from 10,000 to 100,000 files, and the cost of resuming late.

python -m benchmarks.speed.data_scaling [--counts 10000 100000]

Each figure comes from a fresh process, after its imports. "First" checks every file; "again" finds
that check in the cache. The cache of decoded images, which has a fixed bound, is off. Needs Linux.
"""

import argparse
import io
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.data.stream import Stream


def write_files(folder, count):
    random = np.random.default_rng(0)
    contents = []
    for _ in range(100):
        Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            file := io.BytesIO(), "PNG"
        )
        contents.append(file.getvalue())
    for label in range(100):
        (folder / f"class{label}").mkdir(parents=True)
        for number in range(count // 100):
            (folder / f"class{label}/{number}.png").write_bytes(contents[number % 100])


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(folder):
    before, began = megabytes("VmRSS"), time.perf_counter()
    stream = Stream(open_data(DataConfig(path=folder, memory=0)), workers=0)
    next(stream.batches(0, 128))
    start_up, memory = time.perf_counter() - began, megabytes("VmHWM") - before
    resumes = []
    for position in (10**6, 10**12):
        began = time.perf_counter()
        next(stream.batches(position, 128))
        resumes.append((time.perf_counter() - began) * 1e3)
    return start_up, memory, *resumes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    print("  files  start  seconds  peak MB  first batch at 1e6, at 1e12 (ms)")
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["POSTHOC_CACHE"] = f"{scratch}/cache"
            write_files(folder := Path(scratch, "set"), count)
            for start in ("first", "again"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    seconds, memory, early, late = fresh.submit(measure, folder).result()
                print(f"{count:7}  {start}  {seconds:7.2f}  {memory:7.1f}  {early:.0f}, {late:.0f}")


if __name__ == "__main__":
    main()
