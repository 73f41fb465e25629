import math
import pickle
import sys
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import run_python

from posthoc import PosthocError, reconstruct
from posthoc.ema.finding.opening import open_checkpoint
from posthoc.weights.layout import Files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHAPES = {"rows": (5, 3), "columns": (3, 7), "middle": (2, 5, 3), "one": (1, 4), "whole": (4,)}

THREE_RANKS = f"""
import math, os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
rank = 0 if os.fork() else 1 if os.fork() else 2
dist.init_process_group("gloo", f"file://{{sys.argv[1]}}/.store", rank=rank, world_size=3)
mesh = init_device_mesh("cpu", (3,))
for step in (100, 200, 300):
    model = {{"gain": torch.tensor(float(step))}}
    for (name, shape), cut in zip({SHAPES}.items(), [Shard(0), Shard(1), Shard(1), Shard(0), Replicate()]):
        model[name] = distribute_tensor(torch.arange(math.prod(shape)).view(shape) + float(step), mesh, [cut])
    state = dict(model=model, optimizer=dict(state=dict(m=torch.ones(2))), train_state=dict(step=step))
    dcp.save(state, checkpoint_id=f"{{sys.argv[1]}}/step-{{step // 100}}")
dist.barrier()
os._exit(0)
"""


def model_at(step):
    return {name: torch.arange(math.prod(shape)).view(shape) + float(step) for name, shape in SHAPES.items()}


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_three_ranks_are_read_in_any_block_and_written_back(tmp_path, cli):
    run_python("-c", THREE_RANKS, tmp_path)
    assert len(list(tmp_path.glob("step-1/*.distcp"))) == 3
    with Files() as files:
        for name, truth in model_at(100).items():
            entry = open_checkpoint(tmp_path / "step-1").entries[name]
            for start in range(entry.numel):
                for end in range(start + 1, entry.numel + 1, 4):
                    part = torch.empty(end - start)
                    files.read(entry, start, part.numpy().data.cast("B"))
                    assert torch.equal(part, truth.flatten()[start:end])
    cli("reconstruct", "--indir", tmp_path, "--outdir", tmp_path, "--outwindow", 100).ok()
    state = {"model": model_at(0) | {"gain": torch.tensor(0.0)}}
    dcp.load(state, checkpoint_id=tmp_path / "phema-0000300-window100")
    torch.testing.assert_close(state["model"], model_at(250) | {"gain": torch.tensor(250.0)})


@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: {"app": {"model": model, "optim": model}}]
)
def test_one_rank_flat_or_nested(tmp_path, wrap):
    for step in (100, 200, 300):
        dcp.save(wrap(model_at(step)), checkpoint_id=tmp_path / f"step-{step}")
    torch.testing.assert_close(reconstruct(tmp_path, window=100), model_at(250))
    (tmp_path / "step-300/__0_0.distcp").write_bytes(b"PK")
    with pytest.raises(PosthocError, match=r"step-300.*cut short.*go on without it"):
        reconstruct(tmp_path, window=100)
    torch.testing.assert_close(reconstruct(tmp_path, window=100, skip_bad=True), model_at(150))


def test_the_optimizer_may_have_a_folder_of_its_own(tmp_path, cli):
    for step in (100, 200, 300):
        dcp.save(
            {"model": model_at(step)}, checkpoint_id=tmp_path / f"checkpoint-{step}/pytorch_model_fsdp_0"
        )
        dcp.save({"state": model_at(0)}, checkpoint_id=tmp_path / f"checkpoint-{step}/optim")
    cli("reconstruct", "--indir", tmp_path, "--outdir", tmp_path, "--outwindow", 100).ok()
    dcp.load(
        state := {"model": model_at(0)},
        checkpoint_id=tmp_path / "phema-0000300-window100/pytorch_model_fsdp_0",
    )
    torch.testing.assert_close(state["model"], model_at(250))


def test_metadata_is_not_executed(tmp_path):
    class Acts:
        def __reduce__(self):
            return open, (str(tmp_path / "acted"), "w")

    dcp.save(model_at(1), checkpoint_id=tmp_path / "step-1")
    (tmp_path / "step-1/.metadata").write_bytes(pickle.dumps(Acts()))
    with pytest.raises(PosthocError, match=r"\.metadata"):
        reconstruct(tmp_path, window=1)
    assert not (tmp_path / "acted").exists()


def save_zero3(folder, model, step, ranks=3):
    folder.mkdir()
    groups = [list(model)[:2], list(model)[2:]]
    for rank in range(ranks):
        runs = {}
        for name, tensor in model.items():
            length = math.ceil(tensor.numel() / ranks)
            runs[name] = torch.nn.functional.pad(tensor.flatten(), (0, length * ranks))[rank * length :][
                :length
            ]
        flat = [torch.cat([runs[name] for name in group]) for group in groups]
        optimizer = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": flat}
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save({"optimizer_state_dict": optimizer}, folder / f"bf16_{stem}_optim_states.pt")
        state = {
            "module": {name: torch.empty(0) for name in model} | {"mean": torch.tensor([float(step)])},
            "buffer_names": ["mean"],
            "param_shapes": [{name: model[name].shape for name in group} for group in groups],
            "global_steps": step,
        }
        torch.save(state, folder / f"{stem}_model_states.pt")


def test_zero3_is_joined_from_the_optimizer_files(tmp_path, cli):
    for step in (100, 200, 300):
        save_zero3(tmp_path / f"global_step{step}", model_at(step), step)
    torch.testing.assert_close(
        reconstruct(tmp_path, window=100), model_at(250) | {"mean": torch.tensor([250.0])}
    )
    cli("reconstruct", "--indir", tmp_path, "--outdir", tmp_path, "--outwindow", 100).ok()
    save_zero3(tmp_path / "truth", model_at(250), 250)
    for truth in tmp_path.glob("truth/*optim_states.pt"):
        output = tmp_path / "phema-0000300-window100" / truth.name
        assert zipfile.ZipFile(output).testzip() is None
        torch.testing.assert_close(torch.load(output), torch.load(truth))
    (tmp_path / "global_step300/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    with pytest.raises(PosthocError, match="2 of its 3 ranks"):
        reconstruct(tmp_path, window=100)
