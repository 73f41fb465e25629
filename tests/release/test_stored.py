"""Today's code, on what each release stored. docs/releases.md says what is covered."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from release import programs

import posthoc
from posthoc.report.page import render_report
from posthoc.report.record import CHOICE, Record
from posthoc.report.sections import Sections

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def assert_alike(ours, theirs, where=""):
    """Equal but for the order of floating-point sums. A mapping may have gained keys."""
    if isinstance(theirs, dict):
        assert theirs.keys() <= ours.keys(), where
        for key in theirs:
            assert_alike(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list):
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_alike(*pair, f"{where}/{number}")
    elif isinstance(theirs, torch.Tensor) and theirs.dtype == torch.uint8:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        levels = (ours.float() - theirs.float()).abs()
        assert levels.max() <= 1 and levels.mean() < 0.02, f"{where}: another picture"
    elif isinstance(theirs, torch.Tensor | float):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, msg=lambda text: f"{where}: {text}")
    else:
        assert ours == theirs, where


def distance(ours, theirs):
    return torch.cat([(ours[name].double() - theirs[name].double()).flatten() for name in theirs]).norm()


def test_a_program_gives_what_it_gave(expected, program):
    assert_alike(programs.run(program), expected[program])


def test_a_half_finished_run_ends_as_the_unbroken_one_did(expected, recipe):
    unbroken, log = expected[f"unbroken {recipe}"], Path(f"half/{recipe}/metrics.jsonl")
    so_far = log.read_text()
    resumed = programs.finish(recipe, f"half/{recipe}")

    assert so_far and log.read_text().startswith(so_far), "it began again"
    moved = distance(expected[f"halfway {recipe}"], unbroken["weights"])
    assert distance(resumed["weights"], unbroken["weights"]) < 1e-3 * moved
    assert_alike(resumed["losses"], unbroken["losses"])
    assert_alike(resumed["pictures"], unbroken["pictures"])


def test_every_stored_sweep_opens_whole_and_makes_a_report(expected):
    paths = list(Path().glob("**/sweep.json"))
    assert len(paths) >= 2
    for path in paths:
        record = Record.read(path)
        assert_alike(record.dump(), json.loads(path.read_text()), str(path))
        assert sum(CHOICE in row.roles for row in record.final) == 1
        assert record.winner.label in render_report("sweep", record, Sections())


def test_it_is_the_releases_note_that_lets_a_users_task_load(expected):
    shutil.rmtree("cache/trusted")
    with pytest.raises(posthoc.PosthocError, match="users_task"):
        posthoc.load("runs/users-task")
