"""Each writing command is killed at seeded moments, among a user's files and its own earlier results.

A moment is a count of changes to the file system, so it does not depend on the machine's speed.
`KILLS=200 pytest tests/test_kills.py` tries more of them.
"""

import itertools
import os
import random
import re
import shutil
import signal
import sys
import traceback
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from datafiles import write
from pipelines import pictures
from safetensors.numpy import load_file
from snapshotfiles import record_run
from tiny import DIGITS

from posthoc.cli import main

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]

CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink", "os.truncate"}
LAST_CHANGES = 20  # Results take their names among these, so half the kills are aimed there.
LATEST_CALL = 200  # SIGKILL comes up to so many calls after a change, and so also finds files half-written.
HUNG_AFTER = 300  # seconds
SWEEP = (
    "sweep run sweep.times=[1] sweep.budget=64 sweep.final_images=8 sweep.reference_images=32 "
    "sweep.pictures=0 sweep.features=pixels"
)
USERS_FILES = [
    *("notes.txt", ".hidden", "out/notes.txt", "out/.partial-draft", "out/mine.zip", "run/notes.txt"),
    *("run/sweep-cache/" + "0" * 32, "snapshots/notes.txt"),
]


@dataclass
class Case:
    command: str
    results: str
    """A pattern for what the command writes or deletes. Each match is replaced whole."""
    earlier: str = ""
    """A command whose results are in the way."""
    together: bool = False
    """Whether earlier and new results must never be seen side by side."""
    kills: int = 6


CASES = {
    "sweep": Case(
        f"{SWEEP} sweep.stds=[0.2] sample.steps=3",
        "run/best run/sweep.json run/report.html",
        earlier=f"{SWEEP} sweep.stds=[0.02]",
        together=True,
        kills=4,
    ),
    "reconstruct": Case(
        "reconstruct --indir snapshots --outdir out --outstd 0.07,0.15 --skip",
        "out/*.safetensors",
        earlier="reconstruct --indir run --outdir out --outstd 0.07",
    ),
    "reconstruct again": Case(
        "reconstruct --indir snapshots --outdir out --outstd 0.07,0.15 --dtype float16",
        "out/*.safetensors",
        earlier="reconstruct --indir snapshots --outdir out --outstd 0.07",
    ),
    "compact --delete": Case("compact snapshots --keep 4 --delete", "snapshots/*.safetensors"),
    "compact --out": Case("compact snapshots --keep 4 --out out/kept", "out/kept"),
    "export a folder": Case(
        "export run --to safetensors --std 0.2 --out out/model",
        "out/model",
        earlier="export run --to safetensors --std 0.05 --out out/model",
    ),
    "export a file": Case(
        "export run --to safetensors --std 0.2 --out out/model.safetensors",
        "out/model.*",
        earlier="export run --to safetensors --std 0.05 --out out/model.safetensors",
        together=True,
    ),
    "data pack": Case(
        "data pack photos --resolution 8 --out out/packed.zip",
        "out/packed.zip",
        earlier="data pack photos --resolution 4 --out out/packed.zip",
    ),
    "data pack of clips": Case(
        "data pack clips --frames 2 --resolution 8 --resolution 4 --out out/clips",
        "out/clips",
        earlier="data pack clips --frames 2 --resolution 2 --out out/clips",
    ),
}


@dataclass(eq=False)
class Average:
    """A resumed sweep sums fewer averages in one product, which may round the last bit otherwise."""

    array: np.ndarray

    def __eq__(self, other):
        return np.allclose(self.array, other.array, rtol=0, atol=2e-6)


def content(path):
    """What a reader gets from `path`. Two writes of it may differ in dates, timings and headers' order."""
    if path.is_dir():
        return {child.name: content(child) for child in path.iterdir()}
    if path.suffix == ".safetensors" and "best" in path.parts:
        return {name: Average(array) for name, array in load_file(path).items()}
    if path.suffix == ".safetensors":
        return {name: array.tobytes() for name, array in load_file(path).items()}
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    return re.sub(rb'"seconds": [\d.]+', b"", path.read_bytes())


def matches(patterns):
    return [path for pattern in patterns.split() for path in Path().glob(pattern)]


def results(case):
    return {path: content(path) for path in matches(case.results)}


def hidden():
    return set(Path().rglob(".*"))


def kill_after_calls(count):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls) == count and signal.raise_signal(signal.SIGKILL))


def forked(command, on_change):
    """Runs `command` in a copy of this process, which need not import anything. Gives its exit status."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def audit(event, arguments):
        if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            on_change()

    status = 1
    try:
        signal.alarm(HUNG_AFTER)
        sys.addaudithook(audit)
        main(command.split())
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(status)


def count_changes(command, tally):
    with tally.open("wb", buffering=0) as file:
        assert forked(command, lambda: file.write(b".")) == 0
    return tally.stat().st_size


def killed(command, number, moment, calls):
    changes = itertools.count()

    def on_change():
        if next(changes) == moment:
            kill_after_calls(calls) if number == signal.SIGKILL else signal.raise_signal(number)

    return forked(command, on_change)


@pytest.fixture
def folder(runs, tmp_path, monkeypatch):
    folder = tmp_path / "work"
    runs.copy(folder / "run", *DIGITS)
    record_run(folder / "snapshots", steps=40)
    pictures(folder / "photos")
    write(folder / "clips", {f"{clip}/{time}.png": 50 * clip + time for clip in (0, 1) for time in (0, 1)})
    for name in USERS_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"My own {name}")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_killed_command_loses_nothing_and_then_succeeds(cli, folder, tmp_path, name):
    case, chance = CASES[name], random.Random(name)
    own = matches(f"{case.results} run/log.txt run/.lock")
    untouched = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path not in own}
    if case.earlier:
        cli(*case.earlier.split()).ok()
    old, start = results(case), shutil.copytree(folder, tmp_path / "start")
    changes = count_changes(case.command, tmp_path / "tally")
    new, usually_hidden = results(case), hidden()
    assert new and new != old

    statuses = set()
    for trial in range(int(os.environ.get("KILLS", case.kills))):
        number = signal.SIGTERM if trial % 3 == 2 else signal.SIGKILL
        moment = chance.randrange(max(0, changes - LAST_CHANGES) if trial % 2 else 0, changes)
        where = f"{number.name} at change {moment} of {changes}"
        os.chdir(tmp_path)
        shutil.rmtree(folder)
        os.chdir(shutil.copytree(start, folder))

        status = killed(case.command, number, moment, chance.randrange(LATEST_CALL))
        assert status in ({-number, 0} if number == signal.SIGKILL else {128 + number}), where
        statuses.add(status)
        left = results(case).items()
        assert [path for path, seen in left if seen not in (old.get(path), new.get(path))] == [], where
        assert not case.together or left <= old.items() or left <= new.items(), where
        assert [path for path in old if old[path] == new.get(path) and not path.exists()] == [], where

        again = cli(*case.command.split())
        assert again.code == 0, f"{where}: {again.err}"
        assert results(case) == new, where
        assert hidden() == usually_hidden, where
        assert [path for path, before in untouched.items() if path.read_bytes() != before] == [], where
    assert {-signal.SIGKILL, 128 + signal.SIGTERM} <= statuses
