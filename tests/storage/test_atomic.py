import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from snapshotfiles import read_only

from posthoc.errors import PosthocError
from posthoc.storage.atomic import atomic_path, partial_name, remove, remove_partials, staged, write_text


def test_a_failed_write_leaves_the_old_content_and_no_litter(tmp_path):
    write_text(tmp_path / "a.txt", "old")
    with pytest.raises(PosthocError, match=r"a\.txt: No space"), atomic_path(tmp_path / "a.txt") as partial:
        partial.write_text("ne")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "old")]


def test_a_folder_is_replaced_whole(tmp_path):
    for name in ("first", "second"):
        with atomic_path(tmp_path / "best") as partial:
            write_text(partial / name, name)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["best", "second"]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def write_results(folder, text):
    with staged(folder, ["best", "report"], durable=False) as (best, report):
        best.mkdir()
        (best / "weights").write_text(text)
        report.write_text(text)


KILLED = """
import os, sys
from pathlib import Path
from posthoc.storage.atomic import staged

def die(event, _):
    global left
    if event in ("os.rename", "os.remove", "os.rmdir") and (left := left - 1) < 0:
        os._exit(0)

for left, folder in enumerate(sys.argv[1:]):
    if os.fork() == 0:
        sys.addaudithook(die)
        with staged(Path(folder), ["best", "report"], durable=False) as (best, report):
            best.mkdir()
            (best / "weights").write_text("new")
            report.write_text("new")
        os._exit(0)
    os.wait()
"""


def test_a_kill_before_any_rename_or_deletion_leaves_the_old_results_or_the_new(tmp_path):
    folders = [tmp_path / str(step) for step in range(10)]
    for folder in folders:
        write_results(folder, "old")
    subprocess.run([sys.executable, "-c", KILLED, *folders], check=True)
    found = []
    for folder in folders:
        assert len({text for name, text in contents(folder).items() if name[0] != "."}) <= 1
        write_text(folder / "other", "")
        found.append((folder / "report").read_text())
        assert contents(folder) == {"best/weights": found[-1], "report": found[-1], "other": ""}
    assert found == ["old"] * 3 + ["new"] * 7


def test_a_live_writer_is_left_alone(tmp_path):
    shared = partial_name(tmp_path / "checkpoint")
    shared.write_text("shards")
    with atomic_path(tmp_path / "slow") as draft:
        draft.write_text("slow")
        write_text(tmp_path / "quick", "quick")
    assert contents(tmp_path) == {"slow": "slow", "quick": "quick", shared.name: "shards"}
    (tmp_path / ".partial-notes").write_text("mine")
    remove_partials(tmp_path)
    assert set(contents(tmp_path)) == {"slow", "quick", ".partial-notes"}


def test_what_cannot_be_deleted_is_an_error(tmp_path):
    write_text(tmp_path / "kept/file", "")
    remove(tmp_path / "absent")
    with pytest.raises(PosthocError, match=r"could not delete .*kept"), read_only(tmp_path / "kept"):
        remove(tmp_path / "kept")


def test_a_stage_that_was_left_empty_goes_and_writers_side_by_side_all_succeed(tmp_path):
    (tmp_path / ".partial-0123abcd").mkdir()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write_text(tmp_path / f"{number % 8}.txt", "whole"), range(200)))
    write_text(tmp_path / "0.txt", "whole")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        f"{number}.txt": "whole" for number in range(8)
    }
