"""Transformers trained by flow matching: Stable Diffusion 3 and 3.5, and Flux.1."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.devices import to_device
from posthoc.families.pipelines.kinds.base import Encoders, Example, Family, Text
from posthoc.families.pipelines.kinds.unets import ATTENTION
from posthoc.seeding import Noise

_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
_FLUX_TIME_SCALE = 1000
_FLUX_SIZE = 128


class FlowFamily(Family):
    network = "transformer"
    schedulers = ("own",)
    lora_targets = (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
    shifts_latents = True
    prediction = "flow"
    stride = 2
    values_in_input: ClassVar[int] = 1
    """The latent pixels that the pipeline packs into one input of the network."""

    def objection(self, scheduler: Any) -> str | None:
        usual = self.vae_config.get("latent_channels", 4) * self.values_in_input
        inputs = self.config.get("in_channels", usual)
        outputs = self.config.get("out_channels") or inputs
        if not inputs == outputs == usual:
            return (
                f"its transformer maps {inputs} channels to {outputs}, as for inpainting or a control image"
            )
        if type(scheduler).__name__ != _SCHEDULER:
            return f"its scheduler is {type(scheduler).__name__}, not {_SCHEDULER}"
        return "its time runs backwards (invert_sigmas)" if scheduler.config.invert_sigmas else None

    def _noised(self, scheduler: Any, clean: Tensor, noise: Noise, place: Tensor) -> tuple[Example, Tensor]:
        """At `place`, from 0 to 1, along the scheduler's noise levels, which hold any fixed shift."""
        levels = to_device(scheduler.sigmas, clean.device)
        sigma = levels[(place * len(levels)).long().clamp(max=len(levels) - 1)]
        pure = noise.normal("noise", *clean.shape[1:])
        # Esser et al. 2024, equation 13.
        noisy = torch.lerp(clean, pure, sigma.view(-1, 1, 1, 1))
        return Example(noisy, sigma * len(levels), pure - clean), sigma


class StableDiffusion3(FlowFamily):
    """Esser et al. 2024."""

    parts: ClassVar = {
        "transformer": "SD3Transformer2DModel",
        "vae": "AutoencoderKL",
        "text_encoder": "CLIPTextModelWithProjection",
        "text_encoder_2": "CLIPTextModelWithProjection",
        "text_encoder_3": "T5EncoderModel",
    }
    optional = ("text_encoder_3",)
    t5_tokens: ClassVar[int] = 256
    usual_guidance = 7.0

    def __init__(self, index: Mapping[str, Any], config_of: Callable[[str], dict[str, Any]]) -> None:
        super().__init__(index, config_of)
        self.stride = self.config.get("patch_size", 2)
        self.longest_side = (self.config.get("pos_embed_max_size") or 0) * self.stride or None

    def example(self, scheduler: Any, clean: Tensor, noise: Noise, snr_gamma: float | None = None) -> Example:
        example, sigma = self._noised(scheduler, clean, noise, noise.normal("step").sigmoid())
        # The script's error is that of the clean image, which is sigma times that of the velocity.
        return example._replace(weight=sigma.square())

    def encode(self, encoders: Encoders, captions: Sequence[str]) -> Text:
        clips = [encoders[part].outputs(captions) for part in ("text_encoder", "text_encoder_2")]
        clip = torch.cat([output.hidden_states[-2] for output in clips], dim=-1)
        if "text_encoder_3" in encoders:
            t5 = encoders["text_encoder_3"].outputs(captions).last_hidden_state.to(clip.dtype)
        else:
            t5 = clip.new_zeros(len(captions), self.t5_tokens, self.config.get("joint_attention_dim", 4096))
        text = torch.cat([F.pad(clip, (0, t5.shape[-1] - clip.shape[-1])), t5], dim=1)
        return {"text": text, "pooled": torch.cat([output.text_embeds for output in clips], dim=-1)}

    def predict(self, network: Any, x: Tensor, time: Tensor, text: Text, guidance: float) -> Tensor:
        return network(x, text["text"], text["pooled"], time.expand(len(x)), return_dict=False)[0]


class Flux(FlowFamily):
    """Flux.1 [dev] takes guidance as an input, and [schnell] takes none."""

    parts: ClassVar = {
        "transformer": "FluxTransformer2DModel",
        "vae": "AutoencoderKL",
        "text_encoder": "CLIPTextModel",
        "text_encoder_2": "T5EncoderModel",
    }
    t5_tokens = 512
    values_in_input = 4

    def __init__(self, index: Mapping[str, Any], config_of: Callable[[str], dict[str, Any]]) -> None:
        super().__init__(index, config_of)
        self.size = _FLUX_SIZE
        self.distilled = bool(self.config.get("guidance_embeds"))
        self.usual_guidance = 3.5 if self.distilled else 1.0

    def example(self, scheduler: Any, clean: Tensor, noise: Noise, snr_gamma: float | None = None) -> Example:
        return self._noised(scheduler, clean, noise, noise.uniform("step"))[0]

    def encode(self, encoders: Encoders, captions: Sequence[str]) -> Text:
        return {
            "text": encoders["text_encoder_2"].outputs(captions).last_hidden_state,
            "pooled": encoders["text_encoder"].outputs(captions).pooler_output,
        }

    def predict(self, network: Any, x: Tensor, time: Tensor, text: Text, guidance: float) -> Tensor:
        patches = F.pixel_unshuffle(x, self.stride)
        # A token's position is (0, row, column) for a patch, and all zeros for text.
        axes = (torch.arange(side, device=x.device) for side in (1, *patches.shape[2:]))
        positions = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).view(-1, 3).float()
        tokens = network(
            patches.flatten(2).transpose(1, 2),
            encoder_hidden_states=text["text"],
            pooled_projections=text["pooled"],
            timestep=time.expand(len(x)) / _FLUX_TIME_SCALE,
            img_ids=positions,
            txt_ids=positions.new_zeros(text["text"].shape[1], 3),
            guidance=positions.new_full([len(x)], guidance) if self.distilled else None,
            return_dict=False,
        )[0]
        return F.pixel_shuffle(tokens.transpose(1, 2).reshape(patches.shape), self.stride)
