"""A fitted sampler for a small latent flow with text and guidance, which this trains first.

    python -m benchmarks.quality.fitted_flow WORK [--samples 100000] [--calls 4 8]

The model is a StableDiffusion3Pipeline on tinted Fashion-MNIST pictures with prompts such as "red boot". The
figures are those of the sweep's last round, on seeds and prompts that fitted nothing.
"""

import argparse
import string
from pathlib import Path

import diffusers
import torch
import torch.nn.functional as F
import transformers

import posthoc
from benchmarks.quality.judging import fashion
from posthoc.cli.sweep import print_sweep

THINGS = ("tee", "jeans", "jumper", "dress", "coat", "sandal", "shirt", "shoe", "bag", "boot")
TINTS = {
    "red": (1, 0.2, 0.2),
    "green": (0.2, 1, 0.3),
    "blue": (0.3, 0.4, 1),
    "gold": (1, 0.8, 0.1),
    "white": (1, 1, 1),
}
PROMPTS = [f"{tint} {thing}" for thing in THINGS for tint in TINTS]
TOKENS, WIDTH, BATCH, PICTURES = 14, 32, 64, 8000


def tinted(device):
    """Pictures of 32 px in [-1, 1], and the number of each one's prompt."""
    images, labels = (part[:PICTURES] for part in fashion("test"))
    tints = torch.randint(len(TINTS), (PICTURES,))
    grey = F.interpolate(images / 255, 32, mode="bilinear")
    pictures = grey * torch.tensor([*TINTS.values()])[tints, :, None, None] * 2 - 1
    return pictures.to(device), (labels * len(TINTS) + tints).to(device)


def optimise(network, steps, rate, loss):
    optimizer = torch.optim.AdamW(network.parameters(), rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(steps):
        (error := loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    print(f"{type(network).__name__}: loss {error.item():.4f}", flush=True)


def untrained():
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    words = {word: number for number, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    sizes = {
        "hidden_size": WIDTH,
        "projection_dim": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 2,
    }
    config = transformers.CLIPTextConfig(
        vocab_size=len(words), num_hidden_layers=2, bos_token_id=0, eos_token_id=1, pad_token_id=1, **sizes
    )
    text = []
    for _ in range(2):
        tokenizer = transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=TOKENS)
        text += [transformers.CLIPTextModelWithProjection(config).eval(), tokenizer]
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(8, 16, 16),
        norm_num_groups=2,
        mid_block_add_attention=False,
    )
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=3,
        attention_head_dim=24,
        num_attention_heads=4,
        joint_attention_dim=2 * WIDTH,
        caption_projection_dim=96,
        pooled_projection_dim=2 * WIDTH,
        pos_embed_max_size=4,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, *text, None, None)


def train(samples, device):
    torch.manual_seed(0)
    pipe, (pictures, prompts) = untrained().to(device), tinted(device)
    vae, transformer = pipe.vae, pipe.transformer

    def reconstruction():
        clean = pictures[torch.randint(PICTURES, (16,))]
        posterior = vae.encode(clean).latent_dist
        return F.mse_loss(vae.decode(posterior.sample()).sample, clean) + 1e-6 * posterior.kl().mean()

    optimise(vae, samples // 250, 5e-3, reconstruction)
    with torch.no_grad():
        latents = torch.cat([vae.encode(part).latent_dist.mode() for part in pictures.split(100)])
        vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())
        latents = (latents - vae.config.shift_factor) * vae.config.scaling_factor
        text, _, pooled, _ = pipe.encode_prompt(
            [*PROMPTS, ""], None, None, device, 1, False, max_sequence_length=1
        )

    def flow():
        chosen = torch.randint(PICTURES, (BATCH,))
        clean, time = latents[chosen], torch.randn(BATCH, device=device).mul(1.3).sigmoid()
        told = prompts[chosen].masked_fill(torch.rand(BATCH, device=device) < 0.1, len(PROMPTS))
        noise = torch.randn_like(clean)
        noisy = torch.lerp(clean, noise, time.view(-1, 1, 1, 1))
        return F.mse_loss(transformer(noisy, text[told], pooled[told], 1000 * time).sample, noise - clean)

    optimise(transformer, samples // BATCH, 2e-3, flow)
    return pipe


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--calls", type=int, nargs="*", default=[4, 8])
    parser.add_argument("--budget", type=int, default=20_000, help="A sweep's network calls.")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if not (folder := options.work / "pipeline").exists():
        train(options.samples, torch.device(options.device)).save_pretrained(folder)
    for calls in options.calls:
        settings = {"guidance": 4, "options": {"max_sequence_length": 1}, "device": options.device}
        out, budget = options.work / f"sweep-{calls}", options.budget // calls
        print_sweep(
            posthoc.sweep_pipeline(folder, out, calls=calls, prompts=PROMPTS, budget=budget, **settings), out
        )


if __name__ == "__main__":
    main()
