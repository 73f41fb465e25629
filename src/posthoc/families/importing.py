"""What an importer is given: a path, and the means to make a model of it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posthoc.config.build import build_stored
from posthoc.storage.stamps import size_of
from posthoc.tasks.model import Model


@dataclass(frozen=True)
class Companions:
    """What a foreign file does not say about itself. The published models' values are the defaults."""

    tokenizer: str | None = None
    text_encoder: str | None = None
    text_length: int | None = None
    heads: int | None = None
    base: str | None = None


@dataclass(frozen=True)
class Source:
    name: str
    """As the user gave it: a path, a Hub name or a URL."""
    path: Path
    """Where it lies on this machine."""
    open_model: Callable[[str], Model]
    """Opens another model on the CPU, such as an adapter's base."""
    companions: Companions = Companions()

    def build(self, values: dict[str, Any], weights: Path | None = None) -> Model:
        """The model of a blueprint that this source holds or implies. Its weights are still to be loaded.

        Given the file or folder of those `weights`, sizes that it could not hold are refused unbuilt.
        """
        return build_stored(values, self.path, self.open_model, size_of(weights) if weights else None)


@dataclass(frozen=True)
class Format:
    """One kind of stored model."""

    name: str
    """With its article, as messages show it."""
    recognises: Callable[[Source], bool]
    open: Callable[[Source], Model]
    """The model, on the CPU."""
