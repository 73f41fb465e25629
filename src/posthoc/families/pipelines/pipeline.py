"""A pipeline of a kind that can be fine-tuned, with its parts loaded one at a time."""

from typing import Any

import torch

from posthoc.errors import PosthocError
from posthoc.families.pipelines.files import PipelineFiles, library
from posthoc.families.pipelines.kinds import FAMILIES
from posthoc.methods.text_encoder import TextEncoder
from posthoc.weights.pretrained import load_part, quiet


class Pipeline(PipelineFiles):
    """Opening one reads its configs alone, so that an unsupported pipeline costs no download."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__(name, revision)
        self.weighted = self._checked_parts()
        """The class of each part whose weights training or sampling needs."""
        self.takes_text = "text_encoder" in self.weighted
        self.family = FAMILIES[self.kind](self.index, self.config)
        if objection := self.family.objection(self._own_scheduler()):
            raise self._unsupported(objection)

    def _unsupported(self, reason: str) -> PosthocError:
        return PosthocError(f"{self.name} is not supported: {reason}. Supported are {', '.join(FAMILIES)}.")

    def _checked_parts(self) -> dict[str, str]:
        if self.kind not in FAMILIES:
            raise self._unsupported(f"it is a {self.kind}")
        family, found = FAMILIES[self.kind], self.parts
        needed = {
            part: kind for part, kind in family.parts.items() if part in found or part not in family.optional
        }
        for part, kind in needed.items():
            if found.get(part) != kind:
                raise self._unsupported(
                    f"its {part} is {found.get(part, 'missing')}, not {kind} as in a {self.kind}"
                )
        return needed

    def image_shape(self) -> tuple[int, int, int] | None:
        """(C, H, W) of the pictures that it was made for, if it says."""
        family = self.family
        if not family.size:
            return None
        height, width = (family.size, family.size) if isinstance(family.size, int) else family.size
        channels = (family.vae_config or family.config).get("in_channels", 3)
        return channels, height * family.vae_factor, width * family.vae_factor

    def text_encoders(self, dtype: torch.dtype) -> dict[str, TextEncoder]:
        return {
            part: self._text_encoder(part, dtype) for part in self.weighted if part.startswith("text_encoder")
        }

    def _text_encoder(self, part: str, dtype: torch.dtype) -> TextEncoder:
        is_t5, name = self.weighted[part] == "T5EncoderModel", part.replace("text_encoder", "tokenizer")
        kind, length = ("T5Tokenizer", self.family.t5_tokens) if is_t5 else ("CLIPTokenizer", None)
        tokenizer = load_part(library("transformers"), kind, self.folder / name, f"the {name} of {self.name}")
        return TextEncoder.of_pipeline(self.network(part, dtype), tokenizer, length)

    def scheduler_config(self) -> dict[str, Any]:
        return self.config("scheduler") | self.family.scheduler_repairs

    def _own_scheduler(self) -> Any:
        diffusers, own = library("diffusers"), self.parts.get("scheduler", "missing")
        if not own.endswith("Scheduler"):
            raise self._unsupported(f"its scheduler is {own}")
        try:
            with quiet(diffusers):
                return getattr(diffusers, own).from_config(self.scheduler_config())
        except (AttributeError, ImportError, NotImplementedError, TypeError, ValueError) as error:
            raise PosthocError(f"cannot build the {own} of {self.name}: {error}") from error

    def scheduler(self, kind: str | None = None) -> Any:
        """A new scheduler, of the pipeline's own class or the named one, with the pipeline's noise levels."""
        diffusers, own = library("diffusers"), self._own_scheduler()
        kind = kind or ("DDIMScheduler" if self.kind == "DDIMPipeline" else type(own).__name__)
        with quiet(diffusers):
            return own if kind == type(own).__name__ else getattr(diffusers, kind).from_config(own.config)
