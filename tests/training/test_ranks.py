"""Real processes over gloo. The trainings share one launch, since some import much."""

import json
import os

import pytest
from gan_runs import ADVERSARIAL_TOKENIZER, video_gan, video_super_resolution
from ranks import free_port, run_ranks, run_together, try_ranks
from safetensors.torch import load_file
from tiny import DIGITS, FLOW, STUDENT, assert_same, checkpoint, flat, toy, train
from token_runs import TOKENIZER
from torch.distributed.fsdp import FSDPModule

import posthoc
from posthoc.training.folder import RunFolder

TWENTY_STEPS = [*DIGITS, "train.samples=160", "snapshot.every=80", "snapshot.dtype=float32", "data.flip=true"]
TWENTY_STEPS += ["model.head_channels=8", "checkpoint.every=80", "checkpoint.keep=3", "train.clip_norm=5"]
HALF, FSDP = "train.samples=80", "train.parallel=fsdp"
MUON = [*DIGITS, "optimizer.name=muon", "snapshot.dtype=float32", "checkpoint.keep=9"]
DIT = [*FLOW, "snapshot.dtype=float32", "checkpoint.keep=9"]
FSDP_BEARS_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
SCRIPT = """
import json, shutil, sys
from pathlib import Path
from posthoc import distributed
from posthoc.launch import Launch
import torch
# Graphs run as they are traced. A block past the compiler's limit would quietly stay eager.
torch.compiler.set_stance(force_backend="eager")
torch._dynamo.config.fail_on_recompile_limit_hit = True
for out, (recipe, *overrides) in json.loads(sys.argv[1]):
    if recipe == "copy":
        distributed.on_rank0(lambda: shutil.copytree(overrides[0], out))
    else:
        Launch.read(recipe, overrides).train(Path(out))
distributed.stop()
"""


def train_on_ranks(count, folder, jobs):
    run_ranks(count, "-c", SCRIPT, json.dumps([(folder / name, job) for name, job in jobs], default=str))


def final(run, prefix="denoiser"):
    return posthoc.reconstruct(run / "snapshots", std=0.05, prefix=prefix)


@pytest.fixture(scope="module")
def trained(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def toy_in(name, *task, **params):
        (folder / "configs" / name).mkdir(parents=True)
        return toy(folder / "configs" / name, *task, **params)

    duel, odd = toy_in("duel", "Duel"), toy_in("odd", poisoned=[16], spare_on_rank=1)
    train(folder / "one", *TWENTY_STEPS)
    train(folder / "one to fsdp", *TWENTY_STEPS, HALF)
    train(folder / "muon one", *MUON)
    train(folder / "dit one", *DIT)
    train(folder / "duel one", *duel)
    video = [*video_gan(folder), "snapshot.dtype=float32"]
    enlarging = [*video_super_resolution(folder), "train.samples=56", "preview.every=56", "preview.count=3"]
    train(folder / "enlarging one", *enlarging)
    train(folder / "video one", *video)
    train(folder / "tokenizer one", *ADVERSARIAL_TOKENIZER)
    masked = [*runs.class_arguments(), "model.dropout=0"]
    reviving = [*TOKENIZER, "loss.revive_after=16"]
    train(folder / "masked one", *masked)
    train(folder / "reviving one", *reviving)
    student = [*STUDENT, f"model.teacher={folder / 'one'}", "model.calls=2", "snapshot.dtype=float32"]
    student += ["checkpoint.keep=9", "loss.pairs=150"]
    jobs = [
        *((f"student {kind}", [*student, f"train.parallel={kind}"]) for kind in ("ddp", "fsdp")),
        *(
            (f"video {kind}", [*video, f"train.parallel={kind}", "train.micro_batch=3"])
            for kind in ("ddp", "fsdp")
        ),
        ("video ddp resumed", [*video, "train.micro_batch=3", "train.samples=32"]),
        ("video ddp resumed", [*video, "train.micro_batch=3"]),
        *((f"enlarging {kind}", [*enlarging, f"train.parallel={kind}"]) for kind in ("ddp", "fsdp")),
        ("masked ddp", [*masked, "train.micro_batch=3"]),
        ("masked fsdp", [*masked, FSDP, "preview.every=48"]),
        ("reviving ddp", [*reviving, "train.micro_batch=3"]),
        ("tokenizer ddp", ADVERSARIAL_TOKENIZER),
        ("ddp", [*TWENTY_STEPS, "train.micro_batch=3"]),
        ("ddp resumed", [*TWENTY_STEPS, "train.micro_batch=3", HALF]),
        ("ddp to one", ["copy", folder / "ddp resumed"]),
        ("ddp resumed", [*TWENTY_STEPS, "train.micro_batch=3"]),
        ("fsdp", [*TWENTY_STEPS, FSDP, "train.activation_checkpointing=true"]),
        ("fsdp resumed", [*TWENTY_STEPS, FSDP, HALF]),
        ("fsdp to one", ["copy", folder / "fsdp resumed"]),
        ("fsdp resumed", [*TWENTY_STEPS, FSDP]),
        ("one to fsdp", [*TWENTY_STEPS, FSDP]),
        ("muon ddp", MUON),
        ("muon fsdp", [*MUON, FSDP, "train.samples=16"]),
        ("muon fsdp", [*MUON, FSDP]),
        (
            "gathered in bf16",
            [*TWENTY_STEPS, FSDP, HALF, "train.precision=bf16", "train.gather_precision=bf16"],
        ),
        ("dit fsdp", [*DIT, FSDP, "train.activation_checkpointing=true", "train.compile=true"]),
        ("duel ddp", duel),
        ("twelve blocks", [*toy_in("deep", "Deep"), FSDP, "train.compile=true", "train.samples=8"]),
        ("duel fsdp", [*duel, FSDP]),
        ("odd ddp", odd),
        *([("odd fsdp", [*odd, FSDP])] if FSDP_BEARS_UNUSED else []),
    ]
    train_on_ranks(2, folder, jobs)
    with pytest.MonkeyPatch.context() as patch:
        # So that it draws the teacher's pictures itself, which the two ranks did together.
        patch.setenv("POSTHOC_CACHE", str(folder / "cache"))
        train(folder / "student one", *student)
    train(folder / "ddp to one", *TWENTY_STEPS)
    train(folder / "fsdp to one", *TWENTY_STEPS)
    return folder


def assert_agrees_with_one_rank(run, one):
    start = {
        k.removeprefix("networks/denoiser/"): v for k, v in checkpoint(one, 0).items() if "networks/" in k
    }
    plain = [posthoc.load(path, std="plain").task.main.state_dict() for path in (run, one)]
    for ours, theirs in (plain, (final(run), final(one))):
        assert (flat(ours) - flat(theirs)).norm() < 1e-3 * (flat(theirs) - flat(start)).norm()
    ours, theirs = (RunFolder(path).read_metrics() for path in (run, one))
    assert [row["lr"] for row in ours] == [row["lr"] for row in theirs]
    for name in ("loss", "grad_norm", "param_norm"):
        assert [row[name] for row in ours] == pytest.approx([row[name] for row in theirs], rel=1e-3)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "ddp to one", "fsdp to one", "one to fsdp"])
def test_every_layout_agrees_with_one_rank(trained, layout):
    assert_agrees_with_one_rank(trained / layout, trained / "one")


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_muon_agrees_with_one_rank(trained, layout):
    assert_agrees_with_one_rank(trained / f"muon {layout}", trained / "muon one")


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_student_agrees_with_one_rank(trained, layout):
    assert_agrees_with_one_rank(trained / f"student {layout}", trained / "student one")


def test_a_masked_model_and_a_reviving_tokenizer_agree_with_one_rank(trained):
    def losses(name):
        return [row["loss"] for row in RunFolder(trained / name).read_metrics()]

    start, end, ours = (
        flat(checkpoint(trained / name, index), "networks/transformer")
        for name, index in (("masked one", 0), ("masked one", -1), ("masked ddp", -1))
    )
    assert (ours - end).norm() < 1e-3 * (end - start).norm()
    for layout in ("ddp", "fsdp"):
        assert losses(f"masked {layout}") == pytest.approx(losses("masked one"), rel=1e-4)
    assert losses("reviving ddp") == pytest.approx(losses("reviving one"), rel=1e-2)


def test_a_dit_that_is_sharded_compiled_and_recomputed_agrees_with_one_rank(trained):
    assert_agrees_with_one_rank(trained / "dit fsdp", trained / "dit one")


def test_weights_gathered_in_bf16_learn_alike(trained):
    ours, theirs = (RunFolder(trained / name).read_metrics()[:6] for name in ("gathered in bf16", "one"))
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in theirs], rel=0.01)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "video ddp"])
def test_resuming_on_the_same_layout_changes_no_bit(trained, layout):
    ours, theirs = (RunFolder(trained / name).snapshot_files()[-3:] for name in (layout, f"{layout} resumed"))
    for left, right in zip(ours, theirs, strict=True):
        assert_same(load_file(left), load_file(right))


def test_fsdp_compiles_more_blocks_than_the_compilers_limit(trained):
    assert RunFolder(trained / "twelve blocks").read_metrics()[-1]["samples"] == 8


def test_fsdp_stores_a_shard_for_each_rank_and_no_pickle(trained):
    names = sorted(path.suffix for path in RunFolder(trained / "fsdp").checkpoint_folders()[-1].iterdir())
    assert names == [".json", ".safetensors", ".safetensors"]


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_several_phases_agree_with_one_rank(trained, layout):
    ours, theirs = (flat(final(trained / name, "maker")) for name in (f"duel {layout}", "duel one"))
    assert (ours - theirs).abs().max() < 1e-3


@pytest.mark.parametrize(
    "name", ["video ddp", "video fsdp", "tokenizer ddp", "enlarging ddp", "enlarging fsdp"]
)
def test_adversarial_training_agrees_with_one_rank(trained, name):
    paths = trained / name, trained / f"{name.split()[0]} one"
    ours, theirs = (RunFolder(path).read_metrics() for path in paths)
    for left, right in zip(ours, theirs, strict=True):
        for key in (key for key in right if key.startswith(("loss", "grad_norm"))):
            assert left[key] == pytest.approx(right[key], rel=1e-2)
    if "video" in name:
        ours, theirs = (final(path, "generator")["layers.1.log_magnitude"].item() for path in paths)
        assert ours == pytest.approx(theirs, rel=1e-3)


def test_adaptive_augmentation_follows_all_ranks(trained):
    key = "networks/discriminator/adaptive_augmentation"
    ours, theirs = (checkpoint(trained / f"enlarging {name}")[key].tolist() for name in ("ddp", "one"))
    # Three steps' mean signs are summed up. Were all signs alike, one rank's half would give the same.
    assert abs(theirs[2]) < theirs[1] == 3
    assert ours == theirs


@pytest.mark.skipif(
    not FSDP_BEARS_UNUSED, reason="this torch cannot shard a parameter that a rank leaves unused"
)
def test_a_parameter_unused_or_a_gradient_not_finite_on_one_rank(trained):
    for layout in ("ddp", "fsdp"):
        assert [row["skipped_steps"] for row in RunFolder(trained / f"odd {layout}").read_metrics()] == [
            0,
            0,
            1,
            1,
            1,
            1,
        ]
    ddp, fsdp = (flat(final(trained / name, "net")) for name in ("odd ddp", "odd fsdp"))
    assert (ddp - fsdp).abs().max() < 1e-3


def test_two_nodes_under_torchrun(trained, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["-m", "posthoc", "train", *TWENTY_STEPS, "--out", tmp_path]
    nodes = [{"PET_NODE_RANK": str(node)} for node in range(2)]  # torchrun's --node-rank
    statuses, outputs = run_together(nodes, [*launch, *command])
    assert statuses == [0, 0], outputs
    assert json.loads((tmp_path / "environment.json").read_text())["processes"] == 2
    assert_agrees_with_one_rank(tmp_path, trained / "one")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_signal_to_one_rank_ends_all(tmp_path, monkeypatch, name):
    monkeypatch.setitem(os.environ, "TOY_SIGNAL", f"{name}@16")
    statuses, outputs = try_ranks(2, "-m", "posthoc", "train", *toy(tmp_path), "--out", tmp_path / "run")
    assert statuses == ([143, 143] if name == "SIGTERM" else [1, -9]), outputs
    assert int(RunFolder(tmp_path / "run").checkpoint_folders()[-1].name) == (24 if name == "SIGTERM" else 16)
