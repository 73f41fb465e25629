"""U-Nets on a schedule of betas: pixel-space pipelines, Stable Diffusion 1 and 2, and SDXL."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from posthoc.devices import to_device
from posthoc.families.pipelines.ddpm import PREDICTIONS, min_snr_weight, noised
from posthoc.families.pipelines.kinds.base import Encoders, Example, Family, Text
from posthoc.seeding import Noise

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
_FURTHER_INPUTS = ("num_class_embeds", "class_embed_type", "addition_embed_type", "time_cond_proj_dim")


class UNetFamily(Family):
    network = "unet"
    schedulers = ("ddim", "ddpm", "dpm++", "own")
    searched_schedulers = ("ddim", "dpm++")
    inputs: ClassVar[dict[str, str]] = {}
    """Those of the U-Net's further inputs that `predict` gives."""

    def __init__(self, index: Mapping[str, Any], config_of: Callable[[str], dict[str, Any]]) -> None:
        super().__init__(index, config_of)
        self.prediction = config_of("scheduler").get("prediction_type", "epsilon")
        if not self.vae_config:
            self.stride = 2 ** (len(self.config.get("block_out_channels", range(4))) - 1)

    def objection(self, scheduler: Any) -> str | None:
        for key in _FURTHER_INPUTS:
            if (self.config.get(key) or None) != self.inputs.get(key):
                return f"its U-Net {'takes a further' if self.config.get(key) else 'lacks an'} input ({key})"
        usual = self.vae_config.get("latent_channels", 4) if self.vae_config else 3
        inputs, outputs = self.config.get("in_channels", usual), self.config.get("out_channels", usual)
        if inputs != outputs or (self.vae_config and inputs != usual):
            return f"its U-Net maps {inputs} channels to {outputs}, as for inpainting or a learned variance"
        if not hasattr(scheduler, "alphas_cumprod"):
            return f"its scheduler, {type(scheduler).__name__}, has no schedule of betas"
        if self.prediction not in PREDICTIONS:
            return f"it predicts '{self.prediction}', not one of {', '.join(PREDICTIONS)}"
        return None

    def example(self, scheduler: Any, clean: Tensor, noise: Noise, snr_gamma: float | None = None) -> Example:
        alpha_bars = to_device(scheduler.alphas_cumprod.float(), clean.device)
        steps = noise.integers("step", len(alpha_bars))
        alpha_bar = alpha_bars[steps]
        noisy, target = noised(clean, noise.normal("noise", *clean.shape[1:]), alpha_bar, self.prediction)
        weight = min_snr_weight(alpha_bar, snr_gamma, self.prediction) if snr_gamma else 1.0
        return Example(noisy, steps, target, weight)


class PixelUNet(UNetFamily):
    parts: ClassVar = {"unet": "UNet2DModel"}

    def predict(self, network: Any, x: Tensor, time: Tensor, text: Text, guidance: float) -> Tensor:
        return network(x, time, return_dict=False)[0]


class StableDiffusion(UNetFamily):
    parts: ClassVar = {
        "unet": "UNet2DConditionModel",
        "vae": "AutoencoderKL",
        "text_encoder": "CLIPTextModel",
    }
    # StableDiffusionPipeline makes these same repairs to old configs.
    scheduler_repairs: ClassVar = {"steps_offset": 1, "clip_sample": False}
    lora_targets = ATTENTION
    usual_guidance = 7.5

    def encode(self, encoders: Encoders, captions: Sequence[str]) -> Text:
        return {"text": encoders["text_encoder"].encode(captions)}

    def predict(self, network: Any, x: Tensor, time: Tensor, text: Text, guidance: float) -> Tensor:
        return network(x, time, text["text"], return_dict=False)[0]


class StableDiffusionXL(UNetFamily):
    """Podell et al. 2023."""

    parts: ClassVar = StableDiffusion.parts | {"text_encoder_2": "CLIPTextModelWithProjection"}
    inputs: ClassVar = {"addition_embed_type": "text_time"}
    # DDIM and DDPM would otherwise clip latents as if they were pixels.
    scheduler_repairs: ClassVar = {"clip_sample": False}
    lora_targets = ATTENTION
    usual_guidance = 5.0

    def __init__(self, index: Mapping[str, Any], config_of: Callable[[str], dict[str, Any]]) -> None:
        super().__init__(index, config_of)
        self.negative_is_zeros = bool(index.get("force_zeros_for_empty_prompt", True))

    def objection(self, scheduler: Any) -> str | None:
        if self.vae_config.get("latents_mean"):
            return "its VAE normalises each channel (latents_mean)"
        return super().objection(scheduler)

    def encode(self, encoders: Encoders, captions: Sequence[str]) -> Text:
        first, second = (encoders[part].outputs(captions) for part in ("text_encoder", "text_encoder_2"))
        text = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1)
        return {"text": text, "pooled": second.text_embeds}

    def predict(self, network: Any, x: Tensor, time: Tensor, text: Text, guidance: float) -> Tensor:
        size = [side * self.vae_factor for side in x.shape[2:]]
        # Original size, crop's corner and target size (section 2.2): a whole picture of this size.
        frame = to_device(torch.tensor([[*size, 0.0, 0.0, *size]] * len(x)), x.device)
        further = {"text_embeds": text["pooled"], "time_ids": frame}
        return network(x, time, text["text"], added_cond_kwargs=further, return_dict=False)[0]
