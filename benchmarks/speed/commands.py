"""Each command and its Python twin as a whole process, on a small and a large input, beside a peer.

python -m benchmarks.speed.commands FOLDER [--only CASE ...] [--sizes 1 10]

FOLDER gets the inputs, which later runs reuse. A process starts with no cache, unless its case
says "again". The peers need diffusers and torch-fidelity. The sweeps of models have benchmarks of their own.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.speed.command_cases import CASES, write_inputs


def child(role, name, size):
    if role == "inputs":
        write_inputs(size)
    elif role == "peer":
        CASES[name].peer(size)
    else:
        import posthoc

        CASES[name].twin(posthoc, size)


def seconds(arguments, folder, is_warm=False):
    for name in ("out", "out.zip", *([] if is_warm else ["cache"])):
        shutil.rmtree(folder / name) if (folder / name).is_dir() else (folder / name).unlink(missing_ok=True)
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"POSTHOC_CACHE": str(folder / "cache"), "PYTHONPATH": os.pathsep.join(paths)}
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - began


def as_child(role, name, size):
    return ["-m", __spec__.name, ".", "--child", role, "--only", name, "--sizes", str(size)]


def times_of(name, size, folder):
    case = CASES[name]
    command = ["-m", "posthoc", *case.command(size).split()]
    if case.is_warm:
        seconds(command, folder)
    return (
        seconds(command, folder, case.is_warm),
        seconds(as_child("twin", name, size), folder, case.is_warm) if case.twin else None,
        seconds(as_child("peer", name, size), folder),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        child(options.child, options.only[0], options.sizes[0])
        return
    compileall.compile_dir(Path(__file__).parents[2] / "src", quiet=1)  # as installing it does
    folders = {size: options.folder.resolve() / str(size) for size in options.sizes}
    for size, folder in folders.items():
        if not (folder / "inception.pth").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            seconds(as_child("inputs", options.only[0], size), folder)
    print("| Seconds, small and large | Command | Python | Peer or floor | Which is |\n|---|---|---|---|---|")
    for name in options.only:
        columns = zip(*(times_of(name, size, folder) for size, folder in folders.items()), strict=True)
        cells = [", ".join(f"{value:.1f}" for value in column if value) for column in columns]
        print(f"| {name} | {' | '.join(cells)} | {CASES[name].peer.__name__.replace('_', ' ')} |", flush=True)


if __name__ == "__main__":
    main()
