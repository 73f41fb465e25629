"""Every task on an accelerator: no tensor on the wrong device, and no wait in a step."""

import json
from pathlib import Path

import pipelines
import pytest
import torch
import voxels
from datafiles import write
from devices import worker
from gan_runs import ADVERSARIAL_TOKENIZER, GAN, long_video, video_gan, video_super_resolution
from ranks import run_ranks
from tiny import DIGITS, ENLARGER, FLOW, PHOTOS, STUDENT, assert_same, checkpoint, flat

from posthoc.training.folder import RunFolder

# Six steps, with nothing to write before the last.
QUIET = [
    *("train.batch=4", "train.samples=24", "train.tf32=false", "sweep.enabled=false"),
    *(f"{section}.every=0" for section in ("checkpoint", "snapshot", "log", "preview", "score")),
]
ONE_STEP = "train.time_limit=0.000001"
SWEEP = [
    *("sweep.stds=[0.05]", "sweep.times=[1]", "sweep.budget=64", "sweep.final_images=4"),
    *("sweep.reference_images=16", "sweep.pictures=1", "sweep.picture_lengths=0"),
    "sweep.screen_images=4",
]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def student(runs):
    teacher = runs.trained(*DIGITS, "loss.label_dropout=0.3", "sample.guidance=2", "train.device=cpu")
    return [*STUDENT, f"model.teacher={teacher}", "model.calls=2"]


TASKS = {
    "diffusion": lambda root, runs: [
        *DIGITS,
        "loss.label_dropout=0.3",
        "train.micro_batch=3",
        "train.clip_norm=1",
    ],
    "photographs": lambda root, runs: [*PHOTOS, "data.source.shrink=2", "data.labels=false"],
    "flow": lambda root, runs: [*FLOW, "loss.label_dropout=0.3"],
    "latent diffusion": lambda root, runs: [*DIGITS, *pipelines.latent_data(runs), "data.holdout=0"],
    "enlarger": lambda root, runs: [*ENLARGER, "loss.corruption.rotation=0.1"],
    "multi-view": lambda root, runs: [*voxels.stage(runs), "loss.source_dropout=0.3"],
    "distill": lambda root, runs: student(runs),
    "gan": lambda root, runs: GAN,
    "video gan": lambda root, runs: video_gan(root),
    "long video": lambda root, runs: long_video(root),
    "video enlarger": lambda root, runs: video_super_resolution(root),
    "tokenizer": lambda root, runs: [
        *ADVERSARIAL_TOKENIZER,
        "loss.adversarial.start=0",
        "loss.revive_after=8",
    ],
    "masked by class": lambda root, runs: runs.class_arguments(),
    "masked by text": lambda root, runs: runs.text_arguments(),
    "style": lambda root, runs: runs.style_arguments(),
    "finetune": lambda root, runs: [
        "finetune",
        *pipelines.overrides(runs, "text", "loss.caption_dropout=0.5"),
    ],
}
NEED_DIFFUSERS = ("latent diffusion", "finetune", "tokenizer", "masked by class", "masked by text", "style")
NEED_TRANSFORMERS = ("masked by text", "style", "finetune")
HAVE_DROPOUT = ("masked by class", "masked by text", "style")


@pytest.fixture
def arguments_of(runs, tmp_path_factory):
    def arguments(task):
        if task in NEED_DIFFUSERS:
            pytest.importorskip("diffusers")
        if task in NEED_TRANSFORMERS:
            pytest.importorskip("transformers")
        if "video" in task:
            pytest.importorskip("av")
        return [*TASKS[task](tmp_path_factory.getbasetemp(), runs), *QUIET]

    return arguments


@pytest.fixture(scope="module")
def trained():
    """Each task's run and the waits in its steps."""
    return {}


def waits_in(device, run, *arguments):
    command = ["train", *arguments, f"train.device={device.name}", "--out", run]
    # The first steps fill caches, and the last one writes.
    return device.call(worker.waits_in_training, command, 8, 20)


@pytest.fixture
def run_and_waits(task, device, trained, arguments_of, tmp_path):
    if task not in trained:
        arguments, run = [*arguments_of(task), "preview.every=24", "preview.count=1"], tmp_path / "run"
        device.cli("train", *arguments, f"train.device={device.name}", ONE_STEP, "--out", run)
        trained[task] = run, waits_in(device, run, *arguments)
    return trained[task]


def last_loss(run):
    return RunFolder(run).read_metrics()[-1]["loss"]


@pytest.mark.parametrize("task", TASKS)
def test_a_resumed_run_learns_what_the_cpu_learns(task, device, run_and_waits, arguments_of, cli, tmp_path):
    cli("train", *arguments_of(task), "train.device=cpu", "--out", tmp_path / "cpu").ok()
    # A GPU has its own kernels, and its own random numbers for dropout.
    tolerance = 1e-3 if not device.real else 0.1 if task in HAVE_DROPOUT else 0.02
    assert last_loss(run_and_waits[0]) == pytest.approx(last_loss(tmp_path / "cpu"), rel=tolerance)


@pytest.mark.parametrize("task", TASKS)
def test_no_step_waits(task, run_and_waits):
    assert run_and_waits[1] == {}


@pytest.mark.parametrize("kind", ["sdxl", "flux"])
def test_no_step_of_a_large_pipeline_waits(kind, device, runs, tmp_path):
    pytest.importorskip("diffusers")
    more = ("data.resolution=8", "loss.caption_dropout=0.5", "train.precision=fp32")
    settings = pipelines.overrides(runs, kind, *more)
    assert waits_in(device, tmp_path / "run", "finetune-large", *settings, *QUIET) == {}


@pytest.mark.parametrize("task", TASKS)
def test_a_run_is_swept_sampled_and_exported(task, device, run_and_waits, cli, tmp_path, tmp_path_factory):
    run, on_device = run_and_waits[0], ("--device", device.name)
    guided = f"sweep.autoguidance={task == 'diffusion'}"
    record = json.loads(device.cli("sweep", run, *SWEEP, guided, *on_device, "--json"))
    assert record["rounds"][0]
    if task != "tokenizer":
        prompt = ["--prompt", "a 1"] if task in ("masked by text", "style", "finetune") else []
        if task in ("enlarger", "photographs", "multi-view"):
            prompt = ["--image", write(tmp_path / "small", {"a.png": 9})]
        if task == "video enlarger":
            prompt = ["--image", tmp_path_factory.getbasetemp() / "clips/0.mp4"]
        device.cli("sample", run, *prompt, "--seeds", "0", *on_device, "--out", tmp_path / "samples")
        assert list((tmp_path / "samples").iterdir())
    device.cli("export", run, "--to", "safetensors", "--out", tmp_path / "model.safetensors")
    assert list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize(
    "setting",
    [
        "ema.offload=true",
        "optimizer.name=muon",
        "optimizer={name: sgd, betas: null, params: {momentum: 0.9}}",
    ],
)
def test_other_settings_wait_for_nothing_and_end_as_on_the_cpu(device, cli, tmp_path, setting):
    arguments = [*mistaken(tmp_path, "none"), setting]
    assert waits_in(device, tmp_path / "device", *arguments) == {}
    cli("train", *arguments, "train.device=cpu", "--out", tmp_path / "cpu").ok()
    ours, theirs = (flat(checkpoint(tmp_path / name), "averages") for name in ("device", "cpu"))
    # On a GPU, Muon works in bfloat16.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-3 if device.real and "muon" in setting else 1e-4)


@pytest.mark.parametrize("task", ["diffusion", pytest.param("masked by class", marks=needs_gpu)])
def test_resuming_changes_no_bit(task, device, arguments_of, tmp_path):
    command = ["train", *arguments_of(task), f"train.device={device.name}", "train.deterministic=true"]
    command += ["model.dropout=0.2", "train.samples=12"]
    device.cli(*command, "--out", tmp_path / "unbroken")
    for stop in ([ONE_STEP], []):
        device.cli(*command, *stop, "--out", tmp_path / "resumed")
    assert_same(checkpoint(tmp_path / "resumed"), checkpoint(tmp_path / "unbroken"))


def mistaken(folder, mistake):
    task = {"target": f"{Path(__file__).with_name('mistakes.py')}:Mistaken", "params": {"mistake": mistake}}
    config = {"task": task, "data": {"path": "digits"}, "optimizer": {"lr": 0.01}, "schedule": {"warmup": 0}}
    (folder / "mistaken.yaml").write_text(json.dumps(config))
    return [folder / "mistaken.yaml", *QUIET]


def test_a_tensor_on_the_wrong_device_is_found(device, tmp_path):
    with pytest.raises(RuntimeError, match="on the same device"):
        waits_in(device, tmp_path / "run", *mistaken(tmp_path, "wrong device"))


@pytest.mark.parametrize("mistake", ["reading a value", "blocking copy", "mask"])
def test_a_wait_is_found_in_each_step(device, tmp_path, mistake):
    ((place, count),) = waits_in(device, tmp_path / "run", *mistaken(tmp_path, mistake)).items()
    assert "mistakes.py" in place
    assert count == 3


@needs_gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("task", TASKS)
def test_16_bits(task, precision, device, run_and_waits, arguments_of, tmp_path):
    run, previews = tmp_path / precision, ["preview.every=24", "preview.count=1"]
    assert waits_in(device, run, *arguments_of(task), *previews, f"train.precision={precision}") == {}
    assert last_loss(run) == pytest.approx(last_loss(run_and_waits[0]), rel=0.25)
    assert json.loads(device.cli("sweep", run, *SWEEP, "--device", device.name, "--json"))["rounds"][0]


@needs_gpu
@pytest.mark.parametrize("task", ["diffusion", "flow", "masked by class"])
def test_compiled(task, device, run_and_waits, arguments_of, tmp_path):
    faster = ["train.compile=true", "train.precision=bf16", "train.tf32=true", "train.micro_batch=4"]
    assert waits_in(device, tmp_path / "compiled", *arguments_of(task), *faster) == {}
    assert last_loss(tmp_path / "compiled") == pytest.approx(last_loss(run_and_waits[0]), rel=0.1)


# posthoc joins the group that it finds.
IN_A_GROUP = """
import sys, torch
from posthoc.cli import main
torch.distributed.init_process_group(sys.argv[1])
main(sys.argv[2:])
"""


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("ranks", "backend", "place"),
    [
        pytest.param(1, "gloo", "cpu", marks=pytest.mark.slow),
        pytest.param(1, "cpu:gloo,cuda:nccl", "cuda:0", marks=needs_gpu),
        pytest.param(2, "gloo", "cuda:0", marks=needs_gpu),  # NCCL refuses two ranks on one GPU.
    ],
)
@pytest.mark.parametrize("task", ["diffusion"])
def test_in_a_process_group(task, ranks, backend, place, parallel, run_and_waits, arguments_of, tmp_path):
    command = ["train", *arguments_of(task), f"train.device={place}", f"train.parallel={parallel}"]
    for stop in ([ONE_STEP], []):
        run_ranks(ranks, "-c", IN_A_GROUP, backend, *command, *stop, "--out", tmp_path / "ranks")
    assert last_loss(tmp_path / "ranks") == pytest.approx(last_loss(run_and_waits[0]), rel=0.02)
