"""Each trainer's file changes a pipeline's weights as its formula says, and leaves no trace."""

import copy
import json
import re

import peft
import pytest
import torch
from new_pipelines import NEW_PIPELINES, in_kohyas_form, lora_for
from pipelines import PIPELINES
from safetensors.torch import save_file

from posthoc.errors import PosthocError
from posthoc.families.pipelines.adapters import loaders
from posthoc.families.pipelines.adapters.applying import adapter_on
from posthoc.families.pipelines.adapters.files import adapter_files


def built(kind):
    pipe = (PIPELINES | NEW_PIPELINES)[kind]()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def saved(path, tensors, **metadata):
    path.parent.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    return path


@torch.no_grad()
def weight_of(network, name):
    """What the layer multiplies by, whatever wraps it."""
    layer = network.get_submodule(name)
    inputs = layer.weight.shape[1]
    return (layer(torch.eye(inputs)) - layer(torch.zeros(1, inputs))).T


def changes_of(tensors):
    names = [name.removesuffix(".lora_A.weight") for name in tensors if ".lora_A." in name]
    return {name: tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"] for name in names}


def state_of(pipe):
    parts = loaders.parts_of(pipe).items()
    return {f"{part}.{key}": one.clone() for part, net in parts for key, one in net.state_dict().items()}


def check(pipe, path, changes):
    """`changes` is by part and layer. Gives what was applied."""
    before = state_of(pipe)
    for _ in range(2):
        with adapter_on(pipe, path) as applied:
            for part, own in changes.items():
                for name, change in own.items():
                    expected = before[f"{part}.{name}.weight"] + change
                    torch.testing.assert_close(
                        weight_of(getattr(pipe, part), name), expected, atol=2e-5, rtol=0
                    )
        after = state_of(pipe)
        assert after.keys() == before.keys() and all(after[name].equal(before[name]) for name in before)
    return applied


def prefixed(tensors, prefix):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def with_alphas(tensors):
    """As OneTrainer writes them for ComfyUI: peft's endings, and an alpha."""
    alphas = {f"{name}.alpha": torch.tensor(0.5) for name in changes_of(tensors)}
    return {name: tensor * (4 if "lora_B" in name else 1) for name, tensor in tensors.items()} | alphas


def by_wans_names(tensors):
    table = {"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": ""}
    table |= {"net.0.proj": "0", "net.2": "2"}
    return {re.sub("|".join(table), lambda match: table[match[0]], name): t for name, t in tensors.items()}


WAN_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2")
FORMS = {
    "diffusers and SimpleTuner": ("z-image", lambda t: prefixed(t, "transformer."), loaders.PIPELINE),
    "ai-toolkit": ("qwen-image", lambda t: prefixed(t, "diffusion_model."), loaders.PIPELINE),
    "ai-toolkit's Wan": (
        "wan-2.1",
        lambda t: prefixed(by_wans_names(t), "diffusion_model."),
        loaders.PIPELINE,
    ),
    "musubi": ("qwen-image", in_kohyas_form, loaders.PIPELINE),
    "musubi's Wan": ("wan-2.1", lambda t: in_kohyas_form(by_wans_names(t)), loaders.PIPELINE),
    "kohya": ("text", in_kohyas_form, loaders.PIPELINE),
    "OneTrainer's legacy": ("sd3", lambda t: in_kohyas_form(t, "lora_transformer_"), loaders.RENAMED),
    "OneTrainer's original": ("wan-2.1", lambda t: with_alphas(by_wans_names(t)), loaders.RESPELLED),
    "an alpha that diffusers skips": ("z-image", lambda t: prefixed(with_alphas(t), "transformer."), None),
    "a pipeline without a loader": ("pixel", dict, loaders.RENAMED),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_trainers_lora_is_applied_whole(tmp_path, form):
    kind, write, loader = FORMS[form]
    pipe = built(kind)
    part = "unet" if hasattr(pipe, "unet") else "transformer"
    tensors = lora_for(getattr(pipe, part), endings=WAN_LAYERS)
    applied = check(pipe, saved(tmp_path / "a.safetensors", write(tensors)), {part: changes_of(tensors)})
    assert not applied.changes_prompts and applied.loader == (loader or applied.loader)


def test_each_expert_gets_its_own_file(tmp_path):
    pipe, changes = built("wan-2.2"), {}
    for seed, (part, name) in enumerate({"transformer": "high", "transformer_2": "low"}.items()):
        tensors = lora_for(pipe.transformer, endings=WAN_LAYERS, seed=seed)
        changes[part] = changes_of(tensors)
        saved(
            tmp_path / f"glow_{name}_noise.safetensors", prefixed(by_wans_names(tensors), "diffusion_model.")
        )
    check(pipe, tmp_path, changes)


LOW_BASE = {"ss_sd_model_name": "wan2.2_t2v_low_noise_14B_fp16.safetensors"}


@pytest.mark.parametrize(
    ("name", "noted", "prefix", "changed"),
    [
        ("rex_low_noise-000002", {}, "", ["transformer_2"]),
        ("Rex-LowNoise-v2", {}, "", ["transformer_2"]),
        ("rex", LOW_BASE | {"modelspec.timestep_range": "0,875"}, "", ["transformer_2"]),
        ("rex", LOW_BASE, "", ["transformer", "transformer_2"]),
        ("rex", {}, "transformer_1.", ["transformer"]),
        ("rex", {}, "transformer_2.", ["transformer_2"]),
    ],
)
def test_a_file_goes_to_the_experts_that_it_was_trained_on(tmp_path, name, noted, prefix, changed):
    pipe = built("wan-2.2")
    tensors = lora_for(pipe.transformer, endings=WAN_LAYERS)
    written = prefixed(by_wans_names(tensors), f"diffusion_model.{prefix}")
    changes = {
        part: {layer: change * (part in changed) for layer, change in changes_of(tensors).items()}
        for part in ("transformer", "transformer_2")
    }
    check(pipe, saved(tmp_path / f"{name}.safetensors", written, **noted), changes)


def test_flux_2s_last_modulation_has_its_shift_first_under_its_original_name(tmp_path):
    pipe = built("flux-2")
    tensors = lora_for(pipe.transformer, endings=("norm_out.linear",))
    written = {
        name.replace("norm_out.linear", "diffusion_model.final_layer.adaLN_modulation.1"): tensor
        for name, tensor in tensors.items()
    }
    shift, scale = changes_of(tensors)["norm_out.linear"].chunk(2)
    changes = {"transformer": {"norm_out.linear": torch.cat([scale, shift])}}
    check(pipe, saved(tmp_path / "a.safetensors", written), changes)


@pytest.mark.parametrize("part", ["unet", "text_encoder"])
def test_the_magnitudes_of_a_dora_from_diffusers_scripts_count(tmp_path, part):
    pipe = built("text")
    network = getattr(pipe, part)
    factors, tensors, changes = lora_for(network, endings=("to_v", "v_proj")), {}, {}
    stem = "lora" if part == "unet" else "lora_linear_layer"
    for name, change in changes_of(factors).items():
        weight, magnitude = weight_of(network, name), torch.rand(len(change))
        changes[name] = torch.nn.functional.normalize(weight + change) * magnitude[:, None] - weight
        tensors[f"{part}.{name}.lora_magnitude_vector"] = magnitude
        tensors[f"{part}.{name}.{stem}.down.weight"] = factors[f"{name}.lora_A.weight"]
        tensors[f"{part}.{name}.{stem}.up.weight"] = factors[f"{name}.lora_B.weight"]
    check(pipe, saved(tmp_path / "a.safetensors", tensors), {part: changes})


def test_the_alphas_in_diffusers_metadata_count(tmp_path):
    pipe = built("text")
    unet, encoder = lora_for(pipe.unet), lora_for(pipe.text_encoder, endings=("v_proj",))
    settings = {
        "unet": {"r": 2, "lora_alpha": 2, "alpha_pattern": {"to_v": 16}, "lora_dropout": 0.5},
        "text_encoder": {"r": 2, "lora_alpha": 6, "target_modules": ["v_proj"]},
    }
    settings["unet"]["target_modules"] = ["to_q", "to_v", "to_out.0"]
    noted = {f"{part}.{key}": value for part, own in settings.items() for key, value in own.items()}
    tensors = prefixed(unet, "unet.") | prefixed(encoder, "text_encoder.")
    path = saved(tmp_path / "a.safetensors", tensors, lora_adapter_metadata=json.dumps(noted))
    changes = {
        "unet": {name: change * (8 if "to_v" in name else 1) for name, change in changes_of(unet).items()},
        "text_encoder": {name: 3 * change for name, change in changes_of(encoder).items()},
    }
    assert check(pipe, path, changes).changes_prompts


def test_onetrainers_encoders_and_new_words_are_used(tmp_path):
    pipe, vectors = built("sdxl"), torch.randn(2, 8)
    unet, encoder = lora_for(pipe.unet), lora_for(pipe.text_encoder_2, endings=("v_proj",))
    tensors = prefixed(with_alphas(unet), "diffusion_model.")
    tensors |= prefixed(with_alphas(encoder), "text_encoders.clip_g.transformer.")
    tensors |= {f"bundle_emb.<rex>.{name}": vectors.clone() for name in ("clip_l", "clip_g")}
    path, words = saved(tmp_path / "a.safetensors", tensors), len(pipe.tokenizer)
    check(pipe, path, {"unet": changes_of(unet), "text_encoder_2": changes_of(encoder)})
    with adapter_on(pipe, path):
        numbers = pipe.tokenizer_2(pipe.maybe_convert_prompt("<rex>", pipe.tokenizer_2)).input_ids[1:-1]
        assert pipe.text_encoder_2.get_input_embeddings().weight[numbers].equal(vectors)
    assert len(pipe.tokenizer) == words and adapter_files(path)[0].trigger == "<rex>"


def test_kohyas_t5_is_not_dropped(tmp_path):
    pipe = built("flux")
    network, t5 = lora_for(pipe.transformer), lora_for(pipe.text_encoder_2, endings=(".v",))
    tensors = in_kohyas_form(network, "lora_transformer_") | in_kohyas_form(t5, "lora_te3_")
    changes = {"transformer": changes_of(network), "text_encoder_2": changes_of(t5)}
    check(pipe, saved(tmp_path / "a.safetensors", tensors), changes)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, lora_alpha=4, target_modules=["to_v"], init_lora_weights="pissa"),
        peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights="olora"),
        peft.LoraConfig(r=2, target_modules=["to_v"], use_dora=True, bias="all"),
        peft.LoHaConfig(r=2, target_modules=["to_v"]),
    ],
    ids=["PiSSA", "OLoRA", "DoRA with biases", "LoHa"],
)
def test_a_peft_adapter_starts_from_the_true_base_each_time(tmp_path, config):
    pipe = built("pixel")
    trained = peft.get_peft_model(copy.deepcopy(pipe.unet), config)
    for weight in filter(lambda weight: weight.requires_grad, trained.parameters()):
        weight.data += 0.1 * torch.randn_like(weight)
    trained.save_pretrained(tmp_path)
    name, merged = "mid_block.attentions.0.to_v", trained.merge_and_unload()
    check(pipe, tmp_path, {"unet": {name: weight_of(merged, name) - weight_of(pipe.unet, name)}})


@pytest.mark.parametrize("kind", ["ai-toolkit's LoKr", "SimpleTuner's LoKr", "LoHa", "DoRA"])
def test_lycoris_kinds_follow_their_formulas(tmp_path, kind):
    pipe, name = built("z-image"), "layers.0.attention.to_v"
    flat, weight = name.replace(".", "_"), weight_of(pipe.transformer, name)
    (a, c), (b, d), (w1, w2) = torch.randn(2, 16, 2) / 2, torch.randn(2, 2, 16) / 2, torch.randn(2, 4, 4)
    if kind == "LoHa":
        tensors = {"hada_w1_a": a, "hada_w1_b": b, "hada_w2_a": c, "hada_w2_b": d}
        change = (a @ b) * (c @ d) / 2
    elif kind == "DoRA":
        tensors = {"lora_up.weight": a, "lora_down.weight": b, "dora_scale": torch.rand(16, 1)}
        change = torch.nn.functional.normalize(weight + a @ b / 2) * tensors["dora_scale"] - weight
    else:
        tensors, change = {"lokr_w1": w1, "lokr_w2": w2}, torch.kron(w1, w2)
    module = {"ai": f"diffusion_model.{name}", "Si": f"lycoris_{flat}"}.get(kind[:2], f"lora_unet_{flat}")
    tensors = {
        f"{module}.{key}": one.clone() for key, one in (tensors | {"alpha": torch.tensor(1.0)}).items()
    }
    check(pipe, saved(tmp_path / "a.safetensors", tensors), {"transformer": {name: change}})


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("lora_unet_double_blocks_0_img_attn_proj", (8, 8), "which the unet lacks. Is that its base"),
        ("lora_te2_text_projection", (8, 8), "text_encoder_2"),
        ("lora_unet_mid_block_attentions_0_proj_in", (320, 36), "maps 36 values to 320"),
    ],
)
def test_an_adapter_is_never_applied_in_part(tmp_path, name, shape, message):
    pipe = built("text")
    tensors, before = in_kohyas_form(lora_for(pipe.unet)), state_of(pipe)
    tensors |= {f"{name}.lora_down.weight": torch.ones(2, shape[1]), f"{name}.alpha": torch.tensor(1.0)}
    tensors[f"{name}.lora_up.weight"] = torch.ones(shape[0], 2)
    with (
        pytest.raises(PosthocError, match=message),
        adapter_on(pipe, saved(tmp_path / "a.safetensors", tensors)),
    ):
        pass
    assert state_of(pipe).keys() == before.keys()


@pytest.mark.parametrize(("version", "skipped"), [("sd_v1", 1), ("sdxl_base_v1-0", None)])
def test_kohyas_clip_skip_is_counted_as_diffusers_counts_it(tmp_path, version, skipped):
    tensors = in_kohyas_form(lora_for(torch.nn.ModuleDict({"to_q": torch.nn.Linear(4, 4)})))
    path = saved(tmp_path / "a.safetensors", tensors, ss_clip_skip="2", ss_base_model_version=version)
    assert adapter_files(path)[0].clip_skip == skipped


def test_simpletuners_instance_prompt_is_the_trigger(tmp_path):
    tensors = lora_for(torch.nn.ModuleDict({"to_q": torch.nn.Linear(4, 4)}))
    path = saved(tmp_path / "a.safetensors", tensors, trained_words="sks dog")
    assert adapter_files(path)[0].trigger == "sks dog"
