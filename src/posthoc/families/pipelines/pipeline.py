"""A diffusers pipeline in a folder or on the Hub: what it is, and its parts, each fetched when needed."""

import re
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from posthoc.errors import PosthocError, require
from posthoc.families.pipelines.kinds import FAMILIES
from posthoc.methods.text_encoder import TextEncoder
from posthoc.storage.remote import localise, pinned
from posthoc.storage.text import read_json, read_text
from posthoc.weights.pretrained import load_network, load_part, quiet

INDEX = "model_index.json"
# Repositories also hold 16-bit, non-EMA and single-file copies of the weights, many times the size.
WEIGHT_FILES = tuple(
    f"{stem}{shard}.{suffix}"
    for stem in ("diffusion_pytorch_model", "model", "pytorch_model")
    for shard in ("", "-0*")
    for suffix in ("safetensors", "bin")
)
TEXT_FILES = ("*.json", "*.txt", "*.model")


def library(name: str) -> ModuleType:
    return require(name, "diffusers", "Working with a diffusers pipeline")


def is_pipeline(name: str) -> bool:
    try:
        return (localise(name, only=(INDEX,)) / INDEX).is_file()
    except PosthocError:
        return False


class Pipeline:
    """Opening one reads its configs alone, so that an unsupported pipeline costs no download."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        library("diffusers")
        self.name, self.on_hub = name, not Path(name).exists()
        self._source, self._fetched = name, set[str]()
        self._pin(revision)
        self.folder = localise(self._source, only=(*TEXT_FILES, "README.md")).absolute()
        if not (self.folder / INDEX).is_file():
            raise PosthocError(
                f"{name} is not a diffusers pipeline: it has no {INDEX}. "
                "A pipeline's save_pretrained(FOLDER) writes one."
            )
        # Later fetches must come from the same commit, whatever happens on the Hub meanwhile.
        self._pin(self.revision)
        self.index = _read_object(self.folder / INDEX)
        self.kind = str(self.index.get("_class_name"))
        self.weighted = self._checked_parts()
        """The class of each part whose weights training or sampling needs."""
        self.takes_text = "text_encoder" in self.weighted
        self.family = FAMILIES[self.kind](self.index, self.config)
        if objection := self.family.objection(self._own_scheduler()):
            raise self._unsupported(objection)

    def _pin(self, revision: str | None) -> None:
        if revision and self.on_hub:
            self._source = pinned(self.name, revision)

    @property
    def revision(self) -> str | None:
        """The Hub's commit, after which its cache names the folder."""
        commits = [part for part in self.folder.parts if re.fullmatch(r"[0-9a-f]{40}", part)]
        return commits[-1] if commits and self.on_hub else None

    @property
    def licence(self) -> str | None:
        card = self.folder / "README.md"
        found = card.is_file() and re.search(r"(?m)^license: *[\"']?([\w.-]+)", read_text(card))
        return found[1] if found else None

    @property
    def parts(self) -> dict[str, str]:
        """The class of each part that the pipeline has."""
        return {
            part: str(entry[1])
            for part, entry in self.index.items()
            if part.isidentifier() and isinstance(entry, list) and len(entry) == 2 and entry[1]
        }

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

    def _place(self, part: str) -> str:
        """Early pipelines keep their parts' files at the top."""
        return f"{part}/" if (self.folder / part).is_dir() or self.takes_text else ""

    def config(self, part: str) -> dict[str, Any]:
        file = "scheduler_config.json" if part == "scheduler" else "config.json"
        return _read_object(self.folder / self._place(part) / file)

    def fetch(self, *parts: str) -> Path:
        """The pipeline's folder, with the weights of these parts in it."""
        if wanted := set(parts) - self._fetched:
            localise(
                self._source, only=[self._place(part) + file for part in wanted for file in WEIGHT_FILES]
            )
            self._fetched |= wanted
        return self.folder

    def image_shape(self) -> tuple[int, int, int] | None:
        """(C, H, W) of the pictures that it was made for, if it says."""
        family = self.family
        if not family.size:
            return None
        height, width = (family.size, family.size) if isinstance(family.size, int) else family.size
        channels = (family.vae_config or family.config).get("in_channels", 3)
        return channels, height * family.vae_factor, width * family.vae_factor

    def network(self, part: str, dtype: torch.dtype | None = None) -> Any:
        """On the CPU, by default in float32."""
        module = library("transformers" if part.startswith("text_encoder") else "diffusers")
        folder = self.fetch(part) / self._place(part)
        # A part may be loaded in the middle of a run, whose random numbers must not show that.
        with torch.random.fork_rng(devices=[]):
            return load_network(
                module, self.weighted[part], folder, f"the {part} of {self.name}", dtype=dtype
            )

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


def _read_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise PosthocError(f"the pipeline is incomplete: there is no {path}.")
    if not isinstance(values := read_json(path), dict):
        raise PosthocError(f"{path} should hold keys and values.")
    return values
