"""Estimate the device memory of fine-tuning each kind of pipeline at its published size.

    python -m benchmarks.speed.pipeline_memory [NAME]...

The networks have shapes and no values. One training pass of one image runs through posthoc's own code, with
the settings of the `finetune-large` recipe, and the bytes of all live tensors are counted. A real device also
needs room for its context, its kernels' workspaces and the allocator's waste.
"""

import sys
import weakref
from functools import partial

import diffusers
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from posthoc.families.pipelines.adapters.trained import LoraConfig, add_lora
from posthoc.families.pipelines.kinds import FAMILIES
from posthoc.training.parallel import blocks

SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SD3 = {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 192}
# The published numbers of parameters.
CLIP_L, CLIP_G, T5, VAE = 123e6, 695e6, 4762e6, 84e6
# The pipeline, its network's config, the shapes of a latent and of the text's features, and the encoders.
MODELS = {
    "sd1.5": ("StableDiffusionPipeline", {"cross_attention_dim": 768}, (4, 64, 64), (77, 768), 1, CLIP_L),
    "sdxl": ("StableDiffusionXLPipeline", SDXL, (4, 128, 128), (77, 2048), 1280, CLIP_L + CLIP_G),
    "sd3-medium": ("StableDiffusion3Pipeline", SD3, (16, 128, 128), (333, 4096), 2048, CLIP_L + CLIP_G + T5),
    "flux": ("FluxPipeline", {"guidance_embeds": True}, (16, 128, 128), (512, 4096), 768, CLIP_L + T5),
}
COPIES = 5
"""Of each trained tensor, beside itself: its gradient, Adam's two moments, and two averages."""
GIB = 2**30


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors made within it have held at once."""

    def __init__(self, known):
        super().__init__()
        self.seen, self.now, self.peak = {id(storage) for storage in known}, 0, 0

    def _free(self, key, size):
        self.seen.discard(key)
        self.now -= size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.seen:
                self.seen.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result


def with_fake_tensors(network):
    """Meta tensors that pass for the CPU's, so that autocast and fused attention apply to them."""
    for module in network.modules():
        for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            new = torch.empty(old.shape, dtype=old.dtype)
            is_parameter = isinstance(old, torch.nn.Parameter)
            setattr(module, name, torch.nn.Parameter(new, old.requires_grad) if is_parameter else new)


def estimate(name, lora):
    """The network's parameters, and the bytes in a step and while the caches are made."""
    kind, config, latent, text, pooled, encoders = MODELS[name]
    vae = {"block_out_channels": range(4)}
    family = FAMILIES[kind]({}, lambda part: vae if part == "vae" else config)
    dtype = torch.bfloat16 if lora else torch.float32
    with torch.device("meta"):
        network = getattr(diffusers, family.parts[family.network])(**config)
        count = sum(parameter.numel() for parameter in network.parameters())
        if lora:
            add_lora(torch.nn.Module.to(network, dtype), LoraConfig(rank=16), family.lora_targets)
    for block in blocks(network):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    with FakeTensorMode():
        with_fake_tensors(network)
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        for parameter in trained:
            parameter.grad = torch.empty_like(parameter)
        held = [*network.parameters(), *network.buffers()]
        known = [tensor.untyped_storage() for tensor in (*held, *(parameter.grad for parameter in trained))]
        with LiveBytes(known) as live:
            features = {
                "text": torch.empty(1, *text, dtype=dtype),
                "pooled": torch.empty(1, pooled, dtype=dtype),
            }
            with torch.autocast("cpu", torch.bfloat16):
                output = family.predict(
                    network, torch.empty(1, *latent, dtype=dtype), torch.ones(1), features, 1.0
                )
            output.float().square().mean().backward()
    weights, one_copy = (
        sum(tensor.numel() * tensor.itemsize for tensor in group) for group in (held, trained)
    )
    # The averages exist before the data is encoded; gradients and moments do not.
    return count, weights + COPIES * one_copy + live.peak, weights + 2 * one_copy + 2 * encoders + 4 * VAE


if __name__ == "__main__":
    print("| Model | Parameters | LoRA: a step | LoRA: weights while caching | In full: a step |")
    print("|---|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        (count, step, caching), (_, full, _) = estimate(name, lora=True), estimate(name, lora=False)
        figures = " | ".join(f"{size / GIB:.1f} GiB" for size in (step, caching, full))
        print(f"| {name} | {count / 1e9:.2f} billion | {figures} |", flush=True)
