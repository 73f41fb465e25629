"""Each weight equals its step, at steps 100 to 500, so the mean over the last 300 steps is 350."""

import json
import pickle
import shutil
import warnings
from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from posthoc import PosthocError, PosthocWarning, reconstruct
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.opening import open_checkpoint
from posthoc.weights.entries import read_entries

pytestmark = pytest.mark.filterwarnings("ignore::posthoc.PosthocWarning")
STEPS = (100, 200, 300, 400, 500)


def weights(value):
    return {"layer.weight": torch.full((2, 3), float(value))}


def save(content, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)


def kohya(folder, step):
    name = "style_v2" if step == 500 else f"style_v2-{step // 100:06d}"
    save_file(weights(step), folder / f"{name}.safetensors", {"ss_steps": str(step)})
    save(weights(-1), folder / f"{name}-state/pytorch_model.bin")


def ai_toolkit(folder, step):
    name = "my_lora" if step == 500 else f"my_lora_{step:09d}"
    save_file(weights(step), folder / f"{name}.safetensors", {"training_info": json.dumps({"step": step})})


def onetrainer(folder, step):
    save_file(
        weights(step), folder / f"2026-01-05_10-1{step // 100}-12-save-{step}-{step // 250}-0.safetensors"
    )


def timm(folder, step):
    epoch = step // 100 - 1
    state = {"epoch": epoch, "arch": "net", "state_dict": weights(step), "state_dict_ema": weights(-1)}
    state |= {"args": Namespace(eval_metric="top1"), "metric": 80.0 - abs(step - 300) / 100}
    for name in [f"checkpoint-{epoch}", "last", *["model_best"] * (step == 300)]:
        save(state, folder / f"{name}.pth.tar")
    save(state | {"state_dict": weights(-1)}, folder / "recovery-4-17.pth.tar")


def accuracy_in_name(folder, step):
    save(weights(step), folder / f"epoch{step // 100}_acc{90 - step // 100}.pth")


def loss_in_name(folder, step):
    save(weights(step), folder / f"model_epoch{step // 100:02d}_loss{100 / step:.3f}.pth")


def epoch_inside(folder, step):
    save({"epoch": step // 100, "model": weights(step)}, folder / f"model_{90 - step // 100}.pth")


def deepspeed(folder, step):
    state = {"module": weights(step), "global_steps": step, "optimizer": None, "param_shapes": []}
    save(state, folder / f"global_step{step}/mp_rank_00_model_states.pt")
    optimizer = {"optimizer_state_dict": {"single_partition_of_fp32_groups": [torch.zeros(3)]}}
    save(optimizer, folder / f"global_step{step}/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    (folder / "latest").write_text(f"global_step{step}")


def muse(folder, step, parts=("nnet", "nnet_ema")):
    for part in parts:
        save(weights(-1 if "ema" in part else step), folder / f"{step}.ckpt/{part}.pth")
    for part, content in {
        "step": step,
        "optimizer": {"state": weights(0)},
        "lr_scheduler": {"epoch": 1},
    }.items():
        save(content, folder / f"{step}.ckpt/{part}.pth")


def styledrop(folder, step):
    muse(folder, step, ["adapter"])


def crm(folder, step):
    save(weights(step), folder / f"unet-{step}")


def long_video_gan(folder, step):
    network = nn.ModuleDict({"layer": nn.Linear(3, 2, bias=False)})
    network.load_state_dict(weights(step))
    (folder / f"ckpt-{step:08d}-G-ema.pkl").write_bytes(pickle.dumps(network))
    (folder / f"ckpt-{step:08d}-train.pkl").write_bytes(pickle.dumps({"G": network, "D": network}))


def fairseq(folder, step):
    state = {"model": weights(step), "optimizer_history": [{"num_updates": step}]}
    for name in (f"checkpoint_1_{step}" if step % 200 else f"checkpoint{step // 200}", "checkpoint_last"):
        save(state | {"extra_state": {"val_loss": 1 / step}}, folder / f"{name}.pt")


def megatron(folder, step):
    state = {"iteration": step, "model": {"language_model": weights(step)}, "rng_state": [torch.zeros(2)]}
    save(state, folder / f"iter_{step:07d}/mp_rank_00/model_optim_rng.pt")


def mmengine(folder, step):
    plain = {"steps": torch.tensor(step), "module.layer.weight": weights(step)["layer.weight"]}
    state = {"meta": {"iter": step}, "state_dict": weights(-1), "ema_state_dict": plain}
    save(state, folder / f"{'best_coco_mAP_' * (step == 200)}epoch_{step // 100}.pth")


def composer(folder, step):
    for name in (f"ep{step // 250}-ba{step}", "latest"):
        save({"state": {"model": weights(step)}, "rng": [torch.zeros(2)]}, folder / f"{name}-rank0.pt")


def nanogpt(folder, step):
    state = {"model": weights(step), "iter_num": step, "model_args": {}, "best_val_loss": torch.tensor(2.0)}
    save(state, folder / ("ckpt.pt" if step == 500 else f"ckpt_{step // 100}.pt"))


def ultralytics(folder, step):
    network = nn.ModuleDict({"layer": nn.Linear(3, 2, bias=False)})
    network.load_state_dict(weights(step))
    state = {"epoch": step // 100 - 1, "best_fitness": 0.1, "model": None, "ema": network}
    save(state, folder / ("last.pt" if step == 500 else f"epoch{step // 100 - 1}.pt"))


def batch_counter_inside(folder, step):
    save({"model": weights(step), "iter": 7}, folder / f"net-{step}.pt")


def dated_names(folder, step):
    save(weights(step), folder / f"net_20260105_10{step // 10}00_step{step}.pt")


def step_after_epoch(folder, step):
    save(weights(step), folder / f"net-epoch{step // 250}-{step}.pt")


def score_after_step(folder, step):
    save(weights(step), folder / f"net_{step}_acc{90 - step // 100}.pt")


def two_numbers(folder, step):
    save({"model": weights(step), "step": step}, folder / f"e{step // 100}_{90 - step // 100}.pt")


BY_STEP = [kohya, ai_toolkit, onetrainer, deepspeed, muse, styledrop, crm, long_video_gan, fairseq]
BY_STEP += [megatron, composer]
BY_STEP += [
    mmengine,
    nanogpt,
    batch_counter_inside,
    dated_names,
    step_after_epoch,
    score_after_step,
    two_numbers,
]
BY_EPOCH = [timm, accuracy_in_name, loss_in_name, epoch_inside, ultralytics]


def written(folder, trainer, steps=STEPS):
    for step in steps:
        trainer(folder, step)
    return folder


@pytest.mark.parametrize("trainer", BY_STEP + BY_EPOCH)
def test_every_layout_gives_the_mean_in_its_own_form(tmp_path, cli, trainer):
    written(tmp_path, trainer)
    inputs = {path.name for path in tmp_path.iterdir()} - {"latest"}
    window = 300 if trainer in BY_STEP else 3
    for _ in range(2):  # An output never becomes an input.
        flags = ("--outwindow", window, "--outprefix", "mean", "--json")
        cli("reconstruct", "--indir", tmp_path, "--outdir", tmp_path, *flags).ok()
    (output,) = tmp_path.glob("mean-*")
    checkpoint = open_checkpoint(output)
    for _, file in checkpoint.files + checkpoint.mirrors:
        (tensor,) = read_entries(file.entries).values()
        torch.testing.assert_close(tensor, torch.full((2, 3), 350.0))
    facts = json.loads(cli("inspect", tmp_path, "--json").ok().out)
    (run,) = facts["snapshot_sets"]
    assert run["unit"] == ("steps" if trainer in BY_STEP else "epochs")
    assert len(run["snapshots"]) == 5
    named = {row["name"].partition("/")[0] for row in run["snapshots"] + facts["left_out"]}
    assert named == inputs | {output.name}


def test_outputs_load_as_their_inputs_did(tmp_path, cli):
    for trainer in (timm, muse, long_video_gan):
        (folder := tmp_path / trainer.__name__).mkdir()
        window = 3 if trainer is timm else 300
        cli(
            "reconstruct", "--indir", written(folder, trainer), "--outdir", tmp_path, "--outwindow", window
        ).ok()
    state = torch.load(tmp_path / "phema-0000005-window3.pth.tar", weights_only=False)
    network = pickle.loads((tmp_path / "phema-0000500-window300.pkl").read_bytes())
    loaded = [state["state_dict"], state["state_dict_ema"], dict(network.state_dict())]
    loaded += [torch.load(tmp_path / f"phema-0000500-window300/{part}.pth") for part in ("nnet", "nnet_ema")]
    torch.testing.assert_close(loaded, [weights(350)] * 5)
    assert reconstruct(tmp_path / "muse", window=300, key="nnet_ema")["layer.weight"][0, 0] == -1


def test_inspect_shows_order_marks_figures_and_what_is_left_out(tmp_path, cli):
    lines = [" ".join(line.split()) for line in cli("inspect", written(tmp_path, timm)).ok().out.splitlines()]
    assert "3 plain float32 checkpoint-2.pth.tar stored epoch, plus 1 top1 80, best" in lines
    assert "5 plain float32 checkpoint-4.pth.tar stored epoch, plus 1 top1 78, last" in lines
    assert "model_best.pth.tar a copy of checkpoint-2.pth.tar" in lines
    assert "recovery-4-17.pth.tar saved within an epoch, to recover from" in lines


def test_steps_and_epochs_never_share_an_axis(tmp_path):
    for name, value in {"-000001": 250, "-000002": 450, "-step00000500": 500, "": 600}.items():
        save_file(weights(value), tmp_path / f"style_v2{name}.safetensors")
    with pytest.raises(PosthocError, match="--step_pattern"):
        SnapshotSet.open(tmp_path)
    assert SnapshotSet.open(tmp_path, step_pattern=r"[-_](\d+)$").times == [1, 2]
    for step in STEPS:
        save_file(weights(step), tmp_path / f"style_v2-step{step:08d}.safetensors")
    with pytest.warns(
        PosthocWarning, match=r"000001.safetensors, .*000002.*--step_pattern.*style_v2.safetensors"
    ):
        torch.testing.assert_close(reconstruct(tmp_path, window=300), weights(350))


@pytest.mark.parametrize(
    ("names", "prefix"),
    [
        (("a-step{}.pt", "a-step{}-ema.pt"), "a"),
        (("lr=0.1-step={}.pt", "lr=0.2-step={}.pt"), "lr=0.1"),
        (("20260105_101010_net-{}.pt", "20260106_101010_net-{}1.pt"), "20260105_101010_net"),
        (("final_net-{}.pt", "other-{}1.pt"), "final_net"),
    ],
)
def test_two_runs_are_refused_until_one_is_chosen(tmp_path, names, prefix):
    for step in STEPS:
        save(weights(step), tmp_path / names[0].format(step))
        save(weights(-1), tmp_path / names[1].format(step))
    with pytest.raises(PosthocError, match=r"2 runs.*--inprefix"):
        SnapshotSet.open(tmp_path)
    torch.testing.assert_close(reconstruct(tmp_path, window=300, prefix=prefix), weights(350))


def test_a_stored_step_that_never_changes_is_refused_until_names_are_chosen(tmp_path):
    for step in STEPS:
        save({"model": weights(step), "step": 7}, tmp_path / f"net-{step}.pt")
    with pytest.raises(PosthocError, match="--step_pattern"):
        SnapshotSet.open(tmp_path)
    assert SnapshotSet.open(tmp_path, step_pattern=r"-(\d+)").times == list(STEPS)


def test_weights_that_do_not_count_are_named_but_copies_need_no_warning(tmp_path):
    written(tmp_path, lambda folder, step: save(weights(step), folder / f"net-{step}.pt"))
    shutil.copy(tmp_path / "net-200.pt", tmp_path / "best.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [item.time for item in SnapshotSet.open(tmp_path).snapshots if "best" in item.marks] == [200]
    strays = ["final.pt", "net-0.pt", "net-600.pt.tmp", "net-700.h5", "merged/model.pt", f"net-{10**30}.pt"]
    for name in strays:
        save(weights(-1), tmp_path / name)
    with pytest.warns(PosthocWarning) as caught:
        assert SnapshotSet.open(tmp_path).times == list(STEPS)
    assert all(name.partition("/")[0] in str(caught[0].message) for name in strays)


def test_names_with_two_bare_numbers_ask_which_is_the_step(tmp_path):
    written(tmp_path, lambda folder, step: save(weights(step), folder / f"e{step // 100}_s{step}.pt"))
    with pytest.raises(PosthocError, match="--step_pattern"):
        SnapshotSet.open(tmp_path)
    assert SnapshotSet.open(tmp_path, step_pattern=r"_s(\d+)").times == list(STEPS)
