"""Has each release write its files, once for as long as nothing that they depend on changes."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from release import programs

RELEASES = {
    "0.1.0": "b5885c6",
    "0.2.0": "b2c3282",
}
HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit, "src", "tests"], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the release {commit} needs a full git clone: {archive.stderr.decode().strip()}")
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def write(commit, home):
    source, work = home / "source", home / "work"
    unpack(commit, source)
    work.mkdir()
    settings = {
        "PYTHONPATH": f"{source / 'src'}{os.pathsep}{source / 'tests'}",
        "POSTHOC_CACHE": f"{work}/cache",
    }
    command = [sys.executable, HERE / "write.py", source, home / "stored", home / "partial.pt"]
    writer = subprocess.run(command, cwd=work, env=os.environ | settings, capture_output=True, text=True)
    assert writer.returncode == 0, writer.stderr[-5000:]
    (home / "partial.pt").rename(home / "expected.pt")


def pytest_generate_tests(metafunc):
    """A test with a `program` or a `recipe` runs for each that each release knows."""
    for argument, table in (("program", programs.PROGRAMS), ("recipe", programs.RUNS)):
        if argument in metafunc.fixturenames:
            cases = [(release, name) for release in RELEASES for name in programs.known_to(release, table)]
            metafunc.parametrize(("written", argument), cases, indirect=["written"])
            return
    if "written" in metafunc.fixturenames:
        metafunc.parametrize("written", RELEASES, indirect=True)


@pytest.fixture(scope="session")
def written(request):
    """The release's folder, and what its own programs gave."""
    commit, cache = RELEASES[request.param], request.config.cache.mkdir("releases")
    scripts = [(HERE / name).read_text() for name in ("write.py", "programs.py", "released_task.py")]
    libraries = sorted({f"{package.name}=={package.version}" for package in distributions()})
    key = hashlib.sha256(repr([str(cache), sys.version, scripts, libraries]).encode()).hexdigest()[:12]
    home = cache / f"{commit}-{key}"
    with FileLock(home.with_suffix(".lock")):
        if not (home / "expected.pt").exists():
            for outdated in cache.glob(f"{commit}-*/"):
                shutil.rmtree(outdated)
            write(commit, home)
    return home, torch.load(home / "expected.pt")


@pytest.fixture
def expected(written, monkeypatch):
    """Puts the test among the release's files, as it left them, with its cache."""
    home, results = written
    with FileLock(home.with_suffix(".lock")):
        programs.restore(home / "stored", home / "work")
        monkeypatch.chdir(home / "work")
        monkeypatch.setenv("POSTHOC_CACHE", str(home / "work/cache"))
        monkeypatch.setattr(sys, "path", sys.path.copy())
        yield results
        sys.modules.pop("users_task", None)
