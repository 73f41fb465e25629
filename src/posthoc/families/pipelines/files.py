"""A diffusers pipeline's files, in a folder or on the Hub. Weights are fetched only when they are needed."""

import re
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from posthoc.errors import PosthocError, require
from posthoc.storage.hashing import digest
from posthoc.storage.remote import localise, pinned
from posthoc.storage.stamps import stamp
from posthoc.storage.text import read_json, read_text
from posthoc.weights.guard import EXPORTED_CODE
from posthoc.weights.pretrained import load_network

INDEX = "model_index.json"
TEXT_FILES = ("*.json", "*.txt", "*.model", "*.jinja")
FITTED_PREFIX = "Fitted"
"""An export's class is named by this and the class of diffusers that it derives from."""
_VARIANTS = (None, "fp16", "bf16")


def library(name: str) -> ModuleType:
    return require(name, "diffusers", "Working with a diffusers pipeline")


def is_pipeline(name: str) -> bool:
    try:
        return (localise(name, only=(INDEX,)) / INDEX).is_file()
    except PosthocError:
        return False


def weight_patterns(variant: str | None) -> list[str]:
    """One copy of a part's weights. Repositories also hold non-EMA and single-file ones."""
    tag = f".{variant}" if variant else ""
    stems = ("diffusion_pytorch_model", "model", "pytorch_model")
    endings = (f"{tag}.", f"{tag}-0*[0-9].")
    return [
        stem + ending + suffix for stem in stems for ending in endings for suffix in ("safetensors", "bin")
    ]


class PipelineFiles:
    """Opening one reads its configs alone."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        library("diffusers")
        self.name, self.on_hub = name, not Path(name).expanduser().exists()
        self._source, self._variants = name, dict[str, str | None]()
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
        match self.index.get("_class_name"):
            case [module, str(kind)] if module == EXPORTED_CODE:
                # posthoc has the same code, so that of the folder is never run.
                self.index["_class_name"] = kind.removeprefix(FITTED_PREFIX)
        self.kind = str(self.index.get("_class_name"))

    def _pin(self, revision: str | None) -> None:
        if revision and self.on_hub:
            self._source = pinned(self.name, revision)

    @property
    def revision(self) -> str | None:
        """The Hub's commit, after which its cache names the folder."""
        commits = [part for part in self.folder.parts if re.fullmatch(r"[0-9a-f]{40}", part)]
        return commits[-1] if commits and self.on_hub else None

    @property
    def hub_name(self) -> str | None:
        return self.name.removeprefix("hf://").partition("@")[0] if self.on_hub else None

    @property
    def identity(self) -> str:
        """Changes whenever a file of the pipeline does."""
        if self.revision:
            return digest(self.name, self.revision)
        places = {self.folder / INDEX, *(self.folder / self._place(part) for part in self.parts)}
        files = {file for place in places for file in ([place] if place.is_file() else place.iterdir())}
        return digest([stamp(file) for file in sorted(files) if file.is_file()])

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

    def _place(self, part: str) -> str:
        """Early pipelines of pixels keep their parts' files at the top."""
        return f"{part}/" if (self.folder / part).is_dir() or "text_encoder" in self.parts else ""

    def place(self, part: str) -> Path:
        return self.folder / self._place(part)

    def config(self, part: str) -> dict[str, Any]:
        return _read_object(
            self.place(part) / ("scheduler_config.json" if part == "scheduler" else "config.json")
        )

    def _present(self, part: str, variant: str | None) -> list[Path]:
        return [file for pattern in weight_patterns(variant) for file in self.place(part).glob(pattern)]

    def fetch(self, *parts: str) -> Path:
        """The pipeline's folder, with the weights of these parts in it: the plain ones, or else a variant."""
        for variant in _VARIANTS:
            if wanted := set(parts) - self._variants.keys():
                patterns = [self._place(part) + file for part in wanted for file in weight_patterns(variant)]
                localise(self._source, only=patterns)
                self._variants |= {part: variant for part in wanted if self._present(part, variant)}
        return self.folder

    def variant(self, part: str) -> str | None:
        self.fetch(part)
        return self._variants.get(part)

    def weight_files(self, part: str) -> list[Path]:
        """Those that the part's loader reads."""
        files = self._present(part, self.variant(part))
        return sorted([file for file in files if file.suffix == ".safetensors"] or files)

    def network(self, part: str, dtype: torch.dtype | None = None) -> Any:
        """On the CPU, by default in float32."""
        module = library("transformers" if self.index[part][0] == "transformers" else "diffusers")
        options: dict[str, Any] = {"dtype": dtype, "variant": self.variant(part)}
        # A part may be loaded in the middle of a run, whose random numbers must not show that.
        with torch.random.fork_rng(devices=[]):
            return load_network(
                module, self.parts[part], self.place(part), f"the {part} of {self.name}", **options
            )


def _read_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise PosthocError(f"the pipeline is incomplete: there is no {path}.")
    values = read_json(path)
    if not isinstance(values, dict):
        raise PosthocError(f"{path} should hold keys and values.")
    return values
