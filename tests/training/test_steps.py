import json
import math
import subprocess
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tiny import DIGITS, TOYS, assert_same, checkpoint, flat, toy
from toys import Net

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.data.stream import Stream
from posthoc.seeding import Noise
from posthoc.training.folder import RunFolder
from posthoc.training.schedules import Schedule
from posthoc.weights.tensors import write_tensors

KEEP_ALL = "checkpoint.keep=99"


def weights(run, index=-1, network="net"):
    prefix = f"networks/{network}/"
    return {k.removeprefix(prefix): v for k, v in checkpoint(run, index).items() if k.startswith(prefix)}


def test_the_loop_equals_one_written_by_hand(cli, tmp_path):
    groups = "optimizer.groups=[{match: block1, lr: 0.05}]"
    cli("train", *toy(tmp_path), KEEP_ALL, groups, "train.clip_norm=0.3", "--out", tmp_path / "run").ok()
    net = Net()
    net.load_state_dict(weights(tmp_path / "run", 0))
    optimizer = torch.optim.Adam([{"params": net.block1.parameters()}, {"params": net.block10.parameters()}])
    stream = Stream(open_data(DataConfig(path="digits")))
    for time in range(0, 48, 8):
        batch = stream.at(time, 8)
        jitter = Noise.of(batch["position"], 0, "fit").normal("jitter", 1, 8, 8)
        F.cross_entropy(net(batch["image"] / 255 + 0.1 * jitter), batch["label"]).backward()
        assert torch.nn.utils.clip_grad_norm_(net.parameters(), 0.3) > 0.3
        for group, rate in zip(optimizer.param_groups, (0.05, 0.01), strict=True):
            group["lr"] = rate / math.sqrt(max(time / 16, 1))
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(tmp_path / "run"), net.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"warmup": 200}, [0, 0.5, 1, 1, 1]),
        ({"kind": "cosine", "warmup": 200, "final": 0.2}, [0, 0.5, 1, 0.6, 0.2]),
        ({"kind": "inverse_sqrt", "decay_start": 150}, [1, 1, 0.75**0.5, 0.5, 0.15**0.5]),
    ],
)
def test_schedules(schedule, expected):
    assert [Schedule(**schedule).factor(t, 1000) for t in (0, 100, 200, 600, 1000)] == pytest.approx(expected)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_step_with_bad_gradients_is_skipped_and_counted(cli, tmp_path, optimizer):
    arguments = [*toy(tmp_path, poisoned=[16, 24]), KEEP_ALL, f"optimizer.name={optimizer}"]
    assert "2 steps were skipped" in cli("train", *arguments, "--out", tmp_path / "run").ok().err
    assert_same(weights(tmp_path / "run", 1), weights(tmp_path / "run", 2))
    assert flat(checkpoint(tmp_path / "run")).isfinite().all()
    assert not torch.equal(flat(weights(tmp_path / "run", 2)), flat(weights(tmp_path / "run", 3)))


def test_many_bad_steps_in_a_row_stop_the_run(cli, tmp_path):
    arguments = [*toy(tmp_path, poisoned=[16, 24, 32, 40]), "train.max_skipped=2"]
    cli("train", *arguments, "--out", tmp_path / "run").refused("not finite for 2 steps")


def test_fp16_halves_its_loss_scale_on_overflow(cli, tmp_path):
    cli("train", *toy(tmp_path, poisoned=[8]), "train.precision=fp16", "--out", tmp_path / "run").ok()
    assert [row["loss_scale"] for row in RunFolder(tmp_path / "run").read_metrics()[:3]] == [1024, 512, 512]


@pytest.mark.parametrize(
    ("option", "tolerance"),
    [
        ("train.precision=bf16", 0.1),
        ("train.precision=fp16", 0.02),
        ("train.activation_checkpointing=true", 1e-6),
    ],
)
def test_other_ways_to_compute_give_the_same_gradients(cli, runs, tmp_path, option, tolerance):
    arguments = [*DIGITS, "train.samples=24", "model.dropout=0.1", "model.head_channels=8"]
    cli("train", *arguments, option, "--out", tmp_path / "other").ok()
    plain, other = (RunFolder(run).read_metrics() for run in (runs.trained(*arguments), tmp_path / "other"))
    assert [row["grad_norm"] for row in other] == pytest.approx(
        [row["grad_norm"] for row in plain], rel=tolerance
    )


def test_compilation_changes_neither_names_nor_results(cli, tmp_path):
    cli("train", *toy(tmp_path), "--out", tmp_path / "eager").ok()
    cli("train", *toy(tmp_path), "train.compile=true", "--out", tmp_path / "compiled").ok()
    torch.testing.assert_close(weights(tmp_path / "compiled"), weights(tmp_path / "eager"), atol=1e-4, rtol=0)


def test_a_phase_changes_only_its_own_networks(cli, tmp_path):
    run = tmp_path / "run"
    cli("train", *toy(tmp_path, "Duel"), KEEP_ALL, "--out", run).ok()
    assert_same(weights(run, 0, "judge"), weights(run, 1, "judge"))
    assert not torch.equal(flat(weights(run, 1, "judge")), flat(weights(run, 2, "judge")))
    state = checkpoint(run)
    assert (
        state["optimizers/maker/state/0.bias/step"],
        state["optimizers/judge/state/block1.bias/step"],
    ) == (6, 6)
    assert {path.name.split("-")[0] for path in RunFolder(run).snapshot_files()} == {"maker"}


def test_named_networks_have_their_own_weights_dtype_freezing_and_averages(cli, tmp_path):
    teacher, run = Net().state_dict(), tmp_path / "run"
    write_tensors(tmp_path / "teacher.safetensors", teacher)
    options = (
        f"{{target: '{TOYS}:Net', weights: '{tmp_path}/teacher.safetensors', freeze: true, dtype: bfloat16}}"
    )
    arguments = [f"networks.teacher={options}", "networks.net={freeze: [block1], stds: [0.2]}"]
    own_optimizer = "optimizer.target=torch.optim.RMSprop"
    cli("train", *toy(tmp_path), *arguments, own_optimizer, KEEP_ALL, "--out", run).ok()
    assert_same(weights(run, -1, "teacher"), {name: tensor.bfloat16() for name, tensor in teacher.items()})
    first, last = weights(run, 0), weights(run)
    assert [name for name in sorted(first) if not torch.equal(first[name], last[name])] == [
        "block10.bias",
        "block10.weight",
    ]
    assert "optimizers/net/state/block10.bias/square_avg" in checkpoint(run)
    assert "0.200" in RunFolder(run).snapshot_files()[0].name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {f"module.{k}": v for k, v in state.items()}, "prefix 'module.'"),
        (lambda state: {k: v for k, v in state.items() if k != "spare.bias"}, "lacks 'spare.bias'"),
        (lambda state: state | {"spare.bias": torch.zeros(3)}, "shape (3,)"),
        (None, "start.safetensors"),
    ],
)
def test_initial_weights_must_fit(cli, tmp_path, change, message):
    if change:
        write_tensors(tmp_path / "start.safetensors", change(Net().state_dict()))
    arguments = [*toy(tmp_path), f"networks.net.weights={tmp_path}/start.safetensors"]
    cli("train", *arguments, "--out", tmp_path / "run").refused(message)
    assert not (tmp_path / "run").exists()


def test_a_run_records_what_happened(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("old\n")
    for command in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm first"):
        subprocess.run(["git", *command.split()], check=True)
    (tmp_path / "notes.txt").write_text("new\n")
    # A downloaded folder's config and hooks name commands, and none of them may run.
    (hook := tmp_path / ".git/hooks/post-index-change").parent.mkdir(exist_ok=True)
    hook.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    hook.chmod(0o755)
    (tmp_path / ".gitattributes").write_text("* filter=own diff=own\n")
    for key in ("core.fsmonitor", "filter.own.clean", "diff.own.textconv", "diff.external"):
        subprocess.run(["git", "config", key, hook], check=True)
    cli("train", *DIGITS).ok()
    assert not (tmp_path / "ran").exists()
    (run,) = tmp_path.glob("runs/00000-digits-batch=8-samples=48*")
    assert "+new" in (run / "source/git.diff").read_text()
    environment = json.loads((run / "environment.json").read_text())
    assert (len(environment["git_commit"]), environment["versions"]["torch"]) == (40, version("torch"))
    row = RunFolder(run).read_metrics()[-1]
    positive = ("loss", "lr", "grad_norm", "param_norm", "loss_scale", "data_time", "step_time", "memory_mb")
    assert all(row[name] > 0 for name in (*positive, "samples_per_second"))
    assert "48" in cli("inspect", run).ok().out
    cli("train", run / "config.yaml", "--out", "again").ok()
    assert_same(checkpoint(tmp_path / "again"), checkpoint(run))


def test_tensorboard_and_wandb(cli, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = tmp_path / "run"
    cli("train", *DIGITS, "log.tensorboard=true", "log.wandb=true", "preview.every=24", "--out", run).ok()
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    losses = [row["loss"] for row in RunFolder(run).read_metrics()]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
    assert [event.step for event in events.Images("preview")] == [24, 48]
    (offline,) = run.glob("wandb/offline-run-*")
    assert b"grad_norm" in next(offline.glob("*.wandb")).read_bytes()
    assert len(list(offline.rglob("*.png"))) == 2


def test_one_image_trains_without_a_sweep(cli, tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("RGB", (8, 8), "teal").save(tmp_path / "images/only.png")
    arguments = [*DIGITS, f"data.path={tmp_path / 'images'}", "sweep.enabled=true"]
    assert "without a sweep" in cli("train", *arguments, "--out", tmp_path / "run").ok().err
    cli("sample", tmp_path / "run", "--seeds", "0", "--out", tmp_path / "samples").ok()


def test_a_grid_too_large_to_draw_is_refused_before_training(cli):
    cli("train", *DIGITS, "preview.count=1G", "--check").refused("preview.count", "4096")


def test_a_path_beside_sets_is_refused_unless_the_run_has_begun(cli, tmp_path):
    sets = (*DIGITS, "data.sets.a.path=digits", "train.samples=16", "--out", tmp_path / "run")
    cli("train", *sets, "data.path=fashion-mnist").refused("data.path is not used", "data.path=null")
    assert "not used" not in cli("train", *sets).ok().err
    assert "warning: data.path is not used" in cli("train", *sets, "data.path=fashion-mnist").ok().err
