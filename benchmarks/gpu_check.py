"""The device tests and the speed benchmarks on this machine's GPU, as a table to paste into a report.

    python benchmarks/gpu_check.py [--only PART ...] [--device cpu] [--logs FOLDER]

It needs no network. It first names the packages that are missing, and runs every part that it can.
A part that fails or cannot run does not stop the others, and the exit status is then 1.
"""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter, defaultdict
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
# Each prints a JSON object as its last line.
BENCHMARKS = {
    "sampling": "sampling_speed --precision bf16 --size large",
    "training": "training_speed --precision bf16 --size large",
    "compiled": "training_speed --precision bf16 --size large --compile",
    "update": "update_speed",
    "reconstruction": "reconstruction_device",
}
PARTS = ("tests", *BENCHMARKS)
NEEDS = {"tests": ["pytest"], "update": ["ema-pytorch"]}
"""Beside the package's own requirements."""
OPTIONAL = ["diffusers", "transformers", "peft", "datasets", "av", "onnx", "onnxscript", "onnxruntime"]
"""The tests that need one of these are skipped without it."""
MOST_TEST_WORKERS = 8
CELL_WIDTH = 160


def missing(packages):
    def is_installed(package):
        return any(metadata.distributions(name=package))

    return [package for package in packages if not is_installed(package)]


def required():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [re.match(r"[\w.-]+", requirement)[0] for requirement in project["dependencies"]]


def say_what_is_missing(parts):
    needs = {"posthoc itself": required()} | {f"the part '{part}'": NEEDS.get(part, ()) for part in parts}
    if "tests" in parts:
        needs["some tests, which are skipped"] = OPTIONAL
    for user, packages in needs.items():
        if lacking := missing(packages):
            print(f"Missing for {user}: pip install {' '.join(lacking)}", flush=True)


def run(arguments, log):
    """Run Python with this checkout's source. All that it prints goes to `log`."""
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}
    with log.open("w") as errors:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
    with log.open("a") as file:
        file.write(done.stdout)
    return done


def failure(log):
    return "FAILED: " + log.read_text().strip().rpartition("\n")[2]


def rows_of_report(report):
    """One row for each test function, and one for each case that failed or was skipped."""
    outcomes, details = defaultdict(Counter), []
    for case in ElementTree.parse(report).iter("testcase"):
        name = case.get("name").removeprefix("test_").replace("_", " ")
        reason = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        outcome = "passed" if reason is None else "skipped" if reason.tag == "skipped" else "FAILED"
        outcomes[name.partition("[")[0]][outcome] += 1
        if reason is not None:
            details.append((name, f"{outcome}: {reason.get('message')}"))
    totals = [
        (name, ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        for name, counts in sorted(outcomes.items())
    ]
    return totals + sorted(details)


def device_tests(log):
    report = log.with_suffix(".xml")
    report.unlink(missing_ok=True)
    workers = min(max(os.cpu_count() // 2, 1), MOST_TEST_WORKERS)
    options = [f"--junitxml={report}", "--tb=short"]
    if not missing(["pytest-xdist"]):
        options += [f"--numprocesses={workers}", "--dist=worksteal"]
    done = run(["-m", "pytest", "tests/devices", "--quiet", *options], log)
    rows = rows_of_report(report) if report.exists() else []
    return done.returncode == 0, rows or [("", failure(log))]


def figure_rows(figures, prefix=""):
    for name, value in figures.items():
        if isinstance(value, dict):
            yield from figure_rows(value, f"{prefix}{name}, ")
        else:
            yield prefix + name, f"{value:.4g}" if isinstance(value, float) else str(value)


def benchmark(part, device, log):
    script, *options = shlex.split(BENCHMARKS[part])
    done = run(["-m", f"benchmarks.speed.{script}", *options, "--device", device, "--json"], log)
    if done.returncode:
        return False, [("", failure(log))]
    return True, list(figure_rows(json.loads(done.stdout.splitlines()[-1])))


def print_row(*cells):
    cells = [" ".join(cell.split())[:CELL_WIDTH].replace("|", "/") for cell in cells]
    print(f"| {' | '.join(cells)} |", flush=True)


def check(parts, device, logs):
    """Print the table, and return whether every part succeeded."""
    print_row("Part", "Item", "Result")
    print_row("---", "---", "---")
    succeeded = []
    for part in parts:
        began, log = time.perf_counter(), logs / f"{part}.log"
        if lacking := missing(NEEDS.get(part, ())):
            success, rows = False, [("", f"NOT RUN: it needs {', '.join(lacking)}")]
        elif part == "tests":
            success, rows = device_tests(log)
        else:
            success, rows = benchmark(part, device, log)
        for row in rows:
            print_row(part, *row)
        print_row(part, "took", f"{time.perf_counter() - began:.0f} s")
        succeeded.append(success)
    return all(succeeded)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", action="extend", choices=PARTS)
    parser.add_argument("--logs", type=Path, help="for each part's whole output; by default a new folder")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the check itself"
    )
    options = parser.parse_args()
    parts = options.only or PARTS
    say_what_is_missing(parts)
    if missing(["torch"]):
        sys.exit("Nothing can run without torch.")
    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no CUDA GPU here, so nothing was checked. "
            "`make test` runs the device tests on a simulated one."
        )
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="gpu-check-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    name = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if options.device == "cuda" else "CPU"
    print(
        f"{name}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, {platform.system()}, {os.cpu_count()} CPU cores\n"
    )
    if not check(parts, options.device, logs):
        sys.exit(f"\nSome parts failed or did not run. Their whole output is in {logs}.")


if __name__ == "__main__":
    main()
