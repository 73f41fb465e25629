import os
from dataclasses import dataclass
from pathlib import Path

# Before torch loads: tests run side by side, and threads that wait for each other would crawl.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

from posthoc.cli import main


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["POSTHOC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def edm2_fashion():
    folder = Path(__file__).parents[2] / "shared/fixtures/edm2-fashion"
    if not folder.is_dir():
        pytest.skip("the EDM2 fixtures are not beside this checkout")
    return folder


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
