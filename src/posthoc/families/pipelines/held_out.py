"""A pipeline's training loss on given pictures at fixed noise, with whatever weights are in it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posthoc import distributed
from posthoc.data.types import Dataset
from posthoc.errors import PosthocError
from posthoc.families.pipelines.adapters.applying import Applied
from posthoc.families.pipelines.files import library
from posthoc.families.pipelines.kinds import FAMILIES
from posthoc.families.pipelines.kinds.base import Text
from posthoc.families.pipelines.task import PipelineTask
from posthoc.methods.latents import draw_latents
from posthoc.methods.pixels import from_pixels
from posthoc.seeding import Noise
from posthoc.weights.pretrained import quiet

_PIXELS_AT_ONCE = {"cpu": 2**16, "other": 2**20}


class HeldOutLoss:
    """Draw d is of picture d % len(pictures), with the noise that d gives."""

    def __init__(self, task: PipelineTask, pictures: Dataset) -> None:
        files, self._drawer, self._pipe = task.opened.files, task.drawer, task.drawer.pipe
        if files.kind not in FAMILIES:
            raise PosthocError(
                f"the training loss of a {files.kind} is not known, only that of {', '.join(FAMILIES)}. "
                "A LoRA on it is judged by its pictures alone."
            )
        self._family = FAMILIES[files.kind](files.index, files.config)
        with quiet(library("diffusers")):  # Drawing changes the levels of the pipeline's own.
            self._levels = self._pipe.scheduler.from_config(self._pipe.scheduler.config)
        if objection := self._family.objection(self._levels):
            raise PosthocError(f"the training loss of {files.name} is not known: {objection}.")
        self._drawer.widen()
        self._captions = pictures.all_captions() if task.takes_prompts else []
        self._clean = torch.cat(
            [self._encoded(pictures.load([item])["image"]) for item in range(len(pictures))]
        )
        self._plain_texts: dict[tuple[str, int | None], Text] = {}
        pixels = _PIXELS_AT_ONCE["cpu" if task.device.type == "cpu" else "other"]
        self._batch = max(1, min(256, pixels // (pictures.spec.height * pictures.spec.width)))

    @torch.no_grad()
    def _encoded(self, pictures: Tensor) -> Tensor:
        """Pixels, or the means and then the deviations of their latents."""
        pixels, vae = from_pixels(pictures), getattr(self._pipe, "vae", None)
        if vae is None:
            return pixels
        stored = vae.dtype
        torch.nn.Module.float(vae)  # It overflows in float16.
        posterior = vae.encode(pixels.to(self._drawer.device)).latent_dist
        torch.nn.Module.to(vae, stored)
        return torch.cat([posterior.mean, posterior.std], 1).cpu()

    def _text(self, caption: str, clip_skip: int | None) -> Text:
        """By the pipeline's own code, which gives the tokens' features first and any pooled ones later."""
        given = {"prompt": caption, "prompt_2": None, "prompt_3": None, "clip_skip": clip_skip}
        others = {
            "device": self._drawer.device,
            "num_images_per_prompt": 1,
            "do_classifier_free_guidance": False,
        }
        known = inspect.signature(self._pipe.encode_prompt).parameters
        arguments: dict[str, Any] = {key: value for key, value in (given | others).items() if key in known}
        with quiet(library("diffusers")):
            features = [one.cpu() for one in self._pipe.encode_prompt(**arguments) if one is not None]
        return dict(zip(("text", "pooled"), features, strict=False))

    @torch.no_grad()
    def __call__(self, draws: Sequence[int], applied: Applied | None = None) -> Tensor:
        """The loss of each draw. `applied` tells of an adapter that is on the pipeline."""
        texts = {} if applied and applied.changes_prompts else self._plain_texts
        clip_skip = applied.clip_skip if applied else None
        for caption in self._captions:
            if (caption, clip_skip) not in texts:
                texts[caption, clip_skip] = self._text(caption, clip_skip)
        rows = [texts[caption, clip_skip] for caption in self._captions]
        return distributed.spread(draws, lambda part: self._losses(part, rows), self._batch, "held-out loss")

    def _losses(self, draws: Sequence[int], texts: Sequence[Text]) -> Tensor:
        device, network = self._drawer.device, self._drawer.main
        items, noise = [draw % len(self._clean) for draw in draws], Noise.of(draws, "held-out", device=device)
        clean, text = self._clean[items].to(device), {}
        if texts:
            config = self._pipe.vae.config
            shift = config.shift_factor if self._family.shifts_latents else None
            clean = (draw_latents(clean, noise) - (shift or 0.0)) * config.scaling_factor
            text = {key: torch.cat([texts[item][key] for item in items]) for key in texts[0]}
        example = self._family.example(self._levels, clean, noise)
        text = {key: features.to(device, network.dtype) for key, features in text.items()}
        output = self._family.predict(network, example.noisy.to(network.dtype), example.time, text, 1.0)
        return ((output.float() - example.target).square().flatten(1).mean(1) * example.weight).cpu()
