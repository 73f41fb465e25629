"""The user's code runs when their config names it, and no other file beside it does."""

import json
import os
import subprocess
import sys

import pytest
from tiny import DIGITS, LOOP

from posthoc.config.targets import Importer, Target

STRAY = "open('ran-{name}', 'w').close()\n"
TASK = """
import posthoc, torch

class Mine(posthoc.Task):
    def __init__(self, setup):
        super().__init__(setup)
        self.networks["net"] = torch.nn.Linear(8, 8)

    def phases(self):
        return [posthoc.Phase("fit", ("net",), self.loss)]

    def loss(self, batch, step):
        from my_losses import size
        return size(self.networks["net"](batch["image"] / 255))

    def sample(self, seeds, condition, settings):
        return (self.noise(seeds).uniform("pixels", 1, 8, 8) * 255).byte()
"""
LOSSES = "def size(x):\n    return x.square().flatten(1).mean(1)\n"
DATA = """
import multiprocessing, torch
multiprocessing.set_start_method("spawn", force=True)

class Stripes:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        from my_levels import STEP
        return torch.full((1, 8, 8), STEP * index, dtype=torch.uint8)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "my_task.py").write_text(TASK)
    (tmp_path / "my_losses.py").write_text(LOSSES)
    (tmp_path / "my.yaml").write_text("task: {target: my_task.Mine}\ndata: {path: digits}\n")
    yield tmp_path
    forget()


def forget():
    """As in a new process."""
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def test_stray_files_run_neither_in_the_command_nor_in_its_workers(project):
    for name in ("olefile", "defusedxml", "difflib", "typing", "click", "random", "socket"):
        (project / f"{name}.py").write_text(STRAY.format(name=name))
    (project / "my_data.py").write_text(DATA)
    (project / "my_levels.py").write_text("STEP = 15\n")
    data = ["data.path=null", "data.target=my_data.Stripes", "data.workers=1"]
    command = [sys.executable, "-u", "-m", "posthoc", "train", "my.yaml", *LOOP, *data, "--out", "run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not list(project.glob("ran-*"))
    assert done.returncode == 0, done.stderr


def test_a_library_does_not_find_the_files_beside_a_target(cli, project):
    (project / "my_stray.py").write_text(STRAY.format(name="stray"))
    cli("train", "my.yaml", *LOOP, "--check").ok()
    with pytest.raises(ModuleNotFoundError):
        import my_stray  # noqa: F401


def test_a_stored_run_imports_nothing_by_its_own_word(cli, runs, project):
    (project / "my_stray.py").write_text(STRAY.format(name="stray"))
    runs.copy(project / "run", *DIGITS)
    config = project / "run/config.yaml"
    config.write_text(config.read_text().replace("task: diffusion", "task: {target: my_stray.Task}"))
    cli("train", *DIGITS, "--out", "run").refused("another run")
    cli("sample", "run", "--seeds", "0", "--out", "samples")
    assert not list(project.glob("ran-*"))


def test_the_fingerprint_follows_the_code_and_not_its_place(project):
    def fingerprint(folder):
        forget()
        return Importer([folder]).fingerprint([Target(target="my_task.Mine")])

    first = fingerprint(project)
    (moved := project / "moved").mkdir()
    for name in ("my_task.py", "my_losses.py"):
        (project / name).rename(moved / name)
    (moved / "my_notes.py").write_text("unused = 1\n")
    assert fingerprint(moved) == first
    (moved / "my_losses.py").write_text(LOSSES.replace("square", "abs"))
    assert fingerprint(moved) != first


@pytest.mark.parametrize(("edited", "recorded"), [("my_losses.py", True), ("my_task.py", False)])
def test_resuming_names_an_edited_file_once(cli, project, edited, recorded):
    def train(samples):
        forget()
        return cli("train", "my.yaml", *LOOP, f"train.samples={samples}", "--out", "run").ok().err

    assert "changed" not in train(16) + train(24)
    if not recorded:  # Release 0.1.0 kept copies of the files, and no digests.
        record = json.loads((project / "run/run.json").read_text())
        del record["sources"]
        (project / "run/run.json").write_text(json.dumps(record))
    with (project / edited).open("a") as file:
        file.write(f"SCALE = 2{os.linesep}")
    assert f"warning: {edited} changed" in train(32)
    assert "changed" not in train(40)
