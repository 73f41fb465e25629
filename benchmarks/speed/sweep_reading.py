"""The bytes of snapshots that the digits recipe's sweep reads, today and in release b5885c6.

    python -m benchmarks.speed.sweep_reading FOLDER [key=value ...]

The release trains the run, with the given overrides. It needs strace.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.quality.choosing import command, source_of_release


def release(folder, *arguments, under=()):
    command(*arguments, source=source_of_release(folder, "b5885c6"), under=under)


def traced(log):
    return [
        "strace",
        "-f",
        "-y",
        "-s0",
        "--seccomp-bpf",
        "-e",
        "trace=read,pread64,preadv,preadv2",
        "-o",
        log,
    ]


def snapshot_bytes(log):
    return sum(int(count) for count in re.findall(r"/snapshots/.* = (\d+)$", log.read_text(), re.MULTILINE))


def main(folder, overrides):
    run, log = folder / "digits", folder / "reads.txt"
    release(folder, "train", "digits", *overrides, "sweep.enabled=false", "--out", run)
    stored = sum(path.stat().st_size for path in (run / "snapshots").iterdir())
    release(folder, "sweep", shutil.copytree(run, folder / "old-digits"), under=traced(log))
    before = snapshot_bytes(log)
    subprocess.run([*traced(log), sys.executable, "-m", "posthoc", "sweep", run], check=True)
    after = snapshot_bytes(log)
    print(f"snapshots {stored:,} bytes; read by the release {before:,}, today {after:,}")
    print(f"{before / after:.1f} times fewer")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
