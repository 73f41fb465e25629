"""LoRAs in other trainers' names, against diffusers' loaders and converters."""

import json
import shutil

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers
from new_pipelines import NEW_PIPELINES
from packaging.version import Version
from pipelines import PIPELINES, WIDE, finetuned, saved
from safetensors.torch import load_file, save_file

from posthoc.families.pipelines.adapters.applying import adapter_on
from posthoc.families.pipelines.adapters.original_names import kohya_factors, layers_of, original_layers
from posthoc.families.pipelines.diffusers import RECORD, RECORD_FORMAT, RECORD_VERSION, kohya_file, lora_file
from posthoc.models.open import load


def kohya_layer(name, weight):
    """Rank 2 at alpha 1."""
    name, ones = name.replace(".", "_"), [1] * (weight.ndim - 2)
    return {
        f"{name}.lora_down.weight": torch.randn(2, *weight.shape[1:]) * 0.2,
        f"{name}.lora_up.weight": torch.randn(len(weight), 2, *ones) * 0.2,
        f"{name}.alpha": torch.tensor(1.0),
    }


def test_a_kohya_file_changes_sd3_as_it_changes_the_original_checkpoint(runs, tmp_path):
    task = load(saved(runs, "sd3")[0]).task
    state, tensors = task.main.state_dict(), {}
    zeros, changes = {"pos_embed": torch.zeros(())}, {}
    for name, parts in original_layers(task.main).items():
        weight = torch.cat([state[f"{part}.weight"] for part in parts])
        tensors |= (layer := kohya_layer(f"lora_unet_{name}", weight))
        down, up, _ = layer.values()
        changes[f"{name}.weight"] = (up.flatten(1) @ down.flatten(1) / 2).view_as(weight)
        zeros[f"{name}.bias"] = torch.zeros(len(weight))
    converted = convert_sd3_transformer_checkpoint_to_diffusers(changes | zeros)
    merged = PIPELINES["sd3"]().transformer
    merged.load_state_dict({name: tensor + converted[name] for name, tensor in state.items()})
    inputs = torch.randn(1, 4, 4, 4), torch.randn(1, 3, 24), torch.randn(1, 16), torch.tensor([500.0])
    save_file(tensors, tmp_path / "a.safetensors")
    with adapter_on(task.drawer.pipe, tmp_path / "a.safetensors"):
        torch.testing.assert_close(task.main(*inputs).sample, merged(*inputs).sample)


@pytest.mark.parametrize(
    ("kind", "converter"), [("wan-2.1", "wan_transformer"), ("flux-2", "flux2_transformer_checkpoint")]
)
def test_original_names_lead_where_diffusers_puts_their_weights(kind, converter):
    network = NEW_PIPELINES[kind]().transformer
    state, originals = network.state_dict(), original_layers(network)
    fused = {
        f"{name}.weight": torch.cat([state[f"{part}.weight"] for part in parts])
        for name, parts in originals.items()
    }
    converted = getattr(single_file_utils, f"convert_{converter}_to_diffusers")(fused)
    assert layers_of(network).keys() <= {name.removesuffix(".weight") for name in converted}
    assert [name for name in converted if not converted[name].equal(state[name])] in (
        [],
        ["norm_out.linear.weight"],
    )


@pytest.mark.parametrize("endings", [("to_q", "to_v", "to_out.0"), ("",)])
def test_diffusers_reads_our_flux_factors_back_from_kohyas_names(endings):
    if endings == ("",) and Version(diffusers.__version__) < Version("0.43"):
        pytest.skip("an older diffusers refuses the alphas of the final layer")
    # Its converter knows only the real width.
    with torch.device("meta"):
        network = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
    factors = {}
    for name, layer in layers_of(network).items():
        if name.endswith(endings):
            factors[f"{name}.lora_A.weight"] = torch.randn(2, layer.in_features)
            factors[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, 2)
    theirs = diffusers.FluxPipeline.lora_state_dict(kohya_factors(network, factors, original=True))
    theirs = {name.removeprefix("transformer."): tensor for name, tensor in theirs.items()}
    assert all(theirs.pop(name).equal(tensor) for name, tensor in factors.items())
    assert not any(tensor.any() for tensor in theirs.values())


@pytest.mark.parametrize("form", ["lora", "kohya"])
@pytest.mark.parametrize("kind", ["text", "sd3", "flux"])
def test_an_exported_file_gives_the_base_our_change(cli, runs, tmp_path, kind, form):
    run, file = finetuned(runs, kind, *([] if kind == "text" else WIDE)), tmp_path / "style.safetensors"
    cli("export", run, "--to", form, "--out", file, "--set", "lora_scale=2").ok()
    model, tensors = load(run), load_file(file)
    kohya = {
        "text": "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q.alpha",
        "sd3": "lora_unet_joint_blocks_0_x_block_attn_qkv.lora_down.weight",
        "flux": "lora_unet_single_blocks_0_linear1.lora_up.weight",
    }
    assert (kohya[kind] in tensors) == (form == "kohya")
    strong, base = (model.sample([0], prompt="a cat", lora_scale=scale).int() for scale in (2, 0))
    settings = {
        "scheduler": model.settings.scheduler,
        "steps": 2,
        "height": 8,
        "width": model.task.spec.width,
    }
    again = load(file, base=str(saved(runs, kind)[0])).sample([0], prompt="a cat", **settings)
    assert (again - strong).abs().max() <= 1 < (base - strong).abs().max()


def test_kohyas_and_ai_toolkits_folders_are_swept_alike(cli, runs, tmp_path, no_plots):
    run, (base, images) = finetuned(runs, "flux", *WIDE), saved(runs, "flux")
    base = shutil.copytree(base, tmp_path / "base")
    small = {"format": RECORD_FORMAT, "version": RECORD_VERSION, "sample": {"steps": 1}, "size": [8, 16]}
    (base / RECORD).write_text(json.dumps(small))
    names = {"kohya": ["cat-step00000004", "cat"], "ai-toolkit": ["cat_000000004", "cat"]}
    for index, step in enumerate([4, 8]):
        model = load(run, std="plain", at=step)
        noted = {
            "kohya": {"ss_steps": str(step)},
            "ai-toolkit": {"training_info": json.dumps({"step": step})},
        }
        for trainer, tensors in {"kohya": kohya_file(model), "ai-toolkit": lora_file(model)}.items():
            (tmp_path / trainer).mkdir(exist_ok=True)
            save_file(tensors, tmp_path / trainer / f"{names[trainer][index]}.safetensors", noted[trainer])
    scores = []
    for trainer in names:
        out = tmp_path / f"{trainer}-out"
        cli(
            "sweep", tmp_path / trainer, "--data", images, "--base", base, "--examples", 12, "--out", out
        ).ok()
        rows = json.loads((out / "sweep.json").read_text())["final"]
        scores.append({role: row["score"] for row in rows for role in row["roles"]})
        assert (
            load_file(out / "best.safetensors").keys()
            == load_file(tmp_path / trainer / "cat.safetensors").keys()
        )
    assert scores[0]["last checkpoint"] == pytest.approx(scores[1]["last checkpoint"], rel=1e-5)
    assert scores[0]["last checkpoint"] != pytest.approx(scores[0]["base"], rel=1e-3)


def test_kohyas_form_is_one_file_of_a_text_model(cli, runs, tmp_path):
    cli("export", finetuned(runs, "text"), "--to", "kohya", "--out", tmp_path / "a").refused("is one file")
    out = tmp_path / "a.safetensors"
    cli("export", finetuned(runs, "pixel"), "--to", "kohya", "--out", out).refused("Use --to lora")
    assert not list(tmp_path.iterdir())
