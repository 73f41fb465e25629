import dataclasses

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from posthoc import PosthocError, reconstruct
from posthoc.ema.collection import SnapshotSet

pytestmark = pytest.mark.filterwarnings("ignore")
SHARES = {10: 0.25, 20: 0.5, 30: 0.25}  # of the mean over the last 20 steps
TOKENS = torch.arange(6)[None]
SMALL = {
    "task_type": "CAUSAL_LM",
    "target_modules": ["q_proj"],
    "feedforward_modules": [],
    "r": 4,
    "init_r": 4,
    "target_r": 2,
    "total_step": 10,
    "num_virtual_tokens": 2,
    "encoder_hidden_size": 8,
    "adapter_len": 2,
    "adapter_layers": 1,
    "n_frequency": 8,
    "vector_length": 8,
    "block_size": 4,
    "group_size": 4,
    "token_indices": [1, 2],
}
SPECIAL = {
    "OFT": {"r": 0, "oft_block_size": 4},
    "ADAPTION_PROMPT": {"target_modules": None},
    "ADALORA": {"r": 8},
}
PRODUCTS = {"LORA", "ADALORA", "HIRA"}
LINEAR = {"IA3", "BEFT", "FOURIERFT", "WAVEFT", "C3A", "SHIRA", "PACA", "MISS", "LN_TUNING"}
EMBEDDINGS = {"TRAINABLE_TOKENS", "PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE"}


def base():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return LlamaForCausalLM(LlamaConfig(vocab_size=8, use_cache=False, **sizes))


def tuned(kind, **more):
    import peft

    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    fields = {field.name for field in dataclasses.fields(config)}
    settings = {name: value for name, value in SMALL.items() if name in fields} | SPECIAL.get(kind, {})
    return peft.get_peft_model(base(), config(**settings | more)).eval()


def shake(model, only=""):
    for name, weight in model.named_parameters():
        if weight.requires_grad and only in name:
            weight.data += 0.3 * torch.randn_like(weight)


def load(folder):
    from peft import PeftModel

    return PeftModel.from_pretrained(base(), folder).eval()


def averaged(cli, folder, *more):
    return cli("reconstruct", "--indir", folder, "--outdir", folder, "--outwindow", 20, *more)


def test_every_peft_tuner_gives_identical_checkpoints_back_or_is_refused_by_name(tmp_path, cli):
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    for kind in sorted(kind.value for kind in PEFT_TYPE_TO_CONFIG_MAPPING):
        folder = tmp_path / kind.lower()
        if kind == "XLORA":  # It mixes adapters that were saved before.
            model = tuned(kind, hidden_size=16, adapters={"0": str(tmp_path / "lora/checkpoint-10")})
        else:
            shake(model := tuned(kind))
        for step in SHARES:
            model.save_pretrained(folder / f"checkpoint-{step}")
        if kind not in PRODUCTS | LINEAR | EMBEDDINGS | {"LOKR"}:
            averaged(cli, folder).refused(f"type {kind}", "--tensorwise")
            continue
        averaged(cli, folder).ok()
        before, after = (load(folder / name) for name in ("checkpoint-30", "phema-0000030-window20"))
        inputs = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
        torch.testing.assert_close(after(**inputs).logits, before(**inputs).logits, msg=kind)
        assert not torch.allclose(after(**inputs).logits[:, -6:], base()(**inputs).logits, atol=1e-7), kind


def effect(model):
    return model.get_base_model().model.layers[0].self_attn.q_proj(torch.eye(16)[None]).detach()


@pytest.mark.parametrize("kind", sorted(PRODUCTS | LINEAR))
def test_the_effect_of_the_average_is_the_mean_of_the_effects(tmp_path, cli, kind):
    import peft

    if kind not in peft.PeftType.__members__:
        pytest.skip(f"this peft lacks {kind}")
    shake(model := tuned(kind))
    mean = 0
    for step, share in SHARES.items():
        # B keeps its span, so the mean fits the rank. Its basis changes, so factors cannot be averaged apart.
        for name, weight in model.named_parameters():
            if kind in PRODUCTS and "ra_B" in name:
                weight.data = weight.data @ torch.linalg.qr(torch.randn(4, 4)).Q.contiguous()
            elif weight.requires_grad:
                weight.data += 0.3 * torch.randn_like(weight)
        model.save_pretrained(tmp_path / f"checkpoint-{step}")
        mean += share * effect(load(tmp_path / f"checkpoint-{step}"))
    averaged(cli, tmp_path).ok()
    torch.testing.assert_close(effect(load(tmp_path / "phema-0000030-window20")), mean)


def test_lora_variants_are_kept_or_refused(tmp_path, cli):
    from peft import tuners

    if not hasattr(tuners, "KasaConfig"):
        pytest.skip("this peft lacks some of the variants")
    kept = {
        "dora": {"use_dora": True},
        "bias": {"lora_bias": True},
        "kasa": {"kasa_config": tuners.KasaConfig()},
    }
    kept["embedding"] = {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}
    blocks = tuners.BdLoraConfig(target_modules_bd_a=["q_proj"], nblocks=2)
    for name, settings in (kept | {"blocks": {"use_bdlora": blocks}}).items():
        shake(model := tuned("LORA", **settings))
        for step in SHARES:
            model.save_pretrained(tmp_path / name / f"checkpoint-{step}")
        if name not in kept:
            averaged(cli, tmp_path / name).refused("use_bdlora")
            continue
        averaged(cli, tmp_path / name).ok()
        loaded = load(tmp_path / name / "phema-0000030-window20")
        torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits, msg=name)


def saved(folder, states):
    for step, state in zip(SHARES, states, strict=True):
        save_file(
            {name: tensor.contiguous() for name, tensor in state.items()}, folder / f"a-{step}.safetensors"
        )
    return folder


@pytest.mark.parametrize(
    ("down", "up"),
    [
        ("attn.processor.to_q_lora.down.weight", "attn.processor.to_q_lora.up.weight"),
        ("q_proj.lora_linear_layer.down.weight", "q_proj.lora_linear_layer.up.weight"),
        ("to_q.lora.down.weight", "to_q.lora.up.weight"),
        ("processor.qkv_lora1.down.weight", "processor.qkv_lora1.up.weight"),
        ("q_proj.lora_a.weight", "q_proj.lora_b.weight"),
        ("q_proj.lora_b", "q_proj.lora_a"),  # MLX multiplies from the other side
        ("lora_A", "lora_B"),
    ],
)
def test_each_naming_of_lora_averages_the_product(tmp_path, down, up):
    a, b = torch.randn(2, 6), torch.randn(6, 2)
    state = reconstruct(saved(tmp_path, [{down: sign * a, up: sign * b} for sign in (1, -1, 1)]), window=20)
    torch.testing.assert_close(state[up] @ state[down], b @ a)


def test_locon_with_a_middle_convolution_averages_the_effect(tmp_path, cli):
    names = [f"lora_unet_conv.lora_{part}.weight" for part in ("down", "mid", "up")]
    picture, down, up = torch.randn(1, 5, 4, 4), torch.randn(3, 5), torch.randn(7, 3)

    def effect(state):
        features = picture
        for name in names:
            features = functional.conv2d(features, state[name])
        return features * state["lora_unet_conv.alpha"]

    states = []
    for alpha in (1.0, 2.0, 3.0):
        parts = torch.randn(3, 3) @ down, torch.randn(3, 3, 3, 3), up @ torch.randn(3, 3)
        parts = [part if part.ndim == 4 else part[..., None, None] for part in parts]
        states.append(dict(zip(names, parts, strict=True)) | {"lora_unet_conv.alpha": torch.tensor(alpha)})
    averaged(cli, saved(tmp_path, states)).ok()
    mean = sum(share * effect(state) for share, state in zip(SHARES.values(), states, strict=True))
    result = effect(load_file(tmp_path / "phema-0000030-window20.safetensors"))
    torch.testing.assert_close(result, mean, rtol=1e-4, atol=1e-3)
    averaged(cli, tmp_path, "--rank", 5).refused("two factors")


@pytest.mark.parametrize(
    "shapes",
    [
        {"lora_unet_q.lokr_w1": (2, 2), "lora_unet_q.lokr_w2_a": (3, 3)},
        {"lora_unet_q.a1.weight": (2, 6), "lora_unet_q.a2.weight": (6, 2)},
        {"q.hada_w1_a": (6, 2), "q.hada_w1_b": (2, 6), "q.base_layer.weight": (60, 60)},
        {"q.mixer.weight": (2, 2), "q.lora_A.weight": (2, 6), "q.lora_B.weight": (6, 2)},
        {"q.lora_A.weight": (4, 6, 3, 3), "q.lora_B.weight": (6, 2, 1, 1)},
        {"q.lora_first": (2, 6), "q.lora_second": (6, 2)},
    ],
)
def test_unknown_adapters_are_refused_unless_tensorwise(tmp_path, shapes):
    saved(
        tmp_path,
        [{name: torch.full(shape, float(step)) for name, shape in shapes.items()} for step in SHARES],
    )
    with pytest.raises(PosthocError, match=r"the tensor '.*q\..*--tensorwise"):
        reconstruct(tmp_path, window=20)
    assert all(tensor.eq(30).all() for tensor in SnapshotSet.open(tmp_path).weights(None).values())
    assert all(tensor.eq(20).all() for tensor in reconstruct(tmp_path, window=20, tensorwise=True).values())


def test_a_whole_network_may_call_a_part_of_itself_lora(tmp_path):
    shapes = {"attn.w_lora.lora.0.weight": (2, 6), "attn.w_lora.lora.2.weight": (6, 2), "head.weight": (9, 6)}
    saved(
        tmp_path,
        [{name: torch.full(shape, float(step)) for name, shape in shapes.items()} for step in SHARES],
    )
    assert all(tensor.eq(20).all() for tensor in reconstruct(tmp_path, window=20).values())


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_spectral_norms_are_estimated_again(tmp_path, norm, layer):
    model, picture, states = norm(layer(4, 4, 3, bias=False)), torch.randn(1, 4, 5, 5), []
    (weight,) = model.parameters()
    mean = 0
    for share, sign in zip(SHARES.values(), (1, -1, 1), strict=True):
        shake(model)
        for _ in range(5):
            model(picture)
        mean += share * weight.detach()
        buffers = {name: sign * vector for name, vector in model.named_buffers()}
        states.append({name: tensor.clone() for name, tensor in model.state_dict().items()} | buffers)
    before = model.eval()(picture)
    model.load_state_dict(reconstruct(saved(tmp_path, states), window=20), strict=True)
    model(picture)
    matrix = (mean if layer is nn.Conv2d else mean.transpose(0, 1)).flatten(1)
    torch.testing.assert_close(model.weight, mean / torch.linalg.matrix_norm(matrix, 2))
    model.load_state_dict(reconstruct(saved(tmp_path, states[-1:] * 3), window=20))
    torch.testing.assert_close(model(picture), before)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float8_e4m3fn, "scale_weight"), (torch.int8, "SCB")])
def test_quantised_weights_are_refused_unless_they_are_frozen(tmp_path, dtype, scale):
    def state(codes, step):
        return {"q.weight": codes.to(dtype), f"q.{scale}": torch.ones(1), "head": torch.tensor([float(step)])}

    with pytest.raises(PosthocError, match=r"'q\.weight'.*codes"):
        reconstruct(saved(tmp_path, [state(torch.full((2, 2), step), step) for step in SHARES]), window=20)
    result = reconstruct(saved(tmp_path, [state(torch.ones(2, 2), step) for step in SHARES]), window=20)
    assert result["head"] == 20 and result["q.weight"].float().eq(1).all()
