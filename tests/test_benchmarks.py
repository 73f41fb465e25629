"""The benchmarks run by hand, so a change to the source could break them unseen."""

from importlib import import_module
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = sorted(path.relative_to(FOLDER) for path in FOLDER.rglob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=str)
def test_a_script_imports_and_is_in_the_index(script):
    module = import_module(".".join(["benchmarks", *script.with_suffix("").parts]))
    assert module.__doc__
    assert f"({script.as_posix()})" in (FOLDER / "README.md").read_text()
