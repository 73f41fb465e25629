import gc
import os
import sys
from contextlib import chdir
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path

# Before torch loads: tests run side by side, and threads that wait for each other would crawl.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hub import hub  # noqa: F401
from runs import Runs

from posthoc.cli import main

FIXTURES = Path(__file__).parents[2] / "shared/fixtures"

# The libraries make millions of objects that last, and searching them for garbage is slow.
gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """The session's temporary folder, which is the same for all of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def private_cache(common_folder):
    """Workers that share runs must share their encodings too, whose last bits depend on who made them."""
    os.environ["POSTHOC_CACHE"] = str(common_folder / "posthoc-cache")


@pytest.fixture(scope="session", autouse=True)
def outside_the_checkout(tmp_path_factory):
    """In a repository, each training would run git seven times to record its changes."""
    with chdir(tmp_path_factory.mktemp("cwd")):
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def pipelines_unchecked(request, monkeypatch):
    """An exported pipeline is checked by a second Python, which takes ten seconds. Slow tests wait for it."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("posthoc.families.pipelines.exporting.check_export", lambda *_: None)


@pytest.fixture(scope="session")
def runs(common_folder):
    """Tiny runs: `runs.trained(*DIGITS)` to read it, `runs.copy(to, *DIGITS)` to change it."""
    runs = Runs(common_folder / "shared-runs")
    yield runs
    assert runs.changed() == [], "a test wrote into a shared folder, and should take a copy"


def upstream_files(name):
    if not (FIXTURES / name).is_dir():
        pytest.skip(f"../shared/fixtures/{name} is not beside this checkout")
    return FIXTURES / name


@pytest.fixture(scope="session")
def edm2_fashion():
    return upstream_files("edm2-fashion")


@pytest.fixture(scope="session")
def edm_files():
    return upstream_files("nvidia/edm")


@pytest.fixture(scope="session")
def long_video_files():
    return upstream_files("nvidia/long-video")


@pytest.fixture(scope="session")
def muse_files():
    return upstream_files("muse")


@pytest.fixture
def inception_library():
    """torch-fidelity's Inception module: the installed one, or the copy that `make test` keeps apart.

    The package's `__init__` imports torchvision, which does not load beside every build of torch. The network
    needs neither, so the copy's package is entered without running it.
    """
    name = "torch_fidelity.feature_extractor_inceptionv3"
    if find_spec("torch_fidelity"):
        yield import_module(name)
        return
    if not (package := PathFinder.find_spec("torch_fidelity", [f"{sys.prefix}/inception"])):
        pytest.skip("torch-fidelity is not installed")
    sys.modules["torch_fidelity"] = module_from_spec(package)
    yield import_module(name)
    for loaded in [module for module in sys.modules if module.startswith("torch_fidelity")]:
        del sys.modules[loaded]


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *phrases):
        assert self.code != 0
        assert sum(line.lower().startswith("error:") for line in self.err.splitlines()) == 1, self.err
        for phrase in phrases:
            assert phrase in self.err


@pytest.fixture
def cli(capsys):
    """Run the command line in this process, which saves importing torch again."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """Plots take a second a report; the tests of the report draw them."""
    monkeypatch.setattr("posthoc.report.page.draw_plots", lambda *_: [])


@pytest.fixture(scope="session")
def tiny():
    """Overrides that make the digits recipe train, sample and sweep in moments."""
    return [
        *("model.channels=8", "model.multipliers=[1]", "model.blocks=1", "model.attention=[]"),
        *(
            "train.samples=1536",
            "train.batch=32",
            "schedule.warmup=128",
            "snapshot.every=192",
            "preview.every=0",
        ),
        *("loss.label_dropout=0.1", "data.holdout=50", "sample.steps=2", "sweep.enabled=false"),
        *("sweep.stds=[0.025,0.05,0.1,0.2]", "sweep.times=[0.5,1]", "sweep.autoguidance=true"),
        *("sweep.budget=300", "sweep.final_images=41", "sweep.screen_images=20", "sweep.pictures=3"),
        "sweep.reference_images=300",
    ]


@pytest.fixture(scope="session")
def trained(runs, tiny):
    return runs.trained("digits", *tiny)


@pytest.fixture
def run(runs, tiny, tmp_path):
    return runs.copy(tmp_path / "run", "digits", *tiny)
