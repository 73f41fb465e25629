import json
import os
import zipfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from snapshotfiles import drift, error, record_run
from torch import nn

from posthoc import PosthocError, PosthocWarning, reconstruct
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.finding.names import parse_name
from posthoc.ema.summing.lora import average_products

pytestmark = pytest.mark.filterwarnings("ignore::posthoc.PosthocWarning")


@pytest.fixture
def command(cli, tmp_path):
    return lambda *more: cli("reconstruct", "--indir", tmp_path, "--outdir", tmp_path, *more)


def three_checkpoints(model, save, state=lambda model: model.state_dict()):
    """Steps 10, 20 and 30. Returns the mean over the last 20 steps, by the trapezoid rule."""
    mean = {}
    for step, share in {10: 0.25, 20: 0.5, 30: 0.25}.items():
        drift(model, 0.1)
        save(step)
        mean = {name: mean.get(name, 0) + share * weight.detach() for name, weight in state(model).items()}
    return mean


@pytest.mark.parametrize(
    ("stem", "run", "step"),
    [
        ("step-9", "checkpoint", 9),
        ("unet2-500", "unet2", 500),
        ("500", "checkpoint", 500),
        ("model.500", "model", 500),
        ("epoch=3-step=500-val_loss=0.25", "checkpoint", 500),
        ("style_v2-step00000500", "style_v2", 500),
        ("model_50k", "model", 50_000),
        ("model-500-ema", "model--ema", 500),
        ("model", "model", None),
    ],
)
def test_names_give_the_run_and_the_step(stem, run, step):
    name = parse_name(stem)
    assert (name.run, name.step or name.number) == (run, step)


def test_checkpoints_are_ordered_by_the_real_step(tmp_path):
    for age, step in enumerate((9, 10, 100)):
        torch.save({"w": torch.ones(1)}, tmp_path / f"step-{step}.pt")
        os.utime(tmp_path / f"step-{step}.pt", (9 - age, 9 - age))
    torch.save({"model": {"w": torch.ones(1)}, "step": 50}, tmp_path / "step-1.pt")
    assert [item.time for item in SnapshotSet.open(tmp_path).snapshots] == [9, 10, 50, 100]


def test_different_models_are_refused_with_the_first_difference(tmp_path):
    save_file({"a": torch.ones(2)}, tmp_path / "m-1.safetensors")
    for state, phrase in [
        ({"a": torch.ones(3)}, r"'a' has the shape \(2,\) in .*m-1.* but \(3,\)"),
        ({"a": torch.ones(2), "b": torch.ones(1)}, "m-2.safetensors has the tensor 'b'"),
    ]:
        save_file(state, tmp_path / "m-2.safetensors")
        with pytest.raises(PosthocError, match=phrase):
            reconstruct(tmp_path, 0.1)


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files_keep_their_form_and_ask_which_weights(tmp_path, command, zipped):
    model = nn.Conv2d(90, 90, 3).to(memory_format=torch.channels_last)

    def save(step):
        content = {"model": model.state_dict(), "ema": {"w": torch.ones(1) * step}, "note": range(step)}
        torch.save(content, tmp_path / f"unet2-{step}.pt", _use_new_zipfile_serialization=zipped)

    mean = three_checkpoints(model, save)
    command("--outwindow", 20).refused("model, ema", "--key")
    command("--outwindow", 20, "--key", "model").ok()
    path = tmp_path / "phema-0000030-window20.pt"
    content = torch.load(path, weights_only=False, mmap=zipped)
    torch.testing.assert_close(dict(content["model"]), mean)
    assert content["note"] == range(30) and content["ema"]["w"] == 30
    assert not zipped or zipfile.ZipFile(path).testzip() is None


@pytest.mark.parametrize("shard", ["1GB", "4KB"])
def test_transformers_checkpoints_load_with_from_pretrained(tmp_path, command, shard):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2))

    def save(step):
        model.save_pretrained(tmp_path / f"checkpoint-{step}", max_shard_size=shard)
        torch.save({"state": {}}, tmp_path / f"checkpoint-{step}/optimizer.pt")

    mean = three_checkpoints(model, save)
    model.save_pretrained(tmp_path, max_shard_size=shard)
    for _ in range(2):
        command("--outwindow", 20).ok()
    output = tmp_path / "phema-0000030-window20"
    torch.testing.assert_close(dict(GPT2LMHeadModel.from_pretrained(output).state_dict()), mean)
    assert not (output / "optimizer.pt").exists()
    assert "already there" in command("--outwindow", 20, "--skip").ok().out
    max(output.glob("*.safetensors")).write_bytes(b"")
    assert "already there" not in command("--outwindow", 20, "--skip").ok().out


def test_diffusers_pipelines_load_with_from_pretrained(tmp_path, command):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    unet = UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
    pipeline = DDPMPipeline(unet, DDPMScheduler())
    mean = three_checkpoints(unet, lambda step: pipeline.save_pretrained(tmp_path / f"checkpoint-{step}"))
    command("--outwindow", 20).ok()
    loaded = DDPMPipeline.from_pretrained(tmp_path / "phema-0000030-window20")
    torch.testing.assert_close(dict(loaded.unet.state_dict()), mean)


@pytest.mark.parametrize("every", [1, 3])
def test_ema_pytorch_snapshots_give_the_average_it_would_have_tracked(tmp_path, command, every):
    from ema_pytorch import KarrasEMA, PostHocEMA

    model = nn.Linear(30, 30)
    options = {"checkpoint_every_num_steps": 50, "checkpoint_folder": tmp_path, "update_every": every}
    theirs = PostHocEMA(model, sigma_rels=(0.02, 0.05), **options)
    # Its own profile is `every` times too long, so the truth asks for one that much shorter.
    truth = KarrasEMA(model, gamma=7.93720394 * every - 1, update_every=every)
    for _ in range(600):
        drift(model)
        theirs.update()
        truth.update()
    command("--outstd", 0.1).refused("--sigma_rels", "--update_every")
    command("--outstd", 0.1, "--sigma_rels", "0.02,0.05", "--update_every", 100).refused("-0.5")
    command("--outstd", 0.1, "--sigma_rels", "0.02,0.05", "--update_every", every).ok()
    result = reconstruct(tmp_path, 0.1, sigma_rels=(0.02, 0.05), update_every=every)
    assert error(result, truth.ema_model.state_dict(), model.state_dict()) < 0.01
    truth.load_state_dict(torch.load(tmp_path / "phema-0000600-0.100.pt"))
    assert torch.equal(truth.ema_model.weight, result["weight"].half().float())


def test_kohya_factors_of_opposite_sign_average_to_their_product(tmp_path, command):
    down, up = torch.randn(2, 5, 3, 3), torch.randn(7, 2, 1, 1)
    for step, sign in {10: 1, 20: -1}.items():
        state = {
            "m.lora_down.weight": sign * down,
            "m.lora_up.weight": sign * up,
            "m.alpha": torch.tensor(1.0),
        }
        save_file(state, tmp_path / f"style-step{step:08d}.safetensors", {"ss_network_dim": "2"})
    change = up.flatten(1) @ down.flatten(1) / 2
    values = torch.linalg.svdvals(change)
    for rank, lost in {2: 0, 9: 0, 1: float(values[1] / values.norm())}.items():
        printed = json.loads(command("--outwindow", 10, "--rank", rank, "--json").ok().out)["outputs"][0]
        state = load_file(printed["path"])
        product = state["m.lora_up.weight"].flatten(1) @ state["m.lora_down.weight"].flatten(1)
        assert (product * state["m.alpha"] / rank - change).norm() / change.norm() == pytest.approx(
            lost, abs=1e-5
        )
        assert printed["truncation_error"] == pytest.approx(lost, abs=1e-5)
        with safe_open(printed["path"], "pt") as file:
            assert file.metadata()["ss_network_dim"] == str(rank)
            assert json.loads(file.metadata()["posthoc"])["truncation_error"] == printed["truncation_error"]


def adapted(**options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, lora_alpha=5, target_modules=["0"], init_lora_weights=False, **options)
    return get_peft_model(nn.Sequential(nn.Linear(12, 10)), config)


def change(model):
    return {"change": model.base_model.model[0].get_delta_weight("default")}


@pytest.mark.parametrize("rslora", [False, True])
def test_peft_adapters_load_at_a_new_rank(tmp_path, command, rslora):
    from peft import PeftModel

    model = adapted(use_rslora=rslora)
    mean = three_checkpoints(
        model, lambda step: model.save_pretrained(tmp_path / f"checkpoint-{step}"), change
    )
    assert "truncation error" in command("--outwindow", 20, "--rank", 6).ok().out
    loaded = PeftModel.from_pretrained(nn.Sequential(nn.Linear(12, 10)), tmp_path / "phema-0000030-window20")
    torch.testing.assert_close(change(loaded), mean)


def test_plain_snapshots_of_factors_give_the_average_product(tmp_path):
    model, history = record_run(tmp_path, adapted(), steps=40, every=1, stds=(), plain=True)
    a, b = (f"base_model.model.0.lora_{factor}.default.weight" for factor in "AB")
    products = torch.stack([weights[b] @ weights[a] for weights in history])
    state = SnapshotSet.open(tmp_path).weights(0.25)
    shares = (torch.arange(41) / 40).pow(1.719823958).diff().double()
    truth = {"w": torch.einsum("t,tij->ij", shares, products)}
    assert error({"w": state[b] @ state[a]}, truth, {"w": products[-1]}) < 0.1
    assert torch.equal(SnapshotSet.open(tmp_path).weights(None)[a], model.state_dict()[a])
    record_run(tmp_path / "tracked", model)
    with pytest.warns(PosthocWarning, match="not the average of BA"):
        reconstruct(tmp_path / "tracked", 0.1)


def test_a_large_stack_of_factors_is_cut_as_well_as_by_a_full_svd():
    downs, ups = (
        torch.randn(8, 600) + 0.3 * torch.randn(70, 8, 600),
        torch.randn(600, 8) + 0.3 * torch.randn(70, 600, 8),
    )
    (factors,) = average_products(list(downs), list(ups), torch.full((1, 70), 1 / 70).double(), 8)
    mean = (ups @ downs).mean(0).double()
    best = torch.linalg.svdvals(mean)[8:].square().sum().item()
    assert (factors.up @ factors.down - mean).square().sum().item() == pytest.approx(best, rel=1e-3)
    assert factors.lost == pytest.approx(best, rel=1e-3)
