import json
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from ranks import run_python
from safetensors.torch import load_file
from tiny import DIGITS, ENLARGER, assert_same, checkpoint, flat, toy

from benchmarks.quality import soak
from posthoc.training.folder import RunFolder

ONE_STEP = "train.time_limit=0.000001"


def times(run):
    return [int(folder.name) for folder in RunFolder(run).checkpoint_folders()]


@pytest.mark.parametrize(
    "task", ["diffusion", "enlarger", "several phases", "muon", "fp16 and sparse averaging"]
)
def test_stopping_at_every_step_changes_no_bit(cli, tmp_path, task):
    arguments = {
        "diffusion": [
            *DIGITS,
            "model.dropout=0.2",
            "data.flip=true",
            "train.micro_batch=3",
            "loss.label_dropout=0.3",
        ],
        "enlarger": [*ENLARGER, "data.flip=true"],
        "several phases": toy(tmp_path, "Duel"),
        "muon": [*DIGITS, "optimizer.name=muon"],
    }.get(task) or [*toy(tmp_path), "train.precision=fp16", "ema.every=4"]
    arguments.append("log.every=24")
    cli("train", *arguments, "--out", tmp_path / "whole").ok()
    for step in range(1, 7):
        cli("train", *arguments, ONE_STEP, "--out", tmp_path / "broken").ok()
        assert times(tmp_path / "broken")[-1] == 8 * step
    assert_same(checkpoint(tmp_path / "broken"), checkpoint(tmp_path / "whole"))
    ours, theirs = (RunFolder(tmp_path / name).read_metrics() for name in ("broken", "whole"))
    for name in ("samples", "loss", "grad_norm"):
        assert [row[name] for row in ours] == [row[name] for row in theirs]
    ours, theirs = (RunFolder(tmp_path / name).snapshot_files() for name in ("broken", "whole"))
    for left, right in zip(ours, theirs, strict=True):
        assert_same(load_file(left), load_file(right))


def test_resume_with_loader_workers_and_fewer_images_than_a_batch(cli, tmp_path):
    (tmp_path / "images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (3, 8, 8, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.png")
    arguments = [*DIGITS, f"data.path={tmp_path / 'images'}", "data.flip=true", "data.memory=0"]
    cli("train", *arguments, "data.workers=0", "--out", tmp_path / "whole").ok()
    cli("train", *arguments, "data.workers=2", ONE_STEP, "--out", tmp_path / "broken").ok()
    moved = (tmp_path / "images").rename(tmp_path / "moved")
    cli("train", *arguments, "data.workers=2", f"data.path={moved}", "--out", tmp_path / "broken").ok()
    assert_same(checkpoint(tmp_path / "broken"), checkpoint(tmp_path / "whole"))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_saves_and_exits(cli, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TOY_SIGNAL", f"{name}@16")
    outcome = cli("train", *toy(tmp_path), "--out", tmp_path / "run")
    assert outcome.code == 128 + getattr(signal, name)
    assert f"Stopped by {name}" in outcome.err
    assert times(tmp_path / "run")[-1] == 24


def test_random_kills_lose_nothing():
    assert "\n0 of " in run_python(soak.__file__, "--kills", 4)


@pytest.mark.parametrize("victim", ["state.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_falls_back_and_later_files_are_set_aside(cli, tmp_path, victim):
    run = RunFolder(tmp_path / "run")
    cli("train", *toy(tmp_path), "--out", run.path).ok()
    expected, snapshots = checkpoint(run.path), run.snapshot_files()
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    with (run.checkpoint_folders()[-1] / victim).open("r+b") as file:
        file.seek(-300, 2)
        file.write(b"1" * 4)
    outcome = cli("train", *toy(tmp_path), "--out", run.path).ok()
    assert "warning: checkpoint" in outcome.err
    assert "Resuming from 32" in outcome.err
    assert_same(checkpoint(run.path), expected)
    assert run.snapshot_files() == snapshots
    assert [row["samples"] for row in run.read_metrics()] == [8, 16, 24, 32, 40, 48]
    assert len(list(run.path.glob("set-aside/*/snapshots/*"))) == 3


def test_an_old_checkpoint_that_holds_a_file_of_the_users_is_set_aside(cli, tmp_path):
    cli("train", *DIGITS, ONE_STEP, "--out", tmp_path)
    (RunFolder(tmp_path).checkpoint_folders()[0] / "notes.txt").write_text("mine")
    cli("train", *DIGITS, "--out", tmp_path).ok()
    assert times(tmp_path) == [32, 48]
    assert [path.read_text() for path in tmp_path.glob("set-aside/*/checkpoints/*/notes.txt")] == ["mine"]
    assert len(list(tmp_path.glob("set-aside/*/checkpoints/*"))) == 1


def test_a_run_without_a_usable_checkpoint_is_never_restarted(cli, tmp_path):
    run = RunFolder(tmp_path / "run")
    cli("train", *toy(tmp_path), "--out", run.path).ok()
    for folder in run.checkpoint_folders():
        (folder / "state.safetensors").unlink()
    cli("train", *toy(tmp_path), "--out", run.path).refused("every checkpoint is damaged")
    shutil.rmtree(run.checkpoints)
    before = run.config.read_text()
    cli("train", *toy(tmp_path, "Duel"), "--out", run.path).refused("no checkpoint")
    assert run.config.read_text() == before


def test_a_full_disk_leaves_the_previous_checkpoint_whole(cli, tmp_path):
    run = tmp_path / "run"
    arguments = ["train", *DIGITS, "checkpoint.keep=1", "--out", run]
    cli(*arguments, ONE_STEP).ok()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = (RunFolder(run).checkpoint_folders()[-1] / "state.safetensors").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1000, limits[1]))
    try:
        outcome = cli(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    outcome.refused("could not write checkpoint", "Earlier checkpoints are whole")
    assert [path.name for path in RunFolder(run).checkpoints.iterdir()] == ["000000000008"]
    assert "Resuming from 8" in cli(*arguments).ok().err


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model.channels=16", "model.channels was 8 and is now 16"),
        ("data.resolution=4", "data.resolution"),
        ("train.batch=16", "train.batch"),
        ("train.seed=1", "train.seed was 0"),
        ("ema.stds=[0.02]", "ema.stds"),
    ],
)
def test_another_model_or_data_set_is_refused(cli, runs, tmp_path, change, named):
    runs.copy(tmp_path, *DIGITS, ONE_STEP)
    before = (tmp_path / "config.yaml").read_text()
    cli("train", *DIGITS, change, "--out", tmp_path).refused(named)
    assert (tmp_path / "config.yaml").read_text() == before


def test_a_finished_run_stays_as_it_is_and_a_longer_one_continues(cli, tmp_path):
    arguments, run = toy(tmp_path), RunFolder(tmp_path / "run")
    cli("train", *arguments, "--out", run.path).ok()
    run.sweep.write_text("{}")
    rows = run.read_metrics()
    cli("train", *arguments, "--out", run.path).ok()
    assert (run.read_metrics(), run.sweep.exists()) == (rows, True)
    cli("train", *arguments, "train.samples=80", "--out", run.path).ok()
    cli("train", *arguments, "train.samples=80", "--out", tmp_path / "whole").ok()
    assert_same(checkpoint(run.path), checkpoint(tmp_path / "whole"))
    assert times(run.path) == [64, 80]
    assert not run.sweep.exists()


def test_another_micro_batch_ends_equal_up_to_rounding(cli, tmp_path):
    cli("train", *DIGITS, "checkpoint.keep=9", "--out", tmp_path / "whole").ok()
    cli("train", *DIGITS, "train.micro_batch=3", "--out", tmp_path / "parts").ok()
    first, whole, parts = (
        flat(checkpoint(tmp_path / name, index), "networks")
        for name, index in (("whole", 0), ("whole", -1), ("parts", -1))
    )
    assert (whole - parts).norm() < 1e-3 * (whole - first).norm()


def test_a_runs_name_stays_text_in_its_log(cli, tmp_path):
    run = RunFolder(tmp_path / "a\x1b[2J\nb")
    cli("train", *toy(tmp_path), ONE_STEP, "--out", run.path).ok()
    assert "a\\x1b[2J\n    b" in run.log.read_text()
    assert "\x1b" not in run.log.read_text()


def test_jobs_that_start_together_get_their_own_folders(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda index: RunFolder.numbered(tmp_path, f"job{index}"), range(8)))
    assert sorted(run.path.name[:5] for run in runs) == [f"{number:05d}" for number in range(8)]


def test_a_second_writer_and_a_foreign_folder_are_refused(cli, tmp_path):
    with RunFolder(tmp_path / "run").writing():
        cli("train", *DIGITS, "--out", tmp_path / "run").refused("another process is writing")
    cli("train", *DIGITS, "--out", tmp_path).refused("something other than a run")


def test_a_run_of_a_later_release_is_refused(cli, runs, tmp_path):
    runs.copy(tmp_path, *DIGITS, ONE_STEP)
    record = Path(tmp_path / "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 99}))
    cli("train", *DIGITS, "--out", tmp_path).refused("Upgrade posthoc")
