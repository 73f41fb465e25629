"""Tiny pipelines, built from diffusers' and transformers' real classes."""

import functools

import numpy as np
import torch
from PIL import Image


def tiny_vae(levels=2, **config):
    import diffusers

    torch.manual_seed(1)
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        block_out_channels=(4,) * levels,
        norm_num_groups=2,
        mid_block_add_attention=False,
        scaling_factor=0.3,
        **config,
    ).eval()


def pictures(folder, count=12, size=8, captions=False):
    folder.mkdir()
    generator = np.random.default_rng(0)
    for number in range(count):
        pixels = generator.integers(0, 60, (size, size, 3)) + np.array([180, 20, 90])
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        if captions:
            (folder / f"{number}.txt").write_text(["a cat", "a dog"][number % 2])
    return folder


def pixel_pipeline(**scheduler):
    import diffusers

    torch.manual_seed(2)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
    )
    return diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler(num_train_timesteps=50, **scheduler))


LETTERS = "abcdefghijklmnopqrstuvwxyz"


def clip_tokenizer():
    import transformers

    letters = [letter + end for letter in LETTERS for end in ("", "</w>")]
    words = {word: number for number, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    return transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=8)


def clip(kind="CLIPTextModel", layers=2):
    import transformers

    config = transformers.CLIPTextConfig(
        vocab_size=2 + 2 * len(LETTERS),
        hidden_size=8,
        projection_dim=8,
        intermediate_size=8,
        num_hidden_layers=layers,
        num_attention_heads=2,
        max_position_embeddings=8,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    return getattr(transformers, kind)(config).eval()


def t5():
    """The encoder and its tokenizer."""
    import transformers

    words = [(word, -1.0) for word in ("<pad>", "</s>", "<unk>", "▁", *LETTERS)]
    config = transformers.T5Config(
        vocab_size=len(words), d_model=24, d_kv=4, d_ff=8, num_layers=1, num_heads=1
    )
    return transformers.T5EncoderModel(config).eval(), transformers.T5Tokenizer(vocab=words, extra_ids=0)


def text_pipeline():
    import diffusers

    vae, encoder, tokenizer = tiny_vae(), clip(layers=1), clip_tokenizer()
    unet = diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    # Stable Diffusion 2's noise schedule and prediction, with version 1's sampler.
    scheduler = diffusers.PNDMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        skip_prk_steps=True,
        steps_offset=1,
    )
    return diffusers.StableDiffusionPipeline(
        vae, encoder.eval(), tokenizer, unet.eval(), scheduler, None, None, requires_safety_checker=False
    )


def sdxl_pipeline():
    import diffusers

    vae = tiny_vae()
    unet = diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=16,
        attention_head_dim=2,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 8,
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        timestep_spacing="leading",
        steps_offset=1,
    )
    encoders = clip(), clip("CLIPTextModelWithProjection")
    return diffusers.StableDiffusionXLPipeline(
        vae, *encoders, clip_tokenizer(), clip_tokenizer(), unet.eval(), scheduler, add_watermarker=False
    )


def sd3_pipeline(with_t5=True):
    import diffusers

    vae = tiny_vae(shift_factor=0.2, use_quant_conv=False, use_post_quant_conv=False)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=4,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=4,
        num_attention_heads=2,
        joint_attention_dim=24,
        caption_projection_dim=8,
        pooled_projection_dim=16,
        pos_embed_max_size=8,
        dual_attention_layers=(0,),
    )
    clips = [part for _ in range(2) for part in (clip("CLIPTextModelWithProjection"), clip_tokenizer())]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(
        transformer.eval(), scheduler, vae, *clips, *(t5() if with_t5 else (None, None))
    )


def flux_pipeline(dev=True):
    import diffusers

    vae = tiny_vae(shift_factor=0.2, use_quant_conv=False, use_post_quant_conv=False)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=24,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=dev,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev)
    return diffusers.FluxPipeline(scheduler, vae, clip(), clip_tokenizer(), *t5(), transformer.eval())


def wan_pipeline():
    import diffusers

    torch.manual_seed(3)
    vae = diffusers.AutoencoderKLWan(
        base_dim=8, z_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1, temperal_downsample=[False, True, True]
    )
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=1, attention_head_dim=12, text_dim=24, freq_dim=16, ffn_dim=16, num_layers=1
    )
    # At their usual size, the biases give nearly one clip whatever the latents are.
    for name, parameter in vae.named_parameters():
        if name.endswith("bias"):
            parameter.data.mul_(0.3)
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    encoder, tokenizer = t5()
    return diffusers.WanPipeline(tokenizer, encoder, vae.eval(), scheduler, transformer.eval())


def pixart_pipeline():
    """No code of posthoc knows this family. Its network also predicts a variance."""
    import diffusers

    vae = tiny_vae()
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=4,
        num_layers=1,
        attention_head_dim=4,
        num_attention_heads=2,
        caption_channels=24,
        cross_attention_dim=8,
        norm_num_groups=2,
    )
    encoder, tokenizer = t5()
    scheduler = diffusers.DPMSolverMultistepScheduler()
    return diffusers.PixArtSigmaPipeline(tokenizer, encoder, vae, transformer.eval(), scheduler)


SMALL = {
    "flux": {"height": 8, "width": 16, "options": {"max_sequence_length": 8}},
    "schnell": {"height": 8, "width": 8, "options": {"max_sequence_length": 8}},
    "sd3": {"options": {"max_sequence_length": 8}},
    "wan": {"height": 16, "width": 16, "frames": 5, "options": {"max_sequence_length": 8}},
    "pixart": {"options": {"use_resolution_binning": False, "max_sequence_length": 8}},
}
"""Settings at which these draw small pictures."""
PIPELINES = {
    "wan": wan_pipeline,
    "pixart": pixart_pipeline,
    "pixel": pixel_pipeline,
    "text": text_pipeline,
    "sdxl": sdxl_pipeline,
    "sd3": sd3_pipeline,
    "sd3-without-t5": functools.partial(sd3_pipeline, with_t5=False),
    "flux": flux_pipeline,
    "schnell": functools.partial(flux_pipeline, dev=False),
}
FINETUNE = [
    *("train.samples=32", "train.batch=4", "snapshot.every=4", "checkpoint.every=0", "schedule.warmup=0"),
    *("optimizer.lr=0.01", "model.lora.rank=2", "sample.steps=2", "preview.every=0", "sweep.enabled=false"),
]
WIDE = ("data.resolution=[8,16]", "train.samples=8", "optimizer.lr=0.1")
SWEEP = [
    *("sweep.stds=[0.05,0.2]", "sweep.times=[1]", "sweep.budget=64", "sweep.final_images=8"),
    *("sweep.pictures=1", "sweep.picture_lengths=1"),
]


def saved(runs, kind):
    """A pipeline's folder and images for it."""
    base = runs.made(f"{kind}-base", lambda folder: PIPELINES[kind]().save_pretrained(folder))
    return base, runs.made(f"{kind}-images", lambda folder: pictures(folder, captions=kind != "pixel"))


def overrides(runs, kind, *more):
    base, images = saved(runs, kind)
    return [f"model.base={base}", f"data.path={images}", *FINETUNE, *more]


def finetuned(runs, kind, *more):
    return runs.trained("finetune", *overrides(runs, kind, *more))


def latent_data(runs):
    """Overrides for training on the latents of 16 px pictures."""
    vae = runs.made("vae", lambda folder: tiny_vae().save_pretrained(folder))
    images = runs.made("images-16", lambda folder: pictures(folder, size=16))
    return [f"data.path={images}", f"model.vae={vae}"]
