"""Which files make a run, what its baselines are, and what is left out. A weight is its step."""

import json
import os
import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from posthoc import PosthocError, PosthocWarning, reconstruct
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.compaction import compact
from posthoc.ema.finding.names import parse_name
from posthoc.ema.finding.opening import open_checkpoint
from posthoc.ema.writing import output_suffix, write_average

pytestmark = pytest.mark.filterwarnings("ignore::posthoc.PosthocWarning")
STEPS = (100, 200, 300)


def weights(value, name="layer.weight"):
    return {name: torch.full((2, 3), float(value))}


def save(content, path, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file(content, path, {key: str(value) for key, value in metadata.items()})
    elif path.suffix == ".json":
        path.write_text(json.dumps(content))
    else:
        torch.save(content, path)


def module(value):
    network = nn.ModuleDict({"layer": nn.Linear(3, 2, bias=False)})
    network.load_state_dict(weights(value))
    return network


def value_of(tensors):
    (value,) = {float(tensor.flatten()[0]) for tensor in tensors.values()}
    return value


def baselines(folder, **options):
    """Each one's role and value, which is also that of what is written for it."""
    run, found = SnapshotSet.open(folder, **options), set()
    for number, (role, _, snapshot) in enumerate(run.baselines):
        alone = run.alone(snapshot)
        assert output_suffix(alone) == output_suffix(run)
        assert alone.weights(None).keys() == run.weights(None).keys()
        write_average(alone, None, path := folder / f".written/{number}{output_suffix(run)}")
        assert value_of(SnapshotSet.of_model(path).weights(None)) == value_of(alone.weights(None))
        found.add((role, value_of(alone.weights(None))))
    return found


def reasons(folder, **options):
    run = SnapshotSet.open(folder, **options)
    return {path.relative_to(folder).as_posix(): reason for path, reason, _ in run.left_out}


def mean_of_last(cli, folder, count=3, *flags):
    printed = cli("reconstruct", "--indir", folder, "--outdir", folder / ".out", "--last", count, *flags).ok()
    return next((folder / ".out").glob("phema*")), printed


def trainer_save(folder, step, loss=lambda step: 1 / step, rate=lambda step: 0.1, **state):
    log = [{"step": at, "loss": loss(at), "learning_rate": rate(at)} for at in range(50, step + 1, 50)]
    save(weights(step), folder / f"checkpoint-{step}/model.safetensors")
    save({}, folder / f"checkpoint-{step}/config.json")
    save({"global_step": step, "log_history": log, **state}, folder / f"checkpoint-{step}/trainer_state.json")


def kohya_save(folder, step, session, **more):
    metadata = {"ss_steps": step, "ss_session_id": session, **more}
    save(weights(step), folder / f"cat-step{step:08d}.safetensors", **metadata)


def trainer_twice(folder):
    for step in (100, 200, 300, 400):
        trainer_save(folder, step)
    for step in (100, 200):
        trainer_save(folder, step, loss=lambda step: 2 / step)
    return [300, 400], [100, 200]


def trainer_resumed_from_an_earlier_save(folder):
    for step in (100, 200, 300, 400):
        trainer_save(folder, step)
    trainer_save(folder, 200, loss=lambda step: 1 / step + (step > 100))
    return [300, 400], [100, 200]


def kohya_twice(folder):
    for step in (100, 200, 300, 400):
        kohya_save(folder, step, session=7 if step > 200 else 8)
    return [300, 400], [100, 200]


def kohya_with_other_settings(folder):
    for step in (100, 200, 500, 1000):
        kohya_save(folder, step, step > 200, ss_training_started_at=step, ss_unet_lr=step > 200)
    return [100, 200], [500, 1000]


def onetrainer_twice(folder):
    for day, steps in {5: (100, 200, 300), 6: (150, 300)}.items():
        for step in steps:
            save(
                weights(step + day), folder / f"2026-01-0{day}_10-{step // 10}-00-save-{step}-1-0.safetensors"
            )
    return [100, 200, 300], [150, 300]


def ultralytics_twice(folder):
    for epoch, day in {1: 6, 2: 6, 3: 5, 4: 5}.items():
        state = {
            "epoch": epoch,
            "best_fitness": 0.1,
            "ema": module(epoch),
            "date": f"2026-01-0{day}T10:0{epoch}",
        }
        save(state, folder / f"epoch{epoch}.pt")
    return [3, 4], [1, 2]


def own_loop_twice(folder, other_start=-5000):
    for age, step in enumerate((300, 400, 100, 200)):
        save(weights(step + other_start * (step < 300)), folder / f"net-{step}.pt")
        os.utime(folder / f"net-{step}.pt", (age, age))
    return [300, 400], [100, 200]


@pytest.mark.parametrize(
    "write",
    [
        trainer_twice,
        trainer_resumed_from_an_earlier_save,
        kohya_twice,
        kohya_with_other_settings,
        onetrainer_twice,
        ultralytics_twice,
        own_loop_twice,
    ],
)
def test_two_trainings_under_one_name_are_two_runs(tmp_path, cli, write):
    expected = write(tmp_path)
    refusal = cli("reconstruct", "--indir", tmp_path, "--outdir", tmp_path / "out", "--last", 2)
    refusal.refused("2 runs", "-run1", "-run2", "under one name", "--inprefix")
    assert tuple(run.times for run in SnapshotSet.open_all(tmp_path)) == expected
    name = SnapshotSet.open_all(tmp_path)[1].snapshots[0].prefix
    assert SnapshotSet.open(tmp_path, name).times == expected[1]


def test_a_resumed_training_is_one_run(tmp_path):
    for step in STEPS:
        kohya_save(tmp_path / "kohya", step, step > 100, ss_training_started_at=1.5 + (step > 100))
    for step in reversed(STEPS):  # Copied in another order, after the run was made longer.
        trainer_save(tmp_path / "trainer", step, max_steps=step)
    assert [SnapshotSet.open(tmp_path / name).times for name in ("kohya", "trainer")] == [list(STEPS)] * 2
    own_loop_twice(tmp_path / "copied", other_start=0)
    assert SnapshotSet.open(tmp_path / "copied").times == [*STEPS, 400]


def test_a_longer_second_training_of_lightning_keeps_the_files_that_did_not_clash(tmp_path):
    for start, steps in {0: (100, 200), 5000: (100, 200, 300, 400)}.items():
        for name, step in {**{f"epoch=0-step={step}": step for step in steps}, "last": steps[-1] + 9}.items():
            state = {
                "state_dict": weights(start + step),
                "global_step": step,
                "pytorch-lightning_version": "2",
            }
            version = "-v1" if (tmp_path / f"{name}.ckpt").exists() else ""
            save(state, tmp_path / f"{name}{version}.ckpt")
    runs = {run.snapshots[0].prefix: run.times for run in SnapshotSet.open_all(tmp_path)}
    assert runs == {"checkpoint": [100, 200, 209], "checkpoint-v1": [*STEPS, 400, 409]}


def test_deepspeeds_folder_within_lightnings(tmp_path, cli):
    for step in STEPS:
        state = {"module": weights(step), "global_step": step}
        save(state, tmp_path / f"epoch=0-step={step}.ckpt/checkpoint/mp_rank_00_model_states.pt")
    output, printed = mean_of_last(cli, tmp_path)
    assert value_of(torch.load(output / "checkpoint/mp_rank_00_model_states.pt")["module"]) == 200
    assert f"load_checkpoint({str(output)!r}, tag='checkpoint', load_module_only=True)" in printed.out


def test_ultralytics_best_and_last_are_baselines_or_else_the_run(tmp_path):
    for name, value in {"best": 2.5, "last": 3.5}.items():
        save(
            {"epoch": -1, "best_fitness": None, "model": module(value), "ema": None}, tmp_path / f"{name}.pt"
        )
    assert value_of(reconstruct(tmp_path, last=2)) == 3
    assert baselines(tmp_path) == {("best", 2.5), ("finished", 3.5)}
    for epoch in (1, 2, 3):
        state = {"epoch": epoch, "best_fitness": 0.1, "model": None, "ema": module(epoch)}
        save(state, tmp_path / f"epoch{epoch}.pt")
    assert value_of(reconstruct(tmp_path, last=3)) == 2
    assert baselines(tmp_path) == {("best", 2.5), ("finished", 3.5)}


def test_the_finished_file_is_a_baseline_and_the_start_is_not(tmp_path):
    for step in STEPS:
        save(weights(step), tmp_path / f"kohya/cat-{step // 100:06d}.safetensors")
        save(weights(step), tmp_path / f"lora/checkpoint-{step}/pytorch_lora_weights.safetensors")
    save(weights(333), tmp_path / "kohya/cat.safetensors")
    save(weights(0), tmp_path / "kohya/pretrained.safetensors")
    save(weights(1, "other.weight"), tmp_path / "kohya/vae.safetensors")
    save(weights(333), tmp_path / "lora/pytorch_lora_weights.safetensors")
    assert baselines(tmp_path / "kohya") == baselines(tmp_path / "lora") == {("finished", 333)}


def test_a_trainers_top_model_and_its_best_figure_are_baselines(tmp_path):
    for step in STEPS:
        log = [{"step": at, "eval_loss": abs(at - 200)} for at in STEPS if at <= step]
        trainer_save(tmp_path, step, log_history=log)
    save({}, tmp_path / "config.json")
    save(weights(333), tmp_path / "model-00001-of-00001.safetensors")
    index = {"weight_map": {"layer.weight": "model-00001-of-00001.safetensors"}}
    save(index, tmp_path / "model.safetensors.index.json")
    assert baselines(tmp_path) == {("best", 200), ("finished", 333)}
    write_average(SnapshotSet.of_model(tmp_path), None, tmp_path / "copy")
    assert not list((tmp_path / "copy").glob("checkpoint*")) and (tmp_path / "copy/config.json").exists()


def test_an_ema_beside_the_model_is_a_baseline_and_an_output_has_the_average_in_both(tmp_path, cli):
    layouts = {
        "diffusers": ("unet/model.safetensors", "unet_ema/model.safetensors"),
        "simpletuner": ("pytorch_lora_weights.safetensors", "ema/pytorch_lora_weights.safetensors"),
    }
    for name, (plain, ema) in layouts.items():
        for step in STEPS:
            save(weights(step), tmp_path / f"{name}/checkpoint-{step}/{plain}")
            save(weights(-step), tmp_path / f"{name}/checkpoint-{step}/{ema}")
            save(weights(0, "shadow_params.0"), tmp_path / f"{name}/checkpoint-{step}/unet_ema/ema_model.pt")
        assert baselines(tmp_path / name) == {("ema", -300)}
        for flags, mean in {(): 200, ("--key", Path(ema).parent.name): -200}.items():
            output, _ = mean_of_last(cli, tmp_path / name, 3, *flags)
            assert [value_of(load_file(output / file)) for file in (plain, ema)] == [mean, mean]
            assert not list(output.rglob("ema_model.pt"))
        assert "checkpoint-300/unet_ema/ema_model.pt" in reasons(tmp_path / name)
    save({"unet": [], "vae": []}, tmp_path / "diffusers/model_index.json")
    save(weights(333), tmp_path / "diffusers/unet/model.safetensors")
    save(weights(1, "decoder.weight"), tmp_path / "diffusers/vae/model.safetensors")
    assert baselines(tmp_path / "diffusers") == {("ema", -300), ("finished", 333)}


def wan_save(folder, step, parts=("high", "low")):
    for part in parts:
        name = "cat_v2" if step == 400 else f"cat_v2_{step:09d}"
        change = step * (1 if part == "high" else -1)
        factors = {"q.lora_A.weight": torch.eye(2, 4), "q.lora_B.weight": torch.eye(4, 2) * change}
        save(factors, folder / f"{name}_{part}_noise.safetensors", training_info=json.dumps({"step": step}))


def change_in(path):
    factors = load_file(path)
    return pytest.approx(float((factors["q.lora_B.weight"] @ factors["q.lora_A.weight"])[0, 0]))


def test_two_experts_are_parts_of_one_run(tmp_path, cli):
    for step in (*STEPS, 400):
        wan_save(tmp_path, step)
    wan_save(tmp_path, 50, ["low"])
    run = SnapshotSet.open(tmp_path)
    assert (run.parts, run.times) == (("high_noise", "low_noise"), [*STEPS, 400])
    assert [(role, name) for role, name, _ in run.baselines] == [("finished", "cat_v2")]
    assert reasons(tmp_path) == {"cat_v2_000000050_low_noise.safetensors": "its high_noise part is missing"}
    output, _ = mean_of_last(cli, tmp_path)
    changes = [change_in(output / f"cat_v2_{part}.safetensors") for part in run.parts]
    assert changes == [300, -300]
    assert open_checkpoint(output).entries.keys() == run.snapshots[-1].entries.keys()
    shutil.rmtree(output)
    assert change_in(mean_of_last(cli, tmp_path, 3, "--inprefix", "cat_v2_high_noise")[0]) == 300
    cli("compact", tmp_path, "--keep", 1, "--delete", "--out", tmp_path / ".kept").ok()
    for folder in (tmp_path, tmp_path / ".kept"):
        assert [len(list(folder.glob(names))) for names in ("*_000000?00_*", "cat_v2_[hl]*")] == [0, 2]


def test_experts_that_were_trained_apart_are_one_run_or_either_alone(tmp_path):
    for part in ("high", "low"):
        for ending, step in {"-000001": 1, "-000002": 2, "": 3}.items():
            save(weights(step), tmp_path / f"wan_22_{part}_noise{ending}.safetensors", ss_steps=step)
    (both,), low = SnapshotSet.open_all(tmp_path), SnapshotSet.open(tmp_path, prefix="wan_22_low_noise")
    assert (both.parts, both.times) == (("high_noise", "low_noise"), [1, 2, 3])
    assert (low.parts, low.times) == ((), [1, 2, 3])


def test_every_weight_file_at_any_depth_is_averaged_or_named(tmp_path, cli):
    for step in STEPS:
        home = tmp_path / f"global_step_{step}"
        for name in ("model_world_size_1_rank_0.pt", "huggingface/model.safetensors"):
            save(weights(step), home / "actor" / name)
        for name in ("data.pt", "actor/optim_world_size_1_rank_0.pt", "actor/huggingface/onnx/model.onnx"):
            save(weights(-1), home / name)
    save(weights(-1), tmp_path / "exports/old/v1/model.pt")
    output, printed = mean_of_last(cli, tmp_path)
    assert value_of(load_file(output / "actor/huggingface/model.safetensors")) == 200
    assert value_of(torch.load(output / "actor/model_world_size_1_rank_0.pt")) == 200
    assert len([path for path in output.rglob("*") if path.is_file()]) == 3
    assert "model.onnx" in printed.err and "exports" in printed.err and "verl.model_merger" in printed.out
    assert len(reasons(tmp_path)) == 4


def test_a_checkpoint_that_is_being_written_or_deleted_is_left_out(tmp_path, cli):
    for step in (*STEPS, 400):
        trainer_save(tmp_path, step)
        save(weights(step), tmp_path / f"checkpoint-{step}/head/model.safetensors")
    (tmp_path / "checkpoint-400/trainer_state.json").unlink()
    (tmp_path / "checkpoint-400/model.safetensors").write_bytes(b"\x10\0")
    assert "still be writing" in reasons(tmp_path)["checkpoint-400"]
    assert value_of(reconstruct(tmp_path, last=3)) == 200
    shutil.rmtree(tmp_path / "checkpoint-100/head")
    with pytest.raises(PosthocError, match="checkpoint-100: it lacks head"):
        SnapshotSet.open(tmp_path)
    run = SnapshotSet.open(tmp_path, skip_bad=True)
    shutil.rmtree(tmp_path / "checkpoint-200")
    assert value_of(run.weights(0.2)) == 300
    assert {path.name for path, _, expected in run.left_out if not expected} == {
        f"checkpoint-{step}" for step in (100, 200, 400)
    }


@pytest.mark.parametrize(
    ("stem", "number"),
    [("model_0.5k", 500), ("model_1.5K", 1500), ("net-step2.25k", 2250), ("iter_1.5M", 1_500_000)],
)
def test_a_name_may_count_in_thousands(stem, number):
    name = parse_name(stem)
    assert (name.step or name.number, "." in name.run + name.variant) == (number, False)


def test_saves_that_are_numbered_from_0_all_count(tmp_path):
    for number in range(3):
        save(weights(number), tmp_path / f"own/model_{number}.pt")
        save(weights(number), tmp_path / f"steps/model_{number * 100}.pt")
    assert value_of(reconstruct(tmp_path / "own", last=3)) == 1
    assert SnapshotSet.open(tmp_path / "steps").times == [100, 200]


@pytest.mark.parametrize("settings", [{"args": Namespace(eval_metric="top1", val_split="")}, {}])
def test_no_direction_is_assumed_for_timms_metric_without_validation(tmp_path, settings):
    for epoch in (1, 2, 3):
        state = {"epoch": epoch, "arch": "net", "state_dict": weights(epoch), "metric": 1 / epoch}
        save(state | settings, tmp_path / f"checkpoint-{epoch}.pth.tar")
    with pytest.raises(PosthocError, match="--maximize or --minimize"):
        reconstruct(tmp_path, best=1)
    assert value_of(reconstruct(tmp_path, best=1, maximize=False)) == 3
    assert baselines(tmp_path) == set()


def test_exports_and_states_among_the_checkpoints_are_left_out(tmp_path):
    import torch.distributed.checkpoint as dcp

    for step in STEPS:
        with pytest.warns(UserWarning, match="distributed"):
            dcp.save(weights(step), checkpoint_id=tmp_path / f"titan/step-{step}")
        save(weights(step), tmp_path / f"pipe/epoch{step // 100}/adapter_model.safetensors")
    for step in (70, 140, 210, 280):
        save(weights(-1, "q.weight"), tmp_path / f"pipe/global_step{step}/layer_00-model_states.pt")
        save({"module": None, "step": step}, tmp_path / f"pipe/global_step{step}/mp_rank_00_model_states.pt")
    for name in ("model-00001-of-00001", "sharded/shard-00001-model-00001-of-00001"):
        save(weights(400, "model.layer.weight"), tmp_path / f"titan/step-400/{name}.safetensors")
    assert [value_of(reconstruct(tmp_path / name, last=3)) for name in ("titan", "pipe")] == [200, 200]
    assert "other names" in reasons(tmp_path / "titan")["step-400"]
    assert "to resume from" in reasons(tmp_path / "pipe")["global_step280"]


def test_megatrons_output_is_a_release_which_its_loader_takes_without_the_master_weights(tmp_path, cli):
    for step in STEPS:
        for rank in (0, 1):
            state = {"iteration": step, "model": weights(step), "optimizer": {"fp32_from_fp16_params": [[]]}}
            save(state, tmp_path / f"iter_{step:07d}/mp_rank_0{rank}/model_optim_rng.pt")
    output, printed = mean_of_last(cli, tmp_path)
    tag = (output / "latest_checkpointed_iteration.txt").read_text()
    assert tag == "release" and f"--load {output}" in printed.out
    assert value_of(torch.load(output / tag / "mp_rank_01/model_optim_rng.pt")["model"]) == 200
    assert open_checkpoint(output).entries.keys() == open_checkpoint(tmp_path / "iter_0000100").entries.keys()


def test_the_logged_rate_tells_whether_it_decayed(tmp_path):
    schedules = {"flat": lambda _: 0.1, "falling": lambda step: 0.1 - step / 3500, "rising": float}
    for step in STEPS:
        for name, rate in schedules.items():
            trainer_save(tmp_path / name, step, rate=rate)
        group = {"lr": 0.1 / step, "initial_lr": 0.1}
        save(
            {"model": weights(step), "optimizer": {"param_groups": [group]}}, tmp_path / f"own/net-{step}.pt"
        )
        save(weights(step), tmp_path / f"bare/net-{step}.pt")
    decayed = {folder.name: SnapshotSet.open(folder).rate_decayed for folder in tmp_path.iterdir()}
    assert decayed == {"flat": False, "falling": True, "rising": False, "own": True, "bare": None}
    assert SnapshotSet.open(tmp_path / "rising").rates == {step: step for step in range(50, 301, 50)}


def test_links_that_leave_the_inputs_are_named_and_never_copied(tmp_path, cli):
    run, last = tmp_path / "run", tmp_path / "run/checkpoint-300"
    for step in STEPS:
        trainer_save(run, step)
    save({"secret": 1}, tmp_path / "private/note.json")
    save(weights(1, "secret.weight"), tmp_path / "private/model.safetensors")
    save({"shared": 1}, run / "tokenizer.json")
    outside = {
        "README.md": "private/note.json",
        "extra": "private",
        "x.safetensors": "private/model.safetensors",
    }
    for name, target in (outside | {"notes.txt": "/dev/zero", "gone": "nowhere", "loop": last}).items():
        (last / name).symlink_to(tmp_path / target)
    (last / "tokenizer.json").symlink_to("../tokenizer.json")
    output, printed = mean_of_last(cli, run)
    expected = {"config.json", "model.safetensors", "tokenizer.json"}
    assert {path.name for path in output.iterdir()} == expected | {"posthoc.json"}
    assert all(name in printed.err for name in (*outside, "notes.txt", "gone", "loop"))
    with pytest.warns(PosthocWarning, match="README.md"):
        compact(run, 1, out=tmp_path / "kept")
    assert {path.name for path in (tmp_path / "kept" / last.name).iterdir()} == expected | {
        "trainer_state.json"
    }


@pytest.mark.parametrize("by_commits", [False, True])
def test_a_run_may_be_one_hub_revision_for_each_step(tmp_path, cli, hub, by_commits):
    for step in (*STEPS, 1000):
        save(weights(step), path := tmp_path / "model.safetensors")
        files = {"model.safetensors": path.read_bytes(), "config.json": b'{"a": 1}'}
        if by_commits:
            hub.publish(files, title=f"Training in progress, step {step}")
        else:
            hub.publish(files, revision=f"step{step}")
    hub.publish(files)
    cli("reconstruct", "--indir", "me/model@step?00", "--outdir", tmp_path, "--last", 3).ok()
    output = tmp_path / "phema-0000300-last3"
    assert value_of(load_file(output / "model.safetensors")) == 200
    assert (output / "config.json").read_text() == '{"a": 1}' and not (output / "config.json").is_symlink()
    assert list(json.loads((output / "posthoc.json").read_text())["sources"]) == [f"step{s}" for s in STEPS]
    assert SnapshotSet.open("me/model@step100,step1000").times == [100, 1000]
    assert "step1000" in cli("inspect", "hf://me/model@step*").ok().out
    cli("inspect", "me/model@epoch*").refused("no revision like 'epoch*'")
    if not by_commits:
        hub.status = 503
        assert SnapshotSet.open("me/model@step*").times == [*STEPS, 1000]


def test_the_hub_caches_links_work_also_into_the_store_that_repositories_share(tmp_path):
    repository = tmp_path / "models--me--model"
    for step in STEPS:
        save(weights(step), tmp_path / f"blobs/ab/{step}.safetensors")
        save({"step": step}, tmp_path / f"blobs/ab/{step}.json")
        for name, suffix in {"model": "safetensors", "tokenizer": "json"}.items():
            link = repository / f"snapshots/commit/checkpoint-{step}/{name}.{suffix}"
            blob = repository / f"blobs/{step}{name}"
            for path, target in {blob: f"../../blobs/ab/{step}.{suffix}", link: blob}.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(target)
    write_average(SnapshotSet.open(repository / "snapshots/commit"), {100: 0.5, 300: 0.5}, tmp_path / "out")
    assert value_of(load_file(tmp_path / "out/model.safetensors")) == 200
    assert (tmp_path / "out/tokenizer.json").read_text() == '{"step": 300}'
