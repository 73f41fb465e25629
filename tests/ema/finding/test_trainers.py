"""Folders that the real trainers wrote. The weight counts the steps, and is best at step 4 of 10."""

import json
from pathlib import Path

import pytest
import torch
from ranks import run_python
from safetensors.torch import load_file
from torch import nn

from posthoc import reconstruct
from posthoc.ema.collection import SnapshotSet

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = [{"labels": torch.zeros(1)}] * 2


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        return {"loss": -self.weight.sum(), "logits": self.weight.expand_as(labels)}


def figures_and_marks(snapshots):
    return {item.time: (item.figure and tuple(item.figure), set(item.marks)) for item in snapshots.snapshots}


def written(cli, folder, *flags):
    out = cli("reconstruct", "--indir", folder, "--outdir", folder, "--json", *flags).ok().out
    return json.loads(out)["outputs"][0]["path"]


def test_transformers_trainer(tmp_path, cli):
    from transformers import Trainer, TrainingArguments

    from posthoc.integrations.transformers import PosthocCallback

    model = Counter()
    schedule = {"max_steps": 10, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps"}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    plain_sgd = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "per_device_train_batch_size": 2}
    best = {"metric_for_best_model": "nearness", "load_best_model_at_end": True}
    trainer = Trainer(
        model,
        TrainingArguments(tmp_path, **schedule, **quiet, **plain_sgd, **best),
        train_dataset=ROWS,
        eval_dataset=ROWS,
        compute_metrics=lambda result: {"nearness": -abs(float(result.predictions.mean()) - 4.25)},
        optimizers=(torch.optim.SGD(model.parameters(), lr=1.0), None),
        callbacks=[PosthocCallback(snapshot_steps=2)],
    )
    trainer.train()
    trainer.save_model()
    cli("inspect", tmp_path).ok()  # Takes the trainer's own output off the captured streams.

    assert SnapshotSet.open(tmp_path).snapshots[-1].kind == "posthoc"
    assert reconstruct(tmp_path, 0.075) == reconstruct(tmp_path / "snapshots", 0.075)
    assert figures_and_marks(SnapshotSet.open(tmp_path, prefix="checkpoint")) == {
        step: (("eval_nearness", -abs(step - 4.25), True), {"best"} if step == 4 else set())
        for step in (2, 4, 6, 8, 10)
    }
    output = written(cli, tmp_path, "--inprefix", "checkpoint", "--best", 2)
    assert load_file(f"{output}/model.safetensors")["weight"] == 5
    left_out = json.loads(cli("inspect", tmp_path, "--json").ok().out)["left_out"]
    assert {"name": "model.safetensors", "reason": "a copy of checkpoint-4"} in left_out


def test_lightning_with_its_own_ema(tmp_path, cli):
    lightning = pytest.importorskip("lightning", minversion="2.6")
    from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

    class Counter(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1))

        def training_step(self, *_):
            self.log("distance", abs(self.global_step + 1 - 4.25))
            return -self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    saver = ModelCheckpoint(tmp_path, monitor="distance", save_top_k=-1, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [EMAWeightAveraging(decay=0.9), saver]
    trainer = lightning.Trainer(max_epochs=5, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(Counter(), torch.utils.data.DataLoader(ROWS))

    assert figures_and_marks(SnapshotSet.open(tmp_path)) == {
        step: (("distance", abs(step - 4.25), False), {4: {"best"}, 10: {"last"}}.get(step, set()))
        for step in (2, 4, 6, 8, 10)
    }
    assert Counter.load_from_checkpoint(written(cli, tmp_path, "--best", 2)).weight == 5
    for key in ((), ("--key", "current_model_state")):
        assert Counter.load_from_checkpoint(written(cli, tmp_path, "--outwindow", 6, *key)).weight == 7
    assert "--key state_dict" in cli("inspect", tmp_path).ok().err
    emas = [torch.load(path)["state_dict"]["weight"] for path in sorted(tmp_path.glob("epoch=*"))]
    output = written(cli, tmp_path, "--last", 5, "--key", "state_dict")
    torch.testing.assert_close(Counter.load_from_checkpoint(output).weight.data, sum(emas) / 5)


def test_diffusers_folders_with_an_ema_and_a_lora(tmp_path, cli):
    from diffusers import StableDiffusionPipeline, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    unet = UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
    down, up = torch.randn(2, 5), torch.randn(5, 2)
    for step, sign in {2: 1, 4: -1}.items():
        unet.conv_in.bias.data.fill_(step)
        for part in ("unet", "unet_ema"):
            unet.save_pretrained(tmp_path / f"full/checkpoint-{step}/{part}")
        factors = {"to_q.lora.down.weight": sign * down, "to_q.lora.up.weight": sign * up}
        StableDiffusionPipeline.save_lora_weights(tmp_path / f"lora/checkpoint-{step}", factors)
    assert "--key unet_ema" in cli("inspect", tmp_path / "full").ok().err
    output = written(cli, tmp_path / "full", "--last", 2)
    assert UNet2DModel.from_pretrained(output, subfolder="unet").conv_in.bias.eq(3).all()
    state, *_ = StableDiffusionPipeline.lora_state_dict(written(cli, tmp_path / "lora", "--last", 2))
    torch.testing.assert_close(
        state["unet.to_q.lora.up.weight"] @ state["unet.to_q.lora.down.weight"], up @ down
    )


@pytest.mark.slow
@pytest.mark.parametrize("logging_steps", [1, 500])
def test_a_trainers_folder_that_was_used_twice(tmp_path, logging_steps):
    from transformers import Trainer, TrainingArguments

    def fit(rate, steps, resume=None):
        model = Counter()
        settings = {
            "max_steps": steps,
            "learning_rate": rate,
            "logging_steps": logging_steps,
            "save_steps": 2,
        }
        arguments = TrainingArguments(tmp_path, **settings, use_cpu=True, report_to=[], disable_tqdm=True)
        Trainer(model, arguments, train_dataset=ROWS).train(resume)

    fit(0.1, 4)
    fit(0.1, 8, resume=True)
    assert SnapshotSet.open(tmp_path).times == [2, 4, 6, 8]
    assert SnapshotSet.open(tmp_path).rate_decayed is True
    fit(0.3, 4)
    assert [run.times for run in SnapshotSet.open_all(tmp_path)] == [[6, 8], [2, 4]]


def test_accelerates_first_save_counts_and_the_printed_call_loads_the_output(tmp_path, cli):
    import accelerate

    naming = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    accelerator, model = accelerate.Accelerator(cpu=True, project_config=naming), nn.Linear(2, 2)
    accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for value in (1, 2, 3):
        model.weight.data.fill_(value)
        accelerator.save_state()
    printed = (
        cli("reconstruct", "--indir", tmp_path / "checkpoints", "--outdir", tmp_path, "--last", 3).ok().out
    )
    eval(printed.partition("Load it with: ")[2], {"accelerate": accelerate, "model": model})
    assert model.weight.eq(2).all()


@pytest.mark.parametrize("library", ["dill", "cloudpickle"])
def test_classes_that_were_pickled_by_value(tmp_path, cli, library):
    """Ultralytics 8.0 and 8.1 saved with dill."""
    pickler = pytest.importorskip(library)

    class Resize:
        pass

    class Network(nn.Linear):
        pass

    for epoch in (1, 2, 3):
        model = Network(2, 2)
        model.weight.data.fill_(epoch)
        model.register_buffer("unsaved", torch.ones(epoch), persistent=False)
        model.transforms, model.activation = Resize(), lambda x: x
        state = {"epoch": epoch, "best_fitness": 0.5, "model": model}
        torch.save(state, tmp_path / f"epoch{epoch}.pt", pickle_module=pickler)
    assert torch.load(written(cli, tmp_path, "--last", 3), weights_only=False)["model"].weight.eq(2).all()


VERL_RANKS = """
import os, sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
rank = 0 if os.fork() else 1
dist.init_process_group("gloo", f"file://{sys.argv[1]}/.store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",))
for step in (10, 20, 30):
    model = torch.nn.Linear(2, 3, bias=False)
    model.weight.data = torch.arange(6.0).view(3, 2) + step
    os.makedirs(actor := f"{sys.argv[1]}/global_step_{step}/actor", exist_ok=True)
    torch.save(fully_shard(model, mesh=mesh).state_dict(), f"{actor}/model_world_size_2_rank_{rank}.pt")
dist.barrier()
os._exit(0)
"""


@pytest.mark.slow
def test_each_ranks_dtensors_as_verl_saves_them(tmp_path, cli):
    run_python("-c", VERL_RANKS, tmp_path)
    files = sorted(Path(written(cli, tmp_path, "--last", 3)).glob("actor/model_world_size_2_*"))
    shards = [torch.load(file, weights_only=False)["weight"]._local_tensor for file in files]
    torch.testing.assert_close(torch.cat(shards), torch.arange(6.0).view(3, 2) + 20)
