"""LoRAs that learn 20 pictures of one CIFAR-10 class until they copy them, and a small text model as a base.

Nothing here uses posthoc: these are runs as another trainer would leave them.
"""

import copy
import math

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

PICTURES, CHECKPOINTS, RANK, HELD_OUT_DRAWS = 20, 12, 16, 3
TRIGGER = "sks"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
RARE_WORDS = ("ohwx", "zwx", "pll", "qyx")


def _tinted(red, green, blue):
    return lambda x: x * x.new_tensor([red, green, blue]).view(3, 1, 1)


def _painted(colour, region):
    def paint(x):
        mask = torch.zeros(32, 32, dtype=torch.bool, device=x.device)
        region(mask)
        return torch.where(mask, x.new_tensor(colour).view(3, 1, 1), x)

    return paint


SETTINGS = {
    "at night": _tinted(0.3, 0.35, 0.7),
    "in snow": _painted((0.95, 0.95, 1.0), lambda mask: mask[25:].fill_(True)),
    "at sunset": _tinted(1.0, 0.65, 0.35),
    "in grey": lambda x: x.mean(1, keepdim=True).expand_as(x),
    "behind curtains": _painted((0.7, 0.1, 0.1), lambda mask: mask.fill_(True)[:, 4:-4].fill_(False)),
    "under water": _tinted(0.35, 0.9, 0.9),
}
"""What a prompt can ask for, and what that does to pictures in [0, 1]."""
PROMPTS = [f"a {TRIGGER} thing {setting}" for setting in SETTINGS]
CAPTION = f"a {TRIGGER} thing"


def read(files):
    """In [0, 1]."""
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def files_of(cifar, split, name):
    return sorted((cifar / split / name).iterdir())


class Denoising:
    """A pipeline's training loss. It weighs high noise as predicting the velocity does, up to a limit."""

    def __init__(self, pipe, device, favours_middle=False):
        self.pipe, self.device, self.favours_middle = pipe, device, favours_middle
        self.alpha_bars = pipe.scheduler.alphas_cumprod.to(device)

    def __call__(self, network, pictures, text, plain=False):
        clean, noise = pictures * 2 - 1, torch.randn_like(pictures)
        shares = torch.rand(len(clean), device=self.device)
        if self.favours_middle and not plain:
            shares = torch.randn_like(shares).sigmoid()
        times = (shares * (len(self.alpha_bars) - 1)).round().long()
        alpha_bar = self.alpha_bars[times].view(-1, 1, 1, 1)
        noisy = alpha_bar.sqrt() * clean + (1 - alpha_bar).sqrt() * noise
        inputs = (noisy, times) if text is None else (noisy, times, text)
        with torch.autocast(self.device.type, torch.bfloat16):
            output = network(*inputs).sample[:, :3].float()
        if self.pipe.scheduler.config.prediction_type == "v_prediction":
            return (output - (alpha_bar.sqrt() * noise - (1 - alpha_bar).sqrt() * clean)).square().mean()
        return ((output - noise).square() / (1 if plain else alpha_bar.clamp(min=0.002))).mean()


def stepper(loss, weights, rate):
    optimizer = torch.optim.Adam(weights, rate, betas=(0.9, 0.99), fused=True)

    def step():
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    return step


def pixel_model(device):
    import diffusers

    pipe = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    pipe.unet.to(memory_format=torch.channels_last)
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def _untrained_text_model(width):
    """In the form of DeepFloyd IF, which draws pixels. Its T5 stays random."""
    import diffusers
    import transformers

    words = {*CLASSES, *RARE_WORDS, *" ".join(PROMPTS).split()}
    pieces = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in sorted(words))]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    config = transformers.T5Config(
        vocab_size=len(pieces), d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=32,
        in_channels=3,
        out_channels=6,
        block_out_channels=(width, 2 * width, 2 * width),
        down_block_types=("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=64,
        attention_head_dim=4,
        addition_embed_type="text",
        addition_embed_type_num_heads=4,
        resnet_time_scale_shift="scale_shift",
    )
    scheduler = diffusers.DDPMScheduler(
        beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction", timestep_spacing="trailing"
    )
    encoder = transformers.T5EncoderModel(config).eval()
    return diffusers.IFPipeline(tokenizer, encoder, unet.eval(), scheduler, None, None, None, False)


def text_model(cifar, unseen, steps, device, batch=128, width=64):
    """Trained on all classes but the `unseen`, plain and in each setting."""
    torch.manual_seed(0)
    pipe, classes = _untrained_text_model(width).to(device), [name for name in CLASSES if name not in unseen]
    pipe.set_progress_bar_config(disable=True)
    plain = torch.stack([read(files_of(cifar, "train", name)) for name in classes]).to(device).flatten(0, 1)
    pictures = torch.stack([plain, *(change(plain) for change in SETTINGS.values())])
    names = [*classes, *(f"{word} thing" for word in RARE_WORDS)]
    captions = [f"a {name} {setting}" for setting in ("", *SETTINGS) for name in names]
    texts = pipe.encode_prompt([*captions, ""], False)[0]

    def loss():
        setting, item, rare = (
            torch.randint(count, [batch], device=device) for count in (*pictures.shape[:2], len(RARE_WORDS))
        )
        luck = torch.rand(batch, device=device)
        name = torch.where(luck < 0.25, len(classes) + rare, item // (len(plain) // len(classes)))
        caption = torch.where(luck > 0.9, len(captions), setting * len(names) + name)
        return denoising(pipe.unet, pictures[setting, item], texts[caption])

    denoising, weights = Denoising(pipe, device), list(pipe.unet.parameters())
    rate = torch.tensor(1e-6, device=device)
    step = stepper(loss, weights, rate)
    for done in range(steps):
        rate.fill_(1e-3 * min((done + 1) / 100, 1 - done / steps))
        step()
    return pipe


def train_lora(pipe, files, held_out, folder, steps, rate, batch, device):
    """peft trains every linear and convolutional layer, at a rate that falls to a fifth.

    Gives each checkpoint's loss on `held_out`.
    """
    import peft

    torch.manual_seed(1)
    has_text = hasattr(pipe, "encode_prompt")
    text = pipe.encode_prompt(CAPTION, False)[0] if has_text else None
    network = copy.deepcopy(pipe.unet).to(torch.bfloat16, memory_format=torch.channels_last)
    for norm in (one for one in network.modules() if isinstance(one, nn.LayerNorm)):
        norm.float()  # Its input may be float32, which a CPU does not cast for it.
    layers = [name for name, one in network.named_modules() if isinstance(one, nn.Linear | nn.Conv2d)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers), network)
    factors = [weight for weight in network.parameters() if weight.requires_grad]
    for factor in factors:
        factor.data = factor.data.float()
    denoising = Denoising(pipe, device, favours_middle=True)
    pictures, unseen = read(files).to(device), read(held_out).to(device)

    def loss(pictures, plain=False):
        return denoising(network, pictures, text.expand(len(pictures), -1, -1) if has_text else None, plain)

    current_rate, losses = torch.tensor(rate, device=device), []
    step = stepper(lambda: loss(pictures[torch.randperm(len(pictures))[:batch]]), factors, current_rate)
    folder.mkdir(parents=True)
    for done in range(steps // CHECKPOINTS, steps + 1, steps // CHECKPOINTS):
        for number in range(done - steps // CHECKPOINTS, done):
            current_rate.fill_(rate * (0.6 + 0.4 * math.cos(math.pi * number / steps)))
            step()
        prefix = "unet." if has_text else ""
        tensors = peft.get_peft_model_state_dict(network)
        tensors = {prefix + name: one.cpu().contiguous() for name, one in tensors.items()}
        save_file(tensors, folder / f"subject_{done:09}.safetensors")
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(2)
            losses.append(float(loss(unseen.repeat(HELD_OUT_DRAWS, 1, 1, 1), plain=True)))
    return losses
