"""Tiny pipelines of families that posthoc has no code for, and LoRAs for any pipeline."""

import functools

import torch
from pipelines import LETTERS, t5, tiny_vae


def qwen_tokenizer():
    import transformers

    words = ["<|endoftext|>", "Ġ", "Ċ", *LETTERS]
    tokenizer = transformers.Qwen2Tokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return tokenizer


LANGUAGE = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8}
LANGUAGE |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def qwen3(kind, layers):
    import transformers

    config = transformers.Qwen3Config(**LANGUAGE, head_dim=4, num_hidden_layers=layers)
    return getattr(transformers, kind)(config).eval()


def video_vae(kind, **config):
    import diffusers

    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1}
    return getattr(diffusers, kind)(temperal_downsample=[False], **sizes, **statistics, **config).eval()


def wan(experts=1):
    import diffusers
    import transformers

    torch.manual_seed(3)
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    networks = {
        name: diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, **sizes).eval()
        for name in ("transformer", "transformer_2")[:experts]
    }
    config = transformers.UMT5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    return diffusers.WanPipeline(
        t5()[1],
        transformers.UMT5EncoderModel(config).eval(),
        video_vae("AutoencoderKLWan", scale_factor_spatial=2),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        boundary_ratio=0.875 if experts == 2 else None,
        **networks,
    )


def qwen_image():
    import diffusers
    import transformers

    torch.manual_seed(4)
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    config = transformers.Qwen2_5_VLConfig(
        text_config=LANGUAGE | {"num_hidden_layers": 1, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 1,
            "out_hidden_size": 8,
        },
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        video_vae("AutoencoderKLQwenImage"),
        transformers.Qwen2_5_VLForConditionalGeneration(config).eval(),
        qwen_tokenizer(),
        transformer.eval(),
    )


def flux2():
    import diffusers

    torch.manual_seed(5)
    vae = diffusers.AutoencoderKLFlux2(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(4, 4),
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=2,
    )
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=24,
        timestep_guidance_channels=8,
        axes_dims_rope=(2, 2, 2, 2),
        guidance_embeds=False,
    )
    # The pipeline reads the encoder's layers 9, 18 and 27.
    parts = vae.eval(), qwen3("Qwen3ForCausalLM", 27), qwen_tokenizer(), transformer.eval()
    return diffusers.Flux2KleinPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), *parts, is_distilled=True
    )


def z_image():
    import diffusers

    vae = tiny_vae(shift_factor=0.1)
    sizes = {"dim": 16, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 1, "n_kv_heads": 1}
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4, cap_feat_dim=8, axes_dims=[8, 4, 4], axes_lens=[256, 32, 32], **sizes
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    parts = vae, qwen3("Qwen3Model", 2), qwen_tokenizer(), transformer.eval()
    return diffusers.ZImagePipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *parts)


NEW_PIPELINES = {
    "wan-2.1": wan,
    "wan-2.2": functools.partial(wan, experts=2),
    "qwen-image": qwen_image,
    "flux-2": flux2,
    "z-image": z_image,
}


def lora_for(network, prefix="", endings=("to_q", "to_v", "to_out.0"), seed=0, size=0.5):
    """Factors of rank 2, under peft's names."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, layer in network.named_modules():
        if name.endswith(endings) and isinstance(layer, torch.nn.Linear):
            for side, shape in {"A": (2, layer.in_features), "B": (layer.out_features, 2)}.items():
                tensors[f"{prefix}{name}.lora_{side}.weight"] = size * torch.randn(shape, generator=generator)
    return tensors


def in_kohyas_form(tensors, prefix="lora_unet_", alpha=1.0):
    """The same weight change, with flat names and an alpha beside each pair."""
    written = {}
    for name in (name.removesuffix(".lora_A.weight") for name in tensors if ".lora_A." in name):
        flat = prefix + name.replace(".", "_")
        written[f"{flat}.lora_down.weight"] = tensors[f"{name}.lora_A.weight"]
        written[f"{flat}.lora_up.weight"] = tensors[f"{name}.lora_B.weight"] * 2 / alpha
        written[f"{flat}.alpha"] = torch.tensor(alpha)
    return written
